#!/usr/bin/env python3
"""Times each feature through each interface, as one input goes from small to large.

It prints a Markdown table of what one message or call costs the broker in CPU time. A cost that
grows faster than its job shows as a row that rises from left to right.
"""

import argparse
import os
import resource
import sys
import tempfile
from itertools import chain
from pathlib import Path

from comparison import install, page
from comparison.model import BenchmarkError, Plan
from comparison.tables import table
from comparison.wide_loads import Line, loads
from comparison.wide_stores import stores
from comparison.words import number, quantity

HEADER = ("CPU for each message or call, and the rate", "Smallest", "Between", "Largest")


def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee-benches"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("only", nargs="*", metavar="WORD", help="only the rows whose names have one of these")
    option("--apogee", type=Path, metavar="FILE", help="the binary (built from this checkout)")
    option("--data", type=Path, default=cache, metavar="DIR", help="on the disk to measure")
    option("--scale", type=float, default=1, help="multiplies every count of messages (1)")
    option("--publish", action="store_true", help="put the table in docs/benchmarks.md")
    flags = parser.parse_args()
    if flags.publish and (flags.only or flags.scale != 1):
        parser.error("only a whole run is published; leave out the words and --scale")

    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))
    binary = (flags.apogee or install.apogee()).resolve()
    flags.data.mkdir(parents=True, exist_ok=True)

    def is_wanted(name: str) -> bool:
        return not flags.only or any(word.lower() in name.lower() for word in flags.only)

    with tempfile.TemporaryDirectory(prefix="data-", dir=flags.data) as folder:
        plan = Plan(Path(folder), flags.scale)
        lines = chain(loads(binary, cache, plan, is_wanted), stores(binary, plan, is_wanted))
        text = table(HEADER, [cells_of(line) for line in lines])
    print(text)
    if flags.publish:
        page.rewrite("wide", text)


def cells_of(line: Line) -> list[str]:
    name, cells = line
    texts = [f"{it.case}: **{quantity('cpu_us', it.cpu_us)}**, {number(it.rate)}/s" for it in cells]
    print(name, *texts, sep="  ", file=sys.stderr)
    return [name, texts[0], "".join(texts[1:-1]), texts[-1]]


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
