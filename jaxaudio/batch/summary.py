"""A batch job's counts and errors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ERRORS_KEPT = 100


@dataclass
class Summary:
    """A batch job's counts. Once it has ended, `rows` is `made` + `skipped` + `failed` + `rejected`.

    `made`, `audio_seconds`, `wall_seconds`, `padding` and `workers` describe this run. The other figures cover all of
    the job's rows, whichever run made them. A dry run fills in only rows and failures.
    """

    rows: int = 0  # read so far
    made: int = 0
    skipped: int = 0  # an earlier run had made them
    failed: int = 0
    truncated: int = 0  # rows that a length limit ended
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    padding: dict[str, float] = field(default_factory=dict)  # by stage, the share of its compute
    workers: dict[str, int] = field(default_factory=dict)  # how many rows each has made
    errors: list[str] = field(default_factory=list)  # the first hundred; the results file has them all
    results: str | None = None  # that file's path
    is_noise: bool = False  # the model has random weights
    warned: int = 0  # rows with a `warning` in their records
    rejected: int = 0  # rows for which no take passed
    hours: float = 0.0  # of the rows that are made or skipped
    flags: dict[str, int] = field(default_factory=dict)  # how many rows have each, rejected ones included
    retries: int = 0  # takes beyond each row's first
    retried: int = 0  # rows that had any
    words: int = 0  # in the rows that passed and have a transcript
    word_error_rate: float | None = None  # over those words
    total: int | None = None  # what `rows` is expected to reach

    @property
    def done(self) -> int:
        """How many rows are made, skipped, failed or rejected."""
        return self.made + self.skipped + self.failed + self.rejected

    def count(self, record: Mapping[str, Any], is_new: bool) -> None:
        """Add a row's record. `is_new` says that this run made its audio."""
        if record["status"] == "error":
            self.count_failure(record["error"])
            return
        for flag in record["flags"] or ():
            self.flags[flag] = self.flags.get(flag, 0) + 1
        if (takes := len(record.get("attempts", ()))) > 1:
            self.retried += 1
            self.retries += takes - 1
        if record["status"] == "rejected":
            self.rejected += 1
            return
        self.made += is_new
        self.skipped += not is_new
        self.truncated += record["truncated"]
        self.warned += "warning" in record
        self.audio_seconds += record["seconds"] * is_new
        self.hours += record["seconds"] / 3600
        if (rate := record.get("word_error_rate")) is not None:
            words = record.get("reference_words") or len(record["text"].split()) or 1  # older records have no count
            errors = round((self.word_error_rate or 0) * self.words + rate * words)
            self.words += words
            self.word_error_rate = errors / self.words

    def count_failure(self, error: str) -> None:
        self.failed += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(error)

    def quality_lines(self) -> list[str]:
        """Hours, flags, retries and word error, for people."""
        if not (self.made or self.skipped or self.rejected):
            return []
        flags = ", ".join(f"{flag} {count:,}" for flag, count in sorted(self.flags.items()))
        lines = [f"The rows have {self.hours:,.3f} hours of audio. Flags: {flags or 'none'}."]
        if self.retries:
            lines.append(f"Retries: {self.retries:,}, for {self.retried:,} of the rows.")
        if self.word_error_rate is not None:
            lines.append(f"Word error rate: {self.word_error_rate:.1%} of {self.words:,} words.")
        if self.rejected:
            lines.append(f"Rejected: {self.rejected:,}, as no take passed. Their records have the `attempts`.")
        return lines
