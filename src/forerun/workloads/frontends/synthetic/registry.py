"""Workloads that a name describes in full: `kernel:gemm(m=64,n=64,k=64)` and `generated:cnn(seed=3)`."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError, did_you_mean, join_or
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.front_ends import front_end_for
from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.value_types import MAX_COUNT
from forerun.workloads.fpga.choices import Choices
from forerun.workloads.frontends.huggingface import HuggingFaceSource, gpt_config
from forerun.workloads.frontends.source import Building, Source, TorchSource
from forerun.workloads.frontends.synthetic import engine_kernels, mlir
from forerun.workloads.frontends.synthetic.llama import LlamaSource
from forerun.workloads.frontends.synthetic.mlir import sampling
from forerun.workloads.frontends.synthetic.tiny_shapes import sample_shape

if TYPE_CHECKING:
    from forerun.workloads.pytorch.model_spec import ModelSpec

REQUIRED = -1
PROGRAM, DRAWN_PROGRAM = PROGRAMS = "mlir:chain", "generated:mlir"
MAX_CHAIN_WIDTHS = 1000
_MAY_BE_ZERO = (
    *("seed", "kv_heads", "causal", "batch_norm", "dropout", "softmax"),
    *("sparsity", "mixed", "cached", "span", "tied"),
)
_CHAIN: dict[str, int | tuple[str, ...]] = {
    "widths": REQUIRED,
    "activation": ("relu", "leakyrelu", "prelu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "identity"),
    "batch_norm": 0,
    "dropout": 0,
    "softmax": 0,
}
# Each parameter's default, or its choices with the default first.
PARAMETERS: dict[str, dict[str, int | tuple[str, ...]]] = {
    "kernel:gemm": {"m": REQUIRED, "n": REQUIRED, "k": REQUIRED, "repeats": 1, "layout": ("nt", "nn", "tn", "tt")},
    "kernel:dense": dict.fromkeys(("rows", "outputs", "inputs"), REQUIRED),
    "kernel:triton_gemm": {
        "m": REQUIRED,
        "n": REQUIRED,
        "k": REQUIRED,
        "tile_m": 64,
        "tile_n": 64,
        "tile_k": 32,
        "warps": 4,
        "stages": 3,
    },
    "kernel:conv": {"channels": REQUIRED, "filters": REQUIRED, "size": REQUIRED, "window": 3, "stride": 1, "groups": 1},
    "kernel:depthwise": {"channels": REQUIRED, "size": REQUIRED, "window": 3, "stride": 1},
    "kernel:attention": {"heads": REQUIRED, "tokens": REQUIRED, "head_size": 64, "kv_heads": 0, "causal": 0},
    "kernel:row_norm": {"rows": REQUIRED, "width": REQUIRED, "op": ("layer_norm", "rms_norm", "softmax")},
    "kernel:image_norm": {"channels": REQUIRED, "size": REQUIRED, "op": ("batch_norm", "group_norm")},
    "kernel:pool": {"channels": REQUIRED, "size": REQUIRED, "window": 3, "stride": 2, "op": ("max", "avg", "global")},
    "kernel:elementwise": {
        "rows": REQUIRED,
        "width": REQUIRED,
        "op": (
            *("add", "mul", "div", "pow", "add_scalar", "mul_scalar", "div_scalar", "pow_scalar", "bias"),
            *("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "copy", "transpose", "cat"),
        ),
    },
    "kernel:optimizer": {"rows": REQUIRED, "width": REQUIRED, "tensors": 1, "op": ("adamw_fused", "adamw", "sgd")},
    "kernel:linear": {"tokens": REQUIRED, "outputs": REQUIRED, "inputs": REQUIRED},
    "kernel:paged_attention": {"heads": REQUIRED, "tokens": 1, "cached": 0, "head_size": 128, "kv_heads": 0, "span": 0},
    "kernel:experts": dict.fromkeys(("tokens", "width", "inner", "experts", "active"), REQUIRED),
    **{
        f"kernel:{collective}": {"tokens": REQUIRED, "width": REQUIRED, "devices": 2}  # of the whole message
        for collective in ("all_reduce", "all_gather", "reduce_scatter")
    },
    **{f"generated:{kind}": {"seed": 0} for kind in ("mlp", "cnn", "transformer")},
    "chain:mlp": _CHAIN,
    "chain:cnn": _CHAIN | {"size": REQUIRED},
    "chain:gpt": {
        **dict.fromkeys(("depth", "width", "heads", "inner"), REQUIRED),
        "positions": 2048,
        "vocabulary": 50304,
    },
    "chain:llama": {
        **dict.fromkeys(("depth", "width", "heads", "inner"), REQUIRED),
        "kv_heads": 0,
        "positions": 8192,
        "vocabulary": 32000,
        "tied": 0,
    },
    "chain:tiny": {
        "shape": REQUIRED,
        "layers": REQUIRED,
        "sparsity": 0,
        "gain": 140,
        "weights": ("normal", "uniform"),
        "mixed": 0,
        "seed": 0,
    },
    "generated:tiny": {"kind": ("mlp", "cnn1d", "cnn2d"), "weights": 500, "products": MAX_COUNT, "mixed": 0, "seed": 0},
    PROGRAM: {"dialect": (*mlir.DIALECTS,), "dtype": mlir.TYPES, "tensor": REQUIRED, "steps": REQUIRED},
    DRAWN_PROGRAM: {"kind": sampling.KINDS, "dialect": (*mlir.DIALECTS,), "dtype": mlir.TYPES, "seed": 0},
    "nas:bench201": {"edges": REQUIRED},
    "nas:fbnet": {"blocks": REQUIRED},
    "nas:ofa": {"kernels": REQUIRED, "expansions": REQUIRED, "depths": REQUIRED, "size": 224},
}
_SIZE = "[1-9][0-9]{0,4}"
_TINY_LAYER = f"[bg]|[dma]{_SIZE}|r[1-9]|c{_SIZE}(k{_SIZE})?(s{_SIZE})?p?"
# Parameters that are text: a pattern, and an example.
_SPELLED = {
    "widths": (f"[1-9][0-9]{{0,6}}(x[1-9][0-9]{{0,6}}){{1,{MAX_CHAIN_WIDTHS - 1}}}", "784x256x10"),
    "shape": (f"{_SIZE}(x{_SIZE}){{0,2}}", "1x8x8"),
    "layers": (f"({_TINY_LAYER})(x({_TINY_LAYER})){{0,{MAX_CHAIN_WIDTHS - 1}}}", "c4k3xm2xd10"),
    "tensor": ("[1-9][0-9]{0,7}(x[1-9][0-9]{0,7}){0,5}", "8x64"),
    "steps": (r"(\w+(\.[0-9]{1,8}){0,6}(\+|$)){1,100}", "matmul.32+relu"),
}
# A search space's parameters are lists: how long each is, and the digits that it may hold.
CHOICE_LISTS = {
    "edges": (6, "01234"),
    "blocks": (22, "012345678"),
    "kernels": (20, "357"),
    "expansions": (20, "346"),
    "depths": (5, "234"),
}


class NoSuchNetworkError(ForerunError):
    """The parameters describe no network or program, so a campaign draws again."""


def canonical_name(kind: str, given: Mapping[str, Any]) -> str:
    """Return the one spelling of a workload, with every parameter, so that equal workloads have equal names."""
    kind, given = _spelled_out(kind, given)
    return f"{kind}({','.join(f'{key}={value}' for key, value in validate_parameters(kind, given).items())})"


def _spelled_out(kind: str, given: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """A drawn program or network for FPGAs goes by its steps or layers, so that its rows say what it is."""
    if kind in PROGRAMS:
        return PROGRAM, write_program(kind, given)[0]
    if kind != "generated:tiny":
        return kind, given
    if (parameters := sample_shape(validate_parameters(kind, given))) is None:
        raise NoSuchNetworkError(f"No {kind} network has so few weights and products. Raise them.")
    return "chain:tiny", parameters


def write_program(kind: str, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], mlir.Written]:
    """Return a program's own parameters, and what they write."""
    parameters = validate_parameters(kind, given)
    if not (own := parameters if kind == PROGRAM else sampling.sample_program(**parameters)):
        raise NoSuchNetworkError(f"That seed draws no {parameters['kind']} program. Try another.")
    try:
        return own, mlir.write(**own)
    except mlir.UnwritableError as error:
        raise NoSuchNetworkError(f"{error}. The steps are listed in docs/mlir.md.") from None


