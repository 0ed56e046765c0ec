"""Apogee's targets, each worked out from the rows of one part."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from .results import Results, Sample
from .words import title

KEYED_WORKERS = 256
# The peer that some targets name. It joins a run through `--also`.
IGGY = "iggy"


@dataclass(frozen=True)
class Target:
    """A bound on one of Apogee's figures or, with `against`, on its ratio to another."""

    what: str
    ours: Sample | None
    other: Sample | None = None
    against: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self) -> float | None:
        if self.ours and not self.against:
            return self.ours.median
        return self.ours.median / self.other.median if self.ours and self.other else None

    @property
    def extremes(self) -> tuple[float, float] | None:
        """The lowest and the highest ratio between any two rounds, if there were several."""
        if not self.ours or not self.other or self.ours.low == self.ours.high:
            return None
        return self.ours.low / self.other.high, self.ours.high / self.other.low

    @property
    def met(self) -> bool | None:
        if self.value is not None and self.at_least is not None:
            return self.value >= self.at_least
        if self.value is not None and self.at_most is not None:
            return self.value <= self.at_most
        return None


def judged_by(workload: str) -> str:
    """The figure by which brokers are compared."""
    if workload.startswith("delivery"):
        return "p99_us"
    return "median_us" if workload in ("lone", "wake") else "rate"


def headline(results: Results) -> Iterator[Target]:
    lone, floor = (results.get("apogee", name, "median_us") for name in ("lone", "floor"))
    yield Target("`lone`, median", lone, floor, "a sync and a round trip", at_most=1.15)
    yield _against(results, results.peers, "lone", at_most=1 / 1.6)
    yield _against(results, results.peers, "many", at_least=5)
    yield _against(results, [IGGY], "bulk", at_least=2)
    yield _against(results, results.peers, "small", at_least=4)
    yield _against(results, results.peers, "drain", at_least=5)
    for workload in ("async", "read"):
        yield _against(results, [IGGY], workload, at_least=1)
        yield _against(results, set(results.peers) - {IGGY}, workload, at_least=4)
    top = results.best(results.peers, "bulk")
    peer = top.broker if top else IGGY
    ours = results.get("apogee", f"delivery-{peer}", "p99_us")
    theirs = results.get(peer, "delivery", "p99_us")
    yield Target("`delivery`, p99", ours, theirs, title(peer), at_most=0.5)
    for load in ("many", "bulk", "drain"):
        yield _own(results, f"10,000 queues, `{load}`", f"queues-{load}", "one queue", 0.8)
    for load in ("many", "bulk"):
        yield _own(results, f"`{load}` beside a cold read", f"cold-{load}", "alone", 0.8)


def clients(results: Results) -> Iterator[Target]:
    """Each workload's speed, and then its CPU per message."""
    for client, ours, theirs, speeds in (
        ("Remoting", "apogee-remoting", "rocketmq", {"lone": 1, "many": 2, "bulk": 2, "read": 1}),
        ("gRPC", "apogee-grpc", "rocketmq-grpc", {"lone": None, "many": 2, "drain": 2}),
    ):
        for workload, least in speeds.items():
            yield _in_place(results, client, ours, theirs, workload, least)
            cpu = (results.get(broker, workload, "cpu_us") for broker in (ours, theirs))
            yield Target(f"{client} `{workload}`, CPU", next(cpu), next(cpu), "RocketMQ", None, 0.2)
        extra, least = ("wake", None) if client == "Remoting" else ("drain-fifo", 2)
        yield _in_place(results, client, ours, theirs, extra, least)


