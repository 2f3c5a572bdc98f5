"""The registry of predictor families: one row says how a family is configured, fitted, stored and asked.

A row names its parts as "module:name", and each is imported on first use. So predicting imports neither the training
code nor torch. A family in another package joins through an entry point; see docs/plugins.md.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError, join_or
from forerun.models.learned.ensemble import LogFactors

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PLUGIN_GROUP = "forerun.families"
_Reference = str | Callable[..., Any]  # "module:name", or a plugin's own class or function


@dataclass(frozen=True, kw_only=True)
class Family:
    """One value of `--family`. It has a fitter, or else a trainer of its own."""

    name: str
    options_ref: _Reference = "forerun.train.options:NoOptions"
    table: str = "options"  # of a recipe, that holds the options
    predictor_ref: _Reference = "forerun.models.predictors.additive:AdditivePredictor"
    fitter_ref: _Reference = ""
    corrector_ref: _Reference = ""
    trainer_ref: _Reference = ""
    network_ref: _Reference = ""
    fixed_costs: tuple[str, ...] = ()  # the only costs that it learns; empty if a recipe chooses them
    reads_edges: bool = False  # between kernels, or a program's tokens, which are worked out with them
    sees_kernels_alone: bool = False  # so a kernel's factor is the same in any step
    takes_stacks: bool = False  # its corrector broadcasts over a first axis of members
    scales_host: bool = False  # even where no row waited for the host
    has_setup_terms: bool = False  # one for each device under each stack
    learns_jobs: bool = False  # from whole optimiser steps, on any number of GPUs
    learns_loads: bool = False  # from servers under load
    builds_on: str = ""  # a shipped predictor whose answers it corrects, and which `from_arrays` is also given
    needs_traces: bool = False  # among the features: figures over time
    needs_prior: bool = False  # among the features: a first guess at the target

    @property
    def options(self) -> Any:
        """The frozen dataclass of what a recipe may set."""
        return _load(self.options_ref)

    @property
    def predictor(self) -> Any:
        """The class whose `from_arrays` reads a stored predictor of this family."""
        return _load(self.predictor_ref)

    @property
    def fitter(self) -> Any:
        """The function from a `Task`, or a `TabularFitTask` of features, to one member's weights."""
        return _load(self.fitter_ref)

    @property
    def corrector(self) -> LogFactors | None:
        """The function from weights and a step to a log factor on each kernel. None if it corrects no kernels."""
        log_factors: LogFactors | None = _load(self.corrector_ref)
        return log_factors

    @property
    def trainer(self) -> Any:
        """The function from a recipe, rows and a split to a whole predictor. None if the family has a fitter."""
        return _load(self.trainer_ref)

    @property
    def network(self) -> Any:
        """The `Architecture` of a network that reads features. None for any other family."""
        return _load(self.network_ref)


def _load(reference: _Reference) -> Any:
    if not isinstance(reference, str):
        return reference
    return pkgutil.resolve_name(reference) if reference else None


def _by_name(*families: Family) -> dict[str, Family]:
    return {family.name: family for family in families}


GRAPH_FAMILIES = _by_name(
    Family(
        name="trees",
        options_ref="forerun.train.options:TreeOptions",
        table="trees",
        fitter_ref="forerun.train.fitters.boosted:fit",
        corrector_ref="forerun.models.learned.families.boosted:log_factors",
    ),
    Family(
        name="forest",
        options_ref="forerun.train.options:ForestOptions",
        table="trees",
        fitter_ref="forerun.train.fitters.forest:fit",
        corrector_ref="forerun.models.learned.families.forest:log_factors",
        scales_host=True,
    ),
    Family(
        name="mlp",
        options_ref="forerun.train.options:MlpOptions",
        table="network",
        fitter_ref="forerun.train.fitters.mlp:fit",
        corrector_ref="forerun.models.learned.families.mlp:log_factors",
        sees_kernels_alone=True,
        takes_stacks=True,
        has_setup_terms=True,
    ),
    Family(
        name="gnn",
        options_ref="forerun.train.options:DeepOptions",
        table="network",
        fitter_ref="forerun.train.fitters.deep:fit_gnn",
        corrector_ref="forerun.models.learned.families.gnn:log_factors",
        reads_edges=True,
    ),
    Family(
        name="transformer",
        options_ref="forerun.train.options:DeepOptions",
        table="network",
        fitter_ref="forerun.train.fitters.deep:fit_transformer",
        corrector_ref="forerun.models.learned.families.transformer:log_factors",
    ),
    Family(
        name="tokens",
        options_ref="forerun.train.options:DeepOptions",
        table="network",
        fitter_ref="forerun.train.fitters.deep:fit_tokens",
        corrector_ref="forerun.models.learned.families.tokens:log_factors",
        reads_edges=True,
    ),
    Family(
        name="flops",
        fitter_ref="forerun.train.fitters.baselines:fit_flops",
        corrector_ref="forerun.models.learned.families.baselines:by_flops",
        scales_host=True,
    ),
    Family(
        name="roofline",
        fitter_ref="forerun.train.fitters.baselines:fit_roofline",
        corrector_ref="forerun.models.learned.families.baselines:by_roofline",
        scales_host=True,
    ),
    Family(
        name="lut",
        options_ref="forerun.train.options:TableOptions",
        fitter_ref="forerun.train.fitters.baselines:fit_table",
        corrector_ref="forerun.models.learned.families.baselines:by_table",
        scales_host=True,
    ),
    Family(
        name="memory",
        options_ref="forerun.train.options:Boosting",
        table="trees",
        trainer_ref="forerun.train.trainers.memory:train_memory",
        predictor_ref="forerun.models.predictors.memory.predictor:MemoryPredictor",
        fixed_costs=("memory_bytes",),
    ),
    Family(
        name="utilisation",
        options_ref="forerun.train.options:Boosting",
        table="trees",
        trainer_ref="forerun.train.trainers.utilisation:train_utilisation",
        predictor_ref="forerun.models.predictors.utilisation:UtilisationPredictor",
        fixed_costs=("sm_activity", "sm_occupancy"),
    ),
    Family(
        name="training",
        options_ref="forerun.train.options:JobOptions",
        trainer_ref="forerun.train.trainers.training.trainer:train_jobs",
        predictor_ref="forerun.models.predictors.training.predictor:TrainingPredictor",
        fixed_costs=("latency_ms",),
        learns_jobs=True,
        builds_on="mlp",
    ),
    Family(
        name="serving",
        options_ref="forerun.train.options:ServingOptions",
        trainer_ref="forerun.train.trainers.serving.trainer:train_servers",
        predictor_ref="forerun.models.predictors.serving.predictor:ServingPredictor",
        fixed_costs=("tpot_ms", "ttft_ms"),
        learns_loads=True,
        builds_on="mlp",
    ),
    Family(
        name="mfu",
        trainer_ref="forerun.train.trainers.training.trainer:train_mfu",
        predictor_ref="forerun.models.predictors.training.mfu_baseline:MfuPredictor",
        fixed_costs=("latency_ms",),
        learns_jobs=True,
    ),
)

