"""Manifests without a header: plain text, and the lists of speech corpora, such as id|text."""

import functools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxaudio.batch.input.columns import REFERENCE, Columns, Entry
from jaxaudio.batch.input.kept import Cell
from jaxaudio.batch.input.locations import VOICE_ENDINGS
from jaxaudio.batch.input.tables import Line, Table, table_entries
from jaxaudio.errors import JaxAudioError
from jaxaudio.tables import find_separator, split_line

TABLE_ENDINGS, _LIST_ENDING = (".csv", ".tsv"), ".lst"
# A layout names the field in each column. A name that starts with _ is not read.
_SEED_TTS = ("id", "voice_text", "voice", "text", REFERENCE)
_ID_AND_TEXT, _SPELT = ("id", "text"), ("id", "_written", "text")
_PLAIN = "If each whole line is to be spoken, add --column id="

_FILE, _WORD, _WORDS, _SENTENCE = range(4)  # how much a cell looks like something to say
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_NAME = re.compile(r"([^\W\d]+( \w+)?)?")  # of a column
_ID = re.compile(r"([A-Za-z]:)?[\w./\\-]*\w")
_CODE = re.compile(rf"(?=.*\d){_ID.pattern}")
_MARKER = re.compile(r"\S{0,20}[.):•*–-]|[\d:]+")  # before a line of prose: 1., (a), ANNA: or 3:16
# Such as utt1, uttid_1, LJ001-0001, 103-1240-0000 and 0001. Prose may start with 1984, B12 or a date.
_SURE_ID = re.compile(r"(?=.*\d)(.*[_/].*[^\W\d].*|.*_.*|[a-z].*\d|[A-Z]+\d+\D+\d{3}.*|\d+-\d+-\d{3,}|0\d\d+)")
_CSV_ROW = re.compile(r'"?(?=[\w./-]*\d)[A-Za-z][\w./-]*"?[,;]\S')  # prose has a space after a comma

Rows = Sequence[Sequence[str]]


def is_by_place(columns: Columns, first: str) -> bool:
    """Whether `--column` counts the columns. pandas's default header, 0,1,2, gives them numbers as names."""
    is_counted = bool(columns.named) and all(re.fullmatch(r"[1-9]\d?", name) for name in columns.named)
    is_pandas = re.fullmatch(r"\W*0(\W+1(\W+\d+)*)\W*", first[:1000])
    return is_counted and not columns.needed.isdisjoint(columns.named) and not is_pandas


def list_entries(columns: Columns, ending: str, head: list[str], lines: Iterator[Line]) -> Iterator[Entry]:
    """`head` has the first lines that are not blank, and `lines` has all the lines."""
    separator, field = find_separator(head, "|\t"), columns.main_field
    rows = [cells for text in head if (cells := _cells(text, separator))]
    listed = [cells for cells in rows if len(cells) > 1]
    has_columns = 2 * len(listed) > len(rows)
    if is_by_place(columns, head[0]):
        return _entries_by_place(columns, ending, head, lines, separator if has_columns else None)
    if columns.named:
        hint = f"In a file without a header, name columns by their places, as in --column id=1,{field}=2."
        name = columns.of_field.get(field) if columns.needed.intersection(columns.named) else None
        raise columns.missing(name or field, f"Its first line is {head[0].strip()!r:.200}. {hint}")
    columns.see([field])
    is_plain = columns.mapped.get("id") == "" and ending not in TABLE_ENDINGS
    if field == "text" and has_columns and not is_plain and not _starts_with_names(listed, separator):
        if layout := _layout(columns, ending, head, listed, separator):
            return _entries(columns, layout, separator, lines)
    elif field != "text" or (not is_plain and (has_columns or _is_table(ending, head))):
        raise JaxAudioError(
            f"{columns.source} has no header with a column named {field}. Its first line is {head[0].strip()!r:.200}. "
            f"Say which column holds the {field}, with --column {field}=NAME, or by its place if there is no header, "
            f"as in --column id=1,{field}=2.{f' {_PLAIN}' * (field == 'text' and ending not in TABLE_ENDINGS)}"
        )
    elif not is_plain:
        _check_first_words(columns, head)
    return (Entry(number, {"text": text.strip()}) for number, text in lines if not text.isspace())


def _cells(line: str, separator: str) -> list[str]:
    """Without empty last cells. Quotation marks are quoting only if they open the line."""
    line = line.strip()
    if line.startswith('"'):
        line = separator.join(split_line(line, separator))
    line = line.rstrip(f"{separator} ")
    return [cell.strip() for cell in line.split(separator)] if line else []


def _is_table(ending: str, head: list[str]) -> bool:
    return ending in (*TABLE_ENDINGS, _LIST_ENDING) or _mostly(_CSV_ROW.match, [line[:200] for line in head])


