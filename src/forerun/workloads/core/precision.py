"""The precisions that keep float32 tensors, and the widths of narrow weights and caches."""

# These differ only in which kernels may round their operands to TF32.
FP32 = "fp32"  # as PyTorch runs it: TF32 in cuDNN's kernels, and not in products
FP32_STRICT = "fp32-strict"  # in none
TF32 = "tf32"  # in both
FLOAT32_PRECISIONS = (FP32, FP32_STRICT, TF32)
INT8 = "int8"  # an engine that is built of a 16-bit graph, with its products and most of its traffic quantised
# The operators that `torch.backends.cudnn.allow_tf32` governs.
CUDNN_OPERATORS = ("convolution", "convolution_backward", "_cudnn_rnn", "_cudnn_rnn_backward")

WEIGHT_BITS = (8, 4)  # that a question can ask for; a checkpoint may have others
KV_BITS = (8, 16)
STATE_NOTE = "The optimiser's state is in "  # how a training step's graph starts to say so
