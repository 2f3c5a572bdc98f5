"""Measures MLIR programs with IREE."""
