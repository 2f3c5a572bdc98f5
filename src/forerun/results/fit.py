"""The answer of `fit`, and its forms as JSON, text and HTML."""

import html
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from forerun._util.text import align_columns, in_binary_units, printable, significant
from forerun.models.core.interface import Cost
from forerun.models.priors.memory.verdict import Verdict
from forerun.results.generation import GenerationPrediction
from forerun.results.prediction import Prediction
from forerun.workloads.core.settings import flag_name


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A change to a question that does not fit, and what the step would then need."""

    change: Mapping[str, Any]  # settings, or a device
    memory_bytes: Cost
    verdict: Verdict
    samples_per_s: Cost | None = None  # of a training step that can run, over all its GPUs
    host_memory_bytes: Cost | None = None  # of one node, if it offloads. The verdict is only the GPU's.

    @property
    def flags(self) -> str:
        """The change, as the command line takes it."""
        named = ((flag_name(name), value) for name, value in self.change.items())
        return " ".join(flag if value is True else f"{flag} {value}" for flag, value in named)


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit:
    """The largest batch, or sequence length, that fits a device."""

    setting: str  # "batch" or "seq"
    largest: int | None  # None: nothing fits
    largest_safe: int | None  # the largest that is not tight
    limited_by: str  # "memory", or "limit" if the model, the engine or Forerun takes no more
    prediction: Prediction  # at the size that was asked about; else at the largest, or the smallest if nothing fits
    asked: int | None = None  # the batch, if every size was given
    remedies: tuple[Remedy, ...] = ()
    alone: "Fit | None" = None  # for a generation with no size given: the longest prompt, beside the most requests

    @property
    def longest_context(self) -> int | None:
        """In a generation, the longest prompt that was found, with its new tokens."""
        if self.setting != "seq" or not self._generates or self.largest is None:
            return self.alone.longest_context if self.alone else None
        new_tokens = self.prediction.settings["new_tokens"]
        return self.largest + int(max(new_tokens) if isinstance(new_tokens, list) else new_tokens)

    @property
    def most_requests(self) -> int | None:
        """In a generation, the largest batch that was found; otherwise None."""
        return self.largest if self.setting == "batch" and self._generates else None

    @property
    def _generates(self) -> bool:
        return bool(self.prediction.settings["mode"] == "generate")

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        of_generation = {"longest_context": self.longest_context, "most_requests": self.most_requests}
        return {
            "setting": self.setting,
            "asked": self.asked,
            "largest": self.largest,
            "largest_safe": self.largest_safe,
            "limited_by": self.limited_by,
            **(of_generation if self._generates else {}),
            "remedies": [asdict(remedy) for remedy in self.remedies],
            "prediction": self.prediction.to_dict(),
        }

    def __repr__(self) -> str:
        return "\n".join([*self._summary(), "", repr(self.prediction)])

    def _repr_html_(self) -> str:
        summary = "\n".join(self._summary())
        return f"<pre>{html.escape(summary)}</pre>{self.prediction._repr_html_()}"

    def _summary(self) -> list[str]:
        lines = self._findings()
        if self.asked and self.largest:
            fit = {"fits": "fits", "tight": "is a tight fit"}.get(str(self.prediction.verdict), "does not fit")
            lines.insert(0, f"--batch {self.asked} {fit}.")
        if self.prediction.fits is False:
            lines += self._remedy_lines()
        if self.alone and self.alone.largest:
            lines += ["", *self.alone._findings()]
        return lines

    def _remedy_lines(self) -> list[str]:
        trains = any(remedy.samples_per_s for remedy in self.remedies)
        offloads = any(remedy.host_memory_bytes for remedy in self.remedies)
        rows = [["With", "Memory", "", "Samples/s" if trains else "", "Host's memory" if offloads else ""]]
        for remedy in self.remedies:
            rate = significant(remedy.samples_per_s.value) if remedy.samples_per_s else ""
            on_host = in_binary_units(remedy.host_memory_bytes.value) if remedy.host_memory_bytes else ""
            rows.append([remedy.flags, in_binary_units(remedy.memory_bytes.value), remedy.verdict, rate, on_host])
        lines = ["", *align_columns(rows, right=(1, 3, 4), indent="  ")] if self.remedies else []
        if all(remedy.verdict == "does not fit" for remedy in self.remedies):
            lines += ["", "No change that Forerun knows of makes it fit."]
        return lines

    @property
    def _limit(self) -> str:
        engine = self.prediction.engine if isinstance(self.prediction, GenerationPrediction) else None
        if engine is None or self.setting != "batch":
            return "That is a limit of the model, or of Forerun; the memory may hold more."
        return (
            f"The engine runs no more than {engine.max_requests:,} at once, though its KV pool holds about "
            f"{engine.pool_requests:,}. Raise the limit with --max-requests."
        )

    def _findings(self) -> list[str]:
        device = printable(self.prediction.device)
        if self.largest is None:
            smallest = 1 if self.asked else self.prediction.settings[self.setting]
            return [f"Nothing fits {device}, not even --{self.setting} {smallest}."]
        what = "batch" if self.setting == "batch" else "sequence length"
        lines = [f"The largest {what} that fits {device} is {self.largest:,}."]
        if self.most_requests:
            lines = [f"The most concurrent requests that fit {device}, at the lengths below, are {self.largest:,}."]
        elif context := self.longest_context:
            lines = [
                f"The longest context that fits {device} at batch {self.prediction.settings['batch']:,} is "
                f"{context:,} tokens, with a prompt of {self.largest:,}."
            ]
        if self.limited_by == "limit":
            lines.append(self._limit)
        if self.largest_safe is None:
            lines.append("Every size is tight, so a real run may still run out of memory.")
        elif self.largest_safe < self.largest:
            safe = f"{self.largest_safe:,}"
            if self._generates and self.setting == "seq":
                safe = f"A prompt of {safe}"
            lines.append(f"That near the limit, a real run may run out of memory. {safe} leaves room to spare.")
        return lines
