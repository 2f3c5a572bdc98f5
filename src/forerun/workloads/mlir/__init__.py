"""MLIR programs: reading them into graphs, and writing the ones that a name spells out."""
