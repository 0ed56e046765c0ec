"""Three nodes of Apogee: the usual workloads, with a follower dead or slow, and through failovers."""

import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from .apogee import Server
from .model import Broker, Job, Plan, Row
from .process import LOOPBACK, Child, free_ports, output_of, start

COUNTS = {
    "lone": 5_000,
    "many": 300_000,
    "bulk": 1_000_000,
    "drain": 1_000_000,
    "many-dead": 300_000,
    "many-slow": 300_000,
    "bulk-dead": 1_000_000,
    "bulk-slow": 1_000_000,
    "kill": 0,
    "handover": 0,
}
# A slow follower runs for this share of each period.
SLOW_SHARE, SLOW_PERIOD_SECONDS = 0.1, 0.1
FAILOVERS = 3


def broker(binary: Path) -> Broker:
    return Broker("apogee", lambda plan: nullcontext(partial(_measure, binary, plan)), COUNTS)


def _measure(binary: Path, plan: Plan, job: Job) -> list[Row]:
    if job.workload in ("kill", "handover"):
        pause_ms = max(_pause_ms(binary, plan, job.workload) for _ in range(FAILOVERS))
        return [Row("apogee", job.workload, ready_ms=pause_ms)]
    base, _, trouble = job.workload.partition("-")
    with serve(binary, plan) as (leader, followers), ExitStack() as troubles:
        if trouble == "dead":
            followers.pop().kill()
        elif trouble == "slow":
            troubles.enter_context(_slowed(followers[0]))
        leader.child.companions = followers
        return [replace(row, workload=job.workload) for row in leader.bench(base, job.count)]


@contextmanager
def serve(binary: Path, plan: Plan) -> Iterator[tuple[Server, list[Child]]]:
    """The leader, whose commands are given every node's address, and the followers."""
    addresses = {node: f"{LOOPBACK}:{port}" for node, port in enumerate(free_ports(plan.nodes), 1)}
    peers = ",".join(f"{node}={address}" for node, address in addresses.items())
    with tempfile.TemporaryDirectory(dir=plan.data) as folder, ExitStack() as running:
        children: dict[int, Child] = {}
        for node in addresses:
            options = [f"--node={node}", f"--peers={peers}", f"--data={Path(folder, str(node))}"]
            command = [str(binary), "serve", *options, "--remoting=off", "--http=off"]
            children[node] = running.enter_context(start(command))
            children[node].read_line()
            children[node].require_loopback()
        everyone = ",".join(addresses.values())

        def leader() -> int:
            status = output_of([binary, "cluster", "status", "--json", "--server", everyone])
            return int(json.loads(status).get("leader") or 0)

        children[1].wait_until("elect a leader", lambda: leader() != 0)
        first = children.pop(leader())
        yield Server(first, binary, everyone, "", 0, ""), list(children.values())


@contextmanager
def _slowed(child: Child) -> Iterator[None]:
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(SLOW_PERIOD_SECONDS * SLOW_SHARE):
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(SLOW_PERIOD_SECONDS * (1 - SLOW_SHARE))
            os.kill(child.pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _pause_ms(binary: Path, plan: Plan, workload: str) -> float:
    """The longest that a lone send waits while the lead passes on. Every send is checked."""
    with serve(binary, plan) as (leader, _):
        command = leader.command("bench", "lone", "--duration=2s", "--json", "--step")
        with start(command) as load:
            load.read_line()
            load.tell("")
            time.sleep(0.5)
            if workload == "kill":
                leader.child.kill()
            else:
                output_of(leader.command("cluster", "lead"))
            load.read_line()
            load.tell("")
            return float(json.loads(load.finish())["max_us"]) / 1000
