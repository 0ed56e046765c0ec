#!/usr/bin/env python3
"""Runs the same workloads on Apogee and its peers. See docs/benchmarks.md."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from comparison import (
    apogee,
    apogee_set,
    install,
    kafka,
    nats,
    rabbitmq,
    report,
    rocketmq,
    rocketmq_grpc,
    rocketmq_server,
)
from comparison.model import BenchmarkError, Plan, Row
from comparison.process import isolate_network

BROKERS = (
    "apogee",
    "nats",
    "rabbitmq",
    "kafka",
    "rocketmq",
    "apogee-remoting",
    "rocketmq-grpc",
    "apogee-grpc",
)
CLUSTERED = ("apogee", "nats", "rabbitmq", "kafka")
WORKLOADS = list(apogee.COUNTS | apogee_set.COUNTS | rocketmq.COUNTS | rocketmq_grpc.COUNTS)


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
    for flag, known in (("--brokers", BROKERS), ("--workloads", WORKLOADS)):
        option(flag, type=some_of(known), default=known, metavar="A,B", help=", ".join(known))
    option("--nodes", type=int, choices=(1, 3), default=1, help="3 compares replicated clusters")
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
    if arguments.nodes > 1:
        arguments.brokers = [name for name in arguments.brokers if name in CLUSTERED]
        arguments.workloads = [name for name in arguments.workloads if name in apogee_set.COUNTS]
    return arguments


def prepare(
    name: str, cache: Path, binary: Path | None, nodes: int
) -> tuple[Path, Callable[[Plan], Iterator[Row]]]:
    """Installs what a broker's turn needs. Returns its home, and what runs it."""
    match name:
        case "apogee":
            return binary or install.apogee(), apogee.run if nodes == 1 else apogee_set.run
        case "nats":
            return install.nats(cache), nats.run
        case "rabbitmq":
            return install.rabbitmq(cache), rabbitmq.run
        case "kafka":
            return install.kafka(cache), kafka.run
        case "rocketmq":
            return rocketmq_server.install(cache), rocketmq.run
        case "rocketmq-grpc":
            run = partial(rocketmq_grpc.run, rocketmq_grpc.install_sdk(cache))
            return rocketmq_server.install(cache, proxy=True), run
        case "apogee-grpc":
            run = partial(rocketmq_grpc.run_on_apogee, rocketmq_grpc.install_sdk(cache))
            return binary or install.apogee(), run
        case _:
            run = partial(rocketmq.run_on_apogee, binary or install.apogee())
            return rocketmq_server.install(cache), run


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    cache: Path = arguments.cache.resolve()
    data: Path = (arguments.data or cache).resolve()
    cache.mkdir(parents=True, exist_ok=True)
    data.mkdir(parents=True, exist_ok=True)
    # Installing comes first, so that no compiler runs between two measurements.
    binary = arguments.apogee and arguments.apogee.resolve()
    turns = {name: prepare(name, cache, binary, arguments.nodes) for name in arguments.brokers}
    if "rocketmq-grpc" in turns:
        isolate_network()
    for _ in range(arguments.repeat):
        for name, (home, run) in turns.items():
            with tempfile.TemporaryDirectory(prefix=f"data-{name}-", dir=data) as folder:
                plan = Plan(
                    home, Path(folder), arguments.workloads, arguments.scale, arguments.nodes
                )
                for row in run(plan):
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
        print(report.as_json(rows, failure, arguments.nodes))
    elif rows:
        print(report.as_tables(rows, arguments.nodes, markdown=arguments.markdown))
    if failure:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
