"""A sample of a manifest's rows, each with the length that its audio is expected to have."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jaxaudio.batch.input.columns import Entry
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.rows import Row, RowMaker
from jaxaudio.batch.output.output import WINDOW_ROWS, in_running_order
from jaxaudio.batch.output.records import parse_records
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import reading

_FEW_VOICES = 3


@dataclass(frozen=True)
class Sample:
    rows: list[Row]  # in the order that a job runs them
    total: int  # rows in the manifest
    sources: dict[str, float]  # the share of the lengths from "force_seconds", "results" and "text"

    def within(self, seconds: float, longest: float) -> list[Row]:
        """Rows of about so many `seconds` in all, if none counts for more than the `longest`."""
        lengths = [row.expected_seconds for row in self.rows]
        count = max(1, round(len(lengths) * min(1, seconds / sum(min(length, longest) for length in lengths))))
        voices = [row.voice for row in self.rows]
        if voices == sorted(voices) and len(set(voices[:count])) > _FEW_VOICES:  # each voice's rows stay neighbours
            return self.rows[:count]
        return [self.rows[len(lengths) * (2 * index + 1) // (2 * count)] for index in range(count)]


def _drawn(entries: Iterable[Entry]) -> tuple[list[Entry], int]:
    """As many as a job sorts together, drawn evenly from all, and how many there are."""
    kept, draw, count = list[Entry](), random.Random(0).random, 0
    for count, entry in enumerate(entries, 1):
        if count <= WINDOW_ROWS:
            kept.append(entry)
        elif (place := int(draw() * count)) < WINDOW_ROWS:
            kept[place] = entry
    return sorted(kept, key=lambda entry: entry.line), count


def _rows(entries: list[Entry], maker: RowMaker) -> list[Row]:
    rows, problems = [], []
    for entry in entries:
        try:
            rows.append(maker.row(entry))
        except JaxAudioError as error:
            problems.append(f"Line {entry.line}: {error}")
    if not rows:
        raise JaxAudioError(f"No row can be made. {problems[0]}")
    if problems:
        warn(f"{len(problems):,} of {len(entries):,} rows would fail, and are left out. {problems[0]}")
    return rows


def _made(results: Path) -> Iterator[tuple[str, str | None, float]]:
    """The id, the text and the seconds of sound, without pauses, of each row that an earlier job made."""
    files = sorted(results.glob("results*.jsonl")) if results.is_dir() else [results]
    if not files:
        raise JaxAudioError(f"{results} holds no results.jsonl. Give the output folder of an earlier job.")
    for path in files:
        with reading(path), open(path, "rb") as lines:
            for record, _ in parse_records(lines, path):
                if record.get("seconds"):
                    spoken = sum(part["end"] - part["start"] for part in record.get("segments") or ())
                    yield record["id"], record.get("text"), spoken or record["seconds"]


def read_sample(manifest: Manifest, maker: RowMaker, results: Path | None) -> Sample:
    """A row that `results` lacks, or has with another text, is estimated at the pace of the rows that it has."""
    entries, total = _drawn(manifest.read(maker.columns))
    rows = in_running_order(_rows(entries, maker))
    texts, measured, seconds, characters = {row.id: row.text for row in rows}, {}, 0.0, 0
    for id, text, length in _made(results) if results else ():
        if id in texts and text in (None, texts[id]):
            measured[id] = length
        if text:
            seconds, characters = seconds + length, characters + len(text)
    sources = Counter[str]()

    def timed(row: Row) -> Row:
        if row.request.force_seconds:
            source, length = "force_seconds", row.request.force_seconds
        elif row.id in measured:
            source, length = "results", measured[row.id]
        elif characters:
            source, length = "text", len(row.text) * seconds / characters
        else:
            source, length = "text", row.expected_seconds / getattr(row.request, "speed", 1)
        sources[source] += 1
        return replace(row, expected_seconds=max(length, 0.1))

    return Sample(list(map(timed, rows)), total, {name: count / len(rows) for name, count in sources.items()})
