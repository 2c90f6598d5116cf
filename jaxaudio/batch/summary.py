"""How a batch job stands."""

from dataclasses import dataclass, field

from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import FLAGS

ERRORS_KEPT = 100


@dataclass
class Summary:
    """Once the job has ended, `rows` is `made` + `skipped` + `failed` + `rejected`.

    What is said of audio is of this run's. A dry run fills in only rows and failures.
    """

    rows: int = 0
    made: int = 0
    skipped: int = 0  # an earlier run had made them
    failed: int = 0
    truncated: int = 0  # of those made
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    padding: dict[str, float] = field(default_factory=dict)  # by stage, the share of its compute
    workers: dict[str, int] = field(default_factory=dict)  # how many rows each has made
    errors: list[str] = field(default_factory=list)  # the first hundred; the results file has them all
    results: str | None = None  # that file's path
    is_noise: bool = False  # the model has random weights
    warned: int = 0  # of those made, how many have a `warning` in their records
    rejected: int = 0  # no take passed
    hours: float = 0.0  # of those made
    flags: dict[str, int] = field(default_factory=dict)  # how many rows have each, made or rejected
    retries: int = 0  # takes beyond each row's first
    retried: int = 0  # rows that had any
    words: int = 0  # in the rows that were made and listened to
    word_error_rate: float | None = None  # over those words

    def count(self, outcome: Outcome) -> None:
        """A row that was made or rejected."""
        for flag in outcome.flags:
            self.flags[flag] = self.flags.get(flag, 0) + 1
        if len(outcome.attempts) > 1:
            self.retried += 1
            self.retries += len(outcome.attempts) - 1
        if outcome.rejected:
            self.rejected += 1
            return
        self.made += 1
        self.truncated += outcome.truncated
        self.warned += bool(outcome.warning)
        self.audio_seconds += outcome.seconds
        self.hours = self.audio_seconds / 3600
        if outcome.word_error_rate is not None:
            errors = round((self.word_error_rate or 0) * self.words + outcome.word_error_rate * outcome.words)
            self.words += outcome.words
            self.word_error_rate = errors / self.words

    def quality_lines(self) -> list[str]:
        """Hours, flags, retries and word error, for people."""
        if not (self.made or self.rejected):
            return []
        flags = ", ".join(f"{flag} {self.flags[flag]:,}" for flag in FLAGS if flag in self.flags)
        lines = [f"Made {self.hours:,.3f} hours of audio. Flags: {flags or 'none'}."]
        if self.retries:
            lines.append(f"Retries: {self.retries:,}, for {self.retried:,} of the rows.")
        if self.word_error_rate is not None:
            lines.append(f"Word error of the rows made: {self.word_error_rate:.1%} of {self.words:,} words.")
        if self.rejected:
            lines.append(f"Rejected: {self.rejected:,}, as no take passed. Their records have the `attempts`.")
        return lines

    def count_failure(self, error: str) -> None:
        self.failed += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(error)
