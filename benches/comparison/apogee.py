"""One process of Apogee, and its own command line as a client."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .meter import timed_phases
from .model import Row
from .process import LOOPBACK, Child, output_of, start

TOPIC = "bench"


@dataclass(frozen=True)
class Server:
    child: Child
    binary: Path
    address: str
    remoting_address: str
    ready_seconds: float
    http: str

    def command(self, *words: str) -> list[str]:
        return [str(self.binary), *words, "--server", self.address]

    def bench(self, workload: str, count: int, *options: str) -> list[Row]:
        """The command checks every message itself, and fails on a mismatch."""
        words = ["bench", workload, f"--count={count}", "--json", "--step", *options]
        with start(self.command(*words)) as load:
            return list(timed_phases("apogee", self.child, load))

    def info(self, noun: str) -> dict[str, Any]:
        return dict(json.loads(output_of(self.command(noun, "info", TOPIC, "--json"))))


@contextmanager
def serve(
    binary: Path,
    folder: Path,
    flush: str = "sync",
    *,
    remoting: bool = False,
    flags: Sequence[str] = (),
    http: bool = True,
) -> Iterator[Server]:
    options = ["--data", str(folder / "data"), "--grpc", f"{LOOPBACK}:0", "--flush", flush]
    options += ["--remoting", f"{LOOPBACK}:0" if remoting else "off"]
    options += ["--http", f"{LOOPBACK}:0" if http else "off"]
    began = time.perf_counter()
    with start([binary, "serve", *options, *flags]) as child:
        ready = child.read_line()
        ready_seconds = time.perf_counter() - began
        if not ready.startswith("ready grpc="):
            raise child.failure("did not say that it is ready", ready)
        child.require_loopback()
        addresses = dict(word.split("=") for word in ready.split()[1:])
        grpc, classic, web = (addresses.get(name, "") for name in ("grpc", "remoting", "http"))
        yield Server(child, binary, grpc, classic, ready_seconds, web)