def validate_parameters(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check a workload's parameters, and return them with their defaults filled in."""
    if kind not in PARAMETERS:
        raise ForerunError(f"There is no {kind}.{did_you_mean(kind, PARAMETERS) or f' Use {join_or(PARAMETERS)}.'}")
    for key, value in given.items():
        check_parameter(kind, key, value)
    values = {}
    for key, default in PARAMETERS[kind].items():
        values[key] = given.get(key, default[0] if isinstance(default, tuple) else default)
        if values[key] == REQUIRED:
            raise ForerunError(f"{kind} needs {key}, like {kind}({key}={_example(key)}).")
    return values


def _example(key: str) -> str:
    if key in CHOICE_LISTS:
        length, digits = CHOICE_LISTS[key]
        return "x".join((digits * length)[:length])
    return _SPELLED.get(key, ("", "64"))[1]


def check_parameter(kind: str, key: str, value: Any) -> None:
    """Refuse a parameter that this kind of workload lacks, or a value that it cannot take."""
    known = PARAMETERS[kind]
    least = int(key not in _MAY_BE_ZERO)
    if key not in known:
        raise ForerunError(f"{kind} has no parameter {key!r}.{did_you_mean(key, known) or f' Use {join_or(known)}.'}")
    if isinstance(choices := known[key], tuple):
        if value not in choices:
            raise ForerunError(f"{key} of {kind} is {value!r}. Choose {join_or(choices)}.")
    elif key in CHOICE_LISTS:
        length, digits = CHOICE_LISTS[key]
        if not re.fullmatch(f"[{digits}](x[{digits}]){{{length - 1}}}", str(value)):
            raise ForerunError(f"{key} of {kind} is {value!r}. Give {length} of {join_or(digits)}: {_example(key)}.")
    elif key in _SPELLED:
        if not re.fullmatch(_SPELLED[key][0], str(value)):
            wanted = f"2 to {MAX_CHAIN_WIDTHS:,} sizes" if key == "widths" else "a list with x between its items"
            wanted = "up to 100 steps with + between them" if key == "steps" else wanted
            raise ForerunError(f"{key} of {kind} is {value!r}. Give {wanted}, like {_example(key)}.")
    elif type(value) is not int or not least <= value <= MAX_COUNT:
        raise ForerunError(f"{key} of {kind} is {value!r}. Give a whole number from {least} to {MAX_COUNT:,}.")


def _read(spec: str) -> tuple[str, Mapping[str, Any]]:
    if not (match := re.fullmatch(r"(\w+:\w+)(?:\(((?:\w+=[\w.+]++,?)*)\))?", re.sub(r"\s", "", spec.lower()))):
        raise ForerunError(f"Cannot read {spec!r}. Write it like kernel:gemm(m=512,n=512,k=512).")
    pairs = re.findall(r"(\w+)=([\w.+]+)", match[2] or "")
    return _spelled_out(match[1], {key: int(v) if v.isdecimal() and len(v) <= 12 else v for key, v in pairs})


def builtin_source(spec: str, examples: Any = None) -> Source:
    """Return the source that a name like kernel:gemm(m=64,n=64,k=64) describes."""
    kind, spelled = _read(spec)
    if kind == "chain:llama":
        return LlamaSource(canonical_name(kind, spelled), validate_parameters(kind, spelled), examples)
    if kind != PROGRAM:
        return BuiltinSource(spec, examples)
    from forerun.workloads.frontends.mlir import ChainSource

    return ChainSource(canonical_name(kind, spelled), spelled)


class BuiltinSource(TorchSource):
    """A kernel or a PyTorch network that is built from its name alone."""

    build_remedy = "Check its parameters."

    def __init__(self, spec: str, examples: Any = None) -> None:
        self._kind, spelled = _read(spec)
        self._parameters = validate_parameters(self._kind, spelled)
        self.is_served = self._kind in engine_kernels.KINDS
        self._is_searched = front_end_for(self._kind).is_search_space
        name = canonical_name(self._kind, spelled)
        # The others are not cached: capturing one is as quick as reading it.
        super().__init__(name, name if self._is_searched else None, examples)

    def capture(self, settings: Settings, dispatch_config: DispatchConfig) -> Graph:
        if self.is_served and dispatch_config.has_gpu_kernels:
            return engine_kernels.build_graph(self._kind, self._parameters, settings)
        return super().capture(settings, dispatch_config)

    def family(self) -> str:
        """Cells with the same operators, in any order, are near-copies."""
        if edges := self._parameters.get("edges"):
            return f"{self._kind}:{''.join(sorted(edges.split('x')))}"
        if self._kind == "chain:tiny":
            return f"tiny:{self._parameters['shape']}:{self._parameters['layers']}"
        return self.name if self._is_searched else self._kind

    def choices(self) -> Choices:
        if not self._parameters.get("mixed"):
            return Choices()
        from forerun.workloads.frontends.synthetic import tiny

        return tiny.mixed_choices(self.model_spec.module, self._parameters["seed"])

    def code_files(self) -> list[str]:
        return []  # the cache's key covers Forerun's own code

    def build(self, building: Building) -> "ModelSpec":
        from forerun.workloads.frontends.synthetic import chains, generated, kernels, search_spaces, tiny
        from forerun.workloads.pytorch.model_spec import Inputs, ModelSpec, shaped_inputs

        source, _, name = self._kind.partition(":")
        if self.is_served:
            raise ForerunError(f"{self._kind} is a serving engine's: it can be predicted on a GPU, and not run.")
        if source == "kernel":
            return kernels.build_model_spec(name, self._parameters)
        if name == "gpt":
            return HuggingFaceSource(self.name, gpt_config(**self._parameters)).build(building)
        with building():
            if name == "tiny":
                module, shape = tiny.network(self._parameters)
            elif source == "chain":
                module, shape = chains.network(name, self._parameters)
            elif source == "nas":
                module, shape = search_spaces.network(name, self._parameters)
            else:
                module, shape = generated.network(name, self._parameters["seed"])
        return ModelSpec(module, shaped_inputs(Inputs.from_shapes((shape,))))
