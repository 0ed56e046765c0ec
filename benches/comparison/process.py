"""Child processes. Each has a time limit, and none outlives the block that started it."""

import ctypes
import fcntl
import ipaddress
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .model import BenchmarkError

LOOPBACK = "127.0.0.1"
STEP_LIMIT_SECONDS = 300

Command = Sequence[str | int | Path]


class Child:
    """A process in a group of its own, spoken to in lines."""

    def __init__(self, process: subprocess.Popen[str], name: str, log: IO[bytes]) -> None:
        self._process = process
        self._name = name
        self._log = log
        self._timed_out = False
        self.pid = process.pid
        self.companions: Sequence[Child] = ()
        """The other nodes of its cluster, whose costs count as its own."""

    @property
    def pids(self) -> list[int]:
        return [self.pid, *(other.pid for other in self.companions)]

    def tell(self, line: str) -> None:
        assert self._process.stdin
        # A child that has ended is reported by the next read, with its own words.
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def read_line(self) -> str:
        """The next line of output, or "" once the child has ended well."""
        assert self._process.stdout
        with self._limited(STEP_LIMIT_SECONDS):
            line: str = self._process.stdout.readline()
        if not line:
            self.finish()
        return line

    def finish(self, limit_seconds: float = STEP_LIMIT_SECONDS) -> str:
        """Waits for a successful end, and returns the output not yet read."""
        with self._limited(limit_seconds):
            output = self._process.stdout.read() if self._process.stdout else ""
            status = self._process.wait()
        if status != 0:
            reason = "ran out of time" if self._timed_out else f"ended with status {status}"
            raise self.failure(reason, output)
        return output

    def wait_until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"failed to {what}")
            time.sleep(0.005)

    def wait_for_port(self, port: int) -> None:
        self.wait_until("listen", lambda: any(port == found for _, found in _listeners(self.pid)))

    def require_loopback(self, pid: int | None = None) -> None:
        """Of this process, or of one that it started."""
        for host, port in _listeners(pid or self.pid):
            if not ipaddress.ip_address(host).is_loopback:
                raise self.failure(f"listens beyond loopback, on {host} port {port}")

    def kill(self) -> None:
        # Once a child has been reaped, its id may be someone else's.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def failure(self, reason: str, output: str = "") -> BenchmarkError:
        self._log.seek(0)
        words = self._log.read().decode(errors="replace") + output
        return BenchmarkError(f"{self._name} {reason}\n{words[-3000:]}".rstrip())

    @contextmanager
    def _limited(self, seconds: float) -> Iterator[None]:
        def expire() -> None:
            self._timed_out = True
            self.kill()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


@contextmanager
def start(
    command: Command,
    *,
    environment: Mapping[str, str | int | Path] | None = None,
    folder: Path | None = None,
    stdin: IO[bytes] | int = subprocess.PIPE,
    stdout: int | None = subprocess.PIPE,
) -> Iterator[Child]:
    """Runs a command for the length of the block. With `stdout=None`, output is only logged."""
    words = [str(word) for word in command]
    variables = {name: str(value) for name, value in (environment or {}).items()}
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                words,
                env=os.environ | variables,
                cwd=folder,
                stdin=stdin,
                stdout=log if stdout is None else stdout,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise BenchmarkError(
                f"{words[0]} was not found; install it, or leave its broker out with --brokers"
            ) from None
        child = Child(process, Path(words[0]).name, log)
        with process:
            try:
                yield child
            finally:
                child.kill()


def output_of(command: Command) -> str:
    with start(command, stdin=subprocess.DEVNULL) as child:
        return child.finish()


def isolate_network() -> None:
    """Leaves this process and its later children a loopback of their own, and no other network."""
    new_user, new_network, set_flags, up = 0x1000_0000, 0x4000_0000, 0x8914, 1
    # Only a process with one thread may enter a user namespace.
    for thread in threading.enumerate()[1:]:
        thread.join()
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(new_user | new_network):
        cause = os.strerror(ctypes.get_errno())
        raise BenchmarkError(f"cannot make a network namespace ({cause}); allow user namespaces")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def is_isolated() -> bool:
    """Whether loopback is the only interface that leads anywhere."""
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def _listeners(pid: int) -> Iterator[tuple[str, int]]:
    """The TCP addresses on which a process listens."""
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            files.add(str(descriptor.readlink()))
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, _, _, _, _, _, inode, *_ = line.split()
            if state == "0A" and f"socket:[{inode}]" in files:
                host, port = local.split(":")
                # The kernel prints an address as 32-bit words in the machine's byte order.
                words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
                packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                yield str(ipaddress.ip_address(packed)), int(port, 16)
