"""The command `forerun fit`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from forerun.cli.console import JsonFlag, activity_shown, print_answer
from forerun.cli.options import DEVICE_HELP, MODEL_HELP, PlotOption, PredictorOption, option, with_settings
from forerun.cli.signatures import Argument


@with_settings
def fit(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    device: Annotated[str, option("NAME|FILE", DEVICE_HELP)],
    find: Annotated[
        str | None,
        option("NAME", "batch, seq, rate or concurrency. Default: rate with --require, seq with --batch, else batch."),
    ] = None,
    require: Annotated[
        list[str] | None, option("BUDGET", "What a server has to keep, like 'ttft_p99_ms<1000'; repeatable.")
    ] = None,
    plot: PlotOption = None,
    predictor: PredictorOption = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Find the largest batch, or sequence length, that fits a device; for a server, the highest load."""
    from forerun import api
    from forerun.results.figures import checked_path

    picture = None if plot is None else checked_path(plot)
    with activity_shown(f"Capturing {model}"), redirect_stdout(sys.stderr):
        found = api.fit(model, device=device, find=find, require=require, predictor=predictor, **settings)
        if picture:
            found.prediction.plot(picture)
    print_answer(found, as_json)
