"""Kafka, with each process both broker and controller, loaded by KafkaLoad.java."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from . import install, jvm
from .meter import idle_row
from .model import Broker, Measure, Plan
from .process import LOOPBACK, free_ports, output_of, start

COUNTS = {
    "empty": 0,
    "lone": 2_000,
    "many": 120_000,
    "bulk": 400_000,
    "small": 2_000_000,
    "async": 600_000,
    "read": 1_200_000,
    "drain": 400_000,
    "delivery": 0,
}
# The compiler goes by calls, and lone makes the fewest.
WARM_UP = {name: count // 2 for name, count in COUNTS.items() if count}
WARM_UP |= {"lone": 15_000, "delivery": 50_000}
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


def broker(cache: Path, nodes: int) -> Broker:
    session = partial(_session, install.kafka(cache))
    if nodes == 1:
        return Broker("kafka", session, COUNTS, WARM_UP)
    # Three JVMs on one machine are several times slower at these.
    counts = COUNTS | {"lone": 1_000, "many": 40_000, "bulk": 200_000}
    return Broker("kafka", session, counts, WARM_UP | {"lone": 4_000, "many": 60_000})


@contextmanager
def _session(home: Path, plan: Plan) -> Iterator[Measure]:
    ports = free_ports(2 * plan.nodes)
    ports, controllers = ports[: plan.nodes], ports[plan.nodes :]
    files = [_format(home, plan, node, port, controllers) for node, port in enumerate(ports)]

    began = time.perf_counter()
    with ExitStack() as running:
        command = [*jvm.java(home, *BROKER_OPTIONS), "kafka.Kafka"]
        servers = [running.enter_context(start([*command, file], stdout=None)) for file in files]
        for server, port in zip(servers, ports, strict=True):
            server.wait_for_port(port)
        server, *server.companions = servers
        idle = idle_row("kafka", server, time.perf_counter() - began)
        for each in servers:
            each.require_loopback()
        addresses = ",".join(f"{LOOPBACK}:{port}" for port in ports)
        with jvm.load("KafkaLoad", home, plan, "kafka", server, addresses) as measure:
            yield lambda job: [idle] if job.workload == "empty" else measure(job)


def _format(home: Path, plan: Plan, node: int, port: int, controller_ports: list[int]) -> Path:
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
    storage = [*jvm.java(home), "kafka.tools.StorageTool"]
    output_of([*storage, "format", "--cluster-id", "YXBvZ2VlLWJlbmNobWFyaw", "--config", settings])
    return settings
