"""Apogee on one node, loaded by `apogee bench`, `send` and `consume`. Each job gets a new broker."""

import base64
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from .apogee import TOPIC, Server, serve
from .meter import Meter, idle_row
from .model import Broker, Job, Plan, Row, expect_count
from .process import LOOPBACK, output_of, start
from .watching import PAGES, Port, watched

LOADS = {"many": 500_000, "bulk": 2_500_000, "drain": 1_500_000}
FEATURES = {
    "command-line": 1_000_000,
    "backlog": 4_000_000,
    "keyed": 75_000,
    "drain-keyed": LOADS["drain"],
    "priority": 500_000,
    "stuck-key": 50_000,
    "tag": 1_000_000,
    "sql": 1_000_000,
    "timers": 30_000,
    "transactions": 200_000,
    "clean": 3_000_000,
    "bulk-tls": LOADS["bulk"],
    **{f"{load}-{kind}": count for kind in ("signed", "watched") for load, count in LOADS.items()},
    "listing": 4_000_000,
    "backup": 10_000,
}
COUNTS = {
    "empty": 0,
    "floor": 2_000,
    "lone": 10_000,
    "small": 15_000_000,
    "async": 2_000_000,
    "read": 1_500_000,
    "delivery": 0,
    "queues": 1_000_000,
    "cold": 1_000_000,
    **LOADS,
    **FEATURES,
}
# What waits in the broker besides the messages that are timed.
BACKLOGS = {"stuck-key": 1_000_000, "timers": 10_000_000}
LISTED_TOPICS = 10_000
BACKED_UP = 1_000_000


def broker(binary: Path) -> Broker:
    return Broker("apogee", lambda plan: nullcontext(partial(_measure, binary, plan)), COUNTS)


def _measure(binary: Path, plan: Plan, job: Job) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=plan.data) as name:
        folder = Path(name)
        if job.workload == "backlog":
            yield _backlog(binary, folder, job.count)
        elif job.workload == "listing":
            topics = min(plan.scaled(LISTED_TOPICS), LISTED_TOPICS)
            yield from _listing(binary, folder, job.count, topics)
        elif job.workload.endswith("-watched"):
            yield from _watched(binary, folder, job.workload, job.count)
        elif job.workload.endswith(("-tls", "-signed")):
            yield from _secured(binary, folder, job.workload, job.count)
        else:
            with serve(binary, folder, "async" if job.workload == "async" else "sync") as server:
                yield from _on_one_broker(server, plan, folder, job)


def _on_one_broker(server: Server, plan: Plan, folder: Path, job: Job) -> list[Row]:
    workload, count = job.workload, job.count
    match workload:
        case "empty":
            return [idle_row("apogee", server.child, server.ready_seconds)]
        case "floor":
            return server.bench(workload, count, f"--folder={folder}")
        case "async":
            return [replace(row, workload=workload) for row in server.bench("bulk", count)]
        case "delivery":
            return server.bench(workload, count, f"--rate={job.rate}")
        case "command-line":
            return [_send_lines(server, folder, count), _consume(server, count)]
        case "clean":
            # With less than two segments there is too little to time.
            return server.bench(workload, count) if plan.scale >= 1 else []
        case "backup":
            return _backup(server, folder, count)
        case "stuck-key" | "timers":
            return server.bench(workload, count, f"--backlog={plan.scaled(BACKLOGS[workload])}")
        case _:
            return server.bench(workload, count)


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
