"""What an operator's tools ask of Apogee's HTTP port."""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from .model import BenchmarkError

Calls = Mapping[str, Mapping[str, object]]

TREND = {"spanMs": 600_000}
OVERVIEW: Calls = {
    "Admin/GetStatus": {},
    "Admin/GetTrend": TREND,
    "Admin/ListGroups?omit=defaults,settings": {},
}
# The calls of the console's other pages, for a topic and a group that are both named "0".
PAGES: Mapping[str, Calls] = {
    "overview": OVERVIEW,
    "topics": {"Admin/GetStatus": {}, "Admin/ListTopics": {}},
    "group": {
        "Admin/GetStatus": {},
        "Admin/GetGroup": {"name": "0"},
        "Admin/GetTrend": {"group": "0", **TREND},
        "Admin/ListUnacked": {"group": "0", "topic": "0"},
    },
    "search": {"Admin/GetStatus": {}, "Admin/FindMessages": {"key": "0"}},
}
# More often than the console refreshes, and than anyone scrapes.
WATCH_SECONDS = 1


class Port:
    def __init__(self, address: str) -> None:
        self._connection = HTTPConnection(address, timeout=60)

    def call(self, calls: Calls) -> None:
        for method, request in calls.items():
            self._ask("POST", f"/api/{method}", json.dumps(request).encode())

    def scrape(self) -> None:
        self._ask("GET", "/metrics", None)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, verb: str, path: str, body: bytes | None) -> None:
        self._connection.request(verb, path, body, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise BenchmarkError(f"Apogee refused {path}: {answer.decode()}")


@contextmanager
def watched(address: str) -> Iterator[None]:
    """Scrapes the metrics and refreshes the console's overview, until the block ends."""
    done = threading.Event()

    def watch() -> None:
        with closing(Port(address)) as port:
            while not done.is_set():
                began = time.monotonic()
                port.scrape()
                port.call(OVERVIEW)
                done.wait(WATCH_SECONDS - (time.monotonic() - began))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        watching.result()
