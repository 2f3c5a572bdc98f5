"""Lays out the site's files. Every page is rendered with escaping on, so an entry's text stays text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from forerun._paths import write_atomically
from forerun._progress import Progress
from forerun.data.sources import public_sources
from forerun.errors import ForerunError
from forerun.eval import wording
from forerun.eval.leaderboard import Board
from forerun.eval.metrics import METRICS
from forerun.eval.site import plots

_PAGES = Path(__file__).parent / "pages"
_MANIFEST = ".forerun-site"  # what was written, so that the next run removes nothing else


def write_site(boards: Sequence[Board], out: Path, progress: Progress) -> None:
    try:
        if out.exists() and not (out / _MANIFEST).is_file() and any(out.iterdir()):
            raise ForerunError(f"{out} holds other files. Choose an empty or a new folder.")
        files = dict(_files(boards, progress))
        before = (out / _MANIFEST).read_text("utf-8", "replace").splitlines() if (out / _MANIFEST).exists() else []
        write_atomically(out / _MANIFEST, "\n".join(sorted({*before, *files})).encode())
        for name, payload in files.items():
            write_atomically(out / name, payload)
        for stale in (out / name for name in set(before) - files.keys()):
            if stale.resolve().is_relative_to(out.resolve()):
                with suppress(OSError):
                    stale.unlink()
                    stale.parent.rmdir()
        write_atomically(out / _MANIFEST, "\n".join(sorted(files)).encode())
    except OSError as error:
        raise ForerunError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error


def _files(boards: Sequence[Board], progress: Progress) -> Iterator[tuple[str, bytes]]:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    pages.globals.update(wording=wording, METRICS=METRICS, boards=boards, sources=public_sources())

    def page(name: str, **given: Any) -> bytes:
        return pages.get_template(name).render(given).encode("utf-8", "replace")

    yield from ((name, (_PAGES / name).read_bytes()) for name in ("style.css", "sort.js"))
    yield "index.html", page("overview.html", root="", board=None)
    for done, board in enumerate(boards):
        progress("Drawing", done, len(boards))
        folder, drawn = f"tasks/{board.task.name}", plots.of_task(board)
        yield from ((f"{folder}/{name}", image) for name, image in drawn.items())
        yield (
            f"{folder}/index.html",
            page("task.html", root="../../", board=board, drawn=drawn, axis=plots.axis_of(board)),
        )
        for standing in board.standings:
            inner, drawn = f"{folder}/entries/{standing.entry.name}", plots.of_entry(board, standing)
            yield from ((f"{inner}/{name}", image) for name, image in drawn.items())
            yield (
                f"{inner}/index.html",
                page("entry.html", root="../../../../", board=board, standing=standing, drawn=drawn),
            )
