"""Finds the largest size that fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from forerun.api.query import Query
from forerun.api.remedies import suggest_remedies
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.memory.search import Largest, find_largest
from forerun.models.priors.engines import Engine
from forerun.results.fit import Fit
from forerun.workloads.core.generation import DEFAULT_NEW_TOKENS, pair_lengths
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.value_types import MAX_COUNT
from forerun.workloads.frontends.saved import SavedGraphSource

_SHORTEST_SEQ = 16


def find_fit(query: Query, settings: Settings, find: str | None, suggests: bool = True) -> Fit:
    """Find the largest batch or length that fits, or else the remedies for the smallest."""
    if find is None and settings.batch and (settings.seq or settings.input or not _has_length(query)):
        return _for_asked_batch(query, settings)
    if isinstance(query.source, SavedGraphSource):
        if not query.source.model:
            raise ForerunError(
                "This saved graph has one size, so there is none to find. Give the model itself, or use `predict`."
            )
        find = _setting_to_find(settings, find)
        settings = replace(query.source.with_model_defaults(settings), **{find: None})  # type: ignore[arg-type]
    if query.device.platform.is_synthesised:
        raise ForerunError("An FPGA has no batch to find. For the precision and reuse that fit, use `forerun sweep`.")
    if query.source.runtime:
        raise ForerunError("The memory of an MLIR program is not predicted. Use `forerun predict` for its other costs.")
    setting = _setting_to_find(settings, find)
    found = _find(query, settings, setting, suggests)
    if settings.mode == "generate" and find is None and not (settings.batch or settings.seq):
        return replace(found, alone=_find(query, settings, "seq"))
    return found


def _has_length(query: Query) -> bool:
    try:
        query.source.longest_seq()
    except ForerunError:
        return False
    return True


def _for_asked_batch(query: Query, settings: Settings) -> Fit:
    """With every size given, say whether that batch fits, what would make it, and the largest that does."""
    captured = query.capture(settings)
    prediction = query.prediction(captured)
    remedies = suggest_remedies(query, settings, captured) if prediction.fits is False else ()
    found = find_fit(query, replace(settings, batch=None), "batch", suggests=False)
    return replace(found, asked=settings.batch, prediction=prediction, remedies=remedies)


def _find(query: Query, settings: Settings, setting: str, suggests: bool = True) -> Fit:
    new_tokens = pair_lengths(settings.seq or 1, settings.new_tokens or DEFAULT_NEW_TOKENS)[1]
    unit = len(new_tokens) if setting == "batch" else 1  # listed requests repeat as a whole
    limit = MAX_COUNT // unit
    is_served = query.resolve(settings).backend.runtime.is_engine  # then the engine knows the limit
    if setting == "seq" and not is_served and (positions := query.source.longest_seq()):
        limit = positions - max(new_tokens) * (settings.mode == "generate")
        if limit < 1:
            raise _no_room_for_a_prompt(positions)

    def question_at(size: int) -> Settings:
        return replace(settings, **{setting: unit * size})  # type: ignore[arg-type]

    @cache
    def capture_at(size: int) -> CapturedStep:
        return query.capture(question_at(size))

    smallest = 1 if setting == "batch" or is_served else min(_SHORTEST_SEQ, limit)
    try:
        first = capture_at(smallest)
    except ForerunError:
        first = capture_at(smallest := 2 * smallest)  # batch norm cannot train on one sample
    if (room := query.predictors.memory.room(first)) is None:
        raise ForerunError(f"The memory of {query.device.name} is not known. Describe it in a file, with memory_gib.")
    if first.graph.step.has_unmodelled_weights:
        reasons = " ".join(first.graph.warnings)
        raise ForerunError(f"What fits cannot be told, since the size of the weights is not known. {reasons}")
    if not (first.engine.holds() if first.engine else room.holds(first.trace)):
        remedies = suggest_remedies(query, question_at(smallest), first) if suggests else ()
        return Fit(
            setting=setting,
            largest=None,
            largest_safe=None,
            limited_by="memory",
            prediction=query.prediction(first),
            remedies=remedies,
        )
    if first.engine:
        found = _largest_served(first.engine, setting, unit, limit)
    else:
        found = find_largest(lambda size: capture_at(size).trace, room, smallest, limit, degree=1 + (setting == "seq"))
    return Fit(
        setting=setting,
        largest=unit * found.size,
        largest_safe=found.with_spare and unit * found.with_spare,
        limited_by="limit" if found.is_limit else "memory",
        prediction=query.prediction(capture_at(found.size)),
    )


def _largest_served(engine: Engine, setting: str, unit: int, limit: int) -> Largest:
    """An engine's budget is arithmetic on the lengths, so no other size has to be captured."""

    def at(size: int) -> Engine:
        return engine.resized(**{setting: unit * size})

    def last(passes: Callable[[int], bool], most: int) -> int:
        return bisect_left(range(1, most + 1), True, key=lambda size: not passes(size))

    limit = engine.max_requests // unit if setting == "batch" else last(lambda size: not at(size).is_too_long, limit)
    if not limit:
        raise _no_room_for_a_prompt(engine.max_positions or 0)
    largest = last(lambda size: at(size).holds(), limit)
    safe = last(lambda size: at(size).holds(with_spare=True), largest)
    return Largest(largest, safe or None, is_limit=largest == limit)


def _no_room_for_a_prompt(positions: int) -> ForerunError:
    return ForerunError(f"The model's {positions:,} positions leave no room for a prompt. Lower --new-tokens.")


def _setting_to_find(settings: Settings, find: str | None) -> str:
    """Left to itself, the one that was not given."""
    setting = ("seq" if settings.batch and not settings.seq else "batch") if find is None else str(find).strip().lower()
    if setting not in ("batch", "seq"):
        raise ForerunError(f"--find {find} is not supported. Choose batch, seq, rate or concurrency.")
    if getattr(settings, setting):
        raise ForerunError(
            f"--{setting} is what fit has to find. Leave it out, or check one size with `forerun predict`."
        )
    if setting == "seq" and settings.input:
        raise ForerunError("--input fixes the length, so only the batch can be found. Leave out --batch and --find.")
    return setting
