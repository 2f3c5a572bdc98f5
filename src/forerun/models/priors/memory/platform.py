"""What the driver and CUDA's libraries take of a card, where nobody has measured it for us."""

from forerun.devices import Device
from forerun.workloads.core.runtimes import EAGER
from forerun.workloads.core.stacks import stack_version

_MIB = 2**20
# Through the largest nvidia-smi readings of two A100s: 40,369 of 40,960 MiB, and 81,214 of 81,920.
_DRIVER_BYTES, _DRIVER_SHARE = 476 * _MIB, 0.0028
# A judgement: it gives the 300 to 600 MiB that PyTorch's maintainers and users report with lazy loading.
_CONTEXT_BYTES, _CONTEXT_BYTES_PER_THREAD = 100 * _MIB, 2048
_EAGERLY_LOADED_KERNELS_BYTES = 700 * _MIB
_FIRST_WITH_LAZY_LOADING = (1, 13)
_FIRST_WITH_CUBLAS_WORKSPACE = (2, 0)
NCCL_BYTES = 500 * _MIB  # a judgement too: its buffers and kernels
TRAINING_NCCL_BYTES = 1024 * _MIB  # from fms-acceleration's runs on two A100s
ENGINE_BYTES = 1024 * _MIB  # and another: a serving engine's CUDA graphs and attention workspace


def usable_bytes(device: Device) -> int:
    """The most that one process can hold on the GPU."""
    return reported_bytes(device) - host_bytes(device)


def host_bytes(device: Device) -> int:
    """What the host keeps of a memory that it shares with the GPU."""
    return int((device.host_gib or 0) * 2**30)


def reported_bytes(device: Device) -> int:
    """The total that CUDA reports."""
    if device.usable_gib:
        return int(device.usable_gib * 2**30)
    total_bytes = ((device.memory_gib or 0) - (device.ecc_gib or 0)) * 2**30
    return int(total_bytes - min(_DRIVER_BYTES + _DRIVER_SHARE * total_bytes, total_bytes / 8))


def usual_context_bytes(device: Device, stack: str) -> int:
    """Return the usual size of a CUDA context. It grows with the threads that a card holds, since each has a stack."""
    threads = _threads_per_sm(*(device.capability or (9, 0))) * device.parallel_units
    kernels_bytes = _EAGERLY_LOADED_KERNELS_BYTES if _is_before(stack, _FIRST_WITH_LAZY_LOADING) else 0
    return _CONTEXT_BYTES + _CONTEXT_BYTES_PER_THREAD * threads + kernels_bytes


def _threads_per_sm(major: int, minor: int) -> int:
    if (major, minor) == (7, 5):
        return 1024
    return 1536 if (major == 8 and minor) or major > 10 else 2048


def cublas_workspace_bytes(device: Device, stack: str) -> int:
    """Return each handle's workspace, after PyTorch's `CublasHandlePool.cpp`. Before torch 2, the context held it."""
    if _is_before(stack, _FIRST_WITH_CUBLAS_WORKSPACE):
        return 0
    if device.blas_workspace_mib:
        return int(device.blas_workspace_mib * _MIB)
    return 8_519_680 if device.capability and device.capability < (9, 0) else 32 * _MIB


def _is_before(stack: str, torch_version: tuple[int, int]) -> bool:
    return stack.startswith(EAGER.tools) and stack_version(stack) < torch_version
