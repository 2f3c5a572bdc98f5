"""Decides the types that a step runs in, from the checkpoint, the question, the runtime and the device."""

from collections import Counter
from dataclasses import replace

from forerun.errors import ForerunError
from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.weight_formats import WIDE_BITS, Format, Narrowing, asked_narrowing
from forerun.workloads.pytorch.model_spec import ModelSpec, Precision
from forerun.workloads.quantisation import declaration
from forerun.workloads.quantisation.assigning import Assigned, assign_formats, likely_slips
from forerun.workloads.quantisation.declaration import EXPERTS, INNER_LAYERS, LINEAR, Quantisation
from forerun.workloads.quantisation.layers import OTHER, weights_in
from forerun.workloads.quantisation.plan import NarrowWeight, Plan, Weight
from forerun.workloads.quantisation.support import Support, is_barred_from_fp16_anywhere, least_capability

_HALF_PRECISIONS = ("fp16", "bf16")
_MOST_UNKNOWN_SHARE = 0.1  # of a model's matrices, in layers that are neither linear nor stacks of experts
_NO_FP8_CACHE = "The engine has no attention kernel for an fp8 KV cache on this card"


def plan_for(spec: ModelSpec, settings: Settings, dispatch_config: DispatchConfig) -> Plan:
    """Return the plan of a step, in any mode. It refuses types that an engine cannot run on the device."""
    support = Support(dispatch_config)
    declared = spec.quantisation
    plan = _unquantised(spec, settings, support)
    if declared:
        plan = _with_checkpoint(plan, declared, spec, settings, support)
    elif settings.weight_bits or settings.precision == "fp8":
        plan = _as_asked(plan, spec, settings)
    if settings.runs_under.is_engine:
        _require_allowed_type(plan, spec, support)
        plan = _with_cache(plan, declared, settings, support)
    elif declared and declared.kv_bits and settings.mode == "generate":
        plan = plan.assuming("Only an engine narrows the KV cache as the checkpoint declares, so here it has 16 bits.")
    # Any other model's graph has the same sizes on every card.
    if declared or plan.kv_bits == 8 or is_barred_from_fp16_anywhere(_model_type(spec)):
        return replace(plan, conditions=support.conditions)
    return plan


def _model_type(spec: ModelSpec) -> str:
    return str(getattr(getattr(spec.module, "config", None), "model_type", ""))


def _unquantised(spec: ModelSpec, settings: Settings, support: Support) -> Plan:
    own = Precision.from_model(spec, settings).name
    if settings.precision or not settings.runs_under.is_engine:
        return Plan(own)
    chosen = support.ask("engine_precision", own, _model_type(spec))
    if chosen == own and own in _HALF_PRECISIONS:
        return Plan(own)
    if chosen == "fp32":
        note = f"The engine bars fp16 for {_model_type(spec)} models and the card has no bf16, so it runs in fp32."
        return Plan(chosen).warning(note)
    where = " on a card with no bf16" if own == "bf16" else ""
    note = f"An engine runs a model that is in {own} in {chosen}{where} (set it with --precision)."
    return Plan(chosen).assuming(note)


def _require_allowed_type(plan: Plan, spec: ModelSpec, support: Support) -> None:
    if plan.precision != "fp16" or not support.ask("bars_fp16", _model_type(spec)):
        return
    if support.target.has_bf16:
        remedy = "Use --precision bf16."
    elif plan.weight_bits:
        remedy = "Narrow weights need 16 bits, so choose a card with bf16, or another --stack."
    else:
        remedy = "Use --precision fp32, a card with bf16, or another --stack."
    raise ForerunError(f"The engine refuses to run {_model_type(spec)} models in fp16, which is unstable. {remedy}")


