"""Kafka, with each process both broker and controller, loaded by KafkaLoad.java."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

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
    ports = free_ports(2 * plan.nodes)
    ports, controller_ports = ports[: plan.nodes], ports[plan.nodes :]
    files = [_format(plan, node, port, controller_ports) for node, port in enumerate(ports)]

    began = time.perf_counter()
    with ExitStack() as running:
        command = [*java(plan.home, *BROKER_OPTIONS), "kafka.Kafka"]
        servers = [running.enter_context(start([*command, file], stdout=None)) for file in files]
        for server, port in zip(servers, ports, strict=True):
            server.wait_for_port(port)
        server, *server.companions = servers
        if "empty" in plan.workloads:
            yield idle_row("kafka", server, time.perf_counter() - began)
        for each in servers:
            each.require_loopback()
        jobs = [f"{name}:{count}:{body_bytes(name)}" for name, count in counts.items()]
        client = java(plan.home, "-Xms1G", "-Xmx1G", "-XX:+UseParallelGC")
        addresses = ",".join(f"{LOOPBACK}:{port}" for port in ports)
        with start([*client, SOURCES / "KafkaLoad.java", addresses, *jobs]) as load:
            yield from timed_phases("kafka", server, load)


def _format(plan: Plan, node: int, port: int, controller_ports: list[int]) -> Path:
    """Prepares one node's folder, and returns its settings."""
    voters = ",".join(f"{nth}@{LOOPBACK}:{own}" for nth, own in enumerate(controller_ports))
    majority = plan.nodes // 2 + 1
    settings = plan.data / f"server-{node}.properties"
    settings.write_text(f"""\
process.roles=broker,controller
node.id={node}
listeners=PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{LOOPBACK}:{controller_ports[node]}
controller.listener.names=CONTROLLER
controller.quorum.voters={voters}
log.dirs={plan.data / f"log-{node}"}
log.segment.delete.delay.ms=0
min.insync.replicas={majority}
group.share.heartbeat.interval.ms=1000
group.share.min.heartbeat.interval.ms=1000
offsets.topic.replication.factor={plan.nodes}
offsets.topic.num.partitions=1
share.coordinator.state.topic.replication.factor={plan.nodes}
share.coordinator.state.topic.min.isr={majority}
share.coordinator.state.topic.num.partitions=1
""")
    storage = [*java(plan.home), "kafka.tools.StorageTool"]
    output_of([*storage, "format", "--cluster-id", "YXBvZ2VlLWJlbmNobWFyaw", "--config", settings])
    return settings
