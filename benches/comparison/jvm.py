"""The load programs that are written in Java. Each stays warm for a session; see Job.java."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .install import SOURCES
from .meter import timed_phases
from .model import Job, Measure, Plan, Row
from .process import Child, output_of, start


def java(home: Path, *options: str, classes: Path | None = None) -> list[str]:
    """The start of a command that runs a class with the jars of `home`, and with JMX off."""
    path = f"{home}/jars/*" + (f":{classes}" if classes else "")
    return ["java", "-Djava.net.preferIPv4Stack=true", *options, "-cp", path]


@contextmanager
def load(
    program: str, home: Path, plan: Plan, broker: str, server: Child, address: str
) -> Iterator[Measure]:
    classes, sources = plan.data / "classes", (SOURCES / f"{it}.java" for it in ("Job", program))
    output_of(["javac", "-proc:none", "-cp", f"{home}/jars/*", "-d", classes, *sources])
    options = ["-Xms1G", "-Xmx1G", "-XX:+UseParallelGC"]
    options += [f"-Duser.home={plan.data}", "-Drocketmq.log.level=WARN"]
    with start([*java(home, *options, classes=classes), program, address]) as child:

        def measure(job: Job) -> Iterator[Row]:
            child.tell(f"{job.workload} {job.name} {job.count} {job.size_bytes} {job.rate}")
            return timed_phases(broker, server, child)

        yield measure
