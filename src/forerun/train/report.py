"""What a model card says of its training: errors on families left out, and where the rows came from."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from forerun.data.measurement import Measurement
from forerun.data.sources import public_sources
from forerun.models.card import COVERAGE, Errors
from forerun.train.recipe import Recipe
from forerun.workloads.cache import library_versions

_ROWS_FOR_OWN_INTERVAL = 40  # with fewer, a regime borrows the errors of its device, or else of all rows


def regime_errors(regime: tuple[str, ...], ratios: Mapping[tuple[str, ...], list[float]]) -> Errors:
    """A regime's key starts with its device."""
    of_device = [ratio for key, found in ratios.items() if key[0] == regime[0] for ratio in found]
    for candidates in (ratios.get(regime, []), of_device):
        if len(candidates) >= _ROWS_FOR_OWN_INTERVAL:
            return errors_of(candidates)
    return errors_of([ratio for found in ratios.values() for ratio in found])


def errors_of(measured_over_predicted: Sequence[float]) -> Errors:
    ratios = np.array(measured_over_predicted)
    low, high = np.quantile(ratios, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
    mape_percent = 100 * np.abs(1 / ratios - 1).mean()
    return Errors(len(ratios), round(float(mape_percent), 2), round(min(1.0, low), 4), round(max(1.0, high), 4))


def provenance(recipe: Recipe, rows: Iterable[Measurement], test_groups: Collection[str]) -> dict[str, Any]:
    rows, sources = sorted(rows, key=lambda row: row.sample_id), public_sources()
    labels = json.dumps([(row.sample_id, *(row.costs.get(cost) for cost in recipe.costs)) for row in rows])
    return {
        "sources": [
            {"name": name}
            | {key: said for key in ("licence", "caveat", "credit") if (said := getattr(sources.get(name), key, None))}
            for name in sorted({row.source for row in rows})
        ],
        "rows": len(rows),
        "rows_sha256": hashlib.sha256(labels.encode()).hexdigest(),
        "test_groups": sorted(test_groups),
        "recipe": recipe.to_dict(),
        "libraries": library_versions(),
    }
