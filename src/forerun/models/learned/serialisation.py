"""An ensemble as named arrays, and back."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.data.costs import COSTS
from forerun.models.core.card import Card
from forerun.models.core.costs import HOST, LATENCY
from forerun.models.core.prior_inputs import PriorInputs
from forerun.models.learned.ensemble import Ensemble, Member
from forerun.models.learned.families import family_named
from forerun.models.learned.feature_range import FeatureRange
from forerun.models.learned.inputs import Encoding
from forerun.models.learned.scales import Scales
from forerun.models.priors.kernels.roofline import TERMS
from forerun.models.priors.mlir.tokens import tokenise
from forerun.workloads.core.graph import Step

_Arrays = Mapping[str, NDArray[Any]]
_STREAMING = "largest_streaming_factor"
# The stored name of each of a member's `FeatureRange` arrays.
_DOMAIN = {f"domain_{field.name}": field.name for field in fields(FeatureRange)}


def member_arrays(member: Member) -> dict[str, NDArray[Any]]:
    """Return one member's weights and feature range, by the names that they are stored under."""
    return {**member.weights, **{name: getattr(member.feature_range, field) for name, field in _DOMAIN.items()}}


def load_member(arrays: _Arrays) -> Member:
    """Rebuild a member from what `member_arrays` gave."""
    weights = {name: array for name, array in arrays.items() if name not in _DOMAIN}
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise ValueError("a weight is not a number")
    return Member(weights, FeatureRange(*(arrays[name] for name in _DOMAIN)))


def ensemble_to_arrays(ensemble: Ensemble) -> dict[str, NDArray[Any]]:
    """Return all members' arrays, each under its member's number and its own name, as in "0/input"."""
    numbered = enumerate(map(member_arrays, ensemble.members))
    return {f"{number}/{name}": array for number, arrays in numbered for name, array in arrays.items()}


def encoding_to_dict(encoding: Encoding) -> dict[str, Any]:
    """Return what a card's `fitted` has to hold of an encoding."""
    exact = {"exact": list(encoding.exact)} if encoding.exact else {}
    limit = {_STREAMING: encoding.largest_streaming_factor} if encoding.largest_streaming_factor else {}
    return {"outputs": list(encoding.outputs), "scales": encoding.scales.factors} | exact | limit


def load_ensemble(card: Card, arrays: _Arrays) -> Ensemble:
    """Rebuild an ensemble, and raise ValueError if the arrays are not those that the card describes."""
    outputs = tuple(card.fitted.get("outputs", [LATENCY]))
    family = family_named(card.family)
    log_factors = family.corrector
    by_member = _split_by_member(arrays)
    if not log_factors or not card.schema.extends(card.features) or not set(outputs) <= {*COSTS, HOST}:
        raise ValueError("the weights do not fit the card")
    scales = Scales(card.devices, dict(card.fitted.get("scales", {})), sets_probed_apart=card.prior_revision > 3)
    encoding = Encoding(card.terms, outputs, scales, tuple(card.fitted.get("exact", ())))
    if _STREAMING in card.fitted:
        encoding = replace(encoding, largest_streaming_factor=max(1.0, float(card.fitted[_STREAMING])))
    if set(card.other_costs) != set(encoding.costs[1:]):
        raise ValueError("a cost has no errors on the card")
    ensemble = Ensemble(log_factors, tuple(map(load_member, by_member)), encoding, family.takes_stacks)
    # Trying it finds arrays of the wrong shape, whatever the family.
    if not np.isfinite([ensemble.corrected(_trial(card)).value(cost) for cost in encoding.costs]).all():
        raise ValueError("the weights give no number")
    return ensemble


def _split_by_member(arrays: _Arrays) -> list[_Arrays]:
    by_member: dict[int, dict[str, NDArray[Any]]] = defaultdict(dict)
    for key, array in arrays.items():
        if "/" in key:
            number, name = key.split("/", 1)
            by_member[int(number)][name] = array
        else:  # in formats 1 and 2, each array is a stack of all members'
            for place, part in enumerate(array):
                by_member[place][key] = part
    return [by_member[place] for place in sorted(by_member)]


def _trial(card: Card) -> PriorInputs:
    """A step of one kernel, in the card's first regime."""
    regime = card.regimes[0]
    ones = np.ones(1)
    return PriorInputs(
        op_class=np.zeros(1, np.intp),
        features=np.zeros((1, len(card.schema.features)), np.float32),
        roofline_s=np.ones((1, len(TERMS))),
        flops=ones,
        kernel_of=np.zeros(1, np.intp),
        host_s=ones,
        waits=np.zeros(1, np.bool_),
        device=card.devices[regime.device],
        stack=regime.stack,
        runtime=regime.runtime,
        step=Step(regime.mode, regime.precision, 1, 1, 1, 1),
        replayed_bytes=(1, 1, 1),
        layer_costs=np.ones((1, len(card.schema.counted))),
        tokens=tokenise("", ""),
    )
