"""Trains a predictor of any general family.

Each member of the ensemble leaves out one fold of families, and its errors on them set the intervals. Further
members also leave out some devices, stacks, precisions or modes, which sets the intervals of those never seen.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._util.progress import Progress
from forerun._util.workers import map_in_workers
from forerun.devices import Device
from forerun.errors import ForerunError
from forerun.models.core.captured_step import KERNEL
from forerun.models.core.card import ROWS_FOR_OWN_INTERVAL, Card, Regime, Validation
from forerun.models.core.costs import HOST, LATENCY, cost_floor
from forerun.models.core.feature_schema import KERNELS
from forerun.models.core.gaps import Gap
from forerun.models.core.intervals import NOTABLE_SHARE
from forerun.models.core.network import TermKind, architecture_term, major_stack_term, setup_term, stack_term
from forerun.models.core.uncertainty import unseen_keys
from forerun.models.learned.ensemble import Ensemble, Member
from forerun.models.learned.families import family_named
from forerun.models.learned.feature_range import FeatureRange
from forerun.models.learned.inputs import Encoding
from forerun.models.learned.serialisation import encoding_to_dict, load_member, member_arrays
from forerun.models.predictors.additive import AdditivePredictor
from forerun.train.data.checkpoint import Checkpoint, checkpoint_folder, under_prefix, with_prefix
from forerun.train.data.corpus import Corpus
from forerun.train.data.fit_task import Samples, Task, subsample
from forerun.train.data.kernel_rows import kernel_pools
from forerun.train.data.left_out_errors import summarise_errors
from forerun.train.data.splits import Split
from forerun.train.recipe import Recipe
from forerun.train.trainers import gaps
from forerun.train.trainers.card_errors import regime_errors
from forerun.train.trainers.scaling import exact_costs, fit_scales, host_term_logs
from forerun.workloads.core.runtimes import RUNTIMES

_ROWS_WORTH_WORKERS = 500
_JUDGED_KERNELS = 4000
_LEAST_JUDGED_ROWS, _JUDGED_ROWS_A_DEVICE = 10, 100
_POLL_S = 0.5
# A GPU known only from small steps may have its slow convolutions spread over all its kernels.
_LARGEST_STREAMING_FACTOR = 1.5


@dataclass(frozen=True)
class Job:
    """One member, and what it must not see."""

    family: str
    options: Any
    seed: int
    groups: frozenset[str]
    devices: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None
    gap: Gap | None = None  # that the absence of `regimes` makes
    regimes: frozenset[gaps.RegimeKey] = frozenset()

    @property
    def is_kept(self) -> bool:
        """Whether it joins the ensemble. The others only set intervals."""
        return not (self.devices or self.regimes)


class Fitted(NamedTuple):
    """One fitted member, and how it did on the rows that it did not see."""

    member: Member
    rows: NDArray[np.intp]  # of the corpus, that it was judged on
    ratios: NDArray[np.float64]  # measured over predicted, by row and cost
    host_shares: NDArray[np.float64]  # of each row's predicted latency
    curve: list[float]  # its validation error at each check


def build_encoding(corpus: Corpus, family: str, other_hosts: bool = False) -> Encoding:
    """Return the device terms, outputs and scales that all of a predictor's members share."""
    scales = fit_scales(corpus, other_hosts)
    terms = _terms(corpus, family)
    with_host = family_named(family).scales_host or any(map(scales.knows_host, corpus.devices.values()))
    outputs = corpus.costs
    if with_host and LATENCY in corpus.costs:
        outputs += (HOST,)
    largest = _LARGEST_STREAMING_FACTOR if other_hosts and corpus.schema is KERNELS else None
    return Encoding(tuple(terms), outputs, scales, exact_costs(corpus), tuple(terms.values()), largest)


def _terms(corpus: Corpus, family: str) -> dict[str, TermKind]:
    """The devices' terms, and then the others in the order of their names."""
    shared: dict[str, TermKind] = {}
    for device, stack, _, runtime, _ in corpus.regimes:
        if family_named(family).has_setup_terms:
            shared |= {major_stack_term(stack): TermKind.STACK, setup_term(device, stack): TermKind.SETUP}
        else:
            shared[stack_term(stack)] = TermKind.STACK
        if len(corpus.devices) > 1 and (architecture := architecture_term(corpus.devices[device], RUNTIMES[runtime])):
            shared[architecture] = TermKind.ARCHITECTURE
    return dict.fromkeys(corpus.devices, TermKind.DEVICE) | dict(sorted(shared.items()))


