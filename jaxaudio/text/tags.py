"""A model's own tags, which every step of reading leaves untouched."""

import re
from collections.abc import Callable

Tags = re.Pattern[str] | None


def between_tags(change: Callable[[str], str], text: str, keep: Tags) -> str:
    parts, start = [], 0
    for tag in keep.finditer(text) if keep else ():
        parts += [change(text[start : tag.start()]), tag[0]]
        start = tag.end()
    return "".join([*parts, change(text[start:])])
