"""Prints rows and targets as text, Markdown or JSON."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, fields

from .model import Row
from .targets import Outcome, outcomes

COLUMNS = {
    "rate": "Messages/s",
    "median_us": "Median µs",
    "p99_us": "p99 µs",
    "cpu_us": "CPU µs/message",
    "client_percent": "Client CPU %",
    "heap_mib": "Heap MiB",
    "resident_mib": "Resident MiB",
    "device_ratio": "Device B/B",
    "disk_read_mib": "Disk read MiB",
    "ready_ms": "Ready ms",
}
NOTES = """\
Apogee's synced writes bypass the page cache, and it caches a backlog on the second pass over it.
So read-first, read-second, its drains and consume come from the disk, and read from the cache.
Only Apogee syncs the acks of a drain. The latency of timers is their lateness."""


def progress(row: Row) -> str:
    figure = f"{_number(row.rate)}/s" if row.rate else f"ready in {_number(row.ready_ms)} ms"
    return f"{row.broker} {row.workload}: {figure}"


def as_json(rounds: Sequence[Row], failure: str | None, nodes: int) -> str:
    rows = _medians(rounds)
    document = {
        "rows": [asdict(row) for row in rows],
        "targets": [asdict(each) | {"met": each.met} for each in outcomes(rows, nodes)],
        "rounds": [asdict(row) for row in rounds],
        "failure": failure,
    }
    return json.dumps(document, indent=2)


def as_tables(rounds: Sequence[Row], nodes: int, *, markdown: bool) -> str:
    rows = _medians(rounds)
    figures = [
        [row.workload, row.broker, *(_number(getattr(row, name)) for name in COLUMNS)]
        for row in rows
    ]
    parts = [_table(["Workload", "Broker", *COLUMNS.values()], figures, 2, markdown=markdown)]
    if targets := [_target_cells(each) for each in outcomes(rows, nodes)]:
        parts += [
            NOTES,
            _table(["Apogee", "Measured", "Target", "Met"], targets, 1, markdown=markdown),
        ]
    return "\n\n".join(parts)


def _medians(rounds: Sequence[Row]) -> list[Row]:
    """One row for each workload and broker, grouped by workload."""
    grouped: dict[str, dict[str, list[Row]]] = {}
    for row in rounds:
        grouped.setdefault(row.workload, {}).setdefault(row.broker, []).append(row)
    figures = [field.name for field in fields(Row) if field.default is None]

    def median(rows: list[Row], name: str) -> float | None:
        values: list[float] = [getattr(row, name) for row in rows]
        return None if None in values else statistics.median(values)

    return [
        Row(broker, workload, **{name: median(rows, name) for name in figures})
        for workload, brokers in grouped.items()
        for broker, rows in brokers.items()
    ]


def _target_cells(outcome: Outcome) -> list[str]:
    target = "-"
    if outcome.at_least is not None:
        target = f"{round(outcome.at_least, 2):g}{outcome.unit} or more"
    elif outcome.under is not None:
        target = f"under {outcome.under:g}{outcome.unit}"
    met = {True: "yes", False: "NO", None: "-"}[outcome.met]
    return [outcome.what, _number(outcome.value) + outcome.unit, target, met]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = sum(abs(value) < limit for limit in (10, 100))
    return f"{value:,.{decimals}f}"


def _table(header: list[str], body: list[list[str]], text_columns: int, *, markdown: bool) -> str:
    """The first `text_columns` are set flush left, and the rest flush right."""
    if markdown:
        rule = ["---" if at < text_columns else "--:" for at in range(len(header))]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if at < text_columns else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        for cells in (header, *body)
    )
