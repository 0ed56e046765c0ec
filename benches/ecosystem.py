#!/usr/bin/env python3
"""Runs mqadmin, the Go client, the Spring Boot starter and canal on Apogee. See docs/rocketmq.md."""

import argparse
import getpass
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison.install import run_tool, unless_installed
from comparison.model import BenchmarkError
from comparison.process import LOOPBACK, free_ports, output_of, start
from differential import APOGEE_FLAGS, PROJECT, ROOT, build_apogee

SOURCES = ROOT / "tests/rocketmq/ecosystem"
# canal 1.1.7 needs statements that MySQL 8.4 has dropped.
MYSQL = "8.0.33"


class Broker:
    """Apogee on ports and data that last through a restart."""

    def __init__(self, binary: Path, data: Path) -> None:
        grpc, remoting = (f"{LOOPBACK}:{port}" for port in free_ports(2))
        listeners = (f"--grpc={grpc}", f"--remoting={remoting}")
        self._command = [str(binary), "serve", f"--data={data}", *listeners, *APOGEE_FLAGS]
        self._running = ExitStack()
        self.environment = {"APOGEE": str(binary), "APOGEE_SERVER": grpc, "NAMESRV_ADDR": remoting}

    def start(self) -> None:
        child = self._running.enter_context(start(self._command))
        child.read_line()
        child.require_loopback()

    def kill(self) -> None:
        """With SIGKILL."""
        self._running.close()


@dataclass(frozen=True)
class Run:
    broker: Broker
    cache: Path
    data: Path
    """Deleted when the run ends."""


def java(run: Run, name: str, environment: Mapping[str, str] | None = None) -> None:
    """Builds and runs a program, which checks itself and may ask for a kill or a start."""
    output = run.cache / "ecosystem"
    maven = ["mvn", "--batch-mode", "--quiet", f"--file={SOURCES}/{name}.xml"]
    run_tool([*maven, f"-Doutput={output}", "compile"], SOURCES)
    options = [f"@{PROJECT}/java.options", f"-Duser.home={run.data}"]
    classes = f"{output}/{name}/classes:{(output / name / 'classpath').read_text()}"
    variables = {**run.broker.environment, "ROCKETMQ_HOME": str(run.data), **(environment or {})}
    requests = {"? kill\n": run.broker.kill, "? start\n": run.broker.start}
    command = ["java", *options, "-cp", classes, f"{name}.Main"]
    with start(command, environment=variables, folder=run.data) as program:
        while line := program.read_line():
            program.require_loopback()
            print(line, end="", flush=True)
            if line in requests:
                requests[line]()
                program.tell("")


def go(run: Run) -> None:
    variables = {**run.broker.environment, "rocketmq.client.localOffsetStoreDir": str(run.data)}
    command = ["go", "test", "-v", "-count=1", "-parallel=32", "-timeout=4m"]
    with start(command, environment=variables, folder=SOURCES / "go") as tests:
        lines = tests.finish(limit_seconds=900).splitlines()
    print(*(line for line in lines if line.startswith("--- ")), sep="\n")


def canal(run: Run) -> None:
    with mysql(run) as port:
        java(run, "canal", {"MYSQL_PORT": str(port)})


@contextmanager
def mysql(run: Run) -> Iterator[int]:
    """An empty database `shop`, and a user `canal` who may do anything. Yields the port."""
    home = run.cache / f"mysql-{MYSQL}"
    with unless_installed(home) as missing:
        if missing:
            create = ["micromamba", "create", "--yes", f"--prefix={home}/server"]
            channel = ["--override-channels", "--channel=conda-forge"]
            run_tool([*create, *channel, f"mysql-server={MYSQL}"], home)
    server = [
        f"{home}/server/bin/mysqld",
        "--no-defaults",
        f"--user={getpass.getuser()}",
        f"--datadir={run.data}/mysql",
        "--performance-schema=OFF",
        "--innodb-flush-log-at-trx-commit=0",
        "--sync-binlog=0",
    ]
    output_of([*server, "--initialize-insecure"])
    setup = run.data / "setup.sql"
    setup.write_text(
        "CREATE DATABASE shop;\n"
        "CREATE USER canal IDENTIFIED WITH mysql_native_password BY 'canal';\n"
        "GRANT ALL ON *.* TO canal;\n"
    )
    (port,) = free_ports(1)
    listeners = [f"--bind-address={LOOPBACK}", f"--port={port}", "--socket=socket", "--mysqlx=OFF"]
    command = [*server, *listeners, "--skip-name-resolve", f"--init-file={setup}"]
    with start(command, stdin=subprocess.DEVNULL, stdout=None) as database:
        database.wait_for_port(port)
        database.require_loopback()
        yield port


PROGRAMS: dict[str, Callable[[Run], None]] = {
    "mqadmin": lambda run: java(run, "mqadmin"),
    "go": go,
    "spring": lambda run: java(run, "spring"),
    "canal": canal,
}


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apogee-benches"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("programs", nargs="+", choices=PROGRAMS, help="each runs on a new broker")
    option("--apogee", type=Path, metavar="BINARY", help="run this binary, and build none")
    option("--cache", type=Path, default=cache, metavar="DIR", help=f"for installs ({cache})")
    return parser.parse_args()


def check(name: str, binary: Path, cache: Path) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f"data-{name}-", dir=cache) as folder:
        broker = Broker(binary, Path(folder) / "apogee")
        try:
            broker.start()
            PROGRAMS[name](Run(broker, cache, Path(folder)))
        finally:
            broker.kill()
    print(f"{name} passed in {time.monotonic() - began:.0f} s", flush=True)


def main() -> int:
    arguments = parse_arguments()
    # These unwind as Ctrl-C does, which ends the servers and deletes their data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        arguments.cache.mkdir(parents=True, exist_ok=True)
        binary = (arguments.apogee or build_apogee()).resolve()
        for name in arguments.programs:
            check(name, binary, arguments.cache.resolve())
    except (BenchmarkError, OSError, KeyboardInterrupt) as error:
        print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
