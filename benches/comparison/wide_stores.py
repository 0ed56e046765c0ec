"""The rows of wide.py that work on a whole store, at one size and at ten times that size."""

import json
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .apogee import TOPIC, Server, serve
from .meter import cpu_seconds
from .model import Plan, expect_count
from .process import output_of, start
from .watching import OVERVIEW, Port
from .wide_loads import Cell, Line

COUNT = 100_000
# The cleaner lets a smaller gain wait.
COUNT_MIN = 30_000
# Small segments, so that their number grows with the store too.
FLAGS = ("--segment-size=16MiB",)
CALLS = 100
ROUNDS = 40
KEPT = "kept"


def stores(binary: Path, plan: Plan, wanted: Callable[[str], bool]) -> Iterator[Line]:
    if not wanted("by store"):
        return
    lines: dict[str, list[Cell]] = {}
    smaller = max(plan.scaled(COUNT), COUNT_MIN)
    for count in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory(dir=plan.data) as folder:
            _Store(binary, Path(folder), count, lines).measure()
    yield from ((f"{name}, by store", cells) for name, cells in lines.items())


class _Store:
    """Its messages have an id, a lookup key and a tag each."""

    def __init__(
        self, binary: Path, folder: Path, count: int, lines: dict[str, list[Cell]]
    ) -> None:
        self._binary, self._folder, self._count, self._lines = binary, folder, count, lines

    def measure(self) -> None:
        with serve(self._binary, self._folder, flags=FLAGS) as server:
            self._command_line(server)
        # Leaving the block was a kill -9.
        with serve(self._binary, self._folder, flags=FLAGS) as server:
            self._note("Start after a kill", cpu_seconds(server.child.pid), server.ready_seconds, 1)
            expect_count("the topic after a kill", server.info("topic")["messages"], self._count)
            self._calls(server)
            copy = str(self._folder / "backup")
            with self._timed("Backup and verify", server, self._count):
                output_of(server.command("store", "backup", copy))
                output_of([self._binary, "store", "verify", copy])
            self._clean(server)

    def _command_line(self, server: Server) -> None:
        """A second topic lies between its messages, for the cleaner to move."""
        share = self._count // ROUNDS
        files = [self._folder / f"{turn}.json" for turn in range(ROUNDS)]
        for turn, file in enumerate(files):
            file.write_text("".join(map(_line, range(turn * share, (turn + 1) * share))))
        with self._timed("Command line, import and export", server, self._count):
            output_of(server.command("topic", "add", TOPIC))
            for turn, file in enumerate(files):
                output_of(server.command("topic", "import", TOPIC, str(file)))
                if turn % 4 == 0:
                    output_of(server.command("topic", "import", KEPT, str(file)))
            with start(
                server.command("topic", "export", TOPIC), stdout=subprocess.DEVNULL
            ) as child:
                child.finish()

    def _calls(self, server: Server) -> None:
        numbers = [place * 7919 * 1009 % self._count for place in range(CALLS)]
        find = server.command("message", "find", TOPIC, "--json")
        (middle,) = json.loads(output_of([*find, f"--id=order-{self._count // 2}"]))
        with closing(Port(server.http)) as port:
            with self._timed("Console, lookup by id and by key", server, 2 * CALLS):
                for number in numbers:
                    port.call({"Admin/FindMessages": {"id": f"order-{number}"}})
                    port.call({"Admin/FindMessages": {"key": f"customer-{number // 3}"}})
            with self._timed("Console, seek by time and overview", server, CALLS):
                for place in range(CALLS):
                    to = {"timeMs": middle["stored_at_ms"] - place}
                    port.call(
                        {"Admin/Seek": {"topic": TOPIC, "group": TOPIC, "to": to}, **OVERVIEW}
                    )

    def _clean(self, server: Server) -> None:
        def log_bytes() -> int:
            """Without the last segment, which is allocated whole."""
            total = 0
            for file in sorted((self._folder / "data").glob("*.log"))[:-1]:
                with suppress(FileNotFoundError):
                    total += file.stat().st_size
            return total

        goal = log_bytes() * 0.3
        with self._timed("Cleaning", server, self._count):
            output_of(server.command("topic", "purge", TOPIC, "--force"))
            server.child.wait_until("clean", lambda: log_bytes() <= goal)

    @contextmanager
    def _timed(self, name: str, server: Server, units: int) -> Iterator[None]:
        """The CPU time of the commands that it runs is counted with the broker's."""
        began, before = time.perf_counter(), _busy_seconds(server)
        yield
        self._note(name, _busy_seconds(server) - before, time.perf_counter() - began, units)

    def _note(self, name: str, busy_seconds: float, seconds: float, units: int) -> None:
        cell = Cell(f"{self._count:,}", busy_seconds * 1e6 / units, units / seconds)
        self._lines.setdefault(name, []).append(cell)


def _line(number: int) -> str:
    return (
        f'{{"id":"order-{number}","keys":["customer-{number // 3}"],"tag":"kind-{number % 50}",'
        f'"body":"{number:0300}"}}\n'
    )


def _busy_seconds(server: Server) -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return cpu_seconds(server.child.pid) + usage.ru_utime + usage.ru_stime
