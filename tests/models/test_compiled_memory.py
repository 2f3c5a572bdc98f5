"""What a compiled step is predicted to keep for backward, against what PyTorch's own partitioner keeps."""

import pytest
import torch
from torch import nn

from forerun.api.query import build_query
from forerun.models.priors.memory.trace import FOR_GOOD, PARTS, TICKS_PER_OP


def partitioned_bytes(model, inputs, precision):
    """Return the size of the storages that backward keeps, but for the model's own and the inputs."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    # This backend has Inductor's decompositions and its partitioner, and needs no C++ compiler.
    compiled = torch.compile(model.train(), backend="aot_eager_decomp_partition", fullgraph=True)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "amp-bf16")
    with autocast, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        compiled(**inputs)
    torch.compiler.reset()
    for known in (*model.parameters(), *model.buffers(), *inputs.values()):
        saved.pop(known.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def predicted_bytes(model, inputs, **settings):
    """Return the size of the activations that forward makes and that are still held once backward has begun."""
    query, parsed = build_query(model, inputs, "a100-sxm-80gb", None, {"mode": "train"} | settings)
    captured = query.capture(parsed)
    trace = captured.trace
    tick = captured.operators.phase_starts["backward"] * TICKS_PER_OP
    is_held = (trace.born < tick) & (tick < trace.freed) & (trace.freed != FOR_GOOD)
    return int(trace.bytes[is_held & (trace.part == PARTS.index("activations"))].sum())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "vocab_size": 300}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))
    tokens = torch.zeros(8, 32, dtype=torch.int64)
    return model, {"input_ids": tokens, "labels": tokens.clone()}


def stem():
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout())
    return nn.Sequential(*layers, nn.Conv2d(8, 1, 3, stride=4)), {"input": torch.ones(2, 3, 34, 34)}


@pytest.mark.parametrize(("build", "precision"), [(llama, "amp-bf16"), (stem, "fp32")])
def test_a_compiled_step_keeps_what_the_partitioner_keeps(build, precision):
    model, inputs = build()
    real_bytes = partitioned_bytes(model, inputs, precision)
    assert predicted_bytes(model, inputs, precision=precision) > 1.3 * real_bytes
    assert predicted_bytes(model, inputs, precision=precision, runtime="compiled") == pytest.approx(
        real_bytes, rel=0.05
    )