def _mostly(test: Callable[[Any], object], rows: Sequence[Any]) -> bool:
    return 2 * sum(bool(test(cells)) for cells in rows) > len(rows)


def _kind(cell: str) -> int:
    if cell.lower().endswith(VOICE_ENDINGS):
        return _FILE
    if cell.rstrip("\"'”’»)」").endswith(tuple(".!?…。！？।؟")):
        return _SENTENCE
    return _WORDS if len(_WORD_PATTERN.findall(cell[:200])) > 1 and not _is_name(cell) else _WORD


def _is_name(cell: str) -> bool:
    return cell.istitle() or (cell.isascii() and " " not in cell)


def _kind_at(place: int, rows: Rows) -> int:
    return statistics.median_high(_kind(cells[place]) for cells in rows)


def _is_spelt(cells: Sequence[str]) -> bool:
    """Whether the third cell is the second with its numbers and abbreviations spelt out."""
    written, spelt = (set(_WORD_PATTERN.findall(cell[:1000].lower())) for cell in cells[1:3])
    if not written:
        return bool(re.search(r"\d", cells[1]) and spelt and not re.search(r"\d|\.\w", cells[2]))
    return 2 * len(written & spelt) >= len(written) and 4 * len(spelt) >= 3 * len(written) and _kind(cells[2]) != _FILE


def _starts_with_names(rows: Rows, separator: str) -> bool:
    """Whether the first row is a header, though with no name that we know."""
    is_unlike_others = _mostly(lambda cells: re.search(r"\d", cells[0]) or _kind(cells[-1]) == _SENTENCE, rows[1:])
    return all(map(_NAME.fullmatch, rows[0])) and (separator == "\t" or is_unlike_others)


def _layout(columns: Columns, ending: str, head: list[str], rows: Rows, separator: str) -> tuple[str, ...] | None:
    """Return the field of each column, or None for prose that happens to hold bars or tabs."""
    width = min(statistics.multimode(map(len, rows)))
    rows = [cells for cells in rows if len(cells) == width]
    kinds = [_kind_at(place, rows) for place in range(min(width, 99))]
    if width in (4, 5) and _is_seed_tts(rows, kinds, ending):
        return _SEED_TTS
    is_declared = ending in (*TABLE_ENDINGS, _LIST_ENDING)
    has_ids = _mostly(lambda cells: _ID.fullmatch(cells[0][:1000]) or _kind(cells[0]) == _FILE, rows)
    is_spaced = separator == "|" and _mostly(lambda parts: parts[0].endswith(" "), [line.split("|") for line in head])
    is_numbered = _mostly(lambda cells: re.search(r"\d", cells[0]) or _kind(cells[0]) == _FILE, rows)
    layout = None
    if has_ids and (is_declared or (is_numbered and not is_spaced)):
        layout = _three_column_layout(columns, ending, rows, kinds) if width == 3 else None
        layout = _ID_AND_TEXT if width == 2 and kinds[1] != _FILE else layout
    elif not is_declared and (len(head) == 1 or is_spaced or _mostly(lambda cells: _MARKER.fullmatch(cells[0]), rows)):
        if len(head) > 1:
            message = f"{columns.source} is read as plain text, with what is before each {separator!r}."
            columns.warn_once("list", f"{message} If its lines are an id and a text, add --column id=1,text=2.")
        return None
    if layout:
        return layout
    likeliest = max(range(has_ids, len(kinds)), key=lambda place: (kinds[place], place)) + 1
    raise JaxAudioError(
        f"{columns.source} has {width} columns and no header, and it is not clear which one is the text: "
        f"{separator.join(rows[0])!r:.200}. Name them by their places, as in --column {'id=1,' * has_ids}"
        f"text={likeliest}.{f' {_PLAIN}' * (not is_declared)}"
    )


def _is_seed_tts(rows: Rows, kinds: list[int], ending: str) -> bool:
    has_transcripts = kinds[1] >= _WORDS or _mostly(lambda cells: not cells[1], rows)
    has_voices = (
        kinds[2] == _FILE or _mostly(lambda cells: not cells[2], rows) or (kinds[2] == _WORD and has_transcripts)
    )
    if ending == _LIST_ENDING:
        return has_voices or kinds[0] != _FILE
    return has_voices and kinds[3] >= min(kinds[1], _WORDS)


