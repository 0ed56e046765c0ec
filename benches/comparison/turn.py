"""One broker's turn: all its rounds in one session.

A job that fails or hangs costs the rest of its own workload. The other jobs get a new session.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from .model import MIB, SENDS, BenchmarkError, Broker, Job, Measure, Plan, Row
from .results import Failure, Results, is_ours, pace
from .words import quantity

JOB_LIMIT_SECONDS = 90
DELIVERY_SECONDS = 2


@dataclass
class Turn:
    broker: Broker
    plan: Plan
    workloads: Sequence[str]
    rounds: int
    results: Results
    """Of the brokers before this one. Its own are added."""
    saved: Results
    """Those that this run amends, if any."""
    _serials: Iterator[int] = field(default_factory=count)
    _current: str | None = None
    """The workload that a failure would be charged to."""

    def take(self) -> None:
        offered = [name for name in self.workloads if name in self.broker.counts]
        # A peer's idle figures are from its one start, and the pace of delivery is from bulk's.
        repeated = [name for name in offered if name not in ("empty", "delivery")]
        pending = ["empty"] * ("empty" in offered) + repeated * self.rounds
        pending += ["delivery"] * ("delivery" in offered) * self.rounds
        while pending:
            self._current = None
            try:
                self._session(pending)
            except Exception as error:  # noqa: BLE001
                lost = [self._current] if self._current else list(dict.fromkeys(pending))
                fail(self.results, self.broker.name, lost, error)
                pending = [name for name in pending if name not in lost]
            # One broker's deleted files must not be the next one's disk traffic.
            os.sync()

    def _session(self, pending: list[str]) -> None:
        """Takes each workload off `pending` as it is measured."""
        with (
            tempfile.TemporaryDirectory(prefix="data-", dir=self.plan.data) as folder,
            self._limited(),
            self.broker.session(replace(self.plan, data=Path(folder))) as measure,
        ):
            for workload, messages in self.broker.warm_up.items():
                if workload in pending:
                    # Only delivery has a rate, and its warm-up takes a second.
                    self._run(measure, workload, messages, rate=messages)
            while pending:
                for row in self._measure(measure, pending[0]):
                    self.results.rows.append(row)
                    _announce(row)
                del pending[0]

    def _measure(self, measure: Measure, workload: str) -> Iterator[Row]:
        name = self.broker.name
        if workload != "delivery":
            yield from self._run(measure, workload, self.broker.counts[workload])
            return
        # A peer runs at half its own top rate, and Apogee at the pace of each such peer.
        known = self.saved.amended(self.results)
        paced = [peer for peer in known.peers if known.get(peer, workload)]
        for peer in paced if is_ours(name) else [name]:
            if top := known.get(peer, "bulk"):
                rate = pace(top.median)
                rows = self._run(measure, workload, rate * DELIVERY_SECONDS, rate)
                own = f"{workload}-{peer}" if is_ours(name) else workload
                yield from (replace(row, workload=own) for row in rows)

    def _run(self, measure: Measure, workload: str, messages: int, rate: int = 0) -> list[Row]:
        self._current = workload
        self._restart_limit()
        job = Job(workload, self.plan.scaled(messages), f"{workload}-{next(self._serials)}", rate)
        # Apogee's synced writes pass the page cache by.
        cached = workload == "async" or not is_ours(self.broker.name)
        if cached and workload in (*SENDS, "delivery"):
            _touch_page_cache(self.plan.data, job.count * job.size_bytes * self.plan.nodes)
        rows = list(measure(job))
        os.sync()
        return rows

    @contextmanager
    def _limited(self) -> Iterator[None]:
        def expire(*_: object) -> None:
            raise BenchmarkError("ran out of time; is the machine busy with something else?")

        signal.signal(signal.SIGALRM, expire)
        self._restart_limit()
        try:
            yield
        finally:
            signal.alarm(0)

    def _restart_limit(self) -> None:
        signal.alarm(round(JOB_LIMIT_SECONDS * max(1, self.plan.scale)))


def fail(results: Results, broker: str, workloads: Sequence[str], error: Exception) -> None:
    words = str(error) if isinstance(error, BenchmarkError | OSError) else repr(error)
    print(f"FAILED {broker} {', '.join(workloads)}: {words}", file=sys.stderr)
    results.failures += [Failure(broker, name, words.splitlines()[0]) for name in workloads]


def _touch_page_cache(folder: Path, size_bytes: int) -> None:
    """Leaves free memory that was just in use.

    A virtual machine may return free memory to its host within seconds. Writing to the page cache
    is then ten times slower, which a broker that has run for a while would not see.
    """
    block = bytes(MIB)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(block for _ in range(size_bytes // MIB))


def _announce(row: Row) -> None:
    names = ("rate", "median_us", "p99_us", "ready_ms")
    figures = (quantity(name, value) for name in names if (value := getattr(row, name)))
    print(
        f"{time.strftime('%X')} {row.broker} {row.workload}:", *figures, sep="  ", file=sys.stderr
    )
