"""RocketMQ as one name server and one broker that flushes synchronously, on loopback only."""

import json
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .install import SOURCES, _copy_jars, _run, _unless_installed, java
from .model import BenchmarkError
from .process import LOOPBACK, Child, free_ports, start

VERSION = "5.5.1"
# Those of RocketMQ's own start script, with half its heap.
BROKER_OPTIONS = (
    "-Xms4g",
    "-Xmx4g",
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=16m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
    "-XX:SoftRefLRUPolicyMSPerMB=0",
    "-XX:MaxDirectMemorySize=15g",
)
# Quick to start and light on a shared machine, and so no basis for a measurement.
SMALL_OPTIONS = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
SMALL_SETTINGS = {"mappedFileSizeCommitLog": 64 << 20, "maxHashSlotNum": 4096, "maxIndexNum": 65536}
OPENED_PACKAGES = ("java.nio", "sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc")


@dataclass(frozen=True)
class Server:
    address: str
    """The name server's, which is what clients are given."""
    name_server: Child
    broker: Child
    ready_seconds: float


def install(cache: Path) -> Path:
    home = cache / f"rocketmq-{VERSION}"
    with _unless_installed(home) as missing:
        if missing:
            for artifact in ("rocketmq-namesrv", "rocketmq-broker"):
                _copy_jars(home, "org.apache.rocketmq", artifact, VERSION)
            _run(
                [
                    "javac",
                    "-proc:none",
                    "-cp",
                    "jars/*",
                    "-d",
                    "plugin",
                    SOURCES / "NoReplicas.java",
                ],
                home,
            )
            services = home / "plugin/META-INF/service"
            services.mkdir(parents=True, exist_ok=True)
            (services / "org.apache.rocketmq.store.ha.HAService").write_text("NoReplicas\n")
            _run(["jar", "--create", "--file", "jars/no-replicas.jar", "-C", "plugin", "."], home)
    return home


@contextmanager
def serve(
    home: Path, data: Path, *, small: bool = False, settings: Mapping[str, object] | None = None
) -> Iterator[Server]:
    """Both processes keep their files and logs under `data`. `settings` go to the broker."""
    (name_port,) = free_ports(1)
    address = f"{LOOPBACK}:{name_port}"

    @contextmanager
    def launch(
        role: str, options: tuple[str, ...], properties: Mapping[str, object]
    ) -> Iterator[Child]:
        file = data / f"{role}.properties"
        lines = (f"{key}={value}\n" for key, value in properties.items())
        file.write_text(f"bindAddress={LOOPBACK}\n{''.join(lines)}")
        opens = (f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED_PACKAGES)
        command = java(home, *options, *opens, f"-Duser.home={data}")
        main = f"org.apache.rocketmq.{role}.{role.title()}Startup"
        environment = {"ROCKETMQ_HOME": data}
        with start([*command, main, "-c", file], environment=environment) as child:
            while "boot success" not in (line := child.read_line()):
                if not line:
                    raise child.failure("ended before it was ready")
            child.require_loopback()
            yield child

    began = time.perf_counter()
    with launch("namesrv", SMALL_OPTIONS, {"listenPort": name_port}) as name_server:
        properties = {
            "namesrvAddr": address,
            "brokerName": "broker-a",
            "brokerIP1": LOOPBACK,
            "brokerIP2": LOOPBACK,
            "listenPort": _broker_port(),
            "flushDiskType": "SYNC_FLUSH",
            # Otherwise a send that has queued for 200 ms is refused as "busy".
            "brokerFastFailureEnable": "false",
            **(SMALL_SETTINGS if small else {}),
            **(settings or {}),
        }
        with launch("broker", SMALL_OPTIONS if small else BROKER_OPTIONS, properties) as broker:
            broker.wait_until("register", lambda: _has_route(name_port))
            yield Server(address, name_server, broker, time.perf_counter() - began)


def _broker_port() -> int:
    """The broker also listens two ports lower."""
    for port in free_ports(8):
        with suppress(OSError), socket.create_server((LOOPBACK, port - 2)):
            return port
    raise BenchmarkError("found no pair of free ports for RocketMQ")


def _has_route(name_port: int) -> bool:
    """Asks for the route of the topic from which clients make new ones."""
    header = json.dumps({"code": 105, "extFields": {"topic": "TBW102"}}).encode()
    with socket.create_connection((LOOPBACK, name_port), timeout=60) as connection:
        connection.sendall(struct.pack(">II", 4 + len(header), len(header)) + header)
        with connection.makefile("rb") as reply:
            _, header_bytes = struct.unpack(">II", reply.read(8))
            return bool(json.loads(reply.read(header_bytes))["code"] == 0)
