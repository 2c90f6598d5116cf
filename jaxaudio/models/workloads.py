"""The requests that benchmarks and rehearsals give a speech model."""

import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.speech_request import SpeechRequest

WORKLOAD_SECONDS = 10.0
# The ragged workload: its range of durations, its number of voices, and their lengths as shares of the even one's.
_RAGGED_SECONDS, _RAGGED_VOICES, _RAGGED_VOICE_SHARES = (2.0, 20.0), 50, (0.6, 1.4)
_JOB_SECONDS, _JOB_VOICES = (2, 14), 8
_JOB_WORDS = ("so", "we", "go", "on", "to", "it", "as", "do")


class Workloads:
    """The benchmark's requests for any speech model. A family's subclass gives texts and voices of known lengths."""

    job_words_per_second = 2.5
    job_settings: Mapping[str, Any] = {}

    def __init__(self, model: Any) -> None:
        self.model = model

    def even(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return SpeechRequest("So we go on.", seed=seed, force_seconds=seconds or 2.0)

    def text(self, share: float) -> str:
        """A text with this share of the tokens in the even request's."""
        raise JaxAudioError(f"{self.model.name} has no ragged workload.")

    def voice(self, seed: int, share: float) -> Any:
        """A voice of random values, with this share of the length of the synthetic model's."""
        raise JaxAudioError(f"{self.model.name} has no ragged workload.")

    def job(self, count: int, folder: Path) -> list[dict[str, Any]]:
        """The rows of a manifest, each with its own text and length. Their voice files are saved in `folder`."""
        voices, draw, rows = [str(folder / f"{seed}.safetensors") for seed in range(_JOB_VOICES)], random.Random(0), []
        for seed, path in enumerate(voices):
            self.voice(seed, 0.6 + seed / 10).save(path)
        for number in range(count):
            seconds = round(draw.uniform(*_JOB_SECONDS), 2)
            words = draw.choices(_JOB_WORDS, k=round(seconds * self.job_words_per_second))
            row = {
                "id": f"r{number}",
                "text": " ".join(words).capitalize() + ".",
                "voice": voices[number % _JOB_VOICES],
            }
            rows.append({**row, "force_seconds": seconds, **self.job_settings})
        return rows

    def ragged(self, count: int) -> list[SpeechRequest]:
        """Requests of many lengths and voices. A smaller count gives the first of the same ones."""
        durations = np.random.default_rng(0).uniform(*_RAGGED_SECONDS, count).tolist()
        shares = np.random.default_rng(1).uniform(*_RAGGED_VOICE_SHARES, min(count, _RAGGED_VOICES)).tolist()
        voices = [self.voice(seed, share) for seed, share in enumerate(shares)]
        return [
            replace(
                self.even(seed, seconds),
                text=self.text(seconds / WORKLOAD_SECONDS),
                voice=voices[seed % len(voices)],
            )
            for seed, seconds in enumerate(durations)
        ]
