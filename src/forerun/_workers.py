"""Spreads independent jobs over this machine's cores."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_MAX_WORKERS = 8  # each holds its own copy of torch


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(jobs: int) -> int:
    return min(_cores(), _MAX_WORKERS, jobs)


@contextmanager
def worker_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    threads = max(1, _cores() // workers)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _share_cores, (threads,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _share_cores(threads: int) -> None:
    """Runs before torch, XGBoost or BLAS is loaded, each of which would take every core."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def map_in_workers(function: Callable[[_Job], _Result], jobs: Sequence[_Job], worthwhile: bool) -> Iterator[_Result]:
    """Results in the jobs' order. Starting workers takes seconds, so the caller says if it is `worthwhile`."""
    if not worthwhile or (workers := worker_count(len(jobs))) < 2:
        yield from map(function, jobs)
        return
    with worker_pool(workers) as pool:
        yield from pool.map(function, jobs)
