"""The rows of wide.py that load a running broker. The load programs check every message."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import apogee_set, rocketmq, rocketmq_grpc
from .apogee import serve
from .model import MIB, Broker, Job, Plan, Row


@dataclass(frozen=True)
class Cell:
    case: str
    cpu_us: float
    rate: float

    @classmethod
    def of(cls, case: str, row: Row) -> "Cell":
        return cls(case, row.cpu_us or 0, row.rate or 0)


Line = tuple[str, Sequence[Cell]]
Case = tuple[str, int, str]
"""Its label, its count of messages, and its flags for `apogee bench`."""

SIZES = {"10 B": 10, "64 KiB": 64 << 10, "4 MiB": 4 * MIB}


def _sized(smallest_count: int, flags: str = "") -> list[Case]:
    counts = (smallest_count, 6_000, 100)
    return [
        (label, count, f"--size={size} {flags}")
        for (label, size), count in zip(SIZES.items(), counts, strict=True)
    ]


def _varied(flag: str, values: Sequence[int], count: int, flags: str = "") -> list[Case]:
    return [(f"{value:,}", count, f"--{flag}={value} {flags}") for value in values]


GROUPS = [(f"{it:,}", 400_000 // it, f"--groups={it}") for it in (1, 30, 1_000)]
CONNECTIONS = (1, 100, 10_000)
BACKLOGS = [("200,000", 200_000, "--size=300"), ("2,000,000", 2_000_000, "--size=300")]
KEYS = (10, 1_000, 1_000_000)
NATIVE: Sequence[tuple[str, str, Sequence[Case]]] = (
    ("SDK, batched sends, by size", "bulk", _sized(3_000_000)),
    ("SDK, drain, by size", "drain", _sized(2_000_000)),
    ("Unary gRPC, single sends, by size", "many", _sized(20_000, "--unary --in-flight=32")),
    ("Unary gRPC, drain, by size", "drain", _sized(100_000, "--unary")),
    ("SDK, batched sends, by properties", "bulk", _varied("properties", (1, 16, 128), 100_000)),
    ("SDK, single sends, by connections", "many", _varied("connections", CONNECTIONS, 50_000)),
    ("SDK, drain, by connections", "drain", _varied("connections", CONNECTIONS, 200_000)),
    ("SDK, drain, by groups", "drain", GROUPS),
    ("SDK, drain by key, by skewed keys", "drain-keyed", _varied("keys", KEYS, 200_000, "--skew")),
    ("SDK, drain by priority, by backlog", "priority", BACKLOGS),
    ("SDK, SQL filter, by backlog", "sql", BACKLOGS),
    ("SDK, transactions, by size", "transactions", _sized(50_000, "--in-flight=32")),
    ("SDK, timers, by those pending", "timers", _varied("backlog", (200_000, 2_000_000), 10_000)),
)


def loads(binary: Path, cache: Path, plan: Plan, wanted: Callable[[str], bool]) -> Iterator[Line]:
    for name, workload, cases in NATIVE:
        if wanted(name):
            yield name, [_on_one_node(binary, plan, workload, case) for case in cases]
    if wanted(name := "Three nodes, batched sends, by size"):
        with apogee_set.serve(binary, Plan(plan.data, plan.scale, nodes=3)) as (leader, followers):
            leader.child.companions = followers
            cells = [
                Cell.of(label, leader.bench("bulk", _scaled(plan, count), *flags.split())[-1])
                for label, count, flags in _sized(3_000_000)
            ]
        yield name, cells
    if wanted("Remoting"):
        jobs = {"many": "single sends", "read": "pulls"}
        yield from _java("Remoting", rocketmq.apogee_in_its_place(cache, binary), plan, jobs)
    if wanted("RocketMQ gRPC"):
        broker = rocketmq_grpc.apogee_in_its_place(cache, binary)
        yield from _java("RocketMQ gRPC", broker, plan, {"many": "single sends", "drain": "drain"})


def _scaled(plan: Plan, count: int) -> int:
    return max(1, round(count * plan.scale))


def _on_one_node(binary: Path, plan: Plan, workload: str, case: Case) -> Cell:
    label, count, flags = case
    with (
        tempfile.TemporaryDirectory(dir=plan.data) as folder,
        serve(binary, Path(folder)) as server,
    ):
        row = server.bench(workload, _scaled(plan, count), *flags.split())[-1]
    os.sync()
    return Cell.of(label, row)


def _java(door: str, broker: Broker, plan: Plan, jobs: dict[str, str]) -> Iterator[Line]:
    """RocketMQ's clients compress what is over 4 KiB, so their own cost sets the rate there."""
    sizes = (("10 B", 10, 10_000), ("2 KiB", 2 << 10, 10_000), ("24 KiB", 24 << 10, 2_000))
    with (
        tempfile.TemporaryDirectory(dir=plan.data) as folder,
        broker.session(Plan(Path(folder), plan.scale)) as measure,
    ):
        list(measure(Job("many", plan.scaled(20_000), "warm-up")))
        for workload, words in jobs.items():
            cells = []
            for label, size, count in sizes:
                job = Job(workload, plan.scaled(count), f"{workload}-{size}", body_bytes=size)
                cells.append(Cell.of(label, list(measure(job))[-1]))
            yield f"{door}, {words}, by size", cells
