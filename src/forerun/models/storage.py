"""A predictor on disk: a folder with `card.json` and `weights.safetensors`. Loading one runs no code."""

import hashlib
import json
import os
import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import safetensors.numpy

from forerun._util.outputs import OutputKind, require_free, require_writable
from forerun._util.paths import write_atomically
from forerun.errors import ForerunError, did_you_mean
from forerun.models.core.card import FORMAT_VERSION, Card
from forerun.models.core.interface import Predictor, Stored
from forerun.models.core.shipped import CARD_FILE, DEFAULT_PREDICTOR, shipped_card, shipped_folder, shipped_names
from forerun.models.learned.families import find_family

if TYPE_CHECKING:
    from forerun.models.predictors.tabular.predictor import RegressionPredictor

_WEIGHTS = "weights.safetensors"
_MLFLOW_MODEL = "MLmodel"
FILES = (CARD_FILE, _WEIGHTS, _MLFLOW_MODEL)
_MAX_BYTES = {CARD_FILE: 32 * 2**20, _WEIGHTS: 2**30}
_SIGNS_OF_DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
    safetensors.SafetensorError,
)


def predictor_to_replace(folder: Path) -> Card | None:
    """The card of the predictor that saving here would replace, if any. Files that are no predictor's are refused."""
    require_writable(folder)
    card = _card_in(folder)
    own = OutputKind("part of a Forerun predictor", lambda _: card is not None)
    for name in FILES:
        require_free(folder / name, replaces=own)
    return card


def _card_in(folder: Path) -> Card | None:
    """The weights may be damaged, since training again is the remedy for that."""
    try:
        if not (folder / CARD_FILE).is_file() or (folder / CARD_FILE).stat().st_size > _MAX_BYTES[CARD_FILE]:
            return None
        return Card.from_dict(json.loads((folder / CARD_FILE).read_bytes()))
    except (*_SIGNS_OF_DAMAGE, ForerunError):
        return None


def save_predictor(predictor: Stored, folder: Path) -> None:
    """Write a predictor's files. Whoever takes the folder from a user asks `predictor_to_replace` first."""
    weights = safetensors.numpy.save({name: np.array(array, order="C") for name, array in predictor.arrays().items()})
    card = predictor.card.to_dict() | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    try:
        write_atomically(folder / _WEIGHTS, weights)
        write_atomically(folder / _MLFLOW_MODEL, b"flavors:\n  python_function:\n    loader_module: forerun._pyfunc\n")
        write_atomically(folder / CARD_FILE, json.dumps(card, indent=1).encode() + b"\n")
    except OSError as error:
        raise ForerunError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error


def load_predictor(name_or_folder: str | os.PathLike[str] = DEFAULT_PREDICTOR) -> Predictor:
    """Load a predictor that reads a model's graph, and refuse one that reads features."""
    predictor = load_stored(name_or_folder)
    if predictor.card.reads_features:
        target = cast("RegressionPredictor", predictor).target
        raise ForerunError(
            f"{predictor.card.name} predicts {target.name} from columns of features, not from a model. "
            "Ask it with `forerun predict --table FILE`, or choose another --predictor."
        )
    return cast(Predictor, predictor)


def load_stored(name_or_folder: str | os.PathLike[str]) -> "Predictor | RegressionPredictor":
    """A shipped predictor by name, or the one in a folder."""
    name = os.fspath(name_or_folder)
    shipped = shipped_names()
    if name in shipped and not isinstance(name_or_folder, os.PathLike):
        return _load_shipped(name)
    if not (Path(name) / CARD_FILE).is_file():
        hint = did_you_mean(name, shipped) or f" Give {', '.join(shipped)} or a folder that holds {CARD_FILE}."
        raise ForerunError(f"There is no predictor {name!r}.{hint}")
    return _load(Path(name))


def folder_named(name_or_folder: str | None) -> Path | None:
    """The user's folder that a --predictor names, or None for a shipped predictor."""
    if name_or_folder is None or name_or_folder in shipped_names():
        return None
    return Path(name_or_folder)


def flag_for(folder: Path) -> str:
    """What to type after --predictor. A shipped predictor's name would not be taken for a folder."""
    return shlex.quote(f"./{folder}" if str(folder) in shipped_names() else str(folder))


@cache
def shipped_for_models() -> list[str]:
    """Return the names of the shipped predictors that read graphs."""
    return [name for name in shipped_names() if not shipped_card(name).reads_features]


@cache
def _load_shipped(name: str) -> "Predictor | RegressionPredictor":
    return _load(shipped_folder(name))


def _load(folder: Path) -> "Predictor | RegressionPredictor":
    try:
        for name, limit in _MAX_BYTES.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size > limit:
                raise ValueError(f"{name} is missing, or over the limit of {limit >> 20:,} MiB")
        record = json.loads((folder / CARD_FILE).read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise ForerunError(f"The predictor in {folder} is in a newer format. Upgrade Forerun to use it.")
        card = Card.from_dict(record)
        family = find_family(card.family, card.reads_features)
        if family is None:
            raise ForerunError(
                f"The predictor in {folder} is of the family {card.family!r:.60}, which is not installed. "
                "Install the package that provides it, or upgrade Forerun."
            )
        weights = (folder / _WEIGHTS).read_bytes()
        if hashlib.sha256(weights).hexdigest() != record["weights_sha256"]:
            raise ValueError("the weights are not the ones that the card describes")
        arrays = safetensors.numpy.load(weights)
        bases = [_load_shipped(family.builds_on)] if family.builds_on else []
        predictor: Predictor | RegressionPredictor = family.predictor.from_arrays(card, arrays, *bases)
        return predictor
    except _SIGNS_OF_DAMAGE as error:
        raise ForerunError(f"The predictor in {folder} is damaged ({error}). Copy or train it again.") from error
