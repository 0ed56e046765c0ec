"""RabbitMQ with quorum queues, loaded by PerfTest.

A quorum queue always syncs and is not read by offset, so there is no `async` or `read` row.
"""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .install import SOURCES, java
from .meter import Meter, idle_row
from .model import BenchmarkError, Plan, Row, body_bytes, expect_count
from .process import LOOPBACK, Child, free_ports, start

COUNTS = {"lone": 10_000, "many": 120_000, "bulk": 120_000, "small": 150_000, "drain": 200_000}
IN_FLIGHT = {"lone": 1, "many": 128, "bulk": 2000, "small": 2000}
QUEUE = "bench"


def run(plan: Plan) -> Iterator[Row]:
    counts = plan.counts(COUNTS)
    if not counts and "empty" not in plan.workloads:
        return
    began = time.perf_counter()
    with _serve(plan) as (server, port):
        if "empty" in plan.workloads:
            yield idle_row("rabbitmq", server, time.perf_counter() - began)
        uri = f"amqp://{LOOPBACK}:{port}"
        with start([*java(plan.home), SOURCES / "RabbitLoad.java", uri]) as child:
            load = _Load(server, child)
            for workload, count in counts.items():
                load.measure(workload, count // 2)
                yield load.measure(workload, count)


@dataclass(frozen=True)
class _Load:
    server: Child
    child: Child

    def measure(self, workload: str, count: int) -> Row:
        if workload == "drain":
            self._send("bulk", count)
            row, left = self._drain(count), 0
        else:
            row, left = self._send(workload, count), count
        found = int(self._ask(f"delete {QUEUE}").split()[-1])
        expect_count(f"RabbitMQ queue after {workload}", found, left)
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
        with Meter(self.server.pid) as meter:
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
def _serve(plan: Plan) -> Iterator[tuple[Child, int]]:
    port, distribution_port, epmd_port = free_ports(3)
    prefix = plan.home / "server"
    settings = plan.data / "rabbitmq.conf"
    settings.write_text(f"""\
listeners.tcp.default = {LOOPBACK}:{port}
distribution.listener.interface = {LOOPBACK}
log.console = true
log.file = false
""")
    environment: dict[str, str | int | Path] = {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": plan.data,
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": epmd_port,
        # Unlike the setting above, this also holds for the short-lived nodes of the start-up.
        "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        "RABBITMQ_NODENAME": "bench@localhost",
        "RABBITMQ_DIST_PORT": distribution_port,
        "RABBITMQ_CONFIG_FILE": settings,
        "RABBITMQ_MNESIA_BASE": plan.data / "store",
        "RABBITMQ_LOG_BASE": plan.data / "log",
        "RABBITMQ_ENABLED_PLUGINS_FILE": plan.data / "plugins",
        # With this the script becomes the Erlang VM, so the process that we meter is the broker.
        "RABBITMQ_ALLOW_INPUT": "true",
    }
    # Erlang would start an epmd that stays behind, unless one is there already.
    with start([prefix / "bin/epmd"], environment=environment, stdout=None) as epmd:
        epmd.wait_for_port(epmd_port)
        epmd.require_loopback()
        command = [str(prefix / "lib/rabbitmq/sbin/rabbitmq-server"), "-noinput"]
        with start(command, environment=environment, folder=plan.data, stdout=None) as server:
            server.wait_for_port(port)
            server.require_loopback()
            yield server, port
