"""The predictors that answer a question between them."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from forerun.devices import Device
from forerun.models.core.costs import LATENCY
from forerun.models.core.feature_schema import KERNELS, LAYERS
from forerun.models.core.interface import Predictor
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.memory.predictor import MemoryPredictor
from forerun.models.predictors.training.predictor import TrainingPredictor
from forerun.models.predictors.utilisation import UtilisationPredictor
from forerun.models.storage import load_predictor

if TYPE_CHECKING:
    from forerun.models.predictors.serving.predictor import ServingPredictor


@dataclass(frozen=True)
class PredictorSet:
    """The chosen predictor answers for the costs that it learned, and the shipped ones for the rest."""

    chosen: Predictor
    latency: AdditivePredictor
    memory: MemoryPredictor
    utilisation: UtilisationPredictor

    @classmethod
    def load(cls, name_or_folder: str | os.PathLike[str] | None = None) -> "PredictorSet":
        """Load the set around one predictor: a shipped one's name, a folder, or None for the default."""
        chosen = load_predictor("mlp" if name_or_folder is None else name_or_folder)
        times_kernels = isinstance(chosen, AdditivePredictor) and chosen.card.schema is KERNELS
        latency = chosen if times_kernels and LATENCY in chosen.costs else load_predictor("mlp")
        memory = chosen if isinstance(chosen, MemoryPredictor) else load_predictor("memory")
        if isinstance(chosen, MemoryPredictor) and name_or_folder != "memory":
            memory = replace(chosen, is_users=True)
        if calibrations := cast(AdditivePredictor, latency).calibrations:
            memory = replace(cast(MemoryPredictor, memory), calibrations=calibrations)
        utilisation = chosen if isinstance(chosen, UtilisationPredictor) else load_predictor("utilisation")
        return cls(chosen, latency, memory, utilisation)  # type: ignore[arg-type]

    @property
    def training(self) -> TrainingPredictor:
        """The predictor of training jobs, over the kernels of `latency`."""
        chosen = self.chosen if isinstance(self.chosen, TrainingPredictor) else load_predictor("training")
        return cast(TrainingPredictor, chosen).over(self.latency)

    @property
    def serving(self) -> "ServingPredictor":
        """The predictor of servers under load, over the kernels of `latency`."""
        chosen = self.chosen if self.chosen.card.family == "serving" else load_predictor("serving")
        return cast("ServingPredictor", chosen).over(self.latency)

    def own_device(self, name: str) -> Device | None:
        """Return the device of this name that the chosen predictor was trained on or calibrated for, if any."""
        devices = (*(each.device for each in self.latency.calibrations), *self.chosen.card.devices.values())
        return next((device for device in devices if device.name.casefold() == name.casefold()), None)

    @property
    def fpga_runtime(self) -> str | None:
        """The flow that the chosen predictor learned, or None if it is not for FPGAs."""
        card = self.chosen.card
        return card.regimes[0].runtime if card.schema is LAYERS else None

    @staticmethod
    def shipped(name: str) -> Predictor:
        """Load a shipped predictor that only some backends need."""
        return load_predictor(name)