# These learn a target from a table's features, in place of a graph. A name may be in both registries.
_REGRESSION = "forerun.models.predictors.tabular.predictor:RegressionPredictor"
FEATURE_FAMILIES = _by_name(
    Family(
        name="attention",
        options_ref="forerun.train.options:AttentionOptions",
        table="network",
        fitter_ref="forerun.train.fitters.tabular:fit_network",
        network_ref="forerun.models.predictors.tabular.networks:ATTENTION",
        predictor_ref=_REGRESSION,
    ),
    Family(
        name="transformer",
        options_ref="forerun.train.options:AttentionOptions",
        table="network",
        fitter_ref="forerun.train.fitters.tabular:fit_network",
        network_ref="forerun.models.predictors.tabular.networks:TRANSFORMER",
        predictor_ref=_REGRESSION,
        needs_traces=True,
    ),
    Family(
        name="trees",
        options_ref="forerun.train.options:FeatureTrees",
        table="trees",
        fitter_ref="forerun.train.fitters.tabular:fit_trees",
        predictor_ref=_REGRESSION,
    ),
    Family(
        name="forest",
        options_ref="forerun.train.options:FeatureForest",
        table="trees",
        fitter_ref="forerun.train.fitters.tabular:fit_forest",
        predictor_ref=_REGRESSION,
    ),
    Family(
        name="tree",
        options_ref="forerun.train.options:FeatureTree",
        table="trees",
        fitter_ref="forerun.train.fitters.tabular:fit_forest",
        predictor_ref=_REGRESSION,
    ),
    Family(name="mean", fitter_ref="forerun.train.fitters.tabular:fit_mean", predictor_ref=_REGRESSION),
    Family(
        name="prior",
        fitter_ref="forerun.train.fitters.tabular:fit_nothing",
        predictor_ref=_REGRESSION,
        needs_prior=True,
    ),
)
TABLES = frozenset(family.table for family in (*GRAPH_FAMILIES.values(), *FEATURE_FAMILIES.values()))


def find_family(name: str, of_features: bool = False) -> Family | None:
    """Return a family that is built in or installed. None if there is none of that name."""
    if of_features:
        return FEATURE_FAMILIES.get(name)
    if name in GRAPH_FAMILIES:
        return GRAPH_FAMILIES[name]
    return _load_plugin(name) if name in plugins() else None


def family_named(name: str, of_features: bool = False) -> Family:
    """Return a family, or refuse with the names that there are."""
    if name == "attention" and not of_features:
        raise ForerunError("The attention family learns a column from the others. Say which, with --target COLUMN.")
    if family := find_family(name, of_features):
        return family
    if of_features:
        raise ForerunError(f"No family {name!r} learns a target from features. Choose {join_or(FEATURE_FAMILIES)}.")
    raise ForerunError(f"There is no family {name!r}. Choose {join_or({**GRAPH_FAMILIES, **plugins()})}.")


@cache
def plugins() -> Mapping[str, "EntryPoint"]:
    """Return the entry points of the families that other packages provide, by name."""
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group=PLUGIN_GROUP)}


def _load_plugin(name: str) -> Family:
    entry = plugins()[name]
    try:
        plugin = entry.load()
        if missing := [part for part in ("Options", "fit", "log_factors") if not hasattr(plugin, part)]:
            raise AttributeError(f"it has no {missing[0]}")
    except Exception as error:
        raise ForerunError(f"The family {name} ({entry.value}) does not load: {error}. Mend its package.") from error
    return Family(
        name=name,
        options_ref=plugin.Options,
        fitter_ref=plugin.fit,
        corrector_ref=plugin.log_factors,
        reads_edges=True,
        scales_host=True,
    )
