"""The settings of a question, each declared once, and checked alike for the command line, tables and Python.

Flags, help, a table's columns, the OpenAPI description and the web page's form all follow from the fields of
`Settings`. `forerun --help` imports this module, so it imports nothing slow.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from forerun.errors import ForerunError, did_you_mean
from forerun.workloads.core.input_spec import InputSpec
from forerun.workloads.core.layout import (
    DDP,
    FSDP,
    OFFLOADS,
    SHARDINGS,
    USUAL_DEVICES_PER_NODE,
    Layout,
    nearest_divisors,
)
from forerun.workloads.core.precision import FLOAT32_PRECISIONS, INT8, KV_BITS, WEIGHT_BITS
from forerun.workloads.core.request_trace import RequestTrace
from forerun.workloads.core.runtimes import EAGER, MEGATRON, RUNTIMES, SERVING, Runtime
from forerun.workloads.core.setting_spec import Requirement, SettingSpec, Topic, setting
from forerun.workloads.core.stacks import parse_stack
from forerun.workloads.core.value_types import (
    Bandwidth,
    Choice,
    ClockRate,
    Count,
    Flag,
    Inputs,
    LargeCount,
    Lengths,
    Names,
    Precision,
    ProcessorName,
    Rate,
    RuntimeName,
    Share,
    SpeedOrName,
    Text,
    Trace,
)

FUSED_ADAMW, ADAMW_8BIT = "adamw-fused", "adamw-8bit"
FUSED_LOSS = "fused"
FLASH_ATTENTION = "flash_attention_2"
POISSON, CONSTANT = "poisson", "constant"
LOADS = ("rate", "concurrency", "trace")  # each of these settings puts a server under load
_MOST_REQUESTS_ECHOED = 16  # of a trace, in an answer
_OF_ENGINE: dict[str, Any] = {"mode": "generate", "needs_engine": True, "seen_by_capture": False}


@dataclass(frozen=True)
class Settings:
    """How a model is run. `None` leaves the choice to the model, its example inputs or the predictor.

    A new setting goes last, since stored rows and answers list the settings in this order.
    """

    batch: int | None = setting(
        Count(), "Samples a pass, on each replica. Default: 1, or that of the example inputs.", topic=Topic.SIZE
    )
    input: tuple[InputSpec, ...] = setting(
        Inputs(),
        "One sample's shape; repeatable.",
        default=(),
        metavar="3x224x224[:DTYPE]",
        topic=Topic.SIZE,
        label="Input shape",
        in_generation=False,
    )
    seq: int | tuple[int, ...] | None = setting(
        Lengths(), "Tokens a sequence, for Hugging Face models; or each prompt's. Default: 512.", topic=Topic.SIZE
    )
    mode: str = setting(Choice("infer", "train", "generate"), "infer (default), train or generate.", default="infer")
    precision: str | None = setting(
        Precision(*FLOAT32_PRECISIONS, "fp16", "bf16", "amp-fp16", "amp-bf16", "fp8", INT8),
        "fp32 (as PyTorch runs it), fp32-strict (no TF32), tf32, fp16, bf16, amp-fp16, amp-bf16 or fp8; int8 under "
        "TensorRT; on FPGAs, fixed<8,3>. Default: the model's own.",
        metavar="TYPE",
    )
    runtime: str = setting(
        RuntimeName(),
        "eager (default), compiled, megatron, serving, tensorrt or onnxruntime; on FPGAs, yosys (default), hls4ml or "
        "vivado; for MLIR, iree.",
        default=EAGER.name,
    )
    optimizer: str = setting(
        Choice("adamw", FUSED_ADAMW, ADAMW_8BIT, "adam", "sgd", "none"),
        "adamw, adamw-fused, adamw-8bit, adam, sgd or none. Default: adamw, fused for Hugging Face models.",
        default="adamw",
    )
    attention: str = setting(
        Choice("sdpa", "eager", FLASH_ATTENTION),
        "sdpa (default: the fused kernels that PyTorch picks), flash_attention_2 or eager.",
        default="sdpa",
    )
    stack: str | None = setting(
        Text(parse_stack),
        "Or an engine, like vllm or sglang-0.5. Default: this machine's, else the newest.",
        metavar="torch-X.Y",
        seen_by_capture=False,
    )
    channels_last: bool = setting(Flag(), "Use the NHWC layout.", default=False, in_generation=False)
    checkpointing: bool = setting(Flag(), "Recompute activations in backward.", default=False, mode="train")
    lora_rank: int | None = setting(
        Count(), "Add LoRA adapters and freeze the rest.", label="LoRA rank", in_generation=False
    )
    reparameterize: bool = setting(Flag(), "Fold timm's training-time branches.", default=False, in_generation=False)
    lora_targets: str | None = setting(
        Names(),
        "The layers to adapt, or all-linear. Default: PEFT's choice.",
        metavar="NAME,NAME",
        label="LoRA targets",
        requires=Requirement("lora_rank", "--lora-targets needs a rank. Add --lora-rank, like --lora-rank 16."),
    )
    sharding: str | None = setting(
        Choice(*SHARDINGS, synonyms={"zero3": FSDP}),
        "How replicas share their state: ddp (default), zero1, zero2, or fsdp, which is also called zero3.",
        topic=Topic.SEVERAL_GPUS,
        mode="train",
        requires=Requirement("devices", "--sharding {value} needs a count of GPUs. Add it, like --devices 8."),
        seen_by_capture=False,
    )
    devices: int | None = setting(
        Count(),
        "All the GPUs that train together.",
        topic=Topic.SEVERAL_GPUS,
        label="GPUs that train",
        seen_by_capture=False,
    )
    reuse: int | None = setting(
        Count(), "On FPGAs: how often each multiplier is used for one result. Default: 1.", topic=Topic.FPGA
    )
    strategy: str | None = setting(
        Choice("latency", "resource"),
        "For hls4ml. Default: resource if --reuse is over 1.",
        metavar="latency|resource",
        topic=Topic.FPGA,
    )
    io: str | None = setting(
        Choice("parallel", "stream", prefix="io_"),
        "On FPGAs: a whole sample at once, or a pixel at a time.",
        metavar="parallel|stream",
        topic=Topic.FPGA,
        label="I/O",
    )
    clock_mhz: int | None = setting(
        ClockRate(),
        "The clock that a GPU is locked to. Default: not locked.",
        topic=Topic.GPU,
        label="Clock, MHz",
        seen_by_capture=False,
    )
    new_tokens: int | tuple[int, ...] | None = setting(
        Lengths(), "Tokens to generate, for every request or for each. Default: 128.", topic=Topic.SIZE, mode="generate"
    )
    weight_bits: int | None = setting(
        Count(among=WEIGHT_BITS),
        "Narrow weights with 16-bit activations: to generate, or with --lora-rank for QLoRA.",
        metavar="8|4",
        topic=Topic.GENERATION,
        mode=("train", "generate"),
    )
    tensor_parallel: int | None = setting(
        Count(),
        "GPUs that share each layer, to train or to generate. Memory is each GPU's.",
        topic=Topic.SEVERAL_GPUS,
        mode=("train", "generate"),
    )
    kv_bits: int | None = setting(
        Count(among=KV_BITS),
        "Of a serving engine's KV cache. Default: what the checkpoint declares, else 16.",
        metavar="8|16",
        topic=Topic.GENERATION,
        mode="generate",
        needs_engine=True,
    )
    memory_share: float | None = setting(
        Share(),
        "The share of each GPU that a serving engine may take. Default: the engine's own.",
        topic=Topic.GENERATION,
        mode="generate",
        needs_engine=True,
        seen_by_capture=False,
    )
    max_requests: int | None = setting(
        Count(),
        "The most requests that a serving engine runs at once. Default: the engine's own.",
        topic=Topic.GENERATION,
        mode="generate",
        needs_engine=True,
        seen_by_capture=False,
    )
    target: str | None = setting(
        ProcessorName(),
        "For MLIR: what IREE compiles for, like x86-64-v3 or znver4. Default: host.",
        metavar="CPU",
        topic=Topic.MLIR,
    )
    cudnn_benchmark: bool = setting(
        Flag(),
        "Let cuDNN time its algorithms first, as torch.backends.cudnn.benchmark does.",
        default=False,
        topic=Topic.GPU,
        label="cuDNN benchmark",
        in_generation=False,
        seen_by_capture=False,
    )
    autograd: bool = setting(
        Flag(), "Infer with autograd left on, as without torch.no_grad().", default=False, in_generation=False
    )
    host_cpu: str | None = setting(
        SpeedOrName(),
        "The processor that drives the GPU, like i9-13900K; or its speed, where 1 is a recent cloud server's core.",
        metavar="NAME|X",
        topic=Topic.GPU,
        label="Host's processor",
        seen_by_capture=False,
    )
    accumulate: int | None = setting(
        Count(),
        "Passes for each optimiser step, which are a pipeline's micro-batches. Default: 1.",
        topic=Topic.SIZE,
        label="Accumulation",
        mode="train",
        seen_by_capture=False,
    )
    pipeline_parallel: int | None = setting(
        Count(),
        "Stages that share the layers out, to train or to serve.",
        topic=Topic.SEVERAL_GPUS,
        mode=("train", "generate"),
        needs_engine=True,
    )
    devices_per_node: int | None = setting(
        Count(),
        f"GPUs in one machine. Default: {USUAL_DEVICES_PER_NODE}.",
        topic=Topic.SEVERAL_GPUS,
        label="GPUs a node",
        mode="train",
        seen_by_capture=False,
    )
    network_gb_s: float | None = setting(
        Bandwidth(),
        "All of one node's links to the others, in GB/s each way. Default: what is usual for the card.",
        topic=Topic.SEVERAL_GPUS,
        label="Network, GB/s",
        mode="train",
        seen_by_capture=False,
    )
    loss: str | None = setting(
        Choice(FUSED_LOSS, synonyms={"chunked": FUSED_LOSS}),
        "Take the output layer and cross-entropy in chunks, which never holds all logits.",
        metavar=FUSED_LOSS,
        label="A fused loss",
        mode="train",
        seen_by_capture=False,
    )
    offload: str | None = setting(
        Choice(*OFFLOADS, synonyms={"optimiser": "optimizer"}),
        "Keep the optimiser, or the weights as well, in the host's memory.",
        metavar="|".join(OFFLOADS),
        label="Offloading",
        mode="train",
        seen_by_capture=False,
    )
    tokens: int | None = setting(
        LargeCount(),
        "Of the whole job, like 1B or 1e9.",
        topic=Topic.SIZE,
        label="A job's tokens",
        mode="train",
        seen_by_capture=False,
    )
    samples: int | None = setting(
        LargeCount(),
        "Of the whole job, over all its epochs.",
        topic=Topic.SIZE,
        label="A job's samples",
        mode="train",
        seen_by_capture=False,
    )
    rate: float | None = setting(Rate(), "Requests a second, over all replicas.", topic=Topic.LOAD, **_OF_ENGINE)
    arrivals: str | None = setting(
        Choice(POISSON, CONSTANT),
        "How a rate's requests are spaced. Default: poisson.",
        metavar=f"{POISSON}|{CONSTANT}",
        topic=Topic.LOAD,
        requires=Requirement("rate", "--arrivals spaces the requests of a rate. Add one, like --rate 10."),
        **_OF_ENGINE,
    )
    concurrency: int | None = setting(
        Count(), "Clients that each send again when they are answered.", topic=Topic.LOAD, **_OF_ENGINE
    )
    trace: RequestTrace | None = setting(  # noqa: RUF009 (it is frozen)
        Trace(), "A table with arrival_s, seq and new_tokens.", topic=Topic.LOAD, **_OF_ENGINE
    )
    replicas: int | None = setting(Count(), "Copies of the server that share the load.", topic=Topic.LOAD, **_OF_ENGINE)
    expert_parallel: int | None = setting(
        Count(),
        "GPUs that share the experts out. Each group of --tensor-parallel has its own requests.",
        topic=Topic.SEVERAL_GPUS,
        mode="generate",
        needs_engine=True,
    )
    max_batch_tokens: int | None = setting(
        Count(),
        "The most tokens in one of a serving engine's steps. Default: the engine's own.",
        topic=Topic.GENERATION,
        **_OF_ENGINE,
    )
    shared_prefix: int | None = setting(
        Count(), "Tokens of each prompt that are found in the prefix cache.", topic=Topic.LOAD, **_OF_ENGINE
    )
    # The names that a user gave, whether or not at their defaults. It is no setting.
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        """Check a user's settings. A value of `None` is the same as leaving the setting out."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in given:
            if name not in NAMES:
                hint = did_you_mean(name, NAMES) or f" The settings are {', '.join(NAMES)}."
                raise ForerunError(f"There is no setting {name!r}.{hint}")
        stated = frozenset(name for name, value in given.items() if value is not False)  # an absent flag is False
        values = {name: SETTING_SPECS[name].type.parse(flag_name(name), value) for name, value in given.items()}
        settings = cls(**values, stated=stated)
        needs_engine = any(SETTING_SPECS[name].needs_engine for name in given)
        if needs_engine and settings.mode == "generate" and "runtime" not in given:
            settings = replace(settings, runtime=SERVING.name)
        settings._check_requirements()
        if settings.mode == "generate":
            settings._check_generation()
        else:
            settings._check_step()
        if settings.mode == "train":
            settings.check_training()
        return settings

    def _specs_in_use(self) -> dict[str, SettingSpec]:
        """Return the declarations of the settings that are not at their defaults."""
        return {name: spec for name, spec in SETTING_SPECS.items() if getattr(self, name) != spec.default}

    def _listed_lengths(self) -> dict[str, tuple[int, ...]]:
        """Return the settings that give a length for each request."""
        lengths = {name: getattr(self, name) for name in _LENGTHS}
        return {name: value for name, value in lengths.items() if isinstance(value, tuple)}

    def _check_requirements(self) -> None:
        if self.precision == INT8 and not self.runs_under.builds_engine:
            raise ForerunError(
                "--precision int8 is modelled only under --runtime tensorrt. On an FPGA, give a type like fixed<8,3>. "
                "To generate with narrow weights, use --weight-bits 8."
            )
        in_use = self._specs_in_use()
        for name, spec in in_use.items():
            if spec.modes == ("train",) and self.mode != "train":
                raise ForerunError(f"{setting_label(name)} only applies to a training step. Add --mode train.")
            if spec.requires and spec.requires.name not in in_use:
                raise ForerunError(spec.requires.refusal.format(value=getattr(self, name)))
        if self.autograd and (self.mode == "train" or not self.runs_under.is_pytorch):
            raise ForerunError("--autograd only applies to inference in PyTorch. Leave it out.")
        if (self.devices or 1) > 1 and self.mode != "train":
            other = f"To generate, use --tensor-parallel {self.devices}." if self.mode == "generate" else ""
            raise ForerunError(f"--devices is for training. {other or 'Add --mode train, or leave it out.'}")

    def _check_step(self) -> None:
        """Refuse what only a generation takes."""
        in_use = self._specs_in_use()
        for name, spec in in_use.items():
            if len(spec.modes) > 1 and self.mode not in spec.modes:
                raise ForerunError(
                    f"{flag_name(name)} only applies to generating tokens and to training. "
                    "Add --mode generate or --mode train, or leave it out."
                )
        unsuited = [flag_name(name) for name, spec in in_use.items() if spec.modes == ("generate",)]
        unsuited += [f"A list in {flag_name(name)}" for name in self._listed_lengths()]
        if unsuited:
            raise ForerunError(
                f"{unsuited[0]} only applies to generating tokens. Add --mode generate, or leave it out."
            )

    def check_training(self) -> None:
        """Refuse the settings of a training job that do not go together."""
        layout = self.layout  # it refuses sizes that do not divide the GPUs
        if self.weight_bits and not self.lora_rank:
            raise ForerunError("Narrow weights cannot be trained. For QLoRA, add --lora-rank, like --lora-rank 16.")
        if self.weight_bits and str(self.precision).removeprefix("amp-") not in ("None", "fp16", "bf16"):
            raise ForerunError("--weight-bits needs 16-bit activations. Use --precision fp16 or bf16, or leave it out.")
        if self.tokens and self.samples:
            raise ForerunError("--tokens and --samples both give the size of the job. Leave one out.")
        if layout.offload and self.optimizer in (ADAMW_8BIT, "none"):
            raise ForerunError(
                f"--offload has the host run the optimiser, which {self.optimizer} cannot. Leave one out."
            )

    def _check_generation(self) -> None:
        in_use = self._specs_in_use()
        runtime = self.runs_under
        for name, spec in in_use.items():
            if not spec.in_generation:
                raise ForerunError(f"{flag_name(name)} does not apply to --mode generate. Leave it out.")
        if runtime.is_pytorch and runtime.fuses_kernels:
            raise ForerunError("Compiled generation is not modelled. Choose --runtime eager or serving.")
        for name, spec in in_use.items():
            if spec.needs_engine and not runtime.is_engine:
                raise ForerunError(f"{flag_name(name)} is a serving engine's. Use --runtime serving, or leave it out.")
        if runtime.is_engine and self.attention == "eager":
            raise ForerunError("A serving engine has its own attention kernels. Leave out --attention.")
        if runtime.is_engine and str(self.precision).startswith("amp-"):
            raise ForerunError(f"A serving engine has no autocast. Use --precision {str(self.precision)[4:]}.")
        if self.weight_bits and self.precision not in (None, "fp16", "bf16"):
            raise ForerunError("--weight-bits needs 16-bit activations. Use --precision fp16 or bf16, or leave it out.")
        self._check_expert_groups()
        self._check_load()
        listed = {name: len(lengths) for name, lengths in self._listed_lengths().items()}
        if len(set(listed.values())) > 1:
            raise ForerunError(
                f"--seq lists {listed['seq']} requests and --new-tokens {listed['new_tokens']}. "
                "List as many in both, or give one of them a single number."
            )
        count = max(listed.values(), default=1)
        if self.batch and self.batch % count:
            raise ForerunError(
                f"--batch {self.batch} is no multiple of the {count} requests that are listed. Leave it out."
            )

    def _check_expert_groups(self) -> None:
        spread, shards = self.expert_parallel or 1, self.tensor_parallel or 1
        if spread > 1 and spread % shards:
            below = spread - spread % shards
            multiples = f"{below} or {below + shards}" if below else str(shards)
            raise ForerunError(
                f"--tensor-parallel {shards} does not divide --expert-parallel {spread}. Use --tensor-parallel "
                f"{nearest_divisors(spread, shards)}, or --expert-parallel {multiples}."
            )

    def _check_load(self) -> None:
        loads = [flag_name(name) for name in (*LOADS, "batch") if getattr(self, name)]
        if len(loads) > 1:
            raise ForerunError(f"{loads[0]} and {loads[1]} both say how many requests there are. Leave one out.")
        for name in ("replicas", "shared_prefix"):
            if getattr(self, name) and not self.is_under_load:
                raise ForerunError(f"{flag_name(name)} needs a load. Add --rate, --concurrency or --trace.")
        for name in _LENGTHS:
            if self.trace and getattr(self, name):
                raise ForerunError(f"A trace gives each request's lengths. Leave out {flag_name(name)}.")

    @property
    def is_under_load(self) -> bool:
        """Whether requests come and go, rather than run as one fixed batch."""
        return any(getattr(self, name) for name in LOADS)

    @property
    def runs_under(self) -> Runtime:
        """The declaration of its runtime."""
        return RUNTIMES[self.runtime]

    @property
    def layout(self) -> Layout:
        """How a training job's GPUs are arranged. Any other step is one pass on one GPU."""
        if self.mode != "train":
            return Layout()
        tensor_parallel, stages = self.tensor_parallel or 1, self.pipeline_parallel or 1
        return Layout(
            devices=self.devices or tensor_parallel * stages,
            tensor_parallel=tensor_parallel,
            stages=stages,
            devices_per_node=self.devices_per_node or USUAL_DEVICES_PER_NODE,
            sharding=self.sharding or DDP,
            passes=self.accumulate or 1,
            offload=self.offload,
        )

    @property
    def has_master_weights(self) -> bool:
        """Whether the model runs in 16 bits while the optimiser steps a float32 copy of its weights.

        That is how mixed precision is done wherever state is sharded or offloaded. Elsewhere it is autocast.
        """
        if self.mode != "train":
            return False
        layout = self.layout
        is_apart = layout.optimizer_shards > 1 or bool(layout.offload)
        is_mixed = str(self.precision).startswith("amp-") and is_apart
        return is_mixed or self.precision == "fp8" or self.runs_under.keeps_master_weights

    def beyond_plain_step(self) -> list[str]:
        """Return the flags with which a training step is more than one GPU's run of the model as it is written."""
        return self._training_flags((*(name for name in _AFTER_CAPTURE if name not in _AROUND_STEPS), "weight_bits"))

    def applied_after_capture(self) -> list[str]:
        """Return the flags of a training job that its graph does not record."""
        return self._training_flags(_AFTER_CAPTURE)

    def _training_flags(self, names: Iterable[str]) -> list[str]:
        """Return the flags of those that are in use, and then each choice that only a job has."""
        if self.mode != "train":
            return []
        flags = [flag_name(name) for name in names if getattr(self, name) not in (None, 1)]
        values = {"optimizer": ADAMW_8BIT, "precision": "fp8", "runtime": MEGATRON.name}
        return flags + [f"{flag_name(name)} {value}" for name, value in values.items() if getattr(self, name) == value]

    def require_measurable(self) -> None:
        """Refuse a training step that Forerun predicts and does not run."""
        if flags := self._training_flags((*_AFTER_CAPTURE, "weight_bits")):
            raise ForerunError(f"Only one device's plain step can be measured. Leave out {' and '.join(flags)}.")

    @property
    def captured_precision(self) -> str | None:
        """The precision of the graph that answers for it."""
        if self.precision and self.has_master_weights:
            return "bf16" if self.precision == "fp8" else self.precision.removeprefix("amp-")
        return "fp16" if self.precision == INT8 and self.runs_under.builds_engine else self.precision

    def without_load(self) -> "Settings":
        """Return the settings of the requests whose graph answers for a load. Of a trace, that is its longest."""
        if not self.is_under_load:
            return self
        seq, new_tokens = self.trace.longest if self.trace else (self.seq, self.new_tokens)
        of_load: dict[str, Any] = {name: None for name, spec in SETTING_SPECS.items() if spec.topic is Topic.LOAD}
        return replace(self, **of_load, seq=seq, new_tokens=new_tokens)

    def without_sizes_of_load(self) -> "Settings":
        """Return a copy without the sizes that its load decides, which were filled in from a graph."""
        if self.trace:
            return replace(self, batch=None, seq=None, new_tokens=None)
        return replace(self, batch=None) if self.is_under_load else self

    def for_one_gpu(self) -> "Settings":
        """Return the settings of the step that is captured. A job is worked out from one GPU's plain step."""
        settings = replace(self.without_load(), precision=self.captured_precision)
        if self.mode != "train":
            return settings
        optimizer = FUSED_ADAMW if self.optimizer == ADAMW_8BIT else self.optimizer
        later: dict[str, Any] = dict.fromkeys(_AFTER_CAPTURE)
        runtime = self.runs_under.captured_as or self.runtime
        return replace(settings, **later, optimizer=optimizer, runtime=runtime)

    def for_capture(self) -> "Settings":
        """Return a copy without what acts on a graph only through `DispatchConfig`, or only after capture."""
        unseen = {name: spec.default for name, spec in SETTING_SPECS.items() if not spec.seen_by_capture}
        runtime = self.runs_under.captured_as or self.runtime
        return replace(self.for_one_gpu(), runtime=runtime, **unseen)

    def to_dict(self) -> dict[str, Any]:
        """Return every setting, ready for JSON and accepted by `parse`."""
        record = {name: getattr(self, name) for name in NAMES}
        for name, lengths in self._listed_lengths().items():
            record[name] = list(lengths)
        record["input"] = [str(spec) for spec in self.input]
        record["trace"] = self.trace.to_columns() if self.trace else None
        return record

    def to_answer(self) -> dict[str, Any]:
        """Return every setting as an answer repeats it: as `to_dict` does, but with a summary of a long trace."""
        if self.trace and len(self.trace) > _MOST_REQUESTS_ECHOED:
            return replace(self, trace=None).to_dict() | {"trace": self.trace.summary()}
        return self.to_dict()

    def to_cells(self) -> dict[str, Any]:
        """Return every setting as a table holds it, with lists and a trace as text."""
        cells = {name: " ".join(map(str, v)) if isinstance(v, list) else v for name, v in self.to_dict().items()}
        return cells | {"trace": json.dumps(cells["trace"], separators=(",", ":"))} if self.trace else cells

    def given(self) -> dict[str, Any]:
        """Return what a user would give to ask this again: the chosen settings, and the defaults that were stated."""
        return {name: value for name, value in self.to_dict().items() if name in self.stated} | self.chosen()

    def chosen(self) -> dict[str, Any]:
        """Return only what differs from the defaults, so that stored ids survive the arrival of new settings."""
        return {name: value for name, value in self.to_dict().items() if value != _DEFAULTS[name]}