def _with_cache(plan: Plan, declared: Quantisation | None, settings: Settings, support: Support) -> Plan:
    if declared and declared.kv_bits and settings.kv_bits != 8:
        plan = _with_declared_cache(plan, declared, settings, support)
    elif settings.kv_bits == 8 and not support.ask("has_fp8_cache"):
        raise ForerunError(f"{_NO_FP8_CACHE}. Leave out --kv-bits, or choose a newer card.")
    else:
        plan = replace(plan, kv_bits=settings.kv_bits)
    if plan.kv_bits != 8:
        return plan
    return plan.assuming(
        "The KV cache is in fp8 (set it with --kv-bits). Attention reads half the bytes, and is timed with the "
        "arithmetic of 16 bits: no measurement has such a cache."
    )


def _with_declared_cache(plan: Plan, declared: Quantisation, settings: Settings, support: Support) -> Plan:
    """For a question that leaves the cache to the checkpoint, or asks for 16 bits."""
    if not settings.kv_bits and not support.ask("follows_cache", declared.method):
        return plan.assuming("SGLang ignores this checkpoint's kv_cache_scheme (narrow the cache with --kv-bits).")
    if declared.kv_bits != 8 or declared.has_integer_cache:
        if settings.kv_bits:
            return replace(plan, kv_bits=settings.kv_bits)
        number_type = " of integers" if declared.has_integer_cache else ""
        return plan.without_verdict(
            f"The checkpoint's {declared.kv_bits}-bit KV cache{number_type} is not modelled, so it is counted at "
            "16 bits (choose its width with --kv-bits)."
        )
    if not settings.kv_bits and support.ask("has_fp8_cache"):
        return replace(plan, kv_bits=8)
    if support.ask("forces_cache", declared.method, plan.precision):
        forced = "release of the engine has no flag that overrides the checkpoint's fp8 KV cache"
        if settings.kv_bits:
            raise ForerunError(f"This {forced} in this set-up. Leave out --kv-bits, or choose another --stack.")
        raise ForerunError(f"{_NO_FP8_CACHE}, and this {forced}. Choose a newer card, or another --stack.")
    plan = replace(plan, kv_bits=WIDE_BITS)
    if settings.kv_bits:
        return plan
    return plan.warning(f"{_NO_FP8_CACHE}, so the command overrides the checkpoint's with one of 16 bits.")


def _as_asked(plan: Plan, spec: ModelSpec, settings: Settings) -> Plan:
    """Apply --weight-bits or --precision fp8, which quantise the language model's inner layers alike."""
    if settings.weight_bits:
        plan = replace(_in_16_bits(plan, settings), weight_bits=settings.weight_bits)
    wide = "in fp32" if plan.precision.startswith("amp-") else "at 16 bits"
    plan = plan.assuming(f"Embeddings, routers, the output layer and any vision encoder stay {wide}.")
    narrowing = asked_narrowing(plan.precision, plan.weight_bits)
    if narrowing is None or settings.runs_under.is_engine:  # whose stages need no list of weights
        return plan
    weights = weights_in(spec.module)
    kinds = tuple[str, ...](INNER_LAYERS)
    if settings.weight_bits and any(weight.kind == EXPERTS for weight in weights):
        kinds = (LINEAR,)
        plan = plan.warning(
            "The experts stay at 16 bits, since bitsandbytes converts only linear layers in transformers."
            + (" An engine narrows them too: use --runtime serving." if settings.mode == "generate" else "")
        )
    chosen = (weight for weight in weights if weight.kind in kinds and weight.is_text)
    return replace(plan, narrow=tuple(NarrowWeight(weight, narrowing) for weight in chosen))


def _in_16_bits(plan: Plan, settings: Settings) -> Plan:
    if plan.precision in _HALF_PRECISIONS or (settings.mode == "train" and plan.precision.startswith("amp-")):
        return plan
    return replace(plan, precision="fp16").assuming("The model runs in fp16: kernels for narrow weights take no fp32.")


