"""Apogee, loaded by `apogee bench`, `send` and `consume`. Each workload gets a new broker."""

import base64
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from .meter import Meter, idle_row, timed_phases
from .model import Plan, Row, expect_count
from .process import LOOPBACK, Child, output_of, start
from .watching import PAGES, Port, watched

COUNTS = {
    "lone": 20_000,
    "many": 600_000,
    "bulk": 3_000_000,
    "small": 15_000_000,
    "async": 2_000_000,
    "read": 2_000_000,
    "drain": 2_000_000,
    "command-line": 1_000_000,
    "empty": 0,
    "backlog": 4_000_000,
    "keyed": 100_000,
    "drain-keyed": 2_000_000,
    "priority": 2_000_000,
    "keyed-empty": 1_000_000,
    "stuck-key": 100_000,
    "tag": 2_000_000,
    "sql": 2_000_000,
    "timers": 50_000,
    "transactions": 200_000,
    "clean": 3_000_000,
    "bulk-tls": 3_000_000,
    "many-signed": 600_000,
    "bulk-signed": 3_000_000,
    "drain-signed": 2_000_000,
    "many-watched": 600_000,
    "bulk-watched": 3_000_000,
    "drain-watched": 2_000_000,
    "listing": 4_000_000,
    "backup": 20_000,
}
# What waits in the broker besides the messages that are timed.
BACKLOGS = {"stuck-key": 1_000_000, "timers": 10_000_000}
VARIANTS = {"async": ["bulk"], "keyed-empty": ["keyed", "--handler=0s"]}
TOPIC = "bench"
LISTED_TOPICS = 10_000
BACKED_UP = 1_000_000


def run(plan: Plan) -> Iterator[Row]:
    for workload, count in plan.counts(COUNTS).items():
        with tempfile.TemporaryDirectory(dir=plan.data) as name:
            if workload == "backlog":
                yield _backlog(plan.home, Path(name), count)
            elif workload == "listing":
                yield from _listing(
                    plan.home, Path(name), count, min(plan.scaled(LISTED_TOPICS), LISTED_TOPICS)
                )
            elif workload.endswith("-watched"):
                yield from _watched(plan.home, Path(name), workload, count)
            elif workload.endswith(("-tls", "-signed")):
                yield from _secured(plan.home, Path(name), workload, count)
            else:
                yield from _on_one_broker(plan, Path(name), workload, count)
        os.sync()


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


def _on_one_broker(plan: Plan, folder: Path, workload: str, count: int) -> list[Row]:
    with serve(plan.home, folder, "async" if workload == "async" else "sync") as server:
        if workload == "empty":
            return [idle_row("apogee", server.child, server.ready_seconds)]
        if workload == "command-line":
            return [_send_lines(server, folder, count), _consume(server, count)]
        if workload == "clean":
            # With less than two segments there is too little to time.
            return _clean(server, count) if count >= COUNTS[workload] else []
        if workload == "backup":
            return _backup(server, folder, count)
        if workload in VARIANTS:
            base, *options = VARIANTS[workload]
            return [replace(row, workload=workload) for row in server.bench(base, count, *options)]
        if workload in BACKLOGS:
            return server.bench(workload, count, f"--backlog={plan.scaled(BACKLOGS[workload])}")
        return server.bench(workload, count)


def _clean(server: Server, count: int) -> list[Row]:
    """Its sends are timed in slices between which it waits, so no meter runs."""
    lines = output_of(server.command("bench", "clean", f"--count={count}", "--json")).splitlines()
    return [
        Row("apogee", it["workload"], it["rate"], it["median_us"], it["p99_us"])
        for it in map(json.loads, lines)
    ]


def _backup(server: Server, folder: Path, count: int) -> list[Row]:
    """Sends without and then during a backup onto the same disk, which must outlast them."""

    def sends(suffix: str) -> list[Row]:
        rows = server.bench("lone", count) + server.bench("many", count * 30)
        return [replace(row, workload=f"backup-{row.workload}{suffix}") for row in rows]

    server.bench("fill", BACKED_UP, "--topic", TOPIC)
    baseline = sends("-baseline")
    copy = folder / "backup"
    with start(server.command("store", "backup", str(copy))) as backup:
        backup.wait_until("begin", lambda: any(copy.glob("*.part")))
        during = sends("")
        if (copy / "manifest").exists():
            raise backup.failure("ended before the sends did; lower --scale")
        backup.finish()
    return baseline + during


