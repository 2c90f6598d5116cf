"""The user's own spellings for names and terms."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, read_text
from jaxaudio.tables import BadQuotes, find_header, find_separator, split_row
from jaxaudio.text.cuts import Edit, edited
from jaxaudio.text.letters import composed, plain_letters
from jaxaudio.text.markup import Tags, between_tags

MAX_TERM = 200  # characters; matching costs the text's length times that of a term
MAX_SPELLING = 1000
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# A whole word, or one character of a script without spaces. A number keeps its point, so that "5" is not in "2.5".
_UNIT = re.compile(rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963]|(?<=\d)[.,](?=\d))++|\s++|.", re.DOTALL)
_SEPARATORS = "\t;,|="
# The names of columns. The plainest come first: nobody would take those for an entry.
_TERM = "words?|terms?|graphemes?|mots?|wort|wörter|begriff|palabras?|parola|palavra|woord|слово|单词|词语?|単語"
_SPELLING = "spoken|pron[ou]+n[ct]ia[ct]i[oó]n|pron[uú]ncia|aussprache|uitspraak|произношение|[读发]音|読み|respelling"
_HEADINGS = (
    f"{_TERM}|names?|text|written|original|from|source|key|phrase|spelling|abbreviation|acronym|find|t[eé]rm(?:e|ino)",
    f"{_SPELLING}|say|said|speak|read|pronounced?|spelling|replace(?:ment)?|to|target|alias|value|reading|phonemes?"
    "|sounds like|expansion",
    "ipa|arpabet|phonetics?|phones|transcription|pinyin|拼音",  # only if no other column holds spellings
)
_ENTRY = ""  # in a node of the tree, the key of the terms that end there: no unit is empty


def _tidy(text: str) -> str:
    return " ".join(plain_letters(composed(text)).split())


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
        return _from_json, (self._json,)

    @functools.cached_property
    def _json(self) -> bytes:
        return json.dumps(self.entries).encode()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._json).hexdigest()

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
        """Return the end and spelling of the longest term at `start`. With no term, the unit is its own spelling."""
        found, node, end = (start + 1, units[start]), self._tree, start
        while end < len(keys) and keys[end] in node:
            node, end = node[keys[end]], end + 1
            if terms := node.get(_ENTRY):
                written = " ".join("".join(units[start:end]).split()).replace("’", "'")
                if (spelling := terms.get(written, terms.get(written.lower()))) is not None:
                    found = end, spelling
        return found

    def _edits(self, text: str) -> Iterator[Edit]:
        units = _UNIT.findall(text)
        keys, start, position, last = list(map(_key, units)), 0, 0, ""
        while start < len(units):
            end, part = self._longest(units, keys, start)
            length = sum(map(len, units[start:end]))
            if part is not units[start]:  # "&" in "R&D" must not run into its neighbours
                part = _gap(last, part) + part + _gap(part, units[end] if end < len(units) else "")
                yield position, position + length, part
            start, position, last = end, position + length, part

    def apply(self, text: str, keep: Tags = None) -> str:
        """Replace whole words, the longest term first. What was put in is not looked at again."""
        return between_tags(lambda part: edited(composed(part), self._edits), text, keep)

    def may_go_on(self, text: str) -> bool:
        """Whether `text` ends in a term or a part of one, so that the words that follow may change its reading."""
        nodes: list[dict[str, Any]] = []
        for key in map(_key, _UNIT.findall(text[-MAX_TERM:].rstrip())):
            nodes = [node[key] for node in [*nodes, self._tree] if key in node]
        return any(_ENTRY in node or " " in node or not text[-1].isspace() for node in nodes)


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


@functools.lru_cache(8)  # each group of rows brings it to a batch job's helper process again
def _from_json(entries: bytes) -> Lexicon:
    return Lexicon(tuple(map(tuple, json.loads(entries))))


def _rows(lines: list[str], separator: str, path: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank or a comment, without the empty cells at its end."""
    for number, line in enumerate(lines, 1):
        try:
            cells = split_row(line, separator)
        except BadQuotes as error:
            raise JaxAudioError(f"Cannot read line {number} of {path}. {error}") from error
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith(("# ", "sep=")):
            yield f"Line {number} of {path}", cells


def _header_columns(cells: list[str]) -> tuple[int, ...]:
    """If the row is a header, the columns of the terms and of their spellings."""
    names = [re.sub(r"[\s_-]+(as|with|form)$", "", cell.lower()) for cell in cells[:20]]
    terms, *kinds = ([at for at, name in enumerate(names) if re.fullmatch(known, name)] for known in _HEADINGS)
    return next(((term, at) for term in terms for spellings in kinds for at in spellings if term != at), ())


@functools.lru_cache(8)
def _from_table(content: str, path: str) -> Lexicon:
    lines = content.split("\n")
    header = find_header(lines, lambda cells: len(_header_columns(cells)), _SEPARATORS)
    separator = header.separator if header else find_separator(lines[:200], _SEPARATORS)
    rows = list(_rows(lines, separator, path))
    above = list(_rows(lines[: header.position], separator, path)) if header else []
    if header and all(len(cells) != 2 for _, cells in above):  # a row of two cells is an entry, not a title
        names, columns = rows[len(above)][1], _header_columns(header.cells)
        rows = [(place, _chosen(cells, columns, len(names))) for place, cells in rows[len(above) :] if cells != names]
    elif rows and any(re.fullmatch(f"{_TERM}|{_SPELLING}", cell.lower()) for cell in rows[0][1]):
        raise JaxAudioError(
            f"{rows[0][0]} may be a header or an entry. Replace it with the header word{separator}spoken, or put that "
            "header above it."
        )
    for place, cells in rows:
        if len(cells) != 2:
            raise JaxAudioError(
                f"{place} must have two cells, a term and what to say for it, but has {len(cells)}. Put a cell that "
                f"holds {separator!r} in quotation marks. With a title or notes, add the header word{separator}spoken."
            )
    if not rows:
        raise JaxAudioError(f"{path} has no entries. Each row needs a term and what to say for it.")
    return _checked([(place, term, spelling) for place, (term, spelling) in rows])


def _chosen(cells: list[str], columns: tuple[int, ...], width: int) -> list[str]:
    """A row that is wider than the header is left whole, and so refused."""
    return cells if len(cells) > width else [cells[column] if column < len(cells) else "" for column in columns]
