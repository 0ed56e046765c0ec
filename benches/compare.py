#!/usr/bin/env python3
"""Runs the same workloads on Apogee, NATS, RabbitMQ and Kafka. See docs/benchmarks.md."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from comparison import apogee, install, kafka, nats, rabbitmq, report
from comparison.model import BenchmarkError, Plan, Row

BROKERS: dict[str, Callable[[Plan], Iterator[Row]]] = {
    "apogee": apogee.run,
    "nats": nats.run,
    "rabbitmq": rabbitmq.run,
    "kafka": kafka.run,
}


def some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"no {name!r}; choose from {', '.join(known)}")
        return [name for name in known if name in names]

    return parse


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee-benches"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    for flag, known in (("--brokers", list(BROKERS)), ("--workloads", apogee.WORKLOADS)):
        option(flag, type=some_of(known), default=known, metavar="A,B", help=", ".join(known))
    option("--repeat", type=int, default=1, metavar="N", help="run N rounds and print medians")
    option("--scale", type=float, default=1, help="multiply message counts; 0.02 is a smoke test")
    option("--apogee", type=Path, metavar="BINARY", help="measure this binary, and build none")
    option("--cache", type=Path, default=cache, metavar="DIR", help=f"for the peers ({cache})")
    option("--data", type=Path, metavar="DIR", help="on the disk to measure (the cache folder)")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON, with every round")
    formats.add_argument("--markdown", action="store_true", help="print Markdown tables")
    arguments = parser.parse_args()
    if arguments.repeat < 1 or not arguments.scale > 0:
        parser.error("--repeat and --scale must be above 0")
    return arguments


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    cache: Path = arguments.cache.resolve()
    data: Path = (arguments.data or cache).resolve()
    cache.mkdir(parents=True, exist_ok=True)
    data.mkdir(parents=True, exist_ok=True)
    # Installing comes first, so that no compiler runs between two measurements.
    homes = {
        name: arguments.apogee.resolve()
        if name == "apogee" and arguments.apogee
        else install.INSTALLERS[name](cache)
        for name in arguments.brokers
    }
    for _ in range(arguments.repeat):
        for name, home in homes.items():
            with tempfile.TemporaryDirectory(prefix=f"data-{name}-", dir=data) as folder:
                plan = Plan(home, Path(folder), arguments.workloads, arguments.scale)
                for row in BROKERS[name](plan):
                    print(report.progress(row), file=sys.stderr)
                    yield row
            # One broker's deleted files must not be the next one's disk traffic.
            os.sync()


def main() -> int:
    arguments = parse_arguments()
    # These unwind as Ctrl-C does, which ends the brokers and deletes their data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    rows: list[Row] = []
    failure = None
    try:
        # This keeps the rows that were measured before a failure.
        rows.extend(measure(arguments))
    except (BenchmarkError, OSError) as error:
        failure = str(error)
    except KeyboardInterrupt:
        failure = "interrupted"
    if arguments.json:
        print(report.as_json(rows, failure))
    elif rows:
        print(report.as_tables(rows, markdown=arguments.markdown))
    if failure:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