SETTING_SPECS: dict[str, SettingSpec] = {each.name: each.metadata["spec"] for each in fields(Settings) if each.metadata}
NAMES = tuple(SETTING_SPECS)
# These act on a training step only after it has been captured.
JOB_SETTINGS = (
    *(name for name, spec in SETTING_SPECS.items() if spec.modes == ("train",) and not spec.seen_by_capture),
    "pipeline_parallel",
    "devices",
)
_AFTER_CAPTURE = (*JOB_SETTINGS, "tensor_parallel")  # which a generation takes too
# These change nothing of a step on one GPU.
_AROUND_STEPS = ("tokens", "samples", "devices_per_node", "network_gb_s")
_LENGTHS = tuple(name for name, spec in SETTING_SPECS.items() if isinstance(spec.type, Lengths))
_DEFAULTS = Settings().to_dict()


def flag_name(name: str) -> str:
    """Return a setting's flag: "--lora-rank" for "lora_rank"."""
    return "--" + name.replace("_", "-")


def setting_label(name: str) -> str:
    """Return what a setting is called in a form, or at the start of a sentence."""
    return SETTING_SPECS[name].label or name.replace("_", " ").capitalize()


def specs_in_help_order() -> dict[str, SettingSpec]:
    """Return the declarations by topic, with the flags that take no value last."""
    names = sorted(NAMES, key=lambda name: (isinstance(SETTING_SPECS[name].type, Flag), SETTING_SPECS[name].topic))
    return {name: SETTING_SPECS[name] for name in names}
