"""The point that times a whole batch job, from a manifest to WAV files or songs' folders."""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxaudio.audio.sound import Audio
from jaxaudio.batch import Summary, run_batch
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.study.bench.point import Point

_SONG_SECONDS = 120, 240
_SONG = {"style": "folk, warm vocal", "lyrics": "[Verse]\nRain on the road", "cot": "off"}
_FIRST_RUN_SHARE = 8  # one row in so many runs untimed first, where warming up has compiled everything


def _rows(model: Model, count: int, folder: Path) -> list[dict[str, Any]]:
    if isinstance(model, SpeechModel):
        return model.workloads.job(count, folder)
    draw = random.Random(0)
    return [{"id": f"r{n}", **_SONG, "force_seconds": round(draw.uniform(*_SONG_SECONDS))} for n in range(count)]


class JobPoint(Point):
    def __init__(self, model: Model, count: int, layout: str) -> None:
        super().__init__(model, [], model.batch_size)
        self._layout, self._scratch = layout, tempfile.TemporaryDirectory(prefix="jaxaudio-")
        self._manifest = Path(self._scratch.name, "rows.jsonl")
        self._lines = [json.dumps(row) + "\n" for row in _rows(model, count, self._manifest.parent)]
        self._last, self._first_row_seconds = Summary(), 0.0

    def run(self, audios: list[Audio] | None = None) -> tuple[float, float]:
        return self._run(self._lines)

    def _run(self, lines: list[str]) -> tuple[float, float]:
        self._manifest.write_text("".join(lines))
        firsts: list[float] = []

        def note(summary: Summary) -> None:
            if summary.made and not firsts:
                firsts.append(summary.wall_seconds)

        with tempfile.TemporaryDirectory(dir=self._scratch.name) as output:
            started = time.perf_counter()
            self._last = run_batch(self._manifest, output, self.model, layout=self._layout, on_progress=note)
            elapsed = time.perf_counter() - started
        if self._last.errors:
            raise JaxAudioError(self._last.errors[0])
        self._first_row_seconds = min(firsts, default=elapsed)
        return elapsed, self._last.audio_seconds

    def warm_up(self) -> dict[str, Any]:
        started = time.perf_counter()
        if is_accelerator := self.model.backend.is_accelerator:  # the rungs that a job meets there depend on its timing
            self.model.warm_up()
        self._run(self._lines[:: _FIRST_RUN_SHARE if is_accelerator else 1])
        return {"warm_up_s": time.perf_counter() - started}

    def can_stream(self) -> bool:
        return False

    def measure(self, runs: int, audios: list[Audio] | None = None) -> dict[str, Any]:
        figures = self.throughput(runs)
        return figures | {"first_row_s": self._first_row_seconds, "job_padding": self._last.padding}