def member_jobs(recipe: Recipe, split: Split) -> list[Job]:
    """Return a job for each member of the ensemble, each of which leaves out one fold."""
    folds = split.folds[: recipe.members or None]
    return [Job(recipe.family, recipe.options, recipe.seed + number, fold) for number, fold in enumerate(folds)]


def _device_jobs(recipe: Recipe, corpus: Corpus, members: Sequence[Job]) -> list[Job]:
    """Return the further members, each of which leaves some devices out."""
    if not recipe.devices_left_out:
        return []
    left_out: list[list[str]] = [[] for _ in range(recipe.devices_left_out)]
    for designs in _designs_by_kind(corpus):
        if len(designs) < 2:  # another design of its kind has to remain
            continue
        chosen = designs if len(left_out) > 1 else designs[:1]
        for number, siblings in enumerate(chosen):
            left_out[number % len(left_out)] += siblings
    return [
        replace(_shorter(members, number), devices=tuple(names)) for number, names in enumerate(filter(None, left_out))
    ]


def _gap_jobs(recipe: Recipe, corpus: Corpus, members: Sequence[Job]) -> list[Job]:
    """Return the further members, each of which leaves out one kind of thing."""
    hidden = gaps.regimes_to_hide(corpus) if recipe.fits_gaps and corpus.costs[0] == LATENCY else {}
    return [replace(_shorter(members, number), gap=gap, regimes=hidden[gap]) for number, gap in enumerate(hidden)]


