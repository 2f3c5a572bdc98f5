"""An hls4ml configuration: the model that it names, with the precisions, reuse and strategies that it chooses."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from forerun.errors import ForerunError, did_you_mean, one_of
from forerun.workloads.circuit.choices import Choices, LayerChoices
from forerun.workloads.circuit.fixed import Fixed
from forerun.workloads.frontends.keras import KerasSource, source_of_files
from forerun.workloads.frontends.source import Building, TorchSource

if TYPE_CHECKING:
    from forerun.workloads.pytorch.subject import Subject

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000  # with aliases expanded; long text counts as several

_REMEDY = "Give the hls4ml_config.yml of an hls4ml project."
_IO = {"io_parallel": "parallel", "io_stream": "stream", "io_serial": "stream"}
_STRATEGIES = {
    **dict.fromkeys(("latency", "distributedarithmetic", "da"), "latency"),
    **dict.fromkeys(("resource", "resourceunrolled", "unrolled"), "resource"),
    **dict.fromkeys(("stable", "legacy", "argmax")),  # a softmax's, in older configurations
}
# hls4ml's class for each of torch's. The first that matches counts.
_CLASSES = {
    r"Linear": "Dense",
    r"(Conv\d)d": r"\1D",
    r"BatchNorm.d": "BatchNormalization",
    r"(?:Max|Avg)Pool(\d)d": r"Pooling\1D",
    r"Adaptive...Pool(\d)d": r"GlobalPooling\1D",
    r"LeakyReLU|ELU|Threshold": "ParametrizedActivation",
    r"ReLU6?|Identity|Sigmoid|Tanh|SELU|Softplus|Softsign|Hardtanh": "Activation",
    r"(.*)": r"\1",
}
# hls4ml drops these, or keeps their input's type whatever it is told.
_PASSING = ("Dropout", "Flatten", "Reshape")


class _Target(NamedTuple):
    """A module, as a configuration refers to it."""

    module: str
    name: str
    classes: tuple[str, ...]  # none: it takes no settings
    keys: dict[str, str]  # hls4ml's word for each precision that it has


class Hls4mlSource(TorchSource):
    def __init__(self, name: str, path: Path, examples: Any = None) -> None:
        try:
            if path.exists() and not path.is_file():
                raise ForerunError(f"{path} is not a plain file. {_REMEDY}")
            with path.open("rb") as stream:
                text = stream.read(MAX_YAML_BYTES + 1)
        except OSError as error:
            raise ForerunError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error
        self._path, self._config = path, parse_yaml(text, str(path))
        self._warnings: list[str] = []
        self._model = self._named_model(examples)
        own = ("hls4ml", hashlib.sha256(text).hexdigest(), self._model.identity, tuple(self._warnings))
        super().__init__(name, self._model.identity and own, examples)
        self.build_remedy = self._model.build_remedy

    def build(self, building: Building) -> "Subject":
        subject = self._model.build(building)
        return replace(subject, warnings=(*subject.warnings, *self._warnings, *self._unused_names()))

    def require_known(self) -> None:
        self._model.require_known()

    def surroundings(self) -> AbstractContextManager[Any]:
        return self._model.surroundings()

    def code_files(self) -> list[str]:
        return self._model.code_files()

    def choices(self) -> Choices:
        return self._choices

    def _named_model(self, examples: Any) -> TorchSource:
        from forerun.workloads.frontends import source_of

        config, keys = self._config, ("OnnxModel", "KerasModel", "KerasJson", "KerasH5")
        if not isinstance(config, dict) or not (key := next((key for key in keys if config.get(key)), None)):
            if isinstance(config, dict) and "PytorchModel" in config:
                raise ForerunError(f"{self._path} is for a PyTorch model, which is code. Give FILE.py:CALLABLE.")
            raise ForerunError(f"{self._path} names no model under {one_of(keys)}. {_REMEDY}")
        file, places = self._find(key)
        if file is None:
            raise ForerunError(
                f"Cannot find the {key} of {self._path}. Looked for {places}. Copy the model beside the configuration."
            )
        if key == "OnnxModel":
            # Any other name could reach a front end that runs code.
            if file.suffix.lower() != ".onnx":
                raise ForerunError(f"The OnnxModel of {self._path} is {file.name}. Name an .onnx file.")
            model = source_of(file.absolute(), examples)
            assert isinstance(model, TorchSource)
            return model
        weights = None
        if key == "KerasJson" and config.get("KerasH5"):
            weights, places = self._find("KerasH5")
            if weights is None:
                self._warnings.append(f"The weights were not found, so only shapes are used. Looked for {places}.")
        return source_of_files(str(file), file, examples, weights=weights)

    def _find(self, key: str) -> tuple[Path | None, str]:
        """The file, and the places tried. A path is from where hls4ml was run, often on another machine."""
        if not isinstance(text := self._config[key], str) or len(text) > 1024 or not text.isprintable():
            raise ForerunError(f"The {key} of {self._path} is not a file's path. Save the model, and name its file.")
        folder, given = self._path.absolute().parent, Path(text.replace("\\", "/"))
        beside = folder / PureWindowsPath(text).name
        places = [folder / given, beside, folder.parent / given, given.absolute()]
        # hls4ml saves a KerasModel beside the configuration, so a copied project's own is the one meant.
        places = [*dict.fromkeys([beside, *places] if key == "KerasModel" else places)]
        found = (place for place in places if os.path.isfile(place))  # noqa: PTH113 (Path raises on over-long names)
        return next(found, None), one_of(map(str, places))

    def _section(self, *keys: str) -> dict[str, Any]:
        section = self._config
        for depth, key in enumerate(keys, 1):
            if not isinstance(section := section.get(key) or {}, dict):
                raise self._fault(keys[:depth], section, "Indent its settings under it.")
        return dict(section)

    def _fault(self, keys: tuple[str, ...], value: Any, remedy: str) -> ForerunError:
        return ForerunError(f"In {self._path}, {'.'.join(keys):.120} is {value!r:.60}. {remedy}")

    @cached_property
    def _levels(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """The keys that lead to each layer's and each class's settings."""
        return {
            level: {_folded(name): ("HLSConfig", level, name) for name in self._section("HLSConfig", level)}
            for level in ("LayerName", "LayerType")
        }

    @cached_property
    def _targets(self) -> list[_Target]:
        return list(_keras_targets(self._model) if isinstance(self._model, KerasSource) else _targets(self._model))

    def _unused_names(self) -> list[str]:
        names = {_folded(target.name): target.name for target in self._targets}
        # hls4ml adds layers of its own, for a linear activation and for a quantiser's scale.
        unused = [
            keys[-1]
            for name, keys in self._levels["LayerName"].items()
            if name not in names and re.sub("_(linear|alpha)$", "", name) not in names
        ]
        if not unused:
            return []
        listed = ", ".join(name[:60] for name in unused[:5]) + f" and {len(unused) - 5} more" * (len(unused) > 5)
        hint = did_you_mean(unused[0], names.values())
        return [f"The configuration has settings for layers that the model lacks: {listed}.{hint}"]

    @cached_property
    def _choices(self) -> Choices:
        own, model = self._model.choices(), list[tuple[str, ...]]([("HLSConfig", "Model")])
        io = self._config.get("IOType") or "io_parallel"
        if str(io).lower() not in _IO:
            raise self._fault(("IOType",), io, "Give io_parallel or io_stream.")
        part = next(filter(None, map(self._config.get, ("Part", "XilinxPart", "Device"))), None)
        if not isinstance(part, str | None):
            raise self._fault(("Part",), part, "Give a part's name, like xcu250-figd2104-2L-e.")
        layers = dict(own.layers)
        for target in self._targets:
            if target.classes:
                layers[target.module] = self._layer(target, own.layers.get(target.module, LayerChoices()))
        return replace(
            own,
            precision=self._precision(model, "default")[0] or own.precision,
            reuse=self._reuse(model),
            strategy=self._strategy(model) or "latency",
            io=_IO[io.lower()],
            part=part,
            runtime="hls4ml",
            layers={name: layer for name, layer in layers.items() if layer != LayerChoices()},
        )

    def _layer(self, target: _Target, own: LayerChoices) -> LayerChoices:
        """hls4ml's order: the layer's name, then its class, then the model."""
        by_name, by_class = self._levels["LayerName"], self._levels["LayerType"]
        found = [by_name.get(_folded(target.name)), *(by_class.get(_folded(kind)) for kind in target.classes)]
        places = [keys for keys in found if keys]
        asked = {field: self._precision(places, key) for field, key in target.keys.items()}
        weight, bias = (asked[field][0] if field in asked else None for field in ("weight", "bias"))
        result, is_given = asked["result"]
        # A Keras activation's quantiser counts only through the configuration, unless it is binary or ternary.
        if own.result and (is_given or own.result.width <= 2 or not isinstance(self._model, KerasSource)):
            result = result or own.result
        if target.keys["result"] == "result" and (linear := by_name.get(_folded(f"{target.name}_linear"))):
            casts = filter(None, (result, self._precision([linear], "result")[0]))
            result = min(casts, key=lambda cast: cast.width, default=None)
        # A weight's quantiser overrules the configuration.
        return LayerChoices(own.weight or weight, own.bias or bias, result, self._reuse(places), self._strategy(places))

    def _precision(self, places: list[tuple[str, ...]], key: str) -> tuple[Fixed | None, bool]:
        """The type, which is None for "auto", and whether one was given. The model's default is not a layer's."""
        for keys in dict.fromkeys((*places, ("HLSConfig", "Model"))):
            given = self._section(*keys).get("Precision")
            given = given if isinstance(given, dict) else {"default": given}
            if (text := given.get(key) or (given.get("default") if keys in places else None)) is None:
                continue
            try:
                return None if str(text).lower() == "auto" else Fixed.parse(str(text)), True
            except ForerunError as error:
                raise ForerunError(f"In {self._path}, under {'.'.join(keys):.120}: {error}") from error
        return None, False

    def _first(self, places: list[tuple[str, ...]], key: str) -> tuple[tuple[str, ...], Any]:
        given = (((*keys, key), self._section(*keys).get(key)) for keys in places)
        return next((pair for pair in given if pair[1] is not None), ((), None))

    def _reuse(self, places: list[tuple[str, ...]]) -> int | None:
        keys, text = self._first(places, "ReuseFactor")
        if keys and not (isinstance(text, str) and re.fullmatch(r"[1-9][0-9]{0,8}(\.0*)?", text)):
            raise self._fault(keys, text, "Give a whole number from 1 up.")
        return int(float(text)) if keys else None

    def _strategy(self, places: list[tuple[str, ...]]) -> str | None:
        keys, text = self._first(places, "Strategy")
        if keys and (word := str(text).lower().replace("_", "")) not in _STRATEGIES:
            raise self._fault(keys, text, "Give Latency or Resource.")
        return _STRATEGIES[word] if keys else None


def _folded(name: str) -> str:
    """hls4ml ignores case, and both it and torch replace some characters."""
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _target(module: str, name: str, kind: str, keras_class: str = "") -> _Target:
    own = next(match.expand(word) for pattern, word in _CLASSES.items() if (match := re.fullmatch(pattern, kind)))
    keys = {"result": "result"}
    if own.startswith(("Dense", "Conv", "BatchNorm", "LSTM", "GRU", "RNN")):
        keys |= {"weight": "scale" if own == "BatchNormalization" else "weight", "bias": "bias"}
    if keras_class == "InputLayer" or "Separable" in keras_class or "Depthwise" in keras_class:
        own = keras_class.removeprefix("Q").removesuffix("Layer")
    is_passing = any(word in kind or word in keras_class for word in _PASSING)
    return _Target(module, name, () if is_passing else (own, keras_class or own), keys)


def _keras_targets(source: KerasSource) -> Iterator[_Target]:
    for module, piece in source.plan.pieces.items():
        layer, name = piece.layer, piece.layer.path[-1]
        if piece.role.startswith("."):  # half of a separable convolution
            target = _target(module, name, piece.kind, layer.kind)
            rest = {"result": "dw_output"} if piece.role == ".depthwise" else target.keys
            yield target._replace(keys=rest | {"weight": piece.role[1:]})
        elif piece.role not in ("_pad", "_crop"):
            yield _target(module, name + piece.role, piece.kind, "" if piece.role else layer.kind)


def _targets(source: TorchSource) -> Iterator[_Target]:
    for name, module in source.subject.module.named_modules():
        if name:
            yield _target(name, name, type(module).__name__)


class _Open(NamedTuple):
    """A list or mapping whose end is still to come."""

    start: Any
    items: list[Any]
    values_before: int


@lru_cache(maxsize=16)
def parse_yaml(text: bytes, origin: str) -> Any:
    """Dicts, lists, strings and None. Tags, `!keras_model` and Python's among them, are read past and never acted on.

    It is built from the parser's events, so that a limit stops it at once. The result is shared: leave it unchanged.
    """
    if len(text) > MAX_YAML_BYTES:
        raise ForerunError(f"{origin} is over {MAX_YAML_BYTES >> 20} MiB. {_REMEDY}")
    stack, values = [_Open(None, [], 0)], 0
    anchors: dict[str | None, tuple[Any, int, int]] = {}  # the value, its count of values and its depth
    depths = [0]  # of the deepest item so far in each open collection
    for event in _events(text, origin):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event, [], values))
            depths.append(0)
            values, depth = values + 1, 0
        elif isinstance(event, yaml.CollectionEndEvent | yaml.NodeEvent):
            if isinstance(event, yaml.CollectionEndEvent):
                (start, items, before), depth = stack.pop(), depths.pop() + 1
                value: Any = _mapping(items) if isinstance(start, yaml.MappingStartEvent) else items
                anchors[start.anchor] = value, values - before, depth
            elif isinstance(event, yaml.ScalarEvent):
                value = None if event.implicit[0] and event.value.lower() in ("", "~", "null") else event.value
                value, size, depth = anchors[event.anchor] = value, 1 + len(event.value) // 64, 0
                values += size
            elif event.anchor in anchors:
                value, size, depth = anchors[event.anchor]
                values += size
            else:
                raise ForerunError(f"{origin} uses *{event.anchor:.40} before that is complete. Write the value out.")
            stack[-1].items.append(value)
            depths[-1] = max(depths[-1], depth)
        else:
            continue
        if len(stack) - 1 + depth > MAX_YAML_DEPTH:
            raise ForerunError(f"{origin} nests over {MAX_YAML_DEPTH} levels deep. {_REMEDY}")
        if values > MAX_YAML_VALUES:
            raise ForerunError(f"{origin} has over {MAX_YAML_VALUES:,} values, with its aliases expanded. {_REMEDY}")
    documents = [document for document in stack[0].items if document is not None]
    if documents[1:]:
        raise ForerunError(f"{origin} holds {len(documents)} YAML documents. Keep one configuration in a file.")
    return documents[0] if documents else None


def _events(text: bytes, origin: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        place = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ForerunError(
            f"{origin} is not valid YAML: {error.problem}{place}. Repair it; indent with spaces."
        ) from error
    except yaml.YAMLError as error:
        raise ForerunError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def _mapping(items: list[Any]) -> dict[str, Any]:
    mapping = {str(key): value for key, value in zip(items[::2], items[1::2], strict=True)}
    merged = mapping.pop("<<", None)
    for other in merged if isinstance(merged, list) else [merged]:
        if isinstance(other, dict):
            mapping.update({key: value for key, value in other.items() if key not in mapping})
    return mapping
