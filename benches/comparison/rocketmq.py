"""RocketMQ, and Apogee in its place, each loaded over Remoting by RocketLoad.java."""

from collections.abc import Iterator
from pathlib import Path

from . import apogee, rocketmq_server
from .install import SOURCES, java
from .meter import idle_row, timed_phases
from .model import Plan, Row, body_bytes
from .process import Child, start

COUNTS = {"lone": 10_000, "many": 150_000, "bulk": 800_000, "read": 800_000, "wake": 2_000}


def run(plan: Plan) -> Iterator[Row]:
    if not plan.counts(COUNTS) and "empty" not in plan.workloads:
        return
    with rocketmq_server.serve(plan.home, plan.data) as server:
        if "empty" in plan.workloads:
            yield idle_row("rocketmq", server.broker, server.ready_seconds)
        yield from _load(plan, "rocketmq", server.broker, server.address)


def run_on_apogee(binary: Path, plan: Plan) -> Iterator[Row]:
    """The plan's home is RocketMQ's, for its client."""
    with apogee.serve(binary, plan.data, remoting=True) as server:
        yield from _load(plan, "apogee-remoting", server.child, server.remoting_address)


def _load(plan: Plan, name: str, broker: Child, address: str) -> Iterator[Row]:
    jobs = [f"{job}:{count}:{body_bytes(job)}" for job, count in plan.counts(COUNTS).items()]
    if not jobs:
        return
    client = java(plan.home, "-Xms1G", "-Xmx1G", "-XX:+UseParallelGC", f"-Duser.home={plan.data}")
    with start([*client, SOURCES / "RocketLoad.java", address, *jobs]) as load:
        yield from timed_phases(name, broker, load)
