"""A module's `meta` copy with the changes that the settings ask for. It serves every size that leaves it as it is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from forerun.workloads.core.settings import Settings
from forerun.workloads.pytorch import layers, lifetimes, shapes, tensor_parallel, variants
from forerun.workloads.pytorch.meta_copy import MetaCopies
from forerun.workloads.pytorch.model_spec import ModelSpec, Precision
from forerun.workloads.pytorch.modes import set_mode
from forerun.workloads.pytorch.placement import OnMeta
from forerun.workloads.pytorch.recorder import Recorder
from forerun.workloads.pytorch.repeats.description import TrustedCode
from forerun.workloads.pytorch.repeats.lookalikes import find_lookalikes
from forerun.workloads.pytorch.snapshot import Snapshot
from forerun.workloads.pytorch.transcript import set_role
from forerun.workloads.quantisation.plan import Weight


class PreparedModel:
    """A copy that is ready for a step."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        dtype: torch.dtype | None,
        device_type: str,
        recorder: Recorder,
        narrow: Sequence[Weight],
    ) -> None:
        self.meta_copies = MetaCopies(dtype, settings.channels_last)
        self.module = module = self.meta_copies.module(spec.module)
        # Found now, since LoRA renames the layers that it wraps.
        self.layers_by_name = dict(module.named_modules(remove_duplicate=False))
        train = settings.mode == "train"
        with recorder, OnMeta(recorder, self.meta_copies, device_type):
            if autocast_dtype := Precision.from_model(spec, settings).autocast_dtype:
                self._spare_casts(narrow, autocast_dtype)
            notes = variants.apply(module, settings)
            for parameter in module.parameters() if notes else ():
                set_role(parameter, "parameter")
            tensor_parallel.shard(module, settings.tensor_parallel or 1, recorder)
            mode_notes = set_mode(module, train)
        self.assumptions = (*notes, *mode_notes.assumptions)
        self.warnings = mode_notes.warnings
        self.forwards = layers.name_layers(module)
        self.lookalikes = find_lookalikes(self.forwards, train)
        self.storages = lifetimes.storages_in(module)
        self.trusted = TrustedCode()
        classes = {type(each.layer) for each in self.forwards}
        is_plain = not (recorder.assumed or settings.tensor_parallel or any(map(_is_lazy, classes)))
        self.snapshot = Snapshot(module) if is_plain and all(self.trusted[cls] for cls in classes) else None

    def _spare_casts(self, narrow: Sequence[Weight], dtype: torch.dtype) -> None:
        """A narrow weight is widened straight to autocast's type, so autocast keeps no copy of it."""
        for weight in narrow:
            layer = self.layers_by_name[weight.module]
            stand_in = shapes.empty(layer.get_parameter(weight.parameter).shape, dtype)
            setattr(layer, weight.parameter, nn.Parameter(stand_in))


def _is_lazy(cls: type) -> bool:
    return issubclass(cls, nn.modules.lazy.LazyModuleMixin)


@contextmanager
def prepared(
    spec: ModelSpec, settings: Settings, device_type: str, recorder: Recorder, narrow: Sequence[Weight] = ()
) -> Iterator[PreparedModel]:
    """Give a copy whose layers report to the recorder. The spec keeps it if the step changes nothing in it."""
    precision = Precision.from_model(spec, settings)
    dtype = precision.dtype if precision.converts else None
    changes = [getattr(settings, name) for name in variants.SETTINGS]
    # A change that a library makes may depend on where it is told that the tensors are.
    place = device_type if settings.reparameterize or settings.lora_rank else None
    key: tuple[Any, ...] = (spec.module, dtype, place, settings.mode == "train", settings.tensor_parallel, *changes)
    key += (precision.autocast_dtype, *narrow) if narrow else ()
    model = spec.copies.pop(key, None) or PreparedModel(spec, settings, dtype, device_type, recorder, narrow)
    with layers.reporting_to(recorder, model.forwards):
        yield model
    if model.snapshot and model.snapshot.restore():
        spec.copies[key] = model
