"""Keeps what was captured, so that another question about a model needs neither torch nor the model.

A model that has an identity is kept on disk too. A user's own is kept in memory, for as long as it stays the same.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from forerun.errors import ForerunError
from forerun.workloads.cache import memory
from forerun.workloads.cache.capturer import Capturer
from forerun.workloads.cache.files import CacheFiles, model_key, trim
from forerun.workloads.cache.memory import Entry, forget
from forerun.workloads.cache.sharing import any_attention, widest_config
from forerun.workloads.captured_model import CapturedModel
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.graph import MAX_OPS, Graph
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source
from forerun.workloads.resizing import probing
from forerun.workloads.resizing.sizes import SizeRules, Sizes, without_sizes

__all__ = ["Lookup", "forget", "load_or_capture", "trim"]


def load_or_capture(
    source: Source,
    settings: Settings,
    dispatch_config: DispatchConfig,
    warn: Callable[[str], None],
    foresees: bool = False,
) -> Graph:
    """Return a question's graph: kept, derived from what is kept, or else captured.

    With `foresees`, a capture at once prepares for other sizes. Trouble with the cache goes to `warn`.
    """
    is_kept = source.identity is not None or memory.OUTLIVES_QUESTION.get()
    return Lookup(source, settings, dispatch_config, warn).graph(foresees and is_kept)


class Lookup:
    """One question's way through the cache. Without `warn`, nothing is read from the disk or written to it."""

    def __init__(
        self, source: Source, settings: Settings, dispatch_config: DispatchConfig, warn: Callable[[str], None] | None
    ) -> None:
        self._source = source
        self._settings = settings.for_one_gpu()
        self._own_config = dispatch_config
        # A graph with no attention in it holds for every choice of attention kernels, and so for more devices.
        self._shared_config = any_attention(dispatch_config)
        self._files = CacheFiles(source, warn) if warn and source.identity is not None else None
        self._model_key: Hashable
        if source.identity is not None:
            self._model_key = model_key(source) if warn else source.own_key
        else:  # a circuit depends on the values of the weights, which `memory_key` leaves out
            self._model_key = source.own_key if dispatch_config.is_synthesised else source.memory_key
        self._fixed = without_sizes(settings.for_capture())
        self._example_batch = None if settings.input else source.example_batch  # `input` replaces the examples
        self._asked = settings.batch, settings.seq, settings.new_tokens, self._example_batch

    def graph(self, foresees: bool = False) -> Graph:
        """Return the question's graph."""
        for find in (self._in_memory, self._on_disk):
            for config in (self._own_config, self._shared_config):
                graph = find(config)
                if graph and len(graph.ops) <= MAX_OPS.get():
                    return graph
        refusal_key = self._settings, self._own_config
        if refusal := self._source.refusals.get(refusal_key):
            raise ForerunError(refusal)
        try:
            return self._captured(foresees)
        except ForerunError as error:
            self._source.refusals[refusal_key] = str(error)
            raise

    def model(self, is_thorough: bool = False) -> CapturedModel | None:
        """Return all that is known of the model under these settings. `is_thorough` first tries far-off sizes too."""
        config = self._config_for(self.graph(foresees=True))
        entry = self._recalled(config)
        if entry.model and is_thorough:
            self._capturer(entry.model, config).cover_usual_sizes()
            self._store(config, entry)
        return entry.model

    def _key(self, config: DispatchConfig) -> Hashable:
        return self._model_key, self._fixed, config

    def _on_file(self, config: DispatchConfig) -> list[object]:
        return [self._fixed.chosen(), config.to_dict()]

    def _recalled(self, config: DispatchConfig) -> Entry:
        entry = memory.recall(self._key(config))
        return entry if entry.values_key is None or entry.values_key == self._source.values_key else Entry()

    def _in_memory(self, config: DispatchConfig) -> Graph | None:
        entry = self._recalled(config)
        return self._answered(config, entry, entry.graphs.get(self._asked) or self._derived(entry))

    def _on_disk(self, config: DispatchConfig) -> Graph | None:
        if not self._files:
            return None
        entry = self._recalled(config)
        if stored := self._files.read_model(self._on_file(config)):
            entry.model = stored  # another process may have added to it
            memory.keep(self._key(config), entry)
        graph = self._derived(entry) or self._files.read_graph([*self._on_file(config), self._asked])
        return self._answered(config, entry, graph)

    def _derived(self, entry: Entry) -> Graph | None:
        batch = self._settings.batch or self._example_batch
        return entry.model.derive(replace(self._settings, batch=batch)) if entry.model else None

    def _answered(self, config: DispatchConfig, entry: Entry, graph: Graph | None) -> Graph | None:
        if graph:
            entry.add(self._asked, graph)
            memory.keep(self._key(config), entry)
        return graph

    def _captured(self, foresees: bool) -> Graph:
        source, settings = self._source, self._settings
        rules: SizeRules | None = None
        with suppress(ForerunError):  # capturing will say why
            rules = source.size_rules(settings, self._own_config)
        sizes = rules.sizes(settings) if rules else Sizes(0)
        asked = probing.logged(partial(source.capture, settings, self._own_config), sizes)
        config = self._config_for(asked.graph)
        entry = self._recalled(config)
        if rules and rules.is_resizable:
            entry.model = entry.model or CapturedModel(rules)
            self._capturer(entry.model, config).learn(asked, foresees)
        if asked.log.has_read_values or not entry.model:
            entry.values_key = source.values_key
        self._store(config, entry)
        if self._files and not (entry.model and entry.model.holds(sizes)):
            self._files.write_graph([*self._on_file(config), self._asked], asked.graph)
        self._answered(config, entry, asked.graph)
        return asked.graph

    def _capturer(self, model: CapturedModel, config: DispatchConfig) -> Capturer:
        def capture(settings: Settings) -> Graph:
            graph = self._source.capture(settings, self._own_config)
            if self._config_for(graph) != config:
                raise ForerunError("it attends at some sizes only")
            return graph

        return Capturer(model, self._settings, capture)

    def _store(self, config: DispatchConfig, entry: Entry) -> None:
        if entry.model and entry.model.has_read_values:
            entry.values_key = self._source.values_key
        if self._files and entry.model:
            self._files.write_model(self._on_file(config), entry.model)

    def _config_for(self, graph: Graph) -> DispatchConfig:
        is_shared = widest_config(graph, self._settings, self._own_config) == self._shared_config
        return self._shared_config if is_shared else self._own_config
