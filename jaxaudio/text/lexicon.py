"""The user's own spellings for names and terms."""

import csv
import functools
import hashlib
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, read_text
from jaxaudio.text.letters import plain_letters
from jaxaudio.text.tags import Tags, between_tags

MAX_TERM = 200  # characters; matching costs the text's length times that of a term
MAX_SPELLING = 1000
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# A whole word, or one character of a script without spaces. A number keeps its point, so that "5" is not in "2.5".
_UNIT = re.compile(rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963]|(?<=\d)[.,](?=\d))++|\s++|.", re.DOTALL)
_HEADINGS = (
    "words?|terms?|names?|text|written|original|from|source|graphemes?|key|phrase|spelling|abbreviation|acronym|find",
    "spoken|say|said|speak|read|pronunciation|pronounced?|(?:re)?spelling|replace(?:ment)?|to|target|alias|value"
    "|reading|phonemes?|sounds like|expansion",
)
_ENTRY = ""  # in a node of the tree, the key of the terms that end there: no unit is empty


def _tidy(text: str) -> str:
    return " ".join(plain_letters(unicodedata.normalize("NFC", text)).split())


def _key(unit: str) -> str:
    return " " if unit.isspace() else unit.lower().replace("’", "'")


@dataclass(frozen=True, repr=False)
class Lexicon:
    """Terms, and what is said for each. A term in lower case matches in any case, and any other only as written."""

    entries: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, source: "Lexicon | Mapping[str, str] | PathLike") -> "Lexicon":
        if isinstance(source, Lexicon):
            return source
        if isinstance(source, str | os.PathLike):
            return _from_table(read_text(source), os.fspath(source))
        if not isinstance(source, Mapping) or not all(isinstance(cell, str) for row in source.items() for cell in row):
            raise JaxAudioError("A lexicon is the path of a table, or a mapping from strings to strings.")
        return _from_pairs(tuple(source.items()))

    def __repr__(self) -> str:
        return f"Lexicon({self.digest})"

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_pairs, (self.entries,)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.entries).encode()).hexdigest()

    @functools.cached_property
    def _tree(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        for term, spelling in self.entries:
            node = root
            for unit in _UNIT.findall(term):
                node = node.setdefault(_key(unit), {})
            node.setdefault(_ENTRY, {})[term.replace("’", "'")] = spelling
        return root

    def _longest(self, units: list[str], keys: list[str], start: int) -> tuple[int, str]:
        """Where the longest term from `start` on ends, and its spelling. With none, the unit stands for itself."""
        found, node, end = (start + 1, units[start]), self._tree, start
        while end < len(keys) and keys[end] in node:
            node, end = node[keys[end]], end + 1
            if terms := node.get(_ENTRY):
                written = " ".join("".join(units[start:end]).split()).replace("’", "'")
                if (spelling := terms.get(written, terms.get(written.lower()))) is not None:
                    found = end, spelling
        return found

    def _replaced(self, text: str) -> str:
        units = _UNIT.findall(unicodedata.normalize("NFC", text))
        keys, start = list(map(_key, units)), 0
        parts: list[str] = []
        while start < len(units):
            end, part = self._longest(units, keys, start)
            if part is not units[start]:  # "&" in "R&D" must not run into its neighbours
                after = units[end] if end < len(units) else ""
                part = _gap(parts[-1] if parts else "", part) + part + _gap(part, after)
            parts.append(part)
            start = end
        return "".join(parts)

    def apply(self, text: str, keep: Tags = None) -> str:
        """Replace whole words, the longest term first. What was put in is not looked at again."""
        return between_tags(self._replaced, text, keep)

    def may_go_on(self, text: str) -> bool:
        """Whether `text` ends inside a term, if the right words follow."""
        nodes: list[dict[str, Any]] = []
        for key in map(_key, _UNIT.findall(text[-MAX_TERM:])):
            nodes = [node[key] for node in [*nodes, self._tree] if key in node]
        return any(len(node) > (_ENTRY in node) for node in nodes)


def _gap(left: str, right: str) -> str:
    meeting = left[-1:] + right[:1]
    return " " * (len(meeting) == 2 and meeting.isalnum() and len(_UNIT.findall(meeting)) == 1)


def _checked(rows: list[tuple[str, str, str]]) -> Lexicon:
    """Each row has its place, for messages, then a term and its spelling."""
    entries: dict[str, str] = {}
    for place, written, spoken in rows:
        term, spelling = _tidy(written), " ".join(spoken.split())
        if not term or not spelling:
            raise JaxAudioError(
                f"{place} needs both a term and what to say for it, but has only {term + spelling:.60}."
            )
        if len(term) > MAX_TERM or len(spelling) > MAX_SPELLING:
            raise JaxAudioError(f"{place} is over the limit of {MAX_TERM} characters, or {MAX_SPELLING:,} spoken.")
        if entries.setdefault(term, spelling) != spelling:
            raise JaxAudioError(f"{place} gives {term:.60} a second spelling. Remove one.")
    return Lexicon(tuple(sorted(entries.items())))


@functools.lru_cache(8)  # each request of a batch may bring the same one
def _from_pairs(pairs: tuple[tuple[str, str], ...]) -> Lexicon:
    return _checked([("An entry of the lexicon", term, spelling) for term, spelling in pairs])


def _rows(content: str, separator: str, path: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, without the empty cells at its end."""
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:
                raise JaxAudioError(f"A quotation mark on line {line} of {path} is not closed on that line.")
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield f"Line {line} of {path}", cells
            line += 1
    except csv.Error as error:
        raise JaxAudioError(f"Cannot read line {line} of {path}: {error}.") from error


def _header_columns(cells: list[str]) -> tuple[int, int] | None:
    """If the row is a header, the columns of the terms and of their spellings."""
    names = [re.sub(r"[\s_-]+(as|with|form)$", "", cell.lower()) for cell in cells[:20]]
    terms, spellings = ([at for at, name in enumerate(names) if re.fullmatch(known, name)] for known in _HEADINGS)
    return next(((term, spelling) for term in terms for spelling in spellings if term != spelling), None)


@functools.lru_cache(8)
def _from_table(content: str, path: str) -> Lexicon:
    lines = [re.sub('"[^"]*"', "", line) for line in content.split("\n", 200)[:200]]
    separator = max("\t;,|=", key=lambda mark: sum((mark in line) + (line.count(mark) == 1) for line in lines))
    rows = [row for row in _rows(content, separator, path) if not row[1][0].startswith(("# ", "sep="))]
    for index, (_, header) in enumerate(rows[:10]):
        if columns := _header_columns(header):
            body = [row for row in rows[index + 1 :] if row[1] != header]
            rows = [(place, _chosen(cells, columns, len(header))) for place, cells in body]
            break
        if len(header) == 2:  # an entry, not a title
            break
    for place, cells in rows:
        if len(cells) != 2:
            raise JaxAudioError(
                f"{place} must have two cells, a term and what to say for it, but has {len(cells)}. Put a cell that "
                f"holds {separator!r} in quotation marks. With a title or notes, add the header word{separator}spoken."
            )
    if not rows:
        raise JaxAudioError(f"{path} has no entries. Each row needs a term and what to say for it.")
    return _checked([(place, term, spelling) for place, (term, spelling) in rows])


def _chosen(cells: list[str], columns: tuple[int, int], width: int) -> list[str]:
    """A row that is wider than the header is left whole, and so refused."""
    return cells if len(cells) > width else [cells[column] if column < len(cells) else "" for column in columns]
