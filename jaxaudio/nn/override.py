"""Storage by layer: rules such as "lm.*=int4,lm.0=bf16", and the layers that they name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from jaxaudio.errors import JaxAudioError, check_choice
from jaxaudio.nn.sizes import STORAGE_TYPES

Override = Mapping[str, str] | str | Sequence[str]  # patterns to storage types, or text with commas between the rules
Rule = tuple[str, str]


def numbered(name: str, layers: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def split_at_commas(texts: Iterable[str]) -> list[str]:
    """A comma in a pattern's brackets, as in "lm.[0,5]", is part of it."""
    return [part.strip() for text in texts for part in re.split(r",(?![^\[\]]*\])", text) if part.strip()]


def rules_of(override: Override | None) -> list[Rule]:
    """Each pattern with its storage type, in the order given."""
    texts = [override] if isinstance(override, str) else () if override is None else override
    if isinstance(texts, Mapping):
        rules = list(texts.items())
    elif isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
        parts = (text.partition("=") for text in split_at_commas(texts))
        rules = [(pattern.strip(), kind.strip()) for pattern, _, kind in parts]
    else:
        raise JaxAudioError(f'override must be a mapping, or text such as "lm.0=bf16", not {override!r:.60}.')
    for pattern, kind in rules:
        if not (isinstance(pattern, str) and pattern and kind):
            raise JaxAudioError(f"Each override needs a layer and a type, as in lm.0=bf16. Check {pattern!r:.60}.")
        check_choice(f"The override of {pattern:.60}", kind, STORAGE_TYPES)
    return rules


def described(layers: Iterable[str]) -> str:
    """Numbered layers are given by their first and last."""
    groups: dict[str, list[str]] = {}
    for name in layers:
        groups.setdefault(name.rstrip("0123456789"), []).append(name)
    return ", ".join(names[0] + f" to {names[-1]}" * (len(names) > 1) for names in groups.values())


def matching(pattern: str, layers: Collection[str]) -> list[str]:
    return [name for name in layers if fnmatchcase(name, pattern)]


def require_matching(pattern: str, layers: Collection[str], owner: str) -> list[str]:
    if not (names := matching(pattern, layers)):
        raise JaxAudioError(f"{pattern!r:.60} matches none of the layers of {owner}: {described(layers)}.")
    return names


def storage_by_layer(rules: Iterable[Rule], layers: Collection[str], owner: str) -> dict[str, str]:
    """Of the layers that a rule names, in their own order. The last rule to match wins."""
    kinds = {name: kind for pattern, kind in rules for name in require_matching(pattern, layers, owner)}
    return {name: kinds[name] for name in layers if name in kinds}
