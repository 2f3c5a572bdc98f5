"""Times a few small networks on this machine's CPU: ceilings alone do not say how near its libraries come to them."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from forerun._util.progress import Progress
from forerun.collectors.campaign import read_campaign
from forerun.collectors.jobs import Job
from forerun.collectors.timing import BUSY_CORES
from forerun.collectors.worker import Worker
from forerun.data.measurement import Measurement
from forerun.workloads.core.runtimes import EAGER
from forerun.workloads.core.settings import Settings

CAMPAIGN = "cpu-probes"
BUDGET_S = 20
_WHAT = "Seconds of timing small networks on this CPU, once"
_SPARE_SHARE = 1 / 16  # of a large machine's cores, which always has something running
_MOST_DISTURBED = 3


def time_steps(settings: Settings, threads: int, progress: Progress) -> list[Measurement]:
    """Return a row for each step that ran undisturbed, in the settings' runtime and precision.

    They run in a process of their own, which leaves the caller's random numbers alone and can be stopped on time.
    """
    start_s = time.monotonic()
    rows = []
    disturbed = 0
    with closing(Worker("cpu", threads)) as worker:
        for job in _jobs(settings):
            spent_s = time.monotonic() - start_s
            progress(_WHAT, round(spent_s), BUDGET_S)
            result = worker.run(job, BUDGET_S, BUDGET_S - spent_s)
            if result is None:
                break
            is_disturbed = (result.row.details.get("foreign_cores") or 0) > max(BUSY_CORES, _SPARE_SHARE * threads)
            disturbed += is_disturbed
            if disturbed > _MOST_DISTURBED:
                break
            if result.row.is_usable and not is_disturbed:
                rows.append(result.row)
    progress(_WHAT, BUDGET_S, BUDGET_S)
    return rows


def _jobs(settings: Settings) -> Iterator[Job]:
    campaign = read_campaign(CAMPAIGN)
    for section in campaign.jobs:
        listed = {name: choices for name, choices in section.settings.items() if isinstance(choices, tuple)}
        if settings.runtime in listed.get("runtime", (EAGER.name,)):
            own = replace(settings, batch=listed["batch"][0], mode=listed.get("mode", (settings.mode,))[0])
            yield Job(campaign.name, section.model[0], own, replace(section.method, peak_memory=False))
