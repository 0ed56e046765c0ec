"""Apogee's targets, each worked out from the rows of one run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .model import Row

KEYED_WORKERS = 256


@dataclass(frozen=True)
class Outcome:
    """A figure, and the bound that it should keep, if it has one."""

    what: str
    value: float
    unit: str
    at_least: float | None = None
    under: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.under is None else self.value < self.under


# The least ratio to the best peer, and to Kafka.
AGAINST_PEERS: dict[str, tuple[float | None, float | None]] = {
    "lone": (1.5, None),
    "many": (4, None),
    "bulk": (None, 4),
    "small": (None, 3),
    "async": (None, None),
    "read": (None, 2),
    "drain": (4, None),
}
# The least ratio to RocketMQ's speed, and of RocketMQ's CPU per message to Apogee's.
Ratios = dict[str, tuple[float | None, float | None]]
AGAINST_CLUSTERS: Ratios = {
    "lone": (1, None),
    "many": (2, None),
    "bulk": (2, None),
    "drain": (2, None),
}
OVER_REMOTING: Ratios = {
    "lone": (1, 5),
    "many": (2, 5),
    "bulk": (2, 5),
    "read": (1, 5),
    "wake": (None, None),
}
OVER_GRPC: Ratios = {"lone": (None, 5), "many": (2, 5), "drain": (2, 5), "drain-fifo": (2, None)}
BY_MEDIAN = ("lone", "wake")
# The least ratio of one of Apogee's rates to another.
AGAINST_ITSELF = (
    ("send-lines", "bulk", 0.5),
    ("consume", "drain", 0.5),
    ("drain-keyed", "drain", 0.5),
    ("stuck-key", "stuck-key-baseline", 0.8),
    ("tag", "tag-baseline", 20),
    ("transactions", "many", 1 / 3),
    ("bulk-tls", "bulk", 0.7),
    ("many-signed", "many", 0.95),
    ("bulk-signed", "bulk", 0.95),
    ("drain-signed", "drain", 0.95),
    ("many-watched", "many-watched-baseline", 0.95),
    ("bulk-watched", "bulk-watched-baseline", 0.95),
    ("drain-watched", "drain-watched-baseline", 0.95),
)


def outcomes(rows: Sequence[Row], nodes: int) -> list[Outcome]:
    """Leaves out a target whose rows were not run."""
    ours = {row.workload: row for row in rows if row.broker == "apogee"}
    peers = [row for row in rows if not row.broker.startswith("apogee")]
    if nodes > 1:
        return [*_against_peers(ours, peers, AGAINST_CLUSTERS), *_in_trouble(ours)]
    found = [
        *_against_peers(ours, peers, AGAINST_PEERS),
        *_against_rocketmq(rows, "Remoting", ("apogee-remoting", "rocketmq"), OVER_REMOTING),
        *_against_rocketmq(rows, "gRPC SDK", ("apogee-grpc", "rocketmq-grpc"), OVER_GRPC),
    ]
    for workload, other, least in AGAINST_ITSELF:
        if workload in ours and other in ours:
            ratio = _speed(ours[workload]) / _speed(ours[other])
            found.append(Outcome(f"{workload} against {other}", ratio, "x", at_least=least))
    return found + list(_absolute(ours))


def _speed(row: Row) -> float:
    speed = 1 / row.median_us if row.workload in BY_MEDIAN and row.median_us else row.rate
    assert speed is not None
    return speed


def _speed_name(workload: str) -> str:
    return f"{workload}, by median," if workload in BY_MEDIAN else workload


def _against_rocketmq(
    rows: Sequence[Row], client: str, brokers: tuple[str, str], targets: Ratios
) -> Iterator[Outcome]:
    known = {(row.broker, row.workload): row for row in rows}
    for workload, (least_speed, least_saving) in targets.items():
        ours, theirs = (known.get((broker, workload)) for broker in brokers)
        if ours and theirs and ours.cpu_us and theirs.cpu_us:
            what = f"{client}: {_speed_name(workload)} against rocketmq"
            yield Outcome(what, _speed(ours) / _speed(theirs), "x", least_speed)
            what = f"{client}: {workload}, rocketmq's CPU against Apogee's"
            yield Outcome(what, theirs.cpu_us / ours.cpu_us, "x", least_saving)


def _against_peers(
    ours: dict[str, Row], theirs: Sequence[Row], targets: Ratios
) -> Iterator[Outcome]:
    for workload, (least_to_best, least_to_kafka) in targets.items():
        peers = {row.broker: _speed(row) for row in theirs if row.workload == workload}
        if workload not in ours or not peers:
            continue
        speed = _speed(ours[workload])
        name = _speed_name(workload)
        best = max(peers, key=peers.__getitem__)
        what = f"{name} against the best peer ({best})"
        if best == "kafka":
            yield Outcome(what, speed / peers[best], "x", least_to_best or least_to_kafka)
            continue
        yield Outcome(what, speed / peers[best], "x", least_to_best)
        if "kafka" in peers:
            yield Outcome(f"{name} against kafka", speed / peers["kafka"], "x", least_to_kafka)


def _in_trouble(ours: dict[str, Row]) -> Iterator[Outcome]:
    for workload, row in ours.items():
        base, _, trouble = workload.partition("-")
        if trouble and base in ours:
            what = f"{base} with a {trouble} follower against {base}"
            yield Outcome(what, _speed(row) / _speed(ours[base]), "x", at_least=0.8)
    for workload, limit_ms in (("kill", 2000), ("handover", 200)):
        if workload in ours and (pause_ms := ours[workload].ready_ms):
            yield Outcome(f"{workload}: longest pause of sends", pause_ms, " ms", under=limit_ms)


def _absolute(ours: dict[str, Row]) -> Iterator[Outcome]:
    def row(workload: str) -> Row:
        return ours.get(workload, Row("apogee", workload))

    keyed, sql = row("keyed"), row("sql")
    if keyed.rate and keyed.handler_ms:
        share = 100 * keyed.rate / (KEYED_WORKERS * 1000 / keyed.handler_ms)
        what = f"keyed: share of the ideal for a {keyed.handler_ms:.2f} ms handler"
        yield Outcome(what, share, "%", at_least=90)
    if sql.rate:
        yield Outcome("sql: messages scanned", sql.rate / 1e6, " M/s", at_least=2)

    for name, listing in ours.items():
        if name.startswith("listing-") and listing.ready_ms:
            yield Outcome(f"{name}: slowest answer", listing.ready_ms, " ms", under=200)

    for name in ("clean-lone", "clean-many", "backup-lone", "backup-many"):
        during, before = row(name).p99_us, row(f"{name}-baseline").p99_us
        if during and before:
            yield Outcome(f"{name}: p99 against its baseline", during / before, "x", under=2)

    stuck, free = row("stuck-key").heap_mib, row("stuck-key-baseline").heap_mib
    timers = row("timers")
    timers_heap = timers.heap_mib and max(timers.heap_mib, row("timers-fill").heap_mib or 0)
    for what, value, unit, limit in (
        ("bulk: device bytes per byte sent", row("bulk").device_ratio, "", 1.2),
        ("empty: ready", row("empty").ready_ms, " ms", 50),
        ("empty: resident", row("empty").resident_mib, " MiB", 20),
        ("backlog: heap", row("backlog").heap_mib, " MiB", 128),
        ("backlog: ready after kill -9", row("backlog").ready_ms, " ms", 1000),
        ("stuck-key: more heap", stuck and free and stuck - free, " MiB", 16),
        ("timers: heap", timers_heap, " MiB", 128),
        ("timers: p99 lateness", timers.p99_us and timers.p99_us / 1000, " ms", 10),
    ):
        if value is not None:
            yield Outcome(what, value, unit, under=limit)
