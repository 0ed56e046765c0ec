#!/usr/bin/env python3
"""Runs the same workloads on Apogee and its peers. See docs/benchmarks.md."""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from comparison import (
    apogee_node,
    apogee_set,
    install,
    kafka,
    nats,
    outside,
    page,
    rabbitmq,
    rocketmq,
    rocketmq_grpc,
    tables,
)
from comparison.model import BenchmarkError, Broker, Plan
from comparison.parts import PARTS, Part
from comparison.process import isolate_network, output_of
from comparison.results import Results, Run
from comparison.turn import Turn, fail

# A part with a program of its own, and no peers.
WIDE = "wide"
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


@dataclass
class Options:
    parts: list[str]
    brokers: list[str] | None
    workloads: list[str] | None
    also: list[tuple[str, str]]
    rounds: int | None
    scale: float
    apogee: Path | None
    cache: Path
    data: Path | None
    publish: bool
    redraw: bool
    json: bool


@dataclass
class Errand:
    """What is asked of one part."""

    name: str
    part: Part
    workloads: list[str]
    names: list[str]
    brokers: list[Broker]
    """Those of `names` that could be installed."""
    results: Results


def parse_options() -> Options:
    def names(text: str) -> list[str]:
        return text.split(",")

    def named_command(text: str) -> tuple[str, str]:
        if not (found := re.fullmatch(r"(?!apogee)([a-z0-9-]+)=(.+)", text)):
            raise argparse.ArgumentTypeError("give NAME=COMMAND, with a peer's name in lower case")
        return found[1], found[2]

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee-benches"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("parts", nargs="*", metavar="PART", help=f"{', '.join([*PARTS, WIDE])}; all by default")
    option("--brokers", type=names, metavar="A,B", help="run only these")
    option("--workloads", type=names, metavar="A,B", help="run only these")
    also = "add to the headline a broker that COMMAND starts and loads; see comparison/outside.py"
    option(
        "--also", type=named_command, action="append", default=[], metavar="NAME=COMMAND", help=also
    )
    option(
        "--rounds", type=int, metavar="N", help="3 for the headline and 1 for the rest by default"
    )
    option("--scale", type=float, default=1, help="multiply message counts; 0.02 is a smoke test")
    option("--apogee", type=Path, metavar="BINARY", help="measure this binary, and build none")
    option("--cache", type=Path, default=home, metavar="DIR", help=f"for the peers ({home})")
    option("--data", type=Path, metavar="DIR", help="on the disk to measure (the cache folder)")
    option(
        "--publish", action="store_true", help="save the figures, and rewrite the docs with them"
    )
    option("--redraw", action="store_true", help="only rewrite the docs, from the saved figures")
    option("--json", action="store_true", help="print each part as JSON, with every round")
    options = Options(**vars(parser.parse_args()))

    def check(given: Iterable[str] | None, known: Iterable[str]) -> None:
        known = dict.fromkeys(known)
        for name in set(given or ()).difference(known):
            parser.error(f"no {name!r}; choose from {', '.join(known)}")

    check(options.parts, [*PARTS, WIDE])
    is_narrowed = options.brokers or options.workloads or options.json
    options.parts = options.parts or [*PARTS, *([] if is_narrowed else [WIDE])]
    parts = [PARTS[name] for name in options.parts if name != WIDE]
    check(options.brokers, [*(name for it in parts for name in it.brokers), *dict(options.also)])
    check(options.workloads, (name for part in parts for name in part.workloads))
    if options.rounds is not None and options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    return options


