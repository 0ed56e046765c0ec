"""Builds Apogee, and installs the peers once with each registry's ordinary client."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .process import Command, start

NATS = "2.15.3"
NATS_CLI = "0.5.1"
RABBITMQ = "4.2.5"
PERF_TEST = "2.22.1"
KAFKA = "4.4.0"

SOURCES = Path(__file__).resolve().parent


def apogee() -> Path:
    print("building Apogee", file=sys.stderr)
    build = "cargo build --release --locked --bin apogee --message-format json-render-diagnostics"
    messages = map(json.loads, run_tool(build.split(), SOURCES).splitlines())
    return next(Path(each["executable"]) for each in messages if each.get("executable"))


def nats(cache: Path) -> Path:
    home = cache / f"nats-{NATS}-{NATS_CLI}"
    with unless_installed(home) as missing:
        if missing:
            for package in (f"nats-server/v2@v{NATS}", f"natscli/nats@v{NATS_CLI}"):
                run_tool(["go", "install", f"github.com/nats-io/{package}"], home, GOBIN=home)
    return home


def rabbitmq(cache: Path) -> Path:
    home = cache / f"rabbitmq-{RABBITMQ}-{PERF_TEST}"
    with unless_installed(home) as missing:
        if missing:
            create = ["micromamba", "create", "--yes", "--prefix", str(home / "server")]
            channel = ["--override-channels", "--channel", "conda-forge"]
            run_tool([*create, *channel, f"rabbitmq-server={RABBITMQ}"], home)
            copy_jars(home, "com.rabbitmq", "perf-test", PERF_TEST)
    return home


def kafka(cache: Path) -> Path:
    home = cache / f"kafka-{KAFKA}"
    with unless_installed(home) as missing:
        if missing:
            copy_jars(home, "org.apache.kafka", "kafka_2.13", KAFKA)
    return home


@contextmanager
def unless_installed(home: Path) -> Iterator[bool]:
    """The mark is written last, so an interrupted install is done again."""
    mark = home / "installed"
    if not mark.exists():
        print(f"installing {home}", file=sys.stderr)
        home.mkdir(exist_ok=True)
    yield not mark.exists()
    mark.touch()


def copy_jars(home: Path, group: str, artifact: str, version: str) -> None:
    (home / "pom.xml").write_text(f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>apogee</groupId><artifactId>peer</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>
  </dependency></dependencies>
</project>
""")
    goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
    run_tool(["mvn", "--batch-mode", "--quiet", *goal], home)


def run_tool(command: Command, folder: Path, **environment: Path) -> str:
    with start(command, folder=folder, environment=environment, stdin=subprocess.DEVNULL) as child:
        return child.finish(limit_seconds=1800)
