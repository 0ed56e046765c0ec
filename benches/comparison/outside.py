"""A broker that a program outside this project starts and loads.

The program runs once for each job, as `COMMAND WORKLOAD FOLDER SCALE RATE`, and prints the lines
that meter.py describes. For a workload that its broker lacks, it prints nothing.
"""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from .meter import timed_phases
from .model import SHARED, Broker, Job, Plan, Row
from .process import start


def broker(name: str, command: str) -> Broker:
    def measure(plan: Plan, job: Job) -> Iterator[Row]:
        with tempfile.TemporaryDirectory(dir=plan.data) as folder:
            arguments = [job.workload, folder, str(plan.scale), str(job.rate)]
            with start([*shlex.split(command), *arguments]) as load:
                yield from timed_phases(name, None, load)

    # The program chooses its own counts.
    return Broker(name, lambda plan: nullcontext(partial(measure, plan)), dict.fromkeys(SHARED, 0))
