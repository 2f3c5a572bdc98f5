"""Fits how far each kind of gap widens an interval, from networks that were trained with such a gap."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from forerun.models.core.captured_step import KERNEL
from forerun.models.core.card import COVERAGE, Card
from forerun.models.core.gaps import Gap, gap_key
from forerun.models.core.network import stack_term
from forerun.models.core.uncertainty import balance_doublings
from forerun.train.data.corpus import Corpus
from forerun.workloads.core.stacks import stack_version

RegimeKey = tuple[str, str, str, str, str]  # as in `Regime`
KIND = "gpu"  # no other kind of device has been measured in enough ways
_LEAST_ROWS = 20  # on each side of a gap
_LEAST_JUDGED_ROWS, _LEAST_HOSTS = 40, 5
_LEAST_FACTOR = 1.03  # allows for gaps unlike those that were tried


def regimes_to_hide(corpus: Corpus) -> dict[Gap, frozenset[RegimeKey]]:
    """Return, for each gap that the rows can be given, the regimes whose absence makes it."""
    counts = np.bincount(corpus.regime_of, minlength=len(corpus.regimes)).tolist()
    rows = {
        regime: count
        for regime, count in zip(corpus.regimes, counts, strict=True)
        if regime[2] != KERNEL and corpus.devices[regime[0]].kind == KIND
    }
    found = {
        Gap.STACK: _newest_stacks(rows),
        Gap.PRECISION: _one_on_each_device(rows, lambda regime: "16" in regime[4], lambda regime: regime[2:4]),
        Gap.RUN_ON_DEVICE: _one_on_each_device(rows, lambda regime: regime[2:4], lambda _: None),
        Gap.RUN: _rarer_mode(rows),
    }
    return {gap: hidden for gap, regimes in found.items() if (hidden := frozenset(regimes))}


def _well_measured(rows: Mapping[RegimeKey, int], trait: Callable[[RegimeKey], Hashable]) -> list[Hashable]:
    """The values of a trait that have enough rows, the commonest first."""
    totals = Counter[Hashable]()
    for regime, count in rows.items():
        totals[trait(regime)] += count
    return [value for value, count in totals.most_common() if count >= _LEAST_ROWS]


def _grouped(rows: Mapping[RegimeKey, int], key: Callable[[RegimeKey], Hashable]) -> list[dict[RegimeKey, int]]:
    groups: dict[Hashable, dict[RegimeKey, int]] = defaultdict(dict)
    for regime in sorted(rows):
        groups[key(regime)][regime] = rows[regime]
    return list(groups.values())


def _newest_stacks(rows: Mapping[RegimeKey, int]) -> Iterator[RegimeKey]:
    """Two stacks of one device are as a rule two sources' machines too, so this also leaves a source out."""
    for alike in _grouped(rows, lambda regime: (regime[0], *regime[2:])):
        stacks = list(map(str, _well_measured(alike, lambda regime: stack_term(regime[1]))))
        if len(stacks) > 1:
            newest = max(stacks, key=stack_version)
            device = next(iter(alike))[0]
            yield from (regime for regime in rows if (regime[0], stack_term(regime[1])) == (device, newest))


def _one_on_each_device(
    rows: Mapping[RegimeKey, int], trait: Callable[[RegimeKey], Hashable], context: Callable[[RegimeKey], Hashable]
) -> Iterator[RegimeKey]:
    """Where a device has several values of a trait in one context, it loses one that another device keeps."""
    keepers = Counter[Hashable]()
    groups = _grouped(rows, lambda regime: (regime[0], context(regime)))
    values = [[(context(next(iter(alike))), value) for value in _well_measured(alike, trait)] for alike in groups]
    keepers.update(value for own in values for value in own)
    for alike, own in zip(groups, values, strict=True):
        spared = max(own, key=keepers.__getitem__) if len(own) > 1 else None
        if spared and keepers[spared] > 1:
            keepers[spared] -= 1
            yield from (regime for regime in alike if trait(regime) == spared[1])


def _rarer_mode(rows: Mapping[RegimeKey, int]) -> list[RegimeKey]:
    modes = _well_measured(rows, lambda regime: regime[2])
    return [regime for regime in rows if regime[2] == modes[-1]] if len(modes) > 1 else []


def with_gap_factor(card: Card, gap: Gap, moves: Sequence[float]) -> Card:
    """Return the card with the factor that covers how far a gap moves predictions.

    `moves` are those of a network with the gap, over those of one without. Their errors would not do: where a regime's
    own interval is wide, it would hide a gap that matters beside a narrow one.
    """
    if len(moves) < _LEAST_JUDGED_ROWS:
        return card
    factor = max(_LEAST_FACTOR, float(np.exp(np.quantile(np.abs(np.log(moves)), COVERAGE, method="weibull"))))
    return replace(card, gap_factors={**card.gap_factors, gap_key(KIND, gap): round(factor, 3)})


def with_host_factor(card: Card, waiting: Sequence[tuple[str, float]]) -> Card:
    """Return the card with the factor that covers steps which waited for a host that their network never saw.

    `waiting` has each one's device, and its measured over predicted time.
    """
    has_enough_hosts = len(dict(waiting)) >= _LEAST_HOSTS
    return with_gap_factor(card, Gap.HOST, [ratio for _, ratio in waiting]) if has_enough_hosts else card


def with_balance_factor(card: Card, lots: Sequence[Collection[str]]) -> Card:
    """Return the card with the usual distance of a GPU left out from the others, which their errors already hold.

    Each of `lots` names the devices that one network was trained without.
    """
    gpus = [device for device in card.devices.values() if device.kind == KIND]
    doublings = [
        balance_doublings(device, (other for other in gpus if other.name not in lot))
        for lot in lots
        for device in gpus
        if device.name in lot
    ]
    if not doublings:
        return card
    factor = round(2 ** statistics.median(doublings), 3)
    return replace(card, gap_factors={**card.gap_factors, gap_key(KIND, Gap.BALANCE): factor})
