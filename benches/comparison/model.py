"""What a broker is asked to run, and what comes back."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
SENDS = ("lone", "many", "bulk", "small", "async")
SHARED = ("empty", *SENDS, "read", "drain", "delivery")
"""The workloads in which brokers are compared."""


class BenchmarkError(Exception):
    """The run cannot go on, or its figures cannot be trusted."""


@dataclass(frozen=True)
class Plan:
    """One broker's turn."""

    data: Path
    """An empty folder, deleted afterwards."""
    scale: float
    nodes: int = 1
    """With more than one, every message is on all of them."""

    def scaled(self, count: int) -> int:
        """Whole thousands, so that batches and bulk acks come out even."""
        return max(1, round(count * self.scale / 1000)) * 1000


@dataclass(frozen=True)
class Job:
    """One workload, once."""

    workload: str
    count: int
    name: str
    """Unique within the turn, for a topic or a group."""
    rate: int = 0
    """The messages that fall due each second, in `delivery`."""
    body_bytes: int | None = None
    """In place of the workload's own size."""

    @property
    def size_bytes(self) -> int:
        return self.body_bytes or body_bytes(self.workload)


@dataclass(frozen=True)
class Row:
    """One broker's figures on one workload. None means not measured."""

    broker: str
    workload: str
    rate: float | None = None
    median_us: float | None = None
    p99_us: float | None = None
    cpu_us: float | None = None
    client_percent: float | None = None
    heap_mib: float | None = None
    resident_mib: float | None = None
    device_ratio: float | None = None
    disk_read_mib: float | None = None
    ready_ms: float | None = None
    handler_ms: float | None = None


Measure = Callable[[Job], Iterable[Row]]


@dataclass(frozen=True)
class Broker:
    """An installed broker, and the client that loads it."""

    name: str
    session: Callable[[Plan], AbstractContextManager[Measure]]
    """Starts whatever is kept running from one job to the next."""
    counts: Mapping[str, int]
    """The workloads that it has, with the messages of each at a scale of 1, or 0 if that is moot."""
    warm_up: Mapping[str, int] = field(default_factory=dict)
    """The same for the jobs that a session begins with, whose figures are dropped."""


def body_bytes(workload: str) -> int:
    return 100 if workload == "small" else 1024


def expect_count(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise BenchmarkError(f"{what}: expected {expected:,} messages, found {found:,}")
