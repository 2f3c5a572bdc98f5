"""What the commands share: progress on standard error, and results on standard output."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from forerun._progress import Progress
from forerun._text import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_LOG_EVERY_S = 10


def print_json(record: Any, file: Any = None) -> None:
    print(json.dumps(record, allow_nan=False), file=file, flush=True)


def print_answer(answer: Any, as_json: bool) -> None:
    print_json(answer.to_dict()) if as_json else print(answer)


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(lines))


@contextmanager
def progress_shown(what: str, redraws_per_s: float = 10) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere a line now and then, so that a log shows that long work is alive."""
    if not sys.stderr.isatty():
        yield _LogLines()
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn())
    with bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        refresh_per_second=redraws_per_s,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(what), total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)


class _LogLines:
    def __init__(self) -> None:
        self._last_s = time.monotonic()

    def __call__(self, what: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_s > _LOG_EVERY_S:
            self._last_s = time.monotonic()
            print(f"{what}: {done:,} of {total:,}", file=sys.stderr, flush=True)