def prepare(name: str, options: Options, binary: Callable[[], Path]) -> Errand:
    """Installs what a part needs."""
    part, home = PARTS[name], options.cache.resolve()
    makers: dict[str, Callable[[], Broker]] = {
        "apogee": lambda: (apogee_node if part.nodes == 1 else apogee_set).broker(binary()),
        "nats": lambda: nats.broker(home, part.nodes),
        "rabbitmq": lambda: rabbitmq.broker(home),
        "kafka": lambda: kafka.broker(home, part.nodes),
        "rocketmq": lambda: rocketmq.broker(home),
        "rocketmq-grpc": lambda: rocketmq_grpc.broker(home),
        "apogee-remoting": lambda: rocketmq.apogee_in_its_place(home, binary()),
        "apogee-grpc": lambda: rocketmq_grpc.apogee_in_its_place(home, binary()),
    }
    also = dict(options.also) if name == "headline" else {}
    names = [*part.brokers[:-1], *also, part.brokers[-1]]
    names = [it for it in names if it in (options.brokers or names)]
    workloads = [it for it in part.workloads if it in (options.workloads or part.workloads)]
    errand = Errand(name, part, workloads, names, [], Results())
    for broker in names if workloads else ():
        try:
            made = outside.broker(broker, also[broker]) if broker in also else makers[broker]()
            errand.brokers.append(made)
        except (BenchmarkError, OSError) as error:
            fail(errand.results, broker, workloads, error)
    return errand


def run(errand: Errand, options: Options, data: Path) -> None:
    began, results, rounds = time.monotonic(), errand.results, options.rounds or errand.part.rounds
    results.runs.append(Run(time.strftime("%F"), machine(data), rounds, options.scale))
    plan = Plan(data, options.scale, errand.part.nodes)
    file = page.file_of(errand.name)
    amends = options.publish and (options.brokers or options.workloads)
    saved = Results.load(file) if amends else Results()
    try:
        for broker in errand.brokers:
            Turn(broker, plan, errand.workloads, rounds, results, saved).take()
    finally:
        met = [target for target in errand.part.targets(results) if target.value is not None]
        text = f"{tables.of_rows(results)}\n\n{tables.of_targets(met)}\n"
        print(results.to_json() if options.json else text, flush=True)
    print(f"{errand.name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if options.publish:
        asked = product(errand.names, errand.workloads)
        file.write_text(saved.amended(results, asked).to_json())
        page.redraw()


def wide_command(options: Options, binary: Path, data: Path) -> list[str]:
    flags = [f"--apogee={binary}", f"--data={data}", f"--scale={options.scale}"]
    flags += ["--publish"] if options.publish else []
    return [sys.executable, str(Path(__file__).with_name("wide.py")), *flags]


def level_network() -> None:
    """Gives every broker Reno, which Apogee asks for on loopback. BBR's pacing would slow peers."""
    try:
        isolate_network()
        CONGESTION_CONTROL.write_text("reno")
    except (BenchmarkError, OSError) as error:
        print(f"warning: peers keep this machine's TCP settings: {error}", file=sys.stderr)


def machine(data: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    file_system = output_of(["df", "--output=fstype", data]).split()[-1]
    kernel = ".".join(platform.release().split(".")[:2])
    tcp = CONGESTION_CONTROL.read_text().strip()
    return f"{cores} with {memory_gib:.0f} GiB, {file_system}, Linux {kernel} and TCP {tcp}"


def main() -> int:
    options = parse_options()
    # These unwind as Ctrl-C does, which ends the brokers and deletes their data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if options.redraw:
        page.redraw()
        return 0
    data = (options.data or options.cache).resolve()
    for folder in (options.cache, data):
        folder.mkdir(parents=True, exist_ok=True)
    binary = cache(lambda: options.apogee.resolve() if options.apogee else install.apogee())
    # Installing comes first, so that no compiler runs between two measurements.
    errands = [prepare(name, options, binary) for name in options.parts if name != WIDE]
    wide = wide_command(options, binary(), data) if WIDE in options.parts else None
    level_network()
    for errand in errands:
        if errand.names and errand.workloads:
            run(errand, options, data)
    wide_failed = wide is not None and subprocess.call(wide) != 0
    failures = [(errand.name, it) for errand in errands for it in errand.results.failures]
    for part, it in failures:
        print(f"FAILED in {part}: {it.broker} {it.workload}: {it.cause}", file=sys.stderr)
    return 1 if failures or wide_failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("error: interrupted")
    except (BenchmarkError, OSError) as failure:
        sys.exit(f"error: {failure}")
