"""RabbitMQ with quorum queues, loaded by PerfTest.

A quorum queue always syncs and is not read by offset, so there is no `async` or `read` row.
"""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import install
from .jvm import java
from .meter import Meter, idle_row
from .model import BenchmarkError, Broker, Job, Measure, Plan, Row, body_bytes, expect_count
from .process import LOOPBACK, Child, free_ports, start

COUNTS = {
    "empty": 0,
    "lone": 3_000,
    "many": 70_000,
    "bulk": 80_000,
    "small": 80_000,
    "drain": 120_000,
}
WARM_UP = {name: count // 2 for name, count in COUNTS.items() if count}
IN_FLIGHT = {"lone": 1, "many": 128, "bulk": 2000, "small": 2000}
QUEUE = "bench"


def broker(cache: Path) -> Broker:
    return Broker("rabbitmq", partial(_session, install.rabbitmq(cache)), COUNTS, WARM_UP)


@contextmanager
def _session(home: Path, plan: Plan) -> Iterator[Measure]:
    began = time.perf_counter()
    with _serve(home, plan) as (server, port):
        idle = idle_row("rabbitmq", server, time.perf_counter() - began)
        uri = f"amqp://{LOOPBACK}:{port}"
        with start([*java(home), install.SOURCES / "RabbitLoad.java", uri]) as child:
            load = _Load(server, child)
            yield lambda job: [idle if job.workload == "empty" else load.measure(job)]


@dataclass(frozen=True)
class _Load:
    server: Child
    child: Child

    def measure(self, job: Job) -> Row:
        workload, count = job.workload, job.count
        if workload == "drain":
            self._send("bulk", count)
            row, left = self._drain(count), 0
        else:
            row, left = self._send(workload, count), count
        found = int(self._ask(f"delete {QUEUE}").split()[-1])
        expect_count(f"RabbitMQ queue after {workload}", found, left)
        if row.device_ratio and row.device_ratio < len(self.server.pids):
            raise BenchmarkError(f"RabbitMQ did not store {workload} on every node")
        return row

    def _send(self, workload: str, count: int) -> Row:
        size_bytes = body_bytes(workload)
        meter, output = self._test(
            f"--consumers 0 --pmessages {count} --size {size_bytes} --confirm {IN_FLIGHT[workload]}"
        )
        median_us, p99_us = _figures(
            r", confirm latency min/median/75th/95th/99th\S* \d+/(\d+)/\d+/\d+/(\d+)", output
        )
        return meter.row(
            "rabbitmq",
            workload,
            messages=count,
            rate=_rate("sent", "sending", output),
            sent_bytes=count * size_bytes,
            median_us=median_us,
            p99_us=p99_us,
        )

    def _drain(self, count: int) -> Row:
        """The consumer ends only when it has counted `count` messages."""
        meter, output = self._test(
            f"--producers 0 --cmessages {count} --qos 1000 --multi-ack-every 100"
        )
        rate = _rate("received", "receiving", output)
        return meter.row("rabbitmq", "drain", messages=count, rate=rate)

    def _test(self, options: str) -> tuple[Meter, str]:
        with Meter(*self.server.pids) as meter:
            return meter, self._ask(f"test --quorum-queue --queue {QUEUE} {options}")

    def _ask(self, request: str) -> str:
        self.child.tell(request)
        output = ""
        while line := self.child.read_line():
            output += line
            if line.startswith("done "):
                return output
        raise self.child.failure("ended early", output)


def _rate(each_second: str, overall: str, output: str) -> float:
    """The mean of the whole seconds, or the overall rate if that is higher.

    PerfTest's overall rate includes up to 200 ms of sleep after the last confirm.
    """
    seconds = [float(rate) for rate in re.findall(rf"{each_second}: ([\d.]+) msg/s", output)]
    (average,) = _figures(rf"{overall} rate avg: ([\d.]+)", output)
    return max(average, statistics.fmean(seconds or [0]))


def _figures(pattern: str, output: str) -> list[float]:
    found = re.search(pattern, output)
    if not found:
        raise BenchmarkError(f"PerfTest printed nothing like {pattern!r}:\n{output}")
    return [float(figure) for figure in found.groups()]


@contextmanager
def _serve(home: Path, plan: Plan) -> Iterator[tuple[Child, int]]:
    """The first node, where each queue's leader is, as its clients connect there."""
    epmd_port, *ports = free_ports(1 + 2 * plan.nodes)
    prefix = home / "server"
    with ExitStack() as running:
        # Erlang would start an epmd that stays behind, unless one is there already.
        environment = _environment(home, plan, epmd_port)
        epmd = start([prefix / "bin/epmd"], environment=environment, stdout=None)
        servers = [running.enter_context(epmd)]
        servers[0].wait_for_port(epmd_port)
        servers[0].require_loopback()
        for node in range(plan.nodes):
            port, distribution_port = ports[2 * node : 2 * node + 2]
            own = environment | _node(plan, node, port, distribution_port)
            command = [str(prefix / "lib/rabbitmq/sbin/rabbitmq-server"), "-noinput"]
            server = start(command, environment=own, folder=plan.data, stdout=None)
            servers.append(running.enter_context(server))
            servers[-1].wait_for_port(port)
            servers[-1].require_loopback()
        _, first, *first.companions = servers
        yield first, ports[0]


def _environment(home: Path, plan: Plan, epmd_port: int) -> dict[str, str | int | Path]:
    return {
        "PATH": f"{home / 'server/bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": plan.data,
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": epmd_port,
        # Unlike the setting in a node's file, this also holds for the short-lived nodes of a start.
        "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        "RABBITMQ_MNESIA_BASE": plan.data / "store",
        "RABBITMQ_LOG_BASE": plan.data / "log",
        "RABBITMQ_ENABLED_PLUGINS_FILE": plan.data / "plugins",
        # With this the script becomes the Erlang VM, so the process that we meter is the broker.
        "RABBITMQ_ALLOW_INPUT": "true",
    }


def _node(plan: Plan, node: int, port: int, distribution_port: int) -> dict[str, str | int | Path]:
    """Writes a node's settings. It joins those that were started before it."""
    settings = plan.data / f"rabbitmq-{node}.conf"
    members = "".join(
        f"cluster_formation.classic_config.nodes.{nth + 1} = bench{nth}@localhost\n"
        for nth in range(node + 1)
    )
    settings.write_text(f"""\
listeners.tcp.default = {LOOPBACK}:{port}
distribution.listener.interface = {LOOPBACK}
log.console = true
log.file = false
cluster_formation.peer_discovery_backend = classic_config
{members}""")
    return {
        "RABBITMQ_NODENAME": f"bench{node}@localhost",
        "RABBITMQ_DIST_PORT": distribution_port,
        "RABBITMQ_CONFIG_FILE": settings,
    }
