"""The command `forerun compare`."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, get_args

from forerun.cli.console import JsonFlag, activity_shown, print_answer
from forerun.cli.options import MODEL_HELP, PredictorOption, option, with_settings
from forerun.cli.signatures import Argument
from forerun.errors import ForerunError
from forerun.workloads.core.settings import flag_name
from forerun.workloads.core.value_types import refuse_thousands

_SWEEPS = {
    "batch": "Samples a step. Repeat it, or list several, to sweep.",
    "seq": "Tokens a sequence. Repeat it to sweep: with --mode generate, a list is one batch of mixed lengths.",
    "new_tokens": "Tokens to generate. Repeat it to sweep.",
}
# A user may well repeat these too, hoping for a sweep, and Click would keep only the last.
_NOT_SWEPT: dict[str, Any] = {"precision": list[str], "runtime": list[str], "host_cpu": list[str]}
_NOT_SWEPT |= dict.fromkeys(("sharding", "offload"), list[str])
_NOT_SWEPT |= dict.fromkeys(("tensor_parallel", "expert_parallel", "weight_bits", "clock_mhz"), list[int])
_NOT_SWEPT |= dict.fromkeys(("devices", "pipeline_parallel", "accumulate"), list[int])


def _with_sweeps(command: Callable[..., None]) -> Callable[..., None]:
    """Make the settings that can be swept repeatable."""
    for name in _SWEEPS.keys() & command.__annotations__.keys():
        command.__annotations__[name] = Annotated[list[str] | None, option("N", _SWEEPS[name])]
    for name, listed in _NOT_SWEPT.items():
        command.__annotations__[name] = Annotated[listed | None, get_args(command.__annotations__[name])[1]]
    parameters = inspect.signature(command).parameters.values()
    repeatable = [each.replace(annotation=command.__annotations__[each.name]) for each in parameters]
    vars(command)["__signature__"] = inspect.Signature(repeatable)
    return command


@_with_sweeps
@with_settings
def compare(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    device: Annotated[list[str] | None, option("NAME|FILE", "Repeat it, or list several. Default: every GPU.")] = None,
    price_per_hour: Annotated[
        list[str] | None, option("[DEVICE=]PRICE", "Of one device, like h100=2.5; repeatable. Alone, of all others.")
    ] = None,
    rank_by: Annotated[
        str | None,
        option(
            "MEASURE", "latency, throughput, energy or cost. Default: cost if each has its own price, else latency."
        ),
    ] = None,
    plot: Annotated[str | None, option("FILE", "Draw the comparison: .png, .svg or .pdf.")] = None,
    predictor: PredictorOption = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Rank devices for a model by latency, energy or cost, over batches and lengths."""
    from forerun import api
    from forerun.results.figures import checked_path

    picture = None if plot is None else checked_path(plot)
    prices = _prices(price_per_hour or [])
    settings |= {name: _only(name, settings[name] or [None]) for name in _NOT_SWEPT}
    devices = [name for text in device or [] for name in ([text] if Path(text).exists() else _parted(text))]
    generates = str(settings["mode"]).strip().lower() == "generate"
    for name in _SWEEPS.keys() & settings.keys():
        if settings[name] and (name == "batch" or not generates):
            settings[name] = _counts(name, settings[name])
    with activity_shown(f"Comparing devices for {model}"), redirect_stdout(sys.stderr):
        found = api.compare(
            model, device=devices, price_per_hour=prices, rank_by=rank_by, predictor=predictor, **settings
        )
        if picture:
            found.plot(picture)
    print_answer(found, as_json)


def _only(name: str, values: list[Any]) -> Any:
    if len(set(values)) > 1:
        raise ForerunError(
            f"{flag_name(name)} cannot be swept: only --batch, --seq and --new-tokens can. "
            "Run `forerun compare` once for each value."
        )
    return values[0]


def _parted(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()] or [text]


def _counts(name: str, texts: list[str]) -> list[int | str]:
    """What is no count stays text, for the settings to refuse."""
    if name == "seq":
        for text in texts:
            refuse_thousands("--seq", text.strip())
    words = re.findall(r"[^\s,;]+", " ".join(texts)) or texts
    if any(re.fullmatch("0[0-9]+", word) for word in words):
        raise ForerunError(f"In {flag_name(name)}, a comma parts two values. Write 2048, not 2,048.")
    return [int(word) if re.fullmatch("-?[0-9]{1,18}", word) else word for word in words]


def _prices(texts: list[str]) -> dict[str | None, float]:
    prices: dict[str | None, float] = {}
    for text in (part for given in texts for part in (_parted(given) if given.count("=") > 1 else [given])):
        name, _, number = text.rpartition("=")
        try:
            price = float(number)
        except ValueError:
            raise ForerunError(
                f"Cannot read --price-per-hour {text!r:.60}. Give one device and a number, like h100=2.5."
            ) from None
        device = name.strip() or None
        if device in prices and prices[device] != price:
            whose = f"for {device}" if device else "with no device's name"
            raise ForerunError(f"There are two prices {whose}. Give one for each device, like h100=2.5.")
        prices[device] = price
    return prices
