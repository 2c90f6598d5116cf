"""A row's record, as one line of JSON, in every layout.

Keys are only ever added, and readers skip those that they do not know, so the version has stayed the same.
"""

import base64
import dataclasses
import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxaudio.batch.input.columns import RESERVED
from jaxaudio.errors import JaxAudioError

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row
    from jaxaudio.batch.output.encode import Outcome

Record = dict[str, Any]

VERSION = 1
LAYOUTS = ("files", "parquet", "webdataset")
RESULTS_NAME = re.compile(r"\.?results(-\d+-of-\d+)?(\.earlier)?\.jsonl", re.IGNORECASE)
_OPENING = '{"version": '
_BLANK = {"path": None, "seconds": None, "seed": None, "truncated": False, "error": None}
_NOT_MEASURED = ("sample_rate", "segments", "flags")  # in records from before they had these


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


def _kept(columns: Mapping[str, Any]) -> Record:
    return {name: json_value(value) for name, value in columns.items() if name not in RESERVED}


def _row_fields(row: "Row") -> Record:
    """The fields that come from the manifest, which can change while the audio stays."""
    fields = {"line": row.line, "text": row.text, "voice": row.voice_name}
    return fields | ({"id_from": row.id_from} if row.id_from else {}) | _kept(row.columns)


def own_fields(record: Mapping[str, Any]) -> Record:
    """Return the record without its kept columns."""
    return {name: value for name, value in record.items() if name in RESERVED}


def failure_record(id: str, line: int, error: str, fields: Mapping[str, Any], columns: Mapping[str, Any]) -> Record:
    """The record of an entry that could not become a row. `fields` are its text and voice as they were written."""
    record = {"version": VERSION, "id": id[:1000], "line": line, "status": "error", **_BLANK}
    return record | {"error": f"Line {line}: {error}", **fields} | _kept(columns)


def failed_row_record(row: "Row", error: str) -> Record:
    return failure_record(row.id, row.line, error, {"seed": row.request.seed, **_row_fields(row)}, {})


def transcript_fields(outcome: "Outcome") -> Record:
    if outcome.transcript is None:
        return {}
    rate = {"word_error_rate": outcome.word_error_rate, "reference_words": outcome.words}
    return {"transcript": outcome.transcript} | ({} if outcome.word_error_rate is None else rate)


def made_record(row: "Row", outcome: "Outcome", is_noise: bool, checks: str, layout: str) -> Record:
    """The record of a row that was made, whether or not it passed. `checks` identifies the settings that judged it."""
    record = {
        "version": VERSION,
        "id": row.id,
        "line": row.line,
        "status": "rejected" if outcome.rejected else "ok",
        "path": row.path,
        "seconds": outcome.seconds,
        "seed": row.request.seed if outcome.seed is None else outcome.seed,
        "truncated": outcome.truncated,
        "error": None,
        "is_noise": is_noise,
        "bytes": outcome.size,
        "sha256": outcome.sha256,
        "fingerprint": row.fingerprint,
        "revision": row.revision,
        "sample_rate": outcome.sample_rate,
        "segments": [{"text": part.text, "start": part.start, "end": part.end} for part in outcome.segments],
        "flags": list(outcome.flags),
        **transcript_fields(outcome),
    }
    if layout != "files":
        record |= {"path": None, "layout": layout}
    if outcome.attempts:
        record["attempts"] = json_value(outcome.attempts)
    if outcome.rejected:
        record["checks"] = checks
    if outcome.warning:
        record["warning"] = outcome.warning
    return record | _row_fields(row)


def refreshed(earlier: Mapping[str, Any], row: "Row") -> Record:
    """An earlier run's record of `row`, with the line, text, voice and kept columns that the row has now."""
    record = own_fields(earlier) | {name: None for name in _NOT_MEASURED if name not in earlier}
    record.pop("id_from", None)
    return record | _row_fields(row)


def other_layout(place: object, found: str, wanted: str) -> JaxAudioError:
    return JaxAudioError(
        f"{place} holds the {found} layout, not {wanted}. Add --layout {found}, or use another folder."
    )


def parse_records(lines: Iterable[bytes], source: object) -> Iterator[tuple[Record, str]]:
    """Each record with its line. `source` names the file in messages."""
    for line in lines:
        text = line.decode(errors="replace").removeprefix("\ufeff").rstrip("\r\n")
        try:
            record = json.loads(text)
        except ValueError:
            if _OPENING.startswith(text.strip("\0")[: len(_OPENING)]) or text[0] == "\0":
                continue  # cut short by a kill, a power cut or a full disk
            record = None
        if not isinstance(record, dict) or not {"version", "line", "status", "path"} <= record.keys():
            raise JaxAudioError(f"{source} is not a results file of jaxaudio. Move it, or use another folder.")
        if record["version"] != VERSION:
            raise JaxAudioError(f"{source} has format version {record['version']}, not {VERSION}. Upgrade jaxaudio.")
        yield record, text + "\n"
