"""Which takes pass, when a row is made again, and which of its takes is kept."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxaudio.batch.flags import MISHEARD, SILENT
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.outputs import Attempt, Outcome
from jaxaudio.batch.ownership import remove
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.models.base import Model
from jaxaudio.study.listening import Transcriber, check_has_words, check_transcriber

DEFAULT_MAX_WER = 0.2
MAX_RETRIES = 100


@dataclass(frozen=True)
class TakeRules:
    """Checked when it is made. With neither `max_wer` nor `retries`, flags only inform."""

    listen: Transcriber | str | None = None
    max_wer: float | None = None
    retries: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.listen, os.PathLike):
            object.__setattr__(self, "listen", os.fspath(self.listen))
        if self.listen == "" or not (isinstance(self.listen, str | None) or callable(self.listen)):
            raise JaxAudioError(
                f"--listen takes a Whisper model, such as openai/whisper-base, not {self.listen!r:.60}."
            )
        check_number("--max-wer, a share of the words such as 0.2,", self.max_wer, 0, 1)
        check_number("--retries", self.retries, 0, MAX_RETRIES, whole=True)
        object.__setattr__(self, "retries", self.retries or 0)
        if self.max_wer is not None and self.listen is None:
            raise JaxAudioError("--max-wer needs a recogniser. Add one, as in --listen openai/whisper-base.")

    def check(self, model: Model) -> None:
        """Refuse a model or a recogniser that cannot serve. It loads no weights."""
        if self.listen is not None:
            check_has_words(model)
            check_transcriber(self.listen)

    @property
    def rejects(self) -> bool:
        return self.retries > 0 or self.max_wer is not None

    @property
    def key(self) -> str:
        """Changes when a rejected row deserves another try."""
        name = (
            getattr(self.listen, "__qualname__", type(self.listen).__name__) if callable(self.listen) else self.listen
        )
        return f"retries={self.retries} max_wer={self._max_wer:g} listen={name or ''}" if self.rejects else ""

    @property
    def _max_wer(self) -> float:
        return DEFAULT_MAX_WER if self.max_wer is None else self.max_wer

    def flags_of(self, flags: Sequence[str], word_error_rate: float | None) -> tuple[str, ...]:
        is_misheard = word_error_rate is not None and word_error_rate > self._max_wer
        return tuple(flag for flag in flags if flag != MISHEARD) + (MISHEARD,) * is_misheard

    def would_reject(self, flags: Sequence[str] | None, word_error_rate: float | None) -> bool:
        return self.rejects and bool(self.flags_of(flags or (), word_error_rate))


def retry_seed(seed: int, retry: int) -> int:
    """Not `seed + retry`, which is the next row's in a manifest that counts its seeds."""
    return int.from_bytes(hashlib.sha256(f"{seed}:retry:{retry}".encode()).digest()[:4], "big")


def _badness(take: Outcome) -> tuple[bool, bool, float, int]:
    return bool(take.flags), SILENT in take.flags, take.word_error_rate or 0.0, len(take.flags)


@dataclass
class _Retried:
    row: Row  # with its own seed
    best: Outcome
    attempts: list[Attempt] = field(default_factory=list)


class Takes:
    """Holds the best take of each row that is being made again, and deletes the others."""

    def __init__(self, rules: TakeRules, staging: Path | None) -> None:
        self._rules, self._staging = rules, staging
        self._retried: dict[int, _Retried] = {}  # by line

    def review(self, row: Row, take: Outcome) -> tuple[Row, Outcome | None]:
        """The manifest's row and its final outcome, or else the row to make next and None."""
        retried = self._retried.pop(row.line, None)
        if take.error:  # the fault may pass, and an error, unlike a rejection, is tried again by the next run
            if retried:
                self._discard(retried.best)
            return retried.row if retried else row, take
        take = take._replace(flags=self._rules.flags_of(take.flags, take.word_error_rate))
        if retried:
            retried.best, worse = sorted((retried.best, take), key=_badness)
            self._discard(worse)
        elif take.flags and self._rules.rejects:
            retried = _Retried(row, take)
        else:
            return row, take
        retried.attempts.append(Attempt(take.seed, take.flags, take.word_error_rate))
        row, best, made = retried.row, retried.best, len(retried.attempts)
        if not best.flags or made > self._rules.retries:
            return row, best._replace(attempts=tuple(retried.attempts), rejected=bool(best.flags))
        self._retried[row.line] = retried
        return replace(row, request=replace(row.request, seed=retry_seed(row.request.seed, made))), None

    def _discard(self, take: Outcome) -> None:
        if self._staging and take.staged:
            with suppress(OSError):  # the staging folder is cleared when the job ends
                remove(self._staging / take.staged)
