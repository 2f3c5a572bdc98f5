"""ONNX and QONNX files. They are parsed into a torch module, and nothing in them is ever executed.

file --reading--> Model --folding, fusions--> Model --assembly--> Network
"""

from forerun.workloads.frontends.onnx_file.source import OnnxSource

__all__ = ["OnnxSource"]
