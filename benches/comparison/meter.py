"""What a broker's process costs while a phase is timed, as Linux accounts for it.

A load program prints `{"phase": "start"}` and `{"phase": "end"}` around a timed phase and waits
for a line after each, so that filling, checking and cleaning up are never charged to it. If it
started the broker itself, the start has the broker's `pid`. A line with the phase's figures
follows: `workload`, `messages`, `rate` and, for sends, `sent_bytes`, `median_us` and `p99_us`.
Figures without a phase are taken as they are. A program that stays for another job ends each with
`{"phase": "done"}`.
"""

import ctypes
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from .model import MIB, Row
from .process import Child

SAMPLE_SECONDS = 0.05


class Meter:
    """CPU, device traffic and peak memory of some processes together over a `with` block."""

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_stopped, daemon=True)
        self._cpu_seconds = 0.0
        self._device_bytes = 0
        self._read_bytes = 0
        self.heap_mib = 0.0
        self.resident_mib = 0.0

    def __enter__(self) -> Self:
        self._cpu_seconds = -sum(map(cpu_seconds, self._pids))
        self._device_bytes = -self._number("io", "write_bytes")
        self._read_bytes = -self._number("io", "read_bytes")
        self._sampler.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stop.set()
        self._sampler.join()
        if failure is None:
            self._cpu_seconds += sum(map(cpu_seconds, self._pids))
            self._device_bytes += self._number("io", "write_bytes")
            self._read_bytes += self._number("io", "read_bytes")
            self.sample()

    def sample(self) -> None:
        self.heap_mib = max(self.heap_mib, self._number("status", "RssAnon") * 1024 / MIB)
        self.resident_mib = max(self.resident_mib, self._number("status", "VmRSS") * 1024 / MIB)

    def row(
        self,
        broker: str,
        workload: str,
        *,
        messages: int,
        rate: float,
        sent_bytes: int = 0,
        median_us: float | None = None,
        p99_us: float | None = None,
        handler_ms: float | None = None,
    ) -> Row:
        return Row(
            broker,
            workload,
            rate=rate,
            median_us=median_us,
            p99_us=p99_us,
            cpu_us=self._cpu_seconds * 1e6 / messages,
            heap_mib=self.heap_mib,
            resident_mib=self.resident_mib,
            device_ratio=self._device_bytes / sent_bytes if sent_bytes else None,
            disk_read_mib=None if sent_bytes else self._read_bytes / MIB,
            handler_ms=handler_ms,
        )

    def _sample_until_stopped(self) -> None:
        # A broker that dies fails its load generator, which tells more than we could.
        with suppress(OSError):
            while not self._stop.wait(SAMPLE_SECONDS):
                self.sample()

    def _number(self, file: str, name: str) -> int:
        return sum(_number(Path("/proc", str(pid), file), name) for pid in self._pids)


def _number(file: Path, name: str) -> int:
    for line in file.read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1])
    raise ProcessLookupError(f"the broker has ended: {file} has no {name}")


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, as /proc counts only in ticks of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"cannot read the CPU time of process {pid}: {os.strerror(error)}")
    return time.clock_gettime(clock.value)


def timed_phases(broker: str, server: Child | None, load: Child) -> Iterator[Row]:
    """A row for each line of figures that `load` prints, until it ends or is done."""
    while (said := _next(load)) and said.get("phase") != "done":
        if "phase" not in said:
            known = {it.name: said[it.name] for it in fields(Row)[1:] if it.name in said}
            yield Row(broker, **known)
            continue
        if not server:
            load.require_loopback(said["pid"])
        with Meter(*(server.pids if server else [said["pid"]])) as meter:
            began, load_before = time.perf_counter(), cpu_seconds(load.pid)
            load.tell("")
            if _next(load).get("phase") != "end":
                raise load.failure("did not end its phase")
            load_cores = (cpu_seconds(load.pid) - load_before) / (time.perf_counter() - began)
        load.tell("")
        figures = _next(load)
        row = meter.row(
            broker,
            figures["workload"],
            messages=figures["messages"],
            rate=figures["rate"],
            sent_bytes=figures.get("sent_bytes", 0),
            median_us=figures.get("median_us"),
            p99_us=figures.get("p99_us"),
            handler_ms=figures.get("handler_ms"),
        )
        yield replace(row, client_percent=100 * load_cores / len(os.sched_getaffinity(0)))


def _next(load: Child) -> dict[str, Any]:
    """Empty once the program has ended."""
    line = load.read_line()
    try:
        return dict(json.loads(line or "{}"))
    except (TypeError, ValueError):
        raise load.failure("printed something other than a JSON object", line) from None


def idle_row(broker: str, server: Child, ready_seconds: float, workload: str = "empty") -> Row:
    meter = Meter(server.pid)
    meter.sample()
    return Row(
        broker,
        workload,
        heap_mib=meter.heap_mib,
        resident_mib=meter.resident_mib,
        ready_ms=ready_seconds * 1000,
    )