def _with_checkpoint(plan: Plan, declared: Quantisation, spec: ModelSpec, settings: Settings, support: Support) -> Plan:
    weights = weights_in(spec.module)
    unmodelled = declared.unmodelled or _unmodelled_use(settings, support)
    found = [] if unmodelled else assign_formats(declared, spec.module, weights)
    elements = _elements_by_format(found)
    commonest = max(elements, key=elements.__getitem__, default=None)
    if _asks_for_another(settings, commonest):
        note = "The checkpoint's own quantisation of weights is replaced by the one that was asked for."
        return _as_asked(plan.assuming(note), spec, settings)
    unmodelled = unmodelled or _unmodelled_layers(declared, weights, found)
    if unmodelled:
        return plan.without_verdict(
            f"The checkpoint's quantisation is not modelled ({unmodelled}): these figures are the unquantised model's."
        )
    is_served = settings.runs_under.is_engine
    plan = replace(plan, traits=declared.traits if is_served else ())
    if commonest is None:  # it declares only the cache
        return plan

    if is_served:
        _require_kernels(declared.method, list(elements), support)
    may_be_fp8 = settings.mode == "generate" and settings.precision in (None, "fp8") and not settings.weight_bits
    if may_be_fp8 and _is_fp8(commonest) and _operands(commonest, support):
        plan = replace(plan, precision="fp8")
    else:
        if settings.precision == "fp8":  # which describes the checkpoint, on a card without that arithmetic
            plan = replace(_unquantised(spec, replace(settings, precision=None), support), traits=plan.traits)
        plan = replace(_in_16_bits(plan, settings), weight_bits=commonest.bits)
    if slips := likely_slips(declared, spec.module, weights):
        plan = plan.warning(
            f"The config exempts {slips[0]!r:.80} from quantisation, which names no layer and so is ignored. "
            "If the layers that it resembles are not quantised, write their whole name."
        )
    plan = replace(plan, method=declared.method, narrow=tuple(_narrow_weight(each, support) for each in found))
    plan = plan.assuming(_summary(declared, elements, spec), *_arithmetic_notes(list(elements), support))
    has_experts = any(weight.kind == EXPERTS for weight in weights)
    if is_served:
        return _as_an_engine_loads(plan, declared, has_experts)
    return _as_transformers_loads(plan, declared, has_experts, support)


def _unmodelled_use(settings: Settings, support: Support) -> str | None:
    if settings.mode == "train" and not settings.lora_rank:
        return "only adapters can be trained over it: add --lora-rank"
    if not support.target.has_gpu_kernels:
        return "on a CPU"
    is_autocast = settings.mode == "train" and str(settings.precision).startswith("amp-")
    if settings.precision not in (None, "fp8", *_HALF_PRECISIONS) and not is_autocast:
        return f"with --precision {settings.precision}"
    return None


def _unmodelled_layers(declared: Quantisation, weights: list[Weight], found: list[Assigned]) -> str | None:
    if not any(rule.format for rule in declared.rules):
        return None
    unknown = sum(weight.elements for weight in weights if weight.kind == OTHER)
    if unknown > _MOST_UNKNOWN_SHARE * sum(weight.elements for weight in weights):
        return "the model keeps its weights in layers of its own design"
    return None if found else "it picks none of the model's layers"


def _elements_by_format(found: list[Assigned]) -> Counter[Format]:
    elements = Counter[Format]()
    for weight, pieces in found:
        for stored, count in pieces.items():
            if stored:
                elements[stored] += weight.elements * count // pieces.total()
    return elements


def _asks_for_another(settings: Settings, commonest: Format | None) -> bool:
    """A setting that describes the checkpoint leaves it as it is, since an answer's own settings do so."""
    if settings.weight_bits:
        return commonest is None or settings.weight_bits != commonest.bits
    return settings.precision == "fp8" and not (commonest and _is_fp8(commonest))


def _is_fp8(stored: Format) -> bool:
    return stored.bits == 8 and stored.activations == "fp8"


