"""The registry of runtimes: each way of running a model, and the backend that answers for it.

Code below the backends asks a runtime for the trait that it depends on, and does not test its name.
"""

from dataclasses import dataclass

ENGINES = ("vllm", "sglang", "trtllm")  # the default first


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """One value of `--runtime`."""

    name: str
    backend: str  # "module:class" of its `Backend`, which is imported when a question needs it
    tools: tuple[str, ...]  # the names that its stacks start with
    prior: str = "kernels"  # what its prior counts: "kernels", an FPGA's "layers", or a program's "dispatches"
    captured_as: str = ""  # the runtime whose graph it shares, if it only acts after capture
    is_pytorch: bool = False  # so this machine's torch is its stack, and it can be measured
    fuses_kernels: bool = False  # as torch.compile does
    keeps_master_weights: bool = False  # a trainer of 16-bit models, with float32 weights and gradients beside them
    is_engine: bool = False  # a serving engine: its own kernels, replayed from CUDA graphs, and a paged cache
    runs_exported_graph: bool = False  # for inference only, optimised ahead of time, and with no Python between kernels
    builds_engine: bool = False  # it writes and times kernels for that graph, and does not take a fixed library's
    library: str = ""  # the optional package through which Forerun really runs such a graph
    is_program: bool = False  # it compiles a program's text, which fixes the shapes and types
    imitates: str = ""  # on an FPGA, what its figures are. They differ, so no predictor or task mixes two.
    uses_hls4ml: bool = False  # its design is the one that hls4ml builds, and not Forerun's own
    synthesises_logic: bool = False  # so its figures are counts of cells, and not an HLS tool's estimates
    bram_kb: int = 18  # the size of the blocks that its tool counts

    @property
    def is_synthesis(self) -> bool:
        """Whether it is a flow for FPGAs."""
        return bool(self.imitates)

    @property
    def builds_own_design(self) -> bool:
        """Whether it synthesises the Verilog that Forerun writes."""
        return self.is_synthesis and not self.uses_hls4ml


EAGER = Runtime(name="eager", backend="forerun.backends.pytorch:PyTorchBackend", tools=("torch",), is_pytorch=True)
COMPILED = Runtime(
    name="compiled",
    backend="forerun.backends.pytorch:CompiledBackend",
    tools=("torch",),
    captured_as="eager",
    is_pytorch=True,
    fuses_kernels=True,
)
MEGATRON = Runtime(
    name="megatron",
    backend="forerun.backends.pytorch:MegatronBackend",
    tools=("torch",),
    captured_as="eager",
    fuses_kernels=True,
    keeps_master_weights=True,
)
SERVING = Runtime(name="serving", backend="forerun.backends.serving:ServingBackend", tools=ENGINES, is_engine=True)
TENSORRT = Runtime(
    name="tensorrt",
    backend="forerun.backends.exported:TensorRtBackend",
    tools=("tensorrt",),
    captured_as="eager",
    runs_exported_graph=True,
    builds_engine=True,
)
ONNXRUNTIME = Runtime(
    name="onnxruntime",
    backend="forerun.backends.exported:OnnxRuntimeBackend",
    tools=("onnxruntime",),
    captured_as="eager",
    runs_exported_graph=True,
    library="onnxruntime",
)
YOSYS = Runtime(
    name="yosys",
    backend="forerun.backends.fpga:YosysBackend",
    tools=("yosys",),
    prior="layers",
    imitates="Yosys's counts after logic synthesis",
    synthesises_logic=True,
)
HLS4ML = Runtime(
    name="hls4ml",
    backend="forerun.backends.fpga:Hls4mlBackend",
    tools=("vivado", "vitis"),
    prior="layers",
    imitates="the HLS tool's estimates for an hls4ml project",
    uses_hls4ml=True,
)
VIVADO = Runtime(
    name="vivado",
    backend="forerun.backends.fpga:VivadoBackend",
    tools=("vivado", "vitis"),
    prior="layers",
    imitates="Vivado's counts after logic synthesis of an hls4ml project",
    uses_hls4ml=True,
    synthesises_logic=True,
    bram_kb=36,
)
IREE = Runtime(
    name="iree", backend="forerun.backends.iree:IreeBackend", tools=("iree",), prior="dispatches", is_program=True
)

RUNTIMES = {
    runtime.name: runtime
    for runtime in (EAGER, COMPILED, MEGATRON, SERVING, TENSORRT, ONNXRUNTIME, YOSYS, HLS4ML, VIVADO, IREE)
}
# The tools of the runtimes that run an exported graph.
EXPORT_TOOLS = tuple(tool for runtime in RUNTIMES.values() if runtime.runs_exported_graph for tool in runtime.tools)
