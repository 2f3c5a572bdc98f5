"""Importers of public measurements. To add one, describe its source in `data/sources/` and list it here."""

from collections.abc import Callable
from pathlib import Path

from forerun._progress import Progress, silent
from forerun.data.dataset import Dataset
from forerun.data.importers.fms import import_fms
from forerun.data.importers.gpumemnet import import_gpumemnet
from forerun.data.importers.help import import_help
from forerun.data.importers.single_layers import import_scan, import_torc
from forerun.data.importers.timm import import_timm
from forerun.data.importers.wa_hls4ml import import_wa_hls4ml
from forerun.data.sources import find_source
from forerun.errors import ForerunError
from forerun.workloads.cache import library_versions

_IMPORTERS: dict[str, Callable[[Path, Dataset, Progress], int]] = {
    "fms-acceleration": import_fms,
    "gpumemnet": import_gpumemnet,
    "help": import_help,
    "n-torc": import_torc,
    "timm": import_timm,
    "wa-hls4ml": import_wa_hls4ml,
    "wa-hls4ml-search-2024": import_scan,
}


def import_source(name: str, origin: str | None, dataset: Dataset, progress: Progress = silent) -> int:
    """Add a source's rows from a folder, a mirror's URL or upstream. Return how many were new."""
    source = find_source(name)
    if origin is None or origin.startswith(("http://", "https://")):
        folder = source.download(progress, origin)
    elif not (folder := Path(origin).expanduser()).is_dir():
        raise ForerunError(f"{origin} is not a folder. Give --from a clone of the source, or leave it out to download.")
    added = _IMPORTERS[name](folder, dataset, progress)
    if added:
        versions = ", ".join(f"{library} {version}" for library, version in library_versions().items())
        dataset.write_card(
            f"# {name}\n\n{source.summary}\n\n- Origin: {source.url}\n- Licence: {source.terms}\n"
            f"- Credit: {source.credit}\n- Graphs captured with {versions}\n"
        )
    return added
