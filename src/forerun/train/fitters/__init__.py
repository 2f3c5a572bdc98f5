"""How each family is fitted. To add one, give it a line here and in `models.correctors`; or see docs/plugins.md."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from forerun.errors import ForerunError, one_of
from forerun.models.correctors import plugin, plugins
from forerun.train import options

BASELINES = ("flops", "roofline", "lut")


class Family(NamedTuple):
    options: type[Any]
    table: str  # of a recipe, that holds the options
    fitter: str = ""  # imported on first use; none for a family with a trainer of its own
    scales_host: bool = False  # even where no row waited for the host


_BUILT_IN = {
    "trees": Family(options.TreeOptions, "trees", "boosted:fit"),
    "forest": Family(options.ForestOptions, "trees", "forest:fit", scales_host=True),
    "mlp": Family(options.MlpOptions, "network", "mlp:fit"),
    "gnn": Family(options.DeepOptions, "network", "deep:fit_gnn"),
    "transformer": Family(options.DeepOptions, "network", "deep:fit_transformer"),
    "flops": Family(options.NoOptions, "options", "baselines:fit_flops", scales_host=True),
    "roofline": Family(options.NoOptions, "options", "baselines:fit_roofline", scales_host=True),
    "lut": Family(options.TableOptions, "options", "baselines:fit_table", scales_host=True),
    "memory": Family(options.Boosting, "trees"),
    "utilisation": Family(options.Boosting, "trees"),
}
TABLES = frozenset(family.table for family in _BUILT_IN.values())


def family_named(name: str) -> Family:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in plugins():
        raise ForerunError(f"There is no family {name!r}. Choose {one_of({**_BUILT_IN, **plugins()})}.")
    return Family(plugin(name).Options, "options", name, scales_host=True)


def fitter_of(name: str) -> Callable[[Any], Any]:
    """From a `Task` to a member's weights."""
    if name not in _BUILT_IN:
        return plugin(name).fit  # type: ignore[no-any-return]
    module, _, function = _BUILT_IN[name].fitter.partition(":")
    return getattr(import_module(f"{__name__}.{module}"), function)  # type: ignore[no-any-return]
