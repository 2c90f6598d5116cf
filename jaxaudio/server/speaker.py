"""From a checked request for speech to its encoded audio, for the HTTP routes and the WebSocket alike."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from jaxaudio.audio.shaping import ShapedStream
from jaxaudio.errors import NothingToSay
from jaxaudio.models.script import Script
from jaxaudio.models.speech import TRUNCATED, SpeechJob, Voice
from jaxaudio.models.speech_job import Segments
from jaxaudio.server.http import blaming, long_work, warnings_into
from jaxaudio.server.metrics import Metrics
from jaxaudio.server.model_pool import ModelPool, result_of
from jaxaudio.server.settings import Settings
from jaxaudio.server.speech_request import SpeechCall
from jaxaudio.server.voices import KnownVoice, Voices

Parts = AsyncGenerator[bytes, None]
_SILENCE_SECONDS = 0.2


class Speaker:
    def __init__(self, pool: ModelPool, voices: Voices, metrics: Metrics, settings: Settings) -> None:
        self.pool, self.settings = pool, settings
        self._voices, self._metrics = voices, metrics

    def read(self, reader: Callable[[Any, ModelPool, Voices, Settings], SpeechCall], fields: Any) -> SpeechCall:
        call = reader(fields, self.pool, self._voices, self.settings)
        if "lexicon" in call.served.model.traits.settings:
            call.request = replace(call.request, lexicon=self.settings.lexicon)
        return call

    async def voice(self, call: SpeechCall) -> Voice:
        """Loads the model too. The call must have been admitted."""
        served, wanted = call.served, call.voice
        with self._voices.source_of(wanted) if isinstance(wanted, KnownVoice) else nullcontext(b"") as source:
            if not served.worker:  # a request that will be refused must not push another model out
                with warnings_into([]):  # `prepare` gives the same ones
                    await asyncio.to_thread(served.model.check, replace(call.request, voice=source))
                await self.pool.load(served)
            with warnings_into(call.notes):
                if not isinstance(wanted, KnownVoice):
                    call.voice = wanted._replace(read=bytes)  # the recording is not held while the call speaks
                    return await wanted.voice(served, self.pool)
                with blaming("voice"):
                    return await asyncio.to_thread(served.model.voice, source)

    async def prepare(self, call: SpeechCall, voice: Voice | None = None) -> SpeechJob:
        try:
            request = replace(call.request, voice=voice or await self.voice(call))
            with warnings_into(call.notes):
                return await asyncio.to_thread(call.served.model.prepare, request, call.stream)
        except NothingToSay:
            return _silence(call)

    @asynccontextmanager
    async def speaking(self, call: SpeechCall, job: SpeechJob) -> AsyncIterator[Parts]:
        """Runs `job` until the block ends."""
        with self._metrics.counting_outcome(call.served, job), call.served.running(job) as news:
            async with aclosing(
                self._streamed(call, job, news) if call.stream else self._whole(call, job, news)
            ) as parts:
                yield parts

    def _count_first_audio(self, call: SpeechCall) -> None:
        self._metrics.first_audio.labels(call.served.name).observe(time.perf_counter() - call.arrived)

    async def _streamed(self, call: SpeechCall, job: SpeechJob, news: asyncio.Event) -> Parts:
        """Pieces stay in the job until the client has taken the last, so a slow reader pauses only its own stream."""
        served = call.served
        encoder = ShapedStream(call.shaping, served.model.sample_rate)
        done = is_heard = False
        while not done:
            await news.wait()
            news.clear()
            done = job.done  # read first: a job that is done gains no more pieces
            if job.error:
                raise job.error
            if pieces := [job.pieces.popleft() for _ in range(len(job.pieces))]:
                if served.worker:
                    served.worker.wake()
                if not is_heard:
                    self._count_first_audio(call)
                samples, is_heard = np.concatenate(pieces), True
                self._metrics.count_audio(served, len(samples))
                yield await asyncio.to_thread(encoder.write, samples) if encoder.compresses else encoder.write(samples)
        yield encoder.close()

    async def _whole(self, call: SpeechCall, job: SpeechJob, news: asyncio.Event) -> Parts:
        audio = await result_of(job, news)
        self._metrics.count_audio(call.served, len(audio.samples))
        if audio.truncated:
            call.notes.append(TRUNCATED)
        content = await long_work(call.shaping.encode, audio.samples, audio.sample_rate, call.notes.append)
        self._count_first_audio(call)
        yield content


def _silence(call: SpeechCall) -> SpeechJob:
    """A finished job. Voice agents send fragments such as "...", and an error or an empty reply can end their call."""
    call.notes.append("The text has no letters or digits, so the audio is a short silence.")
    call.shaping = replace(call.shaping, loudness=None)
    script = Script()
    script.add_pause(_SILENCE_SECONDS)
    job = SpeechJob(call.request.seeded(), call.stream, Segments([], 0, script), call.served.model.sample_rate, False)
    job.result, job.done = job.finish(), True
    return job
