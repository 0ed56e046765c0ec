"""RocketMQ with its proxy, and Apogee in its place, each loaded over gRPC by SdkLoad.java."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import apogee, jvm, rocketmq_server
from .install import copy_jars, unless_installed
from .model import BenchmarkError, Broker, Job, Measure, Plan, Row
from .rocketmq_server import call

SDK_VERSION = "5.2.0"
COUNTS = {"lone": 3_000, "many": 30_000, "drain": 15_000, "drain-fifo": 3_000}
WARM_UP = {"lone": 6_000, "many": 50_000, "drain": 10_000}
QUEUES = 8


def broker(cache: Path) -> Broker:
    name, home, sdk = "rocketmq-grpc", rocketmq_server.install(cache, proxy=True), _sdk(cache)

    @contextmanager
    def session(plan: Plan) -> Iterator[Measure]:
        with (
            rocketmq_server.serve(home, plan.data, proxy=True) as server,
            jvm.load("SdkLoad", sdk, plan, name, server.broker, server.grpc_address) as load,
        ):

            def measure(job: Job) -> Iterable[Row]:
                _prepare(server.broker_address, job.name)
                server.wait_for_route(job.name)
                return load(job)

            yield measure

    return Broker(name, session, COUNTS, WARM_UP)


def apogee_in_its_place(cache: Path, binary: Path) -> Broker:
    name, sdk = "apogee-grpc", _sdk(cache)

    @contextmanager
    def session(plan: Plan) -> Iterator[Measure]:
        with (
            apogee.serve(binary, plan.data, remoting=True) as server,
            jvm.load("SdkLoad", sdk, plan, name, server.child, server.address) as load,
        ):

            def measure(job: Job) -> Iterable[Row]:
                _prepare(server.remoting_address, job.name)
                return load(job)

            yield measure

    return Broker(name, session, COUNTS, WARM_UP)


def _sdk(cache: Path) -> Path:
    home = cache / f"rocketmq-client-java-{SDK_VERSION}"
    with unless_installed(home) as missing:
        if missing:
            copy_jars(home, "org.apache.rocketmq", "rocketmq-client-java", SDK_VERSION)
    return home


def _prepare(address: str, name: str) -> None:
    """Makes a job's topic and group, as mqadmin would."""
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
    if call(address, 17, topic) or call(address, 200, {}, json.dumps(group).encode()):
        raise BenchmarkError(f"the broker refused the topic or group {name}")
