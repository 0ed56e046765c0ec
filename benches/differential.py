#!/usr/bin/env python3
"""Runs the Java scenarios on RocketMQ and on Apogee, and compares them. See docs/rocketmq.md."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from comparison import rocketmq_server
from comparison.model import BenchmarkError
from comparison.process import LOOPBACK, isolate_network, output_of, start

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ROOT / "tests/rocketmq/java"
DELIBERATE = ROOT / "tests/rocketmq/differences.toml"
CLIENTS = ("4.9.8", "5.1.0", "5.5.1")
DELAY_LEVELS = ("1s", "3s", "1s", "2s", "4s")
ROCKETMQ_SETTINGS = {
    "messageDelayLevel": " ".join(DELAY_LEVELS),
    "transactionTimeOut": 1000,
    "transactionCheckInterval": 1000,
    "transactionCheckMax": 1000,
    "enablePropertyFilter": "true",
    "traceTopicEnable": "true",
    "recallMessageEnable": "true",
}
APOGEE_FLAGS = (
    "--http=off",
    f"--delay-levels={','.join(DELAY_LEVELS)}",
    "--check-after=1s",
    "--check-interval=1s",
    "--max-checks=1000",
    "--segment-size=64MiB",
)

Observations = Mapping[str, str]


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee-benches"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("scenarios", nargs="*", metavar="SCENARIO", help="run only these")
    option("--client", choices=CLIENTS, default="5.1.0", help="rocketmq-client's version (5.1.0)")
    option("--grpc", action="store_true", help="run the scenarios of the gRPC SDK instead")
    option("--apogee", type=Path, metavar="BINARY", help="run this binary, and build none")
    option("--cache", type=Path, default=cache, metavar="DIR", help=f"for RocketMQ ({cache})")
    return parser.parse_args()


def build_apogee() -> Path:
    build = ["cargo", "build", "--locked", "--bin=apogee", "--message-format=json"]
    with start(build, folder=ROOT, stdin=subprocess.DEVNULL) as cargo:
        messages = map(json.loads, cargo.finish(limit_seconds=1800).splitlines())
    return next(Path(each["executable"]) for each in messages if each.get("executable"))


@contextmanager
def serve_apogee(binary: Path, data: Path) -> Iterator[tuple[str, str]]:
    """Yields the Remoting and the gRPC address."""
    listeners = [f"--grpc={LOOPBACK}:0", f"--remoting={LOOPBACK}:0"]
    with start([binary, "serve", "--data", data, *listeners, *APOGEE_FLAGS]) as broker:
        addresses = dict(word.split("=") for word in broker.read_line().split()[1:])
        yield addresses["remoting"], addresses["grpc"]


def observe(
    broker: str, addresses: tuple[str, str], build: Path, data: Path, arguments: argparse.Namespace
) -> Observations:
    """Fails if any scenario misses its own expectations."""
    print(f"running the scenarios on {broker}", file=sys.stderr)
    address, endpoints = addresses
    java = ["java", f"@{PROJECT}/java.options", f"-Duser.home={data}/{broker}-clients"]
    java += [f"-Dendpoints={endpoints}"] if arguments.grpc else []
    program = ["-cp", f"{build}/classes:{build}/jars/*", "scenarios.Main", address, broker]
    with start([*java, *program, *arguments.scenarios], stdin=subprocess.DEVNULL) as scenarios:
        lines = scenarios.finish(limit_seconds=600).splitlines()
    return {what: value for what, _, value in (line.partition(" = ") for line in lines)}


def surprises(rocketmq: Observations, apogee: Observations) -> Iterator[str]:
    """Each difference that is not listed, and each listed one that is gone."""
    listed = tomllib.loads(DELIBERATE.read_text())
    for what in sorted(rocketmq.keys() | apogee.keys()):
        found = (rocketmq.get(what), apogee.get(what))
        both = f"{what}\n  RocketMQ: {found[0]}\n  Apogee:   {found[1]}"
        if entry := listed.get(what):
            if found == (entry["rocketmq"], entry["apogee"]):
                print(f"deliberate: {both}\n  {entry['reason']}")
            else:
                yield f"not as listed in {DELIBERATE.name}: {both}"
        elif found[0] != found[1]:
            yield f"differs: {both}"


def compare(arguments: argparse.Namespace) -> bool:
    cache: Path = arguments.cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    home = rocketmq_server.install(cache, proxy=arguments.grpc)
    binary = arguments.apogee or build_apogee()
    build = ROOT / "target/rocketmq-java" / arguments.client
    version = f"-Dclient.version={arguments.client}"
    output_of(["mvn", "--batch-mode", "--quiet", "--file", PROJECT, version, "compile"])
    if arguments.grpc:
        isolate_network()
    with tempfile.TemporaryDirectory(prefix="data-differential-", dir=cache) as name:
        data = Path(name)
        with serve_apogee(binary, data / "apogee") as addresses:
            apogee = observe("apogee", addresses, build, data, arguments)
        with rocketmq_server.serve(
            home, data, small=True, proxy=arguments.grpc, settings=ROCKETMQ_SETTINGS
        ) as server:
            addresses = (server.address, server.grpc_address)
            rocketmq = observe("rocketmq", addresses, build, data, arguments)
    unexpected = list(surprises(rocketmq, apogee))
    print(*unexpected, f"{len(apogee)} observations, {len(unexpected)} unexpected", sep="\n")
    return not unexpected


def main() -> int:
    arguments = parse_arguments()
    # These unwind as Ctrl-C does, which ends the brokers and deletes their data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return 0 if compare(arguments) else 1
    except (BenchmarkError, OSError, KeyboardInterrupt) as error:
        print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