def _secured(binary: Path, folder: Path, workload: str, count: int) -> list[Row]:
    """A workload over TLS, or as a user whose rights are patterns."""
    base, kind = workload.split("-")
    cert, key, root, secret = (str(folder / name) for name in ("cert", "key", "root", "secret"))
    flags, options = ["--root-secret-file", root], ["--user=bench", "--secret-file", secret]
    if kind == "tls":
        request = ["openssl", "req", "-x509", "-newkey=rsa:2048", "-nodes", "-subj=/CN=bench"]
        request += [f"-addext=subjectAltName=IP:{LOOPBACK}", "-addext=basicConstraints=CA:FALSE"]
        output_of([*request, "-out", cert, "-keyout", key])
        flags, options = ["--require-tls", "--tls-cert", cert, "--tls-key", key], ["--tls-ca", cert]
    with serve(binary, folder, flags=flags) as server:
        if kind == "signed":
            add = ["user", "add", "bench", "--admin-topic=bench-*", "--admin-group=bench-*"]
            add += ["--new-secret-file", secret]
            output_of(server.command(*add, "--user=root", "--secret-file", root))
        return [replace(row, workload=workload) for row in server.bench(base, count, *options)]


def _send_lines(server: Server, folder: Path, count: int) -> Row:
    thousand = b"".join(base64.b64encode(os.urandom(768)) + b"\n" for _ in range(1000))
    with tempfile.TemporaryFile(dir=folder) as lines:
        lines.writelines(thousand for _ in range(count // 1000))
        lines.seek(0)
        os.fsync(lines)
        began = time.perf_counter()
        command = server.command("send", TOPIC, "--lines")
        with Meter(server.child.pid) as meter, start(command, stdin=lines, stdout=None) as send:
            send.finish()
        rate = count / (time.perf_counter() - began)
    expect_count("Apogee topic after send --lines", server.info("topic")["messages"], count)
    return meter.row("apogee", "send-lines", messages=count, rate=rate, sent_bytes=count * 1024)


def _consume(server: Server, count: int) -> Row:
    """The command ends only when it has printed `count` messages."""
    began = time.perf_counter()
    command = server.command("consume", TOPIC, f"--count={count}", "--group", TOPIC)
    with Meter(server.child.pid) as meter, start(command, stdout=subprocess.DEVNULL) as consume:
        consume.finish()
    rate = count / (time.perf_counter() - began)
    (subscription,) = server.info("group")["subscriptions"]
    expect_count("Apogee group's lag after consume", subscription["lag"], 0)
    return meter.row("apogee", "consume", messages=count, rate=rate)


def _backlog(binary: Path, folder: Path, count: int) -> Row:
    """The heap is the higher of that while filling and that after the restart."""
    with serve(binary, folder) as server:
        (filled,) = server.bench("fill", count, "--topic", TOPIC)
    # Leaving the block was a kill -9.
    with serve(binary, folder) as server:
        row = idle_row("apogee", server.child, server.ready_seconds, "backlog")
        expect_count("Apogee topic after a kill", server.info("topic")["messages"], count)
    return replace(row, heap_mib=max(row.heap_mib or 0, filled.heap_mib or 0))


def _watched(binary: Path, folder: Path, workload: str, count: int) -> Iterator[Row]:
    """A workload with no HTTP port, and then under a scraper and an open console."""
    base = workload.removesuffix("-watched")
    with (
        tempfile.TemporaryDirectory(dir=folder) as name,
        serve(binary, Path(name), http=False) as server,
    ):
        yield replace(server.bench(base, count)[-1], workload=f"{workload}-baseline")
    os.sync()
    with serve(binary, folder) as server, watched(server.http):
        yield replace(server.bench(base, count)[-1], workload=workload)


def _listing(binary: Path, folder: Path, count: int, topics: int) -> Iterator[Row]:
    """Each topic has a group that is behind, and they lie all over a large log."""
    rounds = 10
    with serve(binary, folder) as server:
        for turn in range(rounds):
            with closing(Port(server.http)) as port:
                for name in map(str, range(turn, topics, rounds)):
                    send = {"topic": name, "batch": {"messages": [{"keys": [name]}]}}
                    seek = {"topic": name, "group": name, "to": {"earliest": True}}
                    port.call({"Broker/Send": send, "Admin/Seek": seek})
            server.bench("fill", count // rounds, "--topic", f"{TOPIC}-{turn}")
    # After a restart, nothing is remembered of any lag.
    with serve(binary, folder) as server, closing(Port(server.http)) as port:
        for noun in ("group", "topic"):
            yield _slowest(f"{noun}-ls", partial(output_of, server.command(noun, "ls")))
        for page, calls in PAGES.items():
            yield _slowest(f"{page}-page", partial(port.call, calls))
        yield _slowest("metrics", port.scrape)


def _slowest(name: str, ask: Callable[[], object]) -> Row:
    def seconds() -> float:
        began = time.perf_counter()
        ask()
        return time.perf_counter() - began

    return Row("apogee", f"listing-{name}", ready_ms=1000 * max(seconds() for _ in range(5)))