def _three_column_layout(columns: Columns, ending: str, rows: Rows, kinds: list[int]) -> tuple[str, ...] | None:
    """The text is the column that looks more like speech, and repeats itself no more than the other."""
    varies = {place: 2 * len({cells[place] for cells in rows}) > len(rows) for place in (1, 2)}
    if _mostly(_is_spelt, rows) and varies[2] >= varies[1]:
        return _SPELT
    if ending == _LIST_ENDING and kinds[2] <= min(kinds[1], _WORD):
        return "id", "text", "voice"
    for text, other in ((2, 1), (1, 2)):
        leads = kinds[text] - kinds[other], varies[text] - varies[other]
        if leads[0] > 1 or (any(leads) and min(leads) >= 0):
            if text == 1 or kinds[other] == _FILE:
                columns.warn_once(
                    "list",
                    f"Speaking column {text + 1} of {columns.source}, and ignoring column {other + 1}. "
                    f"If that one is the voice, add --column id=1,text={text + 1},voice={other + 1}.",
                )
            return ("id", "text", "_other") if text == 1 else ("id", "_speaker", "text")
    return None


def _check_first_words(columns: Columns, head: list[str]) -> None:
    """Kaldi's lists put only a space between the id and the text, so they can look like prose."""
    rows = list(map(_first_word_apart, head))
    coded = [cells for cells in rows if len(cells) == 2 and _CODE.fullmatch(cells[0][:200])]
    if len(coded) < 0.9 * len(rows):
        return
    are_ids = all(_SURE_ID.fullmatch(cells[0][:200]) for cells in coded)
    # In "B12 is a vitamin." the code is a part of the sentence.
    is_prose = _mostly(lambda cells: cells[1][0].islower() and _kind(cells[1]) == _SENTENCE, coded)
    message = (
        f"The lines of {columns.source} seem to start with ids, such as {coded[0][0]:.60}. "
        f"If they do, add --column id=1,text=2. {_PLAIN}"
    )
    if are_ids and not is_prose:
        raise JaxAudioError(message)
    if are_ids or (not is_prose and len(coded) > 1 and _mostly(lambda cells: cells[0][0].isalpha(), coded)):
        columns.warn_once("list", f"Speaking whole lines. {message}")


def _entries(columns: Columns, layout: tuple[str, ...], separator: str, lines: Iterator[Line]) -> Iterator[Entry]:
    form = separator.join(name.strip("_") for name in layout if name != REFERENCE)
    for number, text in lines:
        if not (cells := _cells(text, separator)):
            continue
        names = layout
        if layout == _SPELT and len(cells) == 2 and not cells[1].isdecimal():  # no spelt text, and no speaker's number
            names = _ID_AND_TEXT
        elif layout == _ID_AND_TEXT and len(cells) == 3 and _is_spelt(cells):
            names = _SPELT
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name not in columns.mapped}
        if not names.index("text") < len(cells) <= len(names):
            yield Entry(number, {}, f"The other lines of this list are {form!r}, and this one is not.")
        else:
            yield Entry(number, values if layout == _SEED_TTS else _with_bare_id(values), None, layout == _SEED_TTS)


def _with_bare_id(values: dict[str, str]) -> dict[str, str]:
    """A list often has the recording's file name as its id. `id_of` shortens a path that leads out of the folder."""
    id = values.get("id", "")
    return values | {"id": id.removesuffix(".wav")} if id[:1] != "." and "\\" not in id else values


def _entries_by_place(
    columns: Columns, ending: str, head: list[str], lines: Iterator[Line], separator: str | None
) -> Iterator[Entry]:
    """Without bars, tabs or a CSV file's separators, the first word of each line is its first column."""
    is_csv = separator is None and _is_table(ending, head) and ending != _LIST_ENDING
    separator = find_separator(head, ";,") if is_csv else separator
    split = functools.partial(split_line if is_csv else _cells, separator=separator) if separator else _first_word_apart
    if {"id", columns.main_field}.intersection(map(str.lower, split(head[0]))):
        raise JaxAudioError(f"{columns.source} has a header, so give --column the names of its columns, not places.")
    width = max(statistics.mode(len(split(line)) for line in head), *map(int, columns.named))
    names = [str(place + 1) for place in range(min(width, max(len(split(line)) for line in head)))]
    columns.see_header(names)
    if is_csv:
        table = Table(0, separator or ",", names, int(min(columns.needed.intersection(names))) - 1)
        yield from (
            entry._replace(values=_with_bare_id(entry.values)) for entry in table_entries(table, columns, lines)
        )
        return
    for number, text in lines:
        if cells := split(text):
            problem = f"This line has more than the {width} columns of the others." if len(cells) > width else None
            entry = columns.entry(number, dict(zip(names, cells, strict=False)), problem)
            kept = {name: Cell(cell, False) for name, cell in entry.columns.items() if cell}
            yield entry._replace(values=_with_bare_id(entry.values), columns=kept)


def _first_word_apart(line: str) -> list[str]:
    return line.strip().split(maxsplit=1)