def features(results: Results) -> Iterator[Target]:
    def own(workload: str, figure: str = "rate") -> Sample | None:
        return results.get("apogee", workload, figure)

    for what, workload, base, least in (
        ("`apogee send --lines`", "send-lines", "bulk", 0.5),
        ("`apogee consume --group`", "consume", "drain", 0.5),
        ("1,000 order keys", "drain-keyed", "drain", 0.5),
        ("Ten priorities", "priority-drain", "drain", None),
        ("128 transactions in flight", "transactions", "many", 1 / 3),
        ("TLS", "bulk-tls", "bulk", 0.7),
    ):
        yield Target(what, own(workload), own(base), f"`{base}`", least)
    loads = ("many", "bulk", "drain")
    what = "Signed in, with patterns for rights"
    yield _worst(Target(what, own(f"{it}-signed"), own(it), f"`{it}`", 0.95) for it in loads)
    what = "Metrics and console fetched each second"
    yield _worst(_own(results, what, f"{it}-watched", f"`{it}`", 0.95) for it in loads)

    ideal = None
    if handler := own("keyed", "handler_ms"):
        rate = KEYED_WORKERS * 1000 / handler.median
        ideal = replace(handler, figure="rate", median=rate, low=rate, high=rate)
    yield Target("256 workers in key order, 10 ms each", own("keyed"), ideal, "ideal", 0.9)
    yield _own(results, "The same behind a stuck key's million", "stuck-key", "without", 0.8)
    stuck, free = own("stuck-key", "heap_mib"), own("stuck-key-baseline", "heap_mib")
    more = stuck and free and replace(stuck, median=max(0, stuck.median - free.median))
    yield Target("Heap that the stuck key adds", more, at_most=16)
    yield _own(results, "Crossing a backlog by tag, 1 in 1,000", "tag", "reading it", 20)
    yield Target("The same by two SQL comparisons", own("sql"), at_least=2e6)
    late = own("timers", "p99_us")
    yield Target("Timers' lateness, p99, with 10 million pending", late, at_most=10_000)
    heaps = (own(name, "heap_mib") for name in ("timers", "timers-fill"))
    yield _worst(Target("Heap with those timers", heap, at_most=128) for heap in heaps)
    for chore, what in (("clean", "segments are rewritten"), ("backup", "a backup is made")):
        yield _worst(
            Target(
                f"p99 of sends while {what}",
                own(f"{chore}-{load}", "p99_us"),
                own(f"{chore}-{load}-baseline", "p99_us"),
                f"`{load}`",
                at_most=2,
            )
            for load in ("lone", "many")
        )
    what = "Slowest listing or page, 10,000 topics and groups"
    listings = {row.workload for row in results.rows if row.workload.startswith("listing")}
    yield _worst(Target(what, own(it, "ready_ms"), at_most=200) for it in listings or ["listing"])
    for what, workload, figure, most in (
        ("Bytes at the device per byte of `bulk`", "bulk", "device_ratio", 1.2),
        ("Start, empty", "empty", "ready_ms", 50),
        ("Resident memory, empty", "empty", "resident_mib", 20),
        ("Start after `kill -9`, 4 million messages", "backlog", "ready_ms", 1000),
        ("Heap with those messages", "backlog", "heap_mib", 128),
    ):
        yield Target(what, own(workload, figure), at_most=most)


def nodes(results: Results) -> Iterator[Target]:
    yield _against(results, results.peers, "lone", at_most=1)
    for workload in ("many", "bulk", "drain"):
        yield _against(results, results.peers, workload, at_least=2)
    for trouble in ("dead", "slow"):
        for load in ("many", "bulk"):
            ours, healthy = (results.get("apogee", it) for it in (f"{load}-{trouble}", load))
            yield Target(f"`{load}`, one follower {trouble}", ours, healthy, "all well", 0.8)
    for workload, what, most_ms in (("kill", "is killed", 2000), ("handover", "hands over", 200)):
        pause = results.get("apogee", workload, "ready_ms")
        yield Target(f"Longest pause when the leader {what}", pause, at_most=most_ms)


def _label(workload: str) -> str:
    return f"`{workload}`" + (", median" if judged_by(workload) == "median_us" else "")


def _against(
    results: Results,
    peers: Iterable[str],
    workload: str,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Target:
    """The best of `peers`."""
    figure = judged_by(workload)
    ours, best = results.get("apogee", workload, figure), results.best(peers, workload, figure)
    against = title(best.broker) if best else " or ".join(map(title, sorted(peers))) or "a peer"
    return Target(_label(workload), ours, best, against, at_least, at_most)


def _in_place(
    results: Results, client: str, ours: str, theirs: str, workload: str, least: float | None
) -> Target:
    """Apogee should be `least` times as fast."""
    figure = judged_by(workload)
    own, other = (results.get(broker, workload, figure) for broker in (ours, theirs))
    bounds = (least, None) if figure == "rate" else (None, least and 1 / least)
    return Target(f"{client} {_label(workload)}", own, other, title(theirs), *bounds)


def _own(results: Results, what: str, workload: str, against: str, at_least: float) -> Target:
    """A workload against its own baseline."""
    ours, baseline = (results.get("apogee", name) for name in (workload, f"{workload}-baseline"))
    return Target(what, ours, baseline, against, at_least)


def _worst(targets: Iterable[Target]) -> Target:
    """Of several with the same bound. One that was not measured is the worst."""

    def margin(target: Target) -> float:
        if target.value is None:
            return float("-inf")
        return target.value if target.at_least else -target.value

    return min(targets, key=margin)