def _shorter(members: Sequence[Job], number: int) -> Job:
    """One of the members, with half the steps and a seed of its own."""
    job = members[number % len(members)]
    options = job.options
    if hasattr(options, "steps"):
        options = replace(options, steps=max(100, options.steps // 2))
    return replace(job, options=options, seed=members[0].seed + len(members) + number)


def _designs_by_kind(corpus: Corpus) -> Iterator[list[list[str]]]:
    """For each kind, yield the names of its devices that have data sheets, in sets that leave together."""
    by_kind: dict[str, list[Device]] = defaultdict(list)
    for device in corpus.devices.values():
        if device.has_data_sheet and not device.platform.is_synthesised:
            by_kind[device.kind].append(device)
    for devices in by_kind.values():
        designs: dict[str, list[str]] = defaultdict(list)
        for device in devices:
            designs[device.compute_capability or device.name].append(device.name)
        if len(designs) == 1 and devices[0].platform.queues_kernels:  # siblings are all that there is to go by
            designs = {device.name: [device.name] for device in devices}
        yield [designs[design] for design in sorted(designs)]


def _judged_rows(corpus: Corpus, job: Job) -> NDArray[np.intp]:
    """On a device left out, each counts about alike, so one with few models is judged on those of any family."""
    in_fold = corpus.in_groups(job.groups)
    is_kernel = corpus.is_kernel
    if job.is_kept:
        return np.concatenate(
            [np.flatnonzero(in_fold & ~is_kernel), subsample(np.flatnonzero(in_fold & is_kernel), _JUDGED_KERNELS)]
        )
    runs = defaultdict[tuple[object, ...], set[gaps.RegimeKey]](set)
    for regime in corpus.regimes:
        if regime[0] in job.devices or regime in job.regimes:
            runs[regime[0], regime[2] == KERNEL, regime[3], "16" in regime[4]].add(regime)
    found = []
    for regimes in runs.values():
        rows = corpus.in_regimes(regimes)
        is_enough = (rows & in_fold).sum() >= _LEAST_JUDGED_ROWS
        found.append(subsample(np.flatnonzero(rows & in_fold if is_enough else rows), _JUDGED_ROWS_A_DEVICE))
    return np.concatenate(found)


def run_job(corpus: Corpus, encoding: Encoding, job: Job) -> Fitted | None:
    """Fit and judge one member, or take it from a checkpoint. None if the job leaves nothing to learn from."""
    checkpoint = job.checkpoint or Checkpoint()
    finished = Checkpoint(checkpoint.path and checkpoint.path.with_suffix(".done"))
    if stored := finished.load():
        member = load_member(under_prefix("member", stored))
        return Fitted(member, stored["rows"], stored["ratios"], stored["host_shares"], finished.errors)
    in_fold = corpus.in_groups(job.groups)
    is_hidden = corpus.on_devices(*job.devices) | corpus.in_regimes(job.regimes)
    seen = np.flatnonzero(~in_fold & ~is_hidden)
    validation = np.flatnonzero(in_fold & ~is_hidden)
    if not len(seen):
        return None
    encoding = replace(encoding, scales=encoding.scales.without(job.devices))
    steps = map(corpus.prior_inputs, seen[~corpus.is_kernel[seen]].tolist())
    feature_range = FeatureRange.from_steps(
        chain(steps, (pool.prior_inputs for pool in kernel_pools(corpus, seen))), corpus.schema
    )
    taught, checked = (Samples(corpus, rows, encoding, feature_range) for rows in (seen, validation))
    fit = family_named(job.family).fitter
    host_logs = host_term_logs(corpus, seen, encoding)
    weights = fit(Task(taught, checked, encoding.outputs, job.options, job.seed, checkpoint, host_logs))
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise ForerunError(f"Fitting the {job.family} family diverged. Lower its learning rate, or check the labels.")
    member = Member({name: np.asarray(array) for name, array in weights.items()}, feature_range)

    judged = _judged_rows(corpus, job)
    alone = ensemble(job, [member], encoding)
    answers = (alone.corrected(corpus.prior_inputs(row), not job.devices) for row in judged.tolist())
    figures = [[*(each.value(cost) + cost_floor(cost) for cost in corpus.costs), each.host_share] for each in answers]
    predicted = np.reshape(figures, (len(judged), len(corpus.costs) + 1))
    ratios, host_shares = corpus.measured[judged] / predicted[:, :-1], predicted[:, -1].copy()
    finished.errors = checkpoint.errors
    verdicts = {"rows": judged, "ratios": ratios, "host_shares": host_shares}
    finished.save(with_prefix("member", member_arrays(member)) | verdicts)
    checkpoint.report(1)
    return Fitted(member, judged, ratios, host_shares, checkpoint.errors)


def ensemble(job: Job, members: Sequence[Member], encoding: Encoding) -> Ensemble:
    """Join fitted members of the job's family."""
    family = family_named(job.family)
    assert family.corrector
    return Ensemble(family.corrector, tuple(members), encoding, family.takes_stacks)


class Trained(NamedTuple):
    """A trained predictor, and how its fit went."""

    predictor: AdditivePredictor
    curves: list[list[float]]  # of each member
    resumed: bool


def train_additive(recipe: Recipe, corpus: Corpus, split: Split, provenance: Any, progress: Progress) -> Trained:
    """Fit every member, and return the predictor with intervals from their errors."""
    encoding = build_encoding(corpus, recipe.family, recipe.other_hosts)
    jobs = member_jobs(recipe, split)
    jobs += _device_jobs(recipe, corpus, jobs) + _gap_jobs(recipe, corpus, jobs)
    digest = hashlib.sha256(repr((corpus.digest, recipe.to_dict())).encode()).hexdigest()[:20]
    with checkpoint_folder(digest) as folder:
        resumed = any(folder.glob("*.done")) or any(folder.glob("*.state"))
        jobs = [replace(job, checkpoint=Checkpoint(folder / f"{number}.state")) for number, job in enumerate(jobs)]
        with _watch_progress(jobs, progress):
            results = list(map_in_workers(partial(run_job, corpus, encoding), jobs, is_worth_workers(corpus)))
    done = [(job, fitted) for job, fitted in zip(jobs, results, strict=True) if fitted]
    first, *others = (_validation(corpus, done, column) for column in range(len(corpus.costs)))
    card = Card(
        name=recipe.name,
        family=recipe.family,
        features=corpus.schema.names,
        terms=encoding.terms,
        devices=corpus.devices,
        regimes=first.regimes,
        unseen_device=first.unseen_device,
        provenance=provenance,
        fitted=encoding_to_dict(encoding) | ({"other_hosts": True} if recipe.other_hosts else {}),
        other_costs=dict(zip(corpus.costs[1:], others, strict=True)),
        valid_range=corpus.valid_range,
    )
    if recipe.fits_gaps:
        card = _with_gap_factors(card, corpus, encoding, done)
    members = [fitted for job, fitted in done if job.is_kept]
    predictor = AdditivePredictor(card, ensemble(jobs[0], [each.member for each in members], encoding))
    return Trained(predictor, [each.curve for each in members], resumed)


def _with_gap_factors(card: Card, corpus: Corpus, encoding: Encoding, done: Sequence[tuple[Job, Fitted]]) -> Card:
    """The host has a gap of its own, so the steps that wait for it say nothing of the others."""
    waiting: list[tuple[str, float]] = []
    for job, fitted in done:
        ratios = fitted.ratios[:, 0]
        if job.gap:
            is_busy = (fitted.host_shares <= NOTABLE_SHARE) & np.isfinite(ratios)
            twin = next(each.member for other, each in done if other.is_kept and other.groups == job.groups)
            without_gap, rows = ensemble(job, [twin], encoding), fitted.rows[is_busy]
            twins_ms = [without_gap.corrected(corpus.prior_inputs(row)).value(LATENCY) for row in rows.tolist()]
            moves = corpus.measured[rows, 0] / ratios[is_busy] / twins_ms
            card = gaps.with_gap_factor(card, job.gap, moves.tolist())
        elif job.devices:
            waits = _waits_for_host(corpus, fitted, 1 - NOTABLE_SHARE) & np.isfinite(ratios)
            devices = (corpus.regimes[place][0] for place in corpus.regime_of[fitted.rows[waits]])
            waiting += zip(devices, ratios[waits], strict=True)
    card = gaps.with_balance_factor(card, [job.devices for job, _ in done])
    return gaps.with_host_factor(card, waiting)


def _waits_for_host(corpus: Corpus, fitted: Fitted, least_share: float) -> NDArray[np.bool_]:
    """For each row that was judged, whether it is a model's step with so much of its time in a queue's host."""
    queues = np.array([corpus.devices[regime[0]].platform.queues_kernels for regime in corpus.regimes])
    is_queued_step = (queues[corpus.regime_of] & ~corpus.is_kernel)[fitted.rows]
    found: NDArray[np.bool_] = is_queued_step & (fitted.host_shares > least_share)
    return found


def is_worth_workers(corpus: Corpus) -> bool:
    """Return whether a corpus is large enough to repay starting worker processes."""
    return len(corpus) >= _ROWS_WORTH_WORKERS


def _validation(corpus: Corpus, done: Sequence[tuple[Job, Fitted]], column: int) -> Validation:
    by_regime: dict[tuple[str, ...], list[float]] = defaultdict(list)
    by_kind = defaultdict[str, list[float]](list)
    by_run = defaultdict[str, list[float]](list)
    # Designs that have no DSP block, and were known to have none, would make the others' interval too narrow.
    is_moot = np.maximum(corpus.measured[:, column], corpus.prior[:, column]) == cost_floor(corpus.costs[column])
    is_moot &= not all(is_moot[fitted.rows].all() for _, fitted in done)
    for job, fitted in done:
        if job.gap:
            continue
        is_significant = ~is_moot[fitted.rows]
        if job.devices and (is_busy := ~_waits_for_host(corpus, fitted, NOTABLE_SHARE)).mean() > NOTABLE_SHARE:
            is_significant &= is_busy  # the host's time is widened apart
        for row, ratio in zip(
            fitted.rows[is_significant].tolist(), fitted.ratios[is_significant, column].tolist(), strict=True
        ):
            regime = corpus.regimes[corpus.regime_of[row]]
            if np.isfinite(ratio) and job.devices:
                exact, general = unseen_keys(corpus.devices[regime[0]].kind, *regime[2:])
                by_kind[general].append(ratio)
                by_run[exact].append(ratio)
            elif np.isfinite(ratio):
                by_regime[regime].append(ratio)
    if not by_regime:
        raise ForerunError(
            f"No family that was left out has {corpus.costs[column]}, so it would have no interval. "
            "Measure it on more families, or leave that cost out."
        )
    measured = {corpus.regimes[place] for place in corpus.regime_of[np.isfinite(corpus.measured[:, column])].tolist()}
    keys: list[tuple[str, str, str, str, str]] = sorted(measured)
    regimes = tuple(Regime(*key, regime_errors(key, by_regime), len(by_regime.get(key, ()))) for key in keys)
    by_kind |= {key: ratios for key, ratios in by_run.items() if len(ratios) >= ROWS_FOR_OWN_INTERVAL}
    return Validation(regimes, {kind: summarise_errors(ratios) for kind, ratios in sorted(by_kind.items())})


@contextmanager
def _watch_progress(jobs: Sequence[Job], progress: Progress) -> Iterator[None]:
    def watch() -> None:
        while not stop.wait(_POLL_S):
            shares = [job.checkpoint.share_done() for job in jobs if job.checkpoint]
            progress(f"Fitting {len(jobs)} members (%)", round(100 * sum(shares) / len(jobs)), 100)

    stop = threading.Event()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
