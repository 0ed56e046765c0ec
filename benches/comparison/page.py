"""Rewrites the figures of docs/benchmarks.md and the README from the results in docs/benchmarks/.

Only the text between `<!-- NAME -->` and `<!-- /NAME -->` is touched.
"""

import re
from pathlib import Path

from . import chart, tables
from .model import BenchmarkError
from .parts import PARTS
from .results import Results, Run
from .words import title

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/benchmarks.md"
FOLDER = ROOT / "docs/benchmarks"
CHARTED = ("headline", "nodes")
HEADINGS = {"headline": "One node", "clients": "RocketMQ's clients", "nodes": "Three nodes"}


def file_of(part: str) -> Path:
    return FOLDER / f"{part}.json"


def redraw() -> None:
    saved = {part: Results.load(file_of(part)) for part in PARTS}
    for part, results in saved.items():
        blocks = [tables.of_targets(PARTS[part].targets(results))]
        if part in CHARTED:
            (FOLDER / f"{part}.svg").write_text(chart.bars(list(tables.compared(results))))
            blocks += [f"![Each broker's figure in each workload](benchmarks/{part}.svg)"]
        rewrite(part, "\n\n".join([*blocks, _provenance(part, results)]))
    headline = saved["headline"]
    rewrite("machine", f"Measured on {headline.runs[0].machine}." if headline.runs else "")
    rewrite("costs", tables.of_costs(headline))
    losses = (
        f"- {heading}. {line}"
        for part, heading in HEADINGS.items()
        for line in tables.losses(saved[part])
    )
    rewrite("losses", "\n".join(losses) or "None.")
    rewrite("headline", tables.of_best(headline), ROOT / "README.md")


def rewrite(name: str, text: str, file: Path = PAGE) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    section = f"{opening}\n\n{text}\n\n{closing}"
    page, found = re.subn(f"(?s){opening}.*?{closing}", lambda _: section, file.read_text())
    if found != 1:
        raise BenchmarkError(f"{file} needs one section from {opening} to {closing}")
    file.write_text(page)


def _provenance(part: str, results: Results) -> str:
    def describe(run: Run) -> str:
        rounds = "one round" if run.rounds == 1 else f"medians of {run.rounds} rounds"
        return f"{rounds} on {run.date}" + (f", at a scale of {run.scale:g}" * (run.scale != 1))

    runs = "; some rows are from a later run, ".join(map(describe, results.runs)) or "not run"
    failed = ", ".join(f"`{it.workload}` on {title(it.broker)}" for it in results.failures)
    warning = f" **Failed, and so left out:** {failed}." if failed else ""
    return f"[All figures](benchmarks/{part}.json): {runs}.{warning}"
