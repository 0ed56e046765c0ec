"""RocketMQ as one name server and one broker that flushes synchronously, on loopback only.

The gRPC proxy runs in the broker's process. It cannot be kept to loopback, so it starts only once
`isolate_network` has left no other interface.
"""

import json
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .install import SOURCES, copy_jars, run_tool, unless_installed
from .jvm import java
from .model import BenchmarkError
from .process import LOOPBACK, Child, Command, free_ports, is_isolated, start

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
    broker_address: str
    grpc_address: str
    name_server: Child
    broker: Child
    ready_seconds: float

    def wait_for_route(self, topic: str) -> None:
        self.broker.wait_until("register", lambda: call(self.address, 105, {"topic": topic}) == 0)


def install(cache: Path, *, proxy: bool = False) -> Path:
    home = cache / f"rocketmq{'-proxy' if proxy else ''}-{VERSION}"
    with unless_installed(home) as missing:
        if missing:
            for artifact in ("rocketmq-namesrv", "rocketmq-proxy" if proxy else "rocketmq-broker"):
                copy_jars(home, "org.apache.rocketmq", artifact, VERSION)
            run_tool(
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
            run_tool(
                ["jar", "--create", "--file", "jars/no-replicas.jar", "-C", "plugin", "."], home
            )
    return home


@contextmanager
def serve(
    home: Path,
    data: Path,
    *,
    small: bool = False,
    proxy: bool = False,
    settings: Mapping[str, object] | None = None,
) -> Iterator[Server]:
    """Both processes keep their files and logs under `data`. `settings` go to the broker."""
    if proxy and not is_isolated():
        raise BenchmarkError(
            "RocketMQ's proxy listens on every interface, so it needs a network namespace"
        )
    name_port, grpc_port, unused_port = free_ports(3)
    broker_port = _broker_port()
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
        arguments: Command = [main, "-c", file]
        ready = "boot success"
        if role == "broker" and proxy:
            own = {"namesrvAddr": address, "rocketMQClusterName": "DefaultCluster"}
            ports = {"grpcServerPort": grpc_port, "remotingListenPort": unused_port}
            (data / "proxy.json").write_text(json.dumps({**own, **ports}))
            files: Command = ["-pc", data / "proxy.json", "-bc", file]
            arguments = ["org.apache.rocketmq.proxy.ProxyStartup", "-pm", "local", *files]
            ready = "startup successfully"
        environment = {"ROCKETMQ_HOME": data, "RMQ_PROXY_HOME": data}
        with start([*command, *arguments], environment=environment) as child:
            while ready not in (line := child.read_line()):
                if not line:
                    raise child.failure("ended before it was ready")
            if not proxy:
                child.require_loopback()
            yield child

    began = time.perf_counter()
    with launch("namesrv", SMALL_OPTIONS, {"listenPort": name_port}) as name_server:
        properties = {
            "namesrvAddr": address,
            "brokerName": "broker-a",
            "brokerIP1": LOOPBACK,
            "brokerIP2": LOOPBACK,
            "listenPort": broker_port,
            "flushDiskType": "SYNC_FLUSH",
            # Otherwise a send that has queued for 200 ms is refused as "busy".
            "brokerFastFailureEnable": "false",
            **(SMALL_SETTINGS if small else {}),
            **(settings or {}),
        }
        with launch("broker", SMALL_OPTIONS if small else BROKER_OPTIONS, properties) as broker:
            others = (f"{LOOPBACK}:{broker_port}", f"{LOOPBACK}:{grpc_port}")
            server = Server(address, *others, name_server, broker, 0)
            # Clients make new topics from this one.
            server.wait_for_route("TBW102")
            yield replace(server, ready_seconds=time.perf_counter() - began)


def _broker_port() -> int:
    """The broker also listens two ports lower."""
    for port in free_ports(8):
        with suppress(OSError), socket.create_server((LOOPBACK, port - 2)):
            return port
    raise BenchmarkError("found no pair of free ports for RocketMQ")


def call(address: str, code: int, fields: Mapping[str, str], body: bytes = b"") -> int:
    """Makes one Remoting request, and returns the code of its reply."""
    header = json.dumps({"code": code, "extFields": fields}).encode()
    host, _, port = address.partition(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        sizes = struct.pack(">II", 4 + len(header) + len(body), len(header))
        connection.sendall(sizes + header + body)
        with connection.makefile("rb") as reply:
            _, header_bytes = struct.unpack(">II", reply.read(8))
            return int(json.loads(reply.read(header_bytes))["code"])
