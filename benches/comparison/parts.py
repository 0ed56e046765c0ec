"""The parts of the benchmark. Each is a run of its own, and no ratio spans two."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from . import apogee_node, apogee_set, targets
from .model import SHARED
from .results import Results


@dataclass(frozen=True)
class Part:
    brokers: Sequence[str]
    """In the order of their turns. Apogee's `delivery` takes its pace from the peers before it."""
    workloads: Sequence[str]
    targets: Callable[[Results], Iterator[targets.Target]]
    rounds: int = 1
    nodes: int = 1


PARTS = {
    "headline": Part(
        ("rocketmq", "rabbitmq", "nats", "kafka", "apogee"),
        ("floor", *SHARED, "queues", "cold"),
        targets.headline,
        rounds=3,
    ),
    "clients": Part(
        ("rocketmq", "apogee-remoting", "rocketmq-grpc", "apogee-grpc"),
        ("lone", "many", "bulk", "read", "wake", "drain", "drain-fifo"),
        targets.clients,
    ),
    "features": Part(
        ("apogee",), ("empty", "many", "bulk", "drain", *apogee_node.FEATURES), targets.features
    ),
    "nodes": Part(
        ("rabbitmq", "nats", "kafka", "apogee"), tuple(apogee_set.COUNTS), targets.nodes, nodes=3
    ),
}
