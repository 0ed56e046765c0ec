"""The rows of one part of the benchmark, with every round, and the file that keeps them."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from .model import Row


@dataclass(frozen=True)
class Sample:
    """One figure over all rounds."""

    broker: str
    workload: str
    figure: str
    """The name of a field of `Row`."""
    median: float
    low: float
    high: float

    @property
    def merit(self) -> float:
        """The higher, the better."""
        return self.median if self.figure == "rate" else -self.median


@dataclass(frozen=True)
class Failure:
    broker: str
    workload: str
    cause: str


@dataclass(frozen=True)
class Run:
    """When and how rows were measured."""

    date: str
    machine: str
    rounds: int
    scale: float


@dataclass
class Results:
    runs: list[Run] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def brokers(self) -> list[str]:
        """Apogee's come first."""
        names = dict.fromkeys(row.broker for row in self.rows)
        return sorted(names, key=lambda name: not is_ours(name))

    @property
    def peers(self) -> list[str]:
        return [name for name in self.brokers if not is_ours(name)]

    def get(self, broker: str, workload: str, figure: str = "rate") -> Sample | None:
        rows = (row for row in self.rows if (row.broker, row.workload) == (broker, workload))
        values = [value for row in rows if (value := getattr(row, figure)) is not None]
        if not values:
            return None
        return Sample(broker, workload, figure, statistics.median(values), min(values), max(values))

    def best(self, brokers: Iterable[str], workload: str, figure: str = "rate") -> Sample | None:
        samples = filter(None, (self.get(broker, workload, figure) for broker in brokers))
        return max(samples, key=lambda sample: sample.merit, default=None)

    def amended(self, newer: Self, asked: Iterable[tuple[str, str]] = ()) -> Self:
        """With `newer` in place of what it measured, and of each broker and workload `asked`."""
        replaced = {(row.broker, row.workload) for row in newer.rows}.union(asked)
        # Apogee's delivery took its pace from that peer's.
        replaced |= {("apogee", f"delivery-{peer}") for peer, it in replaced if it == "delivery"}
        rows = [row for row in self.rows if (row.broker, row.workload) not in replaced]
        failures = [it for it in self.failures if (it.broker, it.workload) not in replaced]
        return type(self)(self.runs + newer.runs, rows + newer.rows, failures + newer.failures)

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = json.loads(file.read_text()) if file.exists() else {}
        return cls(
            [Run(**run) for run in saved.get("runs", ())],
            [Row(**row) for row in saved.get("rows", ())],
            [Failure(**failure) for failure in saved.get("failures", ())],
        )

    def to_json(self) -> str:
        """With a line for each row, and five digits for each figure."""

        def line(record: dict[str, object]) -> str:
            known = {name: value for name, value in record.items() if value is not None}
            short = {name: float(f"{it:.5g}") for name, it in known.items() if type(it) is float}
            return f"\n  {json.dumps(known | short)}"

        lists = (f'"{name}": [{",".join(map(line, it))}\n]' for name, it in asdict(self).items())
        return f"{{{', '.join(lists)}}}\n"


def is_ours(broker: str) -> bool:
    return broker.startswith("apogee")


def pace(top_rate: float) -> int:
    """Half, in whole thousands so that the same number of messages falls due each millisecond."""
    return max(1, round(top_rate / 2000)) * 1000