def _require_kernels(method: str, used: list[Format], support: Support) -> None:
    for stored in used:
        kernel = method, stored.name, stored.least_capability
        if not support.ask("has_kernel", *kernel):
            least, own = least_capability(support.target.engine, *kernel), support.target.capability or 0
            raise ForerunError(
                f"The engine runs this checkpoint's {stored.name} weights from compute capability {least / 10}, "
                f"and this card has {own / 10}. Choose a newer card, another --stack, or another checkpoint."
            )


def _narrow_weight(found: Assigned, support: Support) -> NarrowWeight:
    operands = {_operands(stored, support) if stored else None for stored in found.pieces}
    narrowing = Narrowing(found.bits, operands.pop() if len(operands) == 1 else None)
    return NarrowWeight(found.weight, narrowing, frozenset(found.pieces))


def _operands(stored: Format, support: Support) -> str | None:
    return support.ask("operands", stored.activations) if stored.activations else None


def _summary(declared: Quantisation, elements: Counter[Format], spec: ModelSpec) -> str:
    parameters = sum(each.numel() for each in spec.module.parameters())
    by_name = Counter[str]()
    for stored, count in elements.items():
        by_name[stored.name] += count
    shares = " and ".join(f"{count / parameters:.1%} are in {name}" for name, count in by_name.most_common())
    return f"Of the checkpoint's weights ({declared.method}), {shares}, with their scales. Any others have 16 bits."


def _arithmetic_notes(used: list[Format], support: Support) -> list[str]:
    notes = []
    for activations in sorted({stored.activations for stored in used if stored.activations}):
        if not (operands := support.ask("operands", activations)):
            notes.append(f"The card has no {activations} arithmetic, so only those layers' weights are narrow.")
        elif activations != "fp8":
            peak = "16-bit" if operands == "int8" else "fp8"
            notes.append(
                f"Activations are narrowed to {activations}. Those products are timed at the card's {peak} peak, "
                f"since its description has none for {activations}, and may be faster."
            )
    return notes


def _as_an_engine_loads(plan: Plan, declared: Quantisation, has_experts: bool) -> Plan:
    if any(each.is_padded for each in plan.narrow):
        plan = plan.assuming("MXFP4 experts are padded as for vLLM's Marlin kernel. Some other kernels pad less.")
    if declared.method == declaration.BITSANDBYTES and has_experts:
        return plan.without_verdict(
            "The experts are counted at 16 bits, as transformers 5 leaves them under bitsandbytes. Older "
            "checkpoints have them narrow, and a config does not tell which this is."
        )
    return plan


def _as_transformers_loads(plan: Plan, declared: Quantisation, has_experts: bool, support: Support) -> Plan:
    method = declared.method
    has_narrow_experts = any(each.weight.kind == EXPERTS for each in plan.narrow)
    if method == declaration.MODELOPT:
        fault = "does not load ModelOpt's format"
    elif method in (declaration.AWQ, declaration.GPTQ) and has_narrow_experts:
        fault = f"has no layer for experts in {method}"
    elif widening := _when_transformers_widens(declared, support):
        more_bits = sum(each.weight.elements * (WIDE_BITS - each.narrowing.bits) for each in plan.narrow)
        fault = f"widens them to 16 bits {widening}, which takes {more_bits / 8 / 2**30:.2f} GiB more"
    elif method == declaration.BITSANDBYTES and has_experts:
        return plan.warning("The experts stay at 16 bits, since bitsandbytes converts only linear layers.")
    elif method == declaration.MXFP4:
        return plan.warning("transformers keeps MXFP4 weights narrow only if triton and kernels are installed.")
    else:
        return plan
    return plan.without_verdict(
        f"The weights are counted as the checkpoint stores them, but transformers {fault}. "
        "For a verdict on an engine, which keeps them narrow, use --mode generate --runtime serving."
    )


def _when_transformers_widens(declared: Quantisation, support: Support) -> str | None:
    if declared.dequantises:
        return "as the config asks"
    if declared.method == declaration.COMPRESSED_TENSORS:
        return "in the first forward pass"
    if support.ask("transformers_widens", declared.method):
        return "on this card"
    return None
