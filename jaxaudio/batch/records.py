"""A row's record, as one line of JSON, in every layout.

Keys are only ever added, and readers pass over those that they do not know, so the version has stayed the same.
"""

import base64
import dataclasses
import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.errors import JaxAudioError

Record = dict[str, Any]

VERSION = 1
LAYOUTS = ("files", "parquet", "webdataset")
RESULTS_NAME = re.compile(r"\.?results(-\d+-of-\d+)?(\.earlier)?\.jsonl", re.IGNORECASE)
_OPENING = '{"version": '
_BLANK = {"path": None, "seconds": None, "seed": None, "truncated": False, "error": None}
_NOT_MEASURED = {"sample_rate": None, "segments": None, "flags": None}  # in records from before they had these
_KEYS = frozenset(
    {"version", "id", "line", "status", "text", "voice", "is_noise", "layout", "checks", "kept", "warning"}
    | {"bytes", "sha256", "file_digests", "fingerprint", "revision", "transcript", "word_error_rate", "attempts"}
    | {*_BLANK, *_NOT_MEASURED}
)
# With the names that shards and an audio folder's metadata add.
RESERVED = _KEYS | {"audio", "file_name", "__key__", "__url__"}


def results_stem(shard: tuple[int, int] | None) -> str:
    return "results-{}-of-{}".format(*shard) if shard else "results"


def json_value(value: Any) -> Any:
    """Times become ISO 8601, durations seconds, bytes base64, decimals text, and NaN and infinities null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(name): json_value(part) for name, part in value.items()}
    if hasattr(value, "_asdict"):
        return json_value(value._asdict())
    if isinstance(value, list | tuple):
        return [json_value(part) for part in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return json_value(dataclasses.asdict(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record) + "\n"


def _record(id: str, line: int, status: str, **facts: Any) -> Record:
    return {"version": VERSION, "id": id, "line": line, "status": status, **_BLANK, **facts}


def _kept(columns: Mapping[str, Any]) -> Record:
    return {name: json_value(value) for name, value in columns.items() if name not in RESERVED}


def row_fields(row: Row) -> Record:
    """What a record takes from the manifest, which can change while the audio stays."""
    return {"line": row.line, "text": row.text, "voice": row.voice_name} | _kept(row.columns)


def own_fields(record: Mapping[str, Any]) -> Record:
    """Without the kept columns."""
    return {name: value for name, value in record.items() if name in _KEYS}


def failure_record(
    id: str, line: int, error: str, row: Row | None = None, columns: Mapping[str, Any] | None = None
) -> str:
    """`columns` are the kept ones of an entry that could not become a row."""
    record = _record(id[:1000], line, "error", error=error)
    return as_line(record | ({"seed": row.request.seed} | row_fields(row) if row else _kept(columns or {})))


def success_fields(row: Row, outcome: Outcome, is_noise: bool, checks: str = "", **place: Any) -> Record:
    """Of a row that was made, whether or not it passed. `checks` stands for the settings that judged it.

    A rejected row has no path, unless `place` gives one.
    """
    record = _record(
        row.id,
        row.line,
        "rejected" if outcome.rejected else "ok",
        path=None if outcome.rejected else row.path,
        seconds=outcome.seconds,
        seed=row.request.seed if outcome.seed is None else outcome.seed,
        truncated=outcome.truncated,
        is_noise=is_noise,
        bytes=outcome.size,
        sha256=outcome.sha256,
        fingerprint=row.fingerprint,
        revision=row.revision,
        sample_rate=outcome.sample_rate,
        segments=json_value(outcome.segments),
        flags=list(outcome.flags),
    )
    notes = {
        "transcript": outcome.transcript,
        "word_error_rate": outcome.word_error_rate,
        "attempts": json_value(outcome.attempts) or None,
        "checks": checks if outcome.rejected else None,
        "kept": row.kept,
        "warning": outcome.warning or None,
    }
    return record | {name: note for name, note in notes.items() if note is not None} | place | row_fields(row)


def success_record(row: Row, outcome: Outcome, is_noise: bool, checks: str = "", **place: Any) -> str:
    return as_line(success_fields(row, outcome, is_noise, checks, **place))


def refreshed(earlier: Mapping[str, Any], row: Row) -> Record:
    """An earlier run's record of `row`, with the line, text, voice and kept columns that the row has now."""
    return own_fields(earlier) | {name: None for name in _NOT_MEASURED if name not in earlier} | row_fields(row)


def stays_rejected(earlier: Mapping[str, Any], row: Row, checks: str) -> bool:
    """Whether making `row` again would only repeat the takes that an earlier run turned down."""
    same = {"status": "rejected", "fingerprint": row.fingerprint, "checks": checks}
    return all(earlier.get(name) == value for name, value in same.items())


def other_layout(place: object, found: str, wanted: str) -> JaxAudioError:
    return JaxAudioError(
        f"{place} holds the {found} layout, not {wanted}. Add --layout {found}, or use another folder."
    )


def check_layout(record: Mapping[str, Any], layout: str, place: object) -> None:
    """Refuse the output `place`, one of whose records this is, if a job of another layout wrote it."""
    if record["status"] != "error" and (found := record.get("layout", "files")) != layout:
        raise other_layout(place, found, layout)


def parse_records(lines: Iterable[str], source: object) -> Iterator[tuple[Record, str]]:
    """Each record with its line. `source` names the file in messages."""
    for text in lines:
        try:
            record = json.loads(text)
        except ValueError:
            if _OPENING.startswith(text.strip("\0\n")[: len(_OPENING)]) or text[0] == "\0":
                continue  # cut short by a kill, a power cut or a full disk
            record = None
        if not isinstance(record, dict) or not {"version", "line", "status", "path"} <= record.keys():
            raise JaxAudioError(f"{source} is not a results file of jaxaudio. Move it, or use another folder.")
        if record["version"] != VERSION:
            raise JaxAudioError(f"{source} has format version {record['version']}, not {VERSION}. Upgrade jaxaudio.")
        yield record, text.rstrip("\n") + "\n"


def read_records(path: Path, start: int = 0, source: object = None) -> Iterator[tuple[Record, str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        file.seek(start)
        yield from parse_records(file, source or path)
