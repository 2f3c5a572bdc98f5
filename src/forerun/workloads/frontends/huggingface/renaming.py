"""Finds transformers' own class for a config whose `architectures` has the name that hub code gave it."""

import re

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def own_class_name(architecture: str, model_type: str) -> str | None:
    """Return the class of that model type which has the architecture's head, or None if there is none."""
    from transformers.models.auto import modeling_auto

    names: list[str] = []
    for table, by_type in vars(modeling_auto).items():
        if table.startswith("MODEL_") and table.endswith("_MAPPING_NAMES"):
            found = by_type.get(model_type, ())
            names += [found] if isinstance(found, str) else found
    head = _head(architecture)
    if head is None:
        return None
    heads = (head, *_GENERATING_HEADS) if head in _GENERATING_HEADS else (head,)
    return next((name for wanted in heads for name in names if _head(name) == wanted), None)


def _head(name: str) -> str | None:
    found = re.search(r"For[A-Z]\w*$|LMHeadModel$|Model$", name)
    return found[0] if found else None
