"""The types that a predictor family in another package meets. Only what docs/plugins.md lists of them is public."""

from forerun.models.inputs import Inputs
from forerun.train.options import Range
from forerun.train.task import Sample, Task

__all__ = ["Inputs", "Range", "Sample", "Task"]
