"""Public sources of measurements, as described in `data/sources/`, and their download."""

import http.client
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun._util.paths import content_folder, home, write_atomically
from forerun._util.progress import Progress
from forerun._util.records import MAX_RECORD_BYTES, read_toml
from forerun.errors import ForerunError, did_you_mean

MAX_DOWNLOAD_BYTES = 64 * 2**20
_TIMEOUT_S = 30


@dataclass(frozen=True)
class PublicSource:
    """A published set of measurements: where it is, its terms, and the importer that reads it."""

    name: str
    summary: str
    importer: str  # like "timm:import_timm", a module of `forerun.data.importers` and its function
    licence: str
    credit: str
    url: str  # of the repository's root, at the pinned commit
    files: tuple[str, ...]
    aliases: Sequence[str] = ()
    caveat: str = ""  # about the licence
    fetch: str = ""  # the command, for a source too large for `download`
    conversion: str = ""  # the files that the importer reads, where they are extracts that upstream does not publish
    other_urls: Mapping[str, str] = field(default_factory=dict)  # for files that come from another commit
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of its Hugging Face models

    @property
    def terms(self) -> str:
        return f"{self.licence}. {self.caveat}" if self.caveat else self.licence

    def download(self, progress: Progress, mirror: str | None = None) -> Path:
        """Fetch the files, and return the folder that holds them in upstream's layout."""
        if self.conversion:
            raise ForerunError(
                f"{self.name} is read from extracts of {self.url}, which cannot be downloaded. Add --from DIR, "
                f"a folder with {self.conversion}, as docs/datasets.md describes them."
            )
        if self.fetch:
            raise ForerunError(f"{self.name} is too large to download here. Run `{self.fetch}`, and add --from DIR.")
        folder = home() / "cache" / "downloads" / self.name
        for done, file in enumerate(self.files):
            progress("Downloading", done, len(self.files))
            url = f"{(mirror or self.other_urls.get(file, self.url)).rstrip('/')}/{file}"
            try:
                with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as reply:
                    payload = reply.read(MAX_DOWNLOAD_BYTES + 1)
                    if len(payload) > MAX_DOWNLOAD_BYTES or reply.length:
                        raise ValueError("the file is cut short, or over the size limit")
                write_atomically(folder / file, payload)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise ForerunError(
                    f"Cannot download {url}: {error}. Check the network, or pass a clone with --from DIR."
                ) from error
        return folder


def public_sources() -> dict[str, PublicSource]:
    """Return every public source, sorted by name."""
    sources = {}
    for path in sorted(content_folder("data").glob("sources/*.toml"), key=lambda path: path.stem):
        facts = read_toml(path, MAX_RECORD_BYTES, is_shipped=True).table
        sources[path.stem] = PublicSource(path.stem, files=tuple(facts.pop("files")), **facts)
    return sources


def own_name(name: str) -> str:
    """Return the name of the source that has this alias, or else the name itself."""
    return next((source.name for source in public_sources().values() if name.casefold() in source.aliases), name)


def find_source(name: str) -> PublicSource:
    """Return the public source of this name, or raise an error that suggests one."""
    sources = public_sources()
    if name not in sources:
        hint = did_you_mean(name, sources) or f" The sources are: {', '.join(sources)}."
        raise ForerunError(f"There is no public source {name!r}.{hint}")
    return sources[name]
