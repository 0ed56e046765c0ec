"""RocketMQ with its proxy, and Apogee in its place, each loaded over gRPC by SdkLoad.java."""

import json
from collections.abc import Iterator
from pathlib import Path

from . import apogee, rocketmq_server
from .install import SOURCES, _copy_jars, _unless_installed, java
from .meter import timed_phases
from .model import BenchmarkError, Plan, Row
from .process import Child, start
from .rocketmq_server import call

SDK_VERSION = "5.2.0"
COUNTS = {"lone": 10_000, "many": 60_000, "drain": 60_000, "drain-fifo": 10_000}
QUEUES = 8


def install_sdk(cache: Path) -> Path:
    home = cache / f"rocketmq-client-java-{SDK_VERSION}"
    with _unless_installed(home) as missing:
        if missing:
            _copy_jars(home, "org.apache.rocketmq", "rocketmq-client-java", SDK_VERSION)
    return home


def run(sdk: Path, plan: Plan) -> Iterator[Row]:
    if plan.counts(COUNTS):
        with rocketmq_server.serve(plan.home, plan.data, proxy=True) as server:
            for topic in _prepare(plan, server.broker_address):
                server.wait_for_route(topic)
            yield from _load(sdk, plan, "rocketmq-grpc", server.broker, server.grpc_address)


def run_on_apogee(sdk: Path, plan: Plan) -> Iterator[Row]:
    if plan.counts(COUNTS):
        with apogee.serve(plan.home, plan.data, remoting=True) as server:
            _prepare(plan, server.remoting_address)
            yield from _load(sdk, plan, "apogee-grpc", server.child, server.address)


def _prepare(plan: Plan, broker: str) -> list[str]:
    """Makes each job's topic and group, which share a name, as mqadmin would."""
    names = [job + suffix for job in plan.counts(COUNTS) for suffix in ("", "-warm-up")]
    for name in names:
        fifo = "fifo" in name
        topic = {
            "topic": name,
            "defaultTopic": "TBW102",
            "readQueueNums": str(QUEUES),
            "writeQueueNums": str(QUEUES),
            "perm": "6",
            "topicFilterType": "SINGLE_TAG",
            "order": "false",
            "attributes": f"+message.type={'FIFO' if fifo else 'NORMAL'}",
        }
        group = {"groupName": name, "consumeMessageOrderly": fifo}
        if call(broker, 17, topic) or call(broker, 200, {}, json.dumps(group).encode()):
            raise BenchmarkError(f"the broker refused the topic or group {name}")
    return names


def _load(sdk: Path, plan: Plan, name: str, broker: Child, address: str) -> Iterator[Row]:
    jobs = [f"{job}:{count}" for job, count in plan.counts(COUNTS).items()]
    options = ("-Xms1G", "-Xmx1G", "-XX:+UseParallelGC", "-Drocketmq.log.level=WARN")
    client = java(sdk, *options, f"-Duser.home={plan.data}")
    with start([*client, SOURCES / "SdkLoad.java", address, *jobs]) as load:
        yield from timed_phases(name, broker, load)
