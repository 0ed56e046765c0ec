"""Results as Markdown tables, padded so that they also read well on a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from .model import SHARED
from .results import Results, Sample, is_ours, pace
from .targets import Target, judged_by
from .words import number, quantity, title

NOTHING = "-"
# What a broker is better for having less of, and the workloads in which that is comparable.
COSTS = {
    "median_us": ("Median latency", ("lone", "many", "wake", "delivery")),
    "p99_us": ("p99 latency", ("lone", "many", "wake", "delivery")),
    "cpu_us": ("CPU per message", None),
    "heap_mib": ("Peak heap", None),
    "device_ratio": ("Bytes at the device per byte sent", None),
    "resident_mib": ("Resident memory", ("empty",)),
    "ready_ms": ("Time to start", ("empty",)),
}
# Which of Apogee's rows a peer's are compared with, where not the native ones.
STAND_INS = {"apogee-remoting": ["rocketmq"], "apogee-grpc": ["rocketmq-grpc"]}


def table(header: Sequence[str], body: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The first `text_columns` are set flush left, and the rest flush right."""
    rows = [header, *body]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (it - 1) + ("-" if at < text_columns else ":") for at, it in enumerate(widths)]
    rows.insert(1, rule)

    def pad(at: int, cell: str) -> str:
        return cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at])

    return "\n".join(f"| {' | '.join(pad(*it) for it in enumerate(row))} |" for row in rows)


def of_targets(targets: Iterable[Target]) -> str:
    def cells(target: Target) -> list[str]:
        ratio, bound = NOTHING, NOTHING
        if target.against and target.value is not None:
            ratio = number(target.value)
        if target.extremes:
            ratio += f" ({'–'.join(map(number, target.extremes))})"
        for sign, limit in (("≥", target.at_least), ("≤", target.at_most)):
            if limit is not None and target.against:
                bound = f"{sign} {limit:.3g}"
            elif limit is not None and target.ours:
                bound = f"{sign} {quantity(target.ours.figure, limit)}"
        other = f"{target.against}: {_figure(target.other)}" if target.against else NOTHING
        met = {True: "yes", False: "**no**", None: NOTHING}[target.met]
        met = "not run" if target.value is None else met
        return [target.what, _figure(target.ours), other, ratio, bound, met]

    return table(["", "Apogee", "Against", "Ratio", "Target", "Met"], map(cells, targets))


def compared(results: Results) -> Iterator[tuple[str, list[Sample]]]:
    """Each contest between brokers: its name, and the figure of each broker that took part."""
    for workload in SHARED[1:-1]:
        samples = (results.get(it, workload, judged_by(workload)) for it in results.brokers)
        if found := list(filter(None, samples)):
            yield workload + (", median" if workload == "lone" else ""), found
    for peer in results.peers:
        ours = results.get("apogee", f"delivery-{peer}", "p99_us")
        theirs, top = results.get(peer, "delivery", "p99_us"), results.get(peer, "bulk")
        if ours and theirs and top:
            yield f"delivery at {quantity('rate', pace(top.median))}, p99", [ours, theirs]


def of_costs(results: Results) -> str:
    rows = [(f"`{workload}`", workload, "cpu_us") for workload in SHARED[1:-1]]
    rows += [("Start, empty", "empty", "ready_ms"), ("Memory, empty", "empty", "resident_mib")]
    body = (
        [label, *(_figure(results.get(broker, workload, figure)) for broker in results.brokers)]
        for label, workload, figure in rows
    )
    return table(["", *map(title, results.brokers)], body)


def of_best(results: Results) -> str:
    """The short one, for the README."""
    labels = {
        "lone": "One send at a time, median",
        "many": "128 sends in flight",
        "bulk": "Batched sends",
        "small": "Batched sends of 100 bytes",
        "async": "Batched sends, confirmed before the sync",
        "read": "Reading a cached backlog",
        "drain": "Draining a backlog, each message acked",
    }

    def cells(workload: str) -> list[str]:
        ours = results.get("apogee", workload, judged_by(workload))
        best = results.best(results.peers, workload, judged_by(workload))
        theirs = f"{_figure(best)} ({title(best.broker)})" if best else NOTHING
        return [labels[workload], _figure(ours), theirs]

    peers = ", ".join(sorted(map(title, results.peers)))
    return table(["", "Apogee", f"Best of {peers}"], map(cells, labels))


def losses(results: Results) -> Iterator[str]:
    """A line for each figure in which some peer does better than Apogee."""
    for figure, (label, comparable) in {"rate": ("Rate", None), **COSTS}.items():
        found = []
        for broker in filter(is_ours, results.brokers):
            for workload in dict.fromkeys(it.workload for it in results.rows):
                theirs, peers = workload, STAND_INS.get(broker, results.peers)
                if workload.startswith("delivery-"):
                    theirs, peers = "delivery", [workload.removeprefix("delivery-")]
                # The rate of delivery is set, not reached.
                if theirs not in (comparable or [theirs]) or (theirs, figure) == (
                    "delivery",
                    "rate",
                ):
                    continue
                ours = results.get(broker, workload, figure)
                best = results.best(peers, theirs, figure)
                if ours and best and best.merit > ours.merit:
                    client = {"apogee-remoting": "Remoting ", "apogee-grpc": "gRPC "}.get(
                        broker, ""
                    )
                    against = f"{title(best.broker)}'s {_figure(best)}"
                    found.append(f"{client}`{theirs}` {_figure(ours)} to {against}")
        if found:
            yield f"{label}: {'; '.join(found)}."


def of_rows(results: Results) -> str:
    """Every workload and broker, for the terminal."""
    figures = ("rate", "median_us", "p99_us", "cpu_us", "client_percent", "heap_mib", "ready_ms")
    workloads = dict.fromkeys(row.workload for row in results.rows)
    body = (
        [workload, broker, *cells]
        for workload in workloads
        for broker in results.brokers
        if set(cells := [_figure(results.get(broker, workload, it)) for it in figures]) != {NOTHING}
    )
    header = ["Rate", "Median", "p99", "CPU a message", "Client's CPU", "Heap", "Ready"]
    return table(["Workload", "Broker", *header], body, text_columns=2)


def _figure(sample: Sample | None) -> str:
    return quantity(sample.figure, sample.median) if sample else NOTHING
