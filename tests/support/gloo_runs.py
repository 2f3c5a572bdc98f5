"""Real training steps on several ranks, over gloo on loopback, with a record of what each rank sent and held."""

import multiprocessing
import os
import pickle
import sys
from contextlib import nullcontext
from datetime import timedelta
from itertools import pairwise
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from forerun.workloads.pytorch.variants import add_checkpointing

TIMEOUT_S = 240  # only a hang takes so long
PRODUCTS = ("mm", "addmm", "convolution", "convolution_backward")
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "broadcast": "broadcast",
}


class Case(NamedTuple):
    model: str
    sharding: str  # or "tensor", for tensor parallelism
    ranks: int = 2
    passes: int = 1
    is_mixed: bool = False  # float32 shards are gathered and reduced in bfloat16

    def __str__(self):
        return f"{self.model}-{self.sharding}-{self.ranks}-ranks-{self.passes}-passes" + "-mixed" * self.is_mixed


class Collective(NamedTuple):
    kind: str
    bytes: int  # of the whole message
    products_before: int  # in its pass


class Run(NamedTuple):
    """One rank's optimiser step in steady state."""

    passes: list[list[Collective]]
    held_bytes: dict[str, int]  # by the part of memory
    weight_shapes: list[tuple[int, ...]]
    product_flops: int


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, rows):
        return self.base(rows) + self.up(self.down(rows))


def _llama(variant):
    from transformers import LlamaConfig, LlamaForCausalLM  # it takes seconds, which collecting tests should not

    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=160,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=3,
        vocab_size=4000,  # with the table, the gradients fill more than DDP's first bucket
        tie_word_embeddings=variant == "tied",
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    blocks = list(model.model.layers)
    if variant in ("lora", "top"):
        model.requires_grad_(False)
        for block in blocks if variant == "lora" else blocks[-1:]:
            block.self_attn.q_proj = Adapted(block.self_attn.q_proj)
            block.self_attn.v_proj = Adapted(block.self_attn.v_proj)
    if variant == "checkpointed":
        add_checkpointing(model)
    tokens = torch.zeros(2, 8, dtype=torch.int64)
    return model, blocks, {"input_ids": tokens, "labels": tokens}


class Convolutions(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in pairwise(widths)
        )
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, images):
        images = self.stem(images)
        for block in self.blocks:
            images = block(images)
        return self.head(images.mean((2, 3)))


def build(name):
    """Return a model, the blocks that are sharded apart, and its inputs."""
    family, _, variant = name.partition("-")
    if family == "llama":
        return _llama(variant)
    # The wide one's gradients fill three of DDP's buckets.
    model = Convolutions((8, 600, 620, 640, 64) if variant == "wide" else (7, 10, 13, 16))
    return model, list(model.blocks), {"images": torch.ones(2, 3, 2, 2)}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []
        self._products = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local tensors
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        self._products += name in PRODUCTS
        if "c10d" in operator.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            kind = next((kind for start, kind in _KINDS.items() if name.replace("_", "").startswith(start)), name)
            size = max(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
            self.collectives.append(Collective(kind, size, self._products))
        return result


def _parallel(model, blocks, case, group):
    if case.sharding == "ddp":
        return DistributedDataParallel(model, process_group=group)
    mesh = DeviceMesh.from_group(group, "cpu")
    if case.sharding == "tensor":
        plan = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        by_columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
        plan |= {f"model.layers.*.{name}_proj": ColwiseParallel() for name in by_columns}
        plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        return parallelize_module(model, mesh, plan)
    policy = MixedPrecisionPolicy(torch.bfloat16 if case.is_mixed else None)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=case.sharding == "fsdp", mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _held_bytes(tensors):
    """Whole storages count, since a shard's padding lies in its storage."""
    storages = [_local(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _forward_and_backward(model, inputs):
    result = model(**inputs)
    (result.sum() if isinstance(result, torch.Tensor) else result.loss).backward()


def _run(case, group):
    model, blocks, inputs = build(case.model)
    model = _parallel(model.train(), blocks, case, group)
    is_ddp = case.sharding == "ddp"
    # DDP rebuilds its buckets in the second pass, and DTensor tries each new operator on fake tensors.
    for _ in range({"ddp": 2, "tensor": 1}.get(case.sharding, 0)):
        _forward_and_backward(model, inputs)
    passes = []
    for number in range(1, case.passes + 1):
        with model.no_sync() if is_ddp and number < case.passes else nullcontext(), _Recorder() as recorder:
            _forward_and_backward(model, inputs)
        passes.append(recorder.collectives)
    if is_ddp:  # it shards nothing
        return Run(passes, {}, [], 0)

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    held_bytes = {
        "weights": _held_bytes([*model.parameters(), *model.buffers()]),
        "gradients": _held_bytes(weight.grad for weight in trained),
        "optimizer": _held_bytes(state[name] for state in optimizer.state.values() for name in state if name != "step"),
    }
    shapes = [tuple(_local(weight).shape) for weight in model.parameters()]
    return Run(passes, held_bytes, shapes, _product_flops(model, inputs) if case.sharding == "tensor" else 0)


def _product_flops(model, inputs):
    with FlopCounterMode(display=False) as counter, _Recorder():  # which lets the counter see only local tensors
        _forward_and_backward(model, inputs)
    return sum(
        flops for operator, flops in counter.get_flop_counts()["Global"].items() if operator.__name__ in PRODUCTS
    )


def _rank(rank, cases, folder):
    timeout = timedelta(seconds=TIMEOUT_S)
    sizes = sorted({case.ranks for case in cases})
    store = dist.FileStore(str(folder / "store"), sizes[-1])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=sizes[-1], timeout=timeout)
    groups = {size: dist.new_group(list(range(size)), timeout) for size in sizes}
    runs = {case: _run(case, groups[case.ranks]) for case in cases if rank < case.ranks}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(runs))
    dist.barrier()  # or one rank could close a connection that another still reads


def run_ranks(cases, folder):
    """Fork the ranks from this process, so that the libraries are imported once. One's failure ends them all."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    build("llama")  # for its imports
    context = multiprocessing.get_context("fork")
    count = max(case.ranks for case in cases)
    ranks = [context.Process(target=_rank, args=(rank, cases, folder), daemon=True) for rank in range(count)]
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        if not wait(running, TIMEOUT_S) or any(rank.exitcode for rank in ranks):
            break
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    assert statuses == [0] * count, statuses


def read_runs(case, folder):
    """Return a case's run on each of its ranks."""
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes())[case] for rank in range(case.ranks)]
