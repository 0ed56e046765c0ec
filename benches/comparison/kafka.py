"""Kafka, as one process that is both broker and controller, loaded by KafkaLoad.java."""

import time
from collections.abc import Iterator

from .install import SOURCES, java
from .meter import idle_row, timed_phases
from .model import Plan, Row, body_bytes
from .process import LOOPBACK, free_ports, output_of, start

COUNTS = {
    "lone": 10_000,
    "many": 300_000,
    "bulk": 800_000,
    "small": 4_000_000,
    "async": 800_000,
    "read": 2_000_000,
    "drain": 700_000,
}
# Those of Kafka's own start script.
BROKER_OPTIONS = (
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
)


def run(plan: Plan) -> Iterator[Row]:
    counts = plan.counts(COUNTS)
    if not counts and "empty" not in plan.workloads:
        return
    port, controller_port = free_ports(2)
    settings = plan.data / "server.properties"
    settings.write_text(f"""\
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{LOOPBACK}:{controller_port}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{LOOPBACK}:{controller_port}
log.dirs={plan.data / "log"}
log.segment.delete.delay.ms=0
group.share.heartbeat.interval.ms=1000
group.share.min.heartbeat.interval.ms=1000
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
share.coordinator.state.topic.num.partitions=1
""")
    storage = [*java(plan.home), "kafka.tools.StorageTool"]
    output_of([*storage, "format", "--cluster-id", "YXBvZ2VlLWJlbmNobWFyaw", "--config", settings])

    began = time.perf_counter()
    with start([*java(plan.home, *BROKER_OPTIONS), "kafka.Kafka", settings], stdout=None) as server:
        server.wait_for_port(port)
        if "empty" in plan.workloads:
            yield idle_row("kafka", server, time.perf_counter() - began)
        server.require_loopback()
        jobs = [f"{name}:{count}:{body_bytes(name)}" for name, count in counts.items()]
        client = java(plan.home, "-Xms1G", "-Xmx1G", "-XX:+UseParallelGC")
        with start([*client, SOURCES / "KafkaLoad.java", f"{LOOPBACK}:{port}", *jobs]) as load:
            yield from timed_phases("kafka", server, load)
