"""RocketMQ, and Apogee in its place, each loaded over Remoting by RocketLoad.java."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import apogee, jvm, rocketmq_server
from .meter import idle_row
from .model import Broker, Measure, Plan

COUNTS = {"lone": 3_000, "many": 40_000, "bulk": 200_000, "read": 300_000, "wake": 1_000}
# The compiler goes by calls, and lone makes the fewest. Read warms the consumers up.
WARM_UP = {"lone": 12_000, "many": 60_000, "bulk": 150_000}


def broker(cache: Path) -> Broker:
    home = rocketmq_server.install(cache)

    @contextmanager
    def session(plan: Plan) -> Iterator[Measure]:
        with rocketmq_server.serve(home, plan.data) as server:
            child = server.broker
            idle = idle_row("rocketmq", child, server.ready_seconds)
            with jvm.load("RocketLoad", home, plan, "rocketmq", child, server.address) as measure:
                yield lambda job: [idle] if job.workload == "empty" else measure(job)

    return Broker("rocketmq", session, {"empty": 0, **COUNTS}, WARM_UP)


def apogee_in_its_place(cache: Path, binary: Path) -> Broker:
    name, home = "apogee-remoting", rocketmq_server.install(cache)

    @contextmanager
    def session(plan: Plan) -> Iterator[Measure]:
        with apogee.serve(binary, plan.data, remoting=True) as server:
            address = server.remoting_address
            with jvm.load("RocketLoad", home, plan, name, server.child, address) as measure:
                yield measure

    return Broker(name, session, COUNTS, WARM_UP)
