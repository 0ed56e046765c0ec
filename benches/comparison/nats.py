"""NATS JetStream, loaded by `nats bench js`.

Syncing is a setting of the whole server, so each job gets a server of its own.
"""

import csv
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from . import install
from .meter import Meter, idle_row
from .model import SENDS, BenchmarkError, Broker, Job, Plan, Row, body_bytes, expect_count
from .process import LOOPBACK, Child, free_ports, output_of, start

COUNTS = {
    "empty": 0,
    "lone": 5_000,
    "many": 7_000,
    "bulk": 100_000,
    "small": 160_000,
    "async": 240_000,
    "read": 280_000,
    "drain": 250_000,
}
MODES = {
    "lone": "pub sync bench",
    "many": "pub async bench --batch 128",
    "bulk": "pub atomic bench --batch 1000",
    "small": "pub atomic bench --batch 1000",
    "async": "pub fast bench --batch 500 --max-outstanding-acks 2",
    "read": "ordered --batch 1000",
    "drain": "consume --batch 1000 --acks explicit",
}
SYNCED = ("lone", "many", "bulk", "small")
# The names that `nats bench js` uses by default.
STREAM = "benchstream"
CONSUMER = "nats-bench"


def broker(cache: Path, nodes: int) -> Broker:
    # A cluster shares a sync among many sends, which a lone server does not.
    home, counts = install.nats(cache), COUNTS | ({"many": 60_000} if nodes > 1 else {})
    return Broker("nats", lambda plan: nullcontext(partial(_measure, home, plan)), counts)


def _measure(home: Path, plan: Plan, job: Job) -> list[Row]:
    began = time.perf_counter()
    with _serve(home, plan, synced=job.workload in SYNCED) as server:
        if job.workload == "empty":
            return [idle_row("nats", server.child, time.perf_counter() - began)]
        if job.workload in SENDS:
            server.send(job.workload, job.count // 10)
            return [server.send(job.workload, job.count)]
        server.send("async", job.count)
        server.bench("read", job.count)
        row = server.bench(job.workload, job.count)
        if job.workload == "drain":
            server.expect_acked(job.count)
        return [row]


@dataclass(frozen=True)
class _Server:
    child: Child
    home: Path
    plan: Plan
    port: int
    folder: Path

    @property
    def client(self) -> list[str]:
        server = f"--server={LOOPBACK}:{self.port}"
        return [str(self.home / "nats"), "--no-context", server, "--timeout=30s"]

    def at_leader(self) -> Self:
        """Makes the stream, and saves its clients a hop by sending them to its leader."""

        def is_made() -> bool:
            with suppress(BenchmarkError):
                return bool(self.send("bulk", 1000))
            return False

        self.child.wait_until("form a cluster", is_made)
        leader = self._info("stream", "info", STREAM)["cluster"]["leader"]
        return replace(self, port=int(leader.removeprefix("port-")))

    def send(self, workload: str, count: int) -> Row:
        payload = self.folder / "payload"
        payload.write_bytes(os.urandom(body_bytes(workload)))
        options = ["--create", "--purge", "--maxbytes", "4GB", "--payload", str(payload)]
        options += [f"--replicas={self.plan.nodes}"]
        row = self.bench(workload, count, *options)
        stored = self._info("stream", "info", STREAM)["state"]["messages"]
        expect_count(f"NATS stream after {workload}", stored, count)
        return row

    def bench(self, workload: str, count: int, *options: str) -> Row:
        """A consumer ends only when it has counted `count` messages."""
        size_bytes = body_bytes(workload)
        results = self.folder / "results.csv"
        command = [*self.client, "bench", "js", *MODES[workload].split(), *options]
        command += ["--no-progress", f"--msgs={count}", f"--size={size_bytes}", f"--csv={results}"]
        with Meter(*self.child.pids) as meter:
            output_of(command)
        (figures,) = csv.DictReader(results.read_text().splitlines())
        # For `fast` the tool reports the gaps between acks, which are no latency.
        timed = workload in SYNCED
        return meter.row(
            "nats",
            workload,
            messages=count,
            rate=count / float(figures["DurationSecs"]),
            sent_bytes=count * size_bytes if workload in SENDS else 0,
            median_us=float(figures["P50LatencyMicroSecs"]) if timed else None,
            p99_us=float(figures["P99LatencyMicroSecs"]) if timed else None,
        )

    def expect_acked(self, count: int) -> None:
        last = self._info("stream", "info", STREAM)["state"]["last_seq"]

        def acked() -> bool:
            floor = self._info("consumer", "info", STREAM, CONSUMER)["ack_floor"]
            return bool(floor["stream_seq"] == last)

        self.child.wait_until(f"record {count:,} acks", acked)

    def _info(self, *words: str) -> dict[str, Any]:
        return dict(json.loads(output_of([*self.client, *words, "--json"])))


@contextmanager
def _serve(home: Path, plan: Plan, *, synced: bool) -> Iterator[_Server]:
    ports = free_ports(2 * plan.nodes)
    ports, route_ports = ports[: plan.nodes], ports[plan.nodes :]
    with tempfile.TemporaryDirectory(dir=plan.data) as name, ExitStack() as running:
        folder, children = Path(name), []
        for port, route_port in zip(ports, route_ports, strict=True):
            jetstream = {"store_dir": str(folder / str(port))}
            jetstream |= {"sync_interval": "always"} if synced else {}
            settings: dict[str, Any] = {"listen": f"{LOOPBACK}:{port}", "jetstream": jetstream}
            if plan.nodes > 1:
                routes = [f"nats-route://{LOOPBACK}:{other}" for other in route_ports]
                cluster = {"name": "bench", "listen": f"{LOOPBACK}:{route_port}", "routes": routes}
                settings |= {"server_name": f"port-{port}", "cluster": cluster}
            file = folder / f"{port}.conf"
            file.write_text(json.dumps(settings))
            command = [home / "nats-server", "--config", file]
            children.append(running.enter_context(start([*map(str, command)], stdout=None)))
            children[-1].wait_for_port(port)
            children[-1].require_loopback()
        children[0].companions = children[1:]
        server = _Server(children[0], home, plan, ports[0], folder)
        yield server if plan.nodes == 1 else server.at_leader()
