"""What a broker is asked to run, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
SENDS = ("lone", "many", "bulk", "small", "async")


class BenchmarkError(Exception):
    """The run cannot go on, or its figures cannot be trusted."""


@dataclass(frozen=True)
class Plan:
    """One broker's turn."""

    home: Path
    """Where the broker is installed."""
    data: Path
    """An empty folder, deleted afterwards."""
    workloads: Sequence[str]
    scale: float
    nodes: int = 1
    """With more than one, every message is on all of them."""

    def scaled(self, count: int) -> int:
        """Whole thousands, so that batches and bulk acks come out even."""
        return max(1, round(count * self.scale / 1000)) * 1000

    def counts(self, offered: Mapping[str, int]) -> dict[str, int]:
        """The message count of each workload that is both offered and wanted."""
        return {name: self.scaled(n) for name, n in offered.items() if name in self.workloads}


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


def body_bytes(workload: str) -> int:
    return 100 if workload == "small" else 1024


def expect_count(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise BenchmarkError(f"{what}: expected {expected:,} messages, found {found:,}")
