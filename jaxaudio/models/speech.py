"""The interface of the text-to-speech models."""

import hashlib
import inspect
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from jaxaudio.audio.clips import Recording
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model, Options
from jaxaudio.models.script import Script
from jaxaudio.models.speech_job import SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.stage_arrays import one_or_many
from jaxaudio.models.workloads import Workloads
from jaxaudio.weights import hub
from jaxaudio.weights.checkpoint import Checkpoint

VOICES_KEPT = 64
TRUNCATED = "The speech reached its length limit before the model ended it, so it may be cut short."
TEXT_SETTINGS = frozenset({"normalize", "lexicon"})  # of a family that reads its text with a `FrontEnd`
_SETTINGS = [field.name for field in fields(SpeechRequest)]


class Voice(ABC):
    """A speaker, ready for one model to use."""

    @abstractmethod
    def save(self, path: PathLike) -> None:
        """Write a safetensors voice file, which `voice=` and `--voice` take."""


class _OnlyVoice(Voice):
    def save(self, path: PathLike) -> None:
        raise JaxAudioError("This model's one voice is in its weights, so there is no voice file to save.")


class SpeechModel(Model):
    """A text-to-speech model, as `load` returns it. Several threads may use it at once.

    Like `YuE2`, it has the attributes `name`, `family`, `sample_rate`, `device`, `weights`, `codec_weights` and
    `batch_size`, with the values that loading chose. `is_noise` says whether its weights are random.
    """

    languages: tuple[str, ...] = ()  # that it is known to speak, by Whisper's codes
    unspoken: re.Pattern[str] | None = None  # finds what its chunks hold that is no word, such as its own tags

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        # Called with a key and a function that makes the voice. That runs outside the lock, so it holds up no other.
        self._kept_voice = cached(LRUCache(VOICES_KEPT), lambda key, _: key, threading.Lock())(lambda _, make: make())
        self._streams: weakref.WeakSet[Generator[Audio, None, None]] = weakref.WeakSet()
        self.workloads = Workloads(self)

    def voice_names(self) -> list[str]:
        """The names of the voices that come with the model, the default first."""
        return ["default"]

    def _named_voice(self, name: str | None) -> Voice:
        """One of `voice_names`, or the default. Never reads `name` as a path."""
        return _OnlyVoice()

    def read_voice(self, source: Recording, text: str | None = None) -> Voice:
        """A voice from a voice file or a recording, given by path or by content, with the recording's transcript."""
        raise JaxAudioError(f"{self.name} has one voice, and takes no recording or voice file.")

    def can_clone(self) -> bool:
        """Whether `read_voice` takes a recording."""
        return False

    @abstractmethod
    def prepare(self, request: SpeechRequest, stream: bool = False) -> SpeechJob: ...

    def script(self, request: SpeechRequest) -> Script:
        """The chunks and pauses that a whole text would be spoken as. It needs no weights and no voice."""
        raise JaxAudioError(f"{self.name} cannot show its chunks.")

    def text_reader(self) -> Callable[[str, SpeechRequest], Any] | None:
        """A function that does the work on a whole text, if `prepare` takes its result as `read`.

        It can be pickled and needs no JAX, so a batch job runs it in other processes.
        """
        return None

    def check(self, request: SpeechRequest) -> None:
        self.check_settings(request)
        self._check_voice(request.voice)

    def check_settings(self, request: SpeechRequest) -> None:
        for name in self.traits.lacks:
            if getattr(request, name) is not None:
                raise JaxAudioError(f"{self.name} has no setting {name}. Leave it out, or use another model.")

    def _whole_text(self, request: SpeechRequest) -> str:
        if not isinstance(request.text, str):
            raise JaxAudioError(f"{self.name} needs its text whole, as one string.")
        return request.text

    def _is_named(self, source: Any) -> bool:
        return source is None or (isinstance(source, str) and source in self.voice_names())

    def _check_voice(self, source: Any) -> None:
        if isinstance(source, Voice | Audio | bytes) or self._is_named(source):
            return
        if not isinstance(source, str | os.PathLike) or not os.path.isfile(_voice_path(source)):
            names = ", ".join(self.voice_names()) or "none"
            raise JaxAudioError(f"The voice {source!s:.300} is neither a file nor a voice of {self.name} ({names}).")

    def voice(self, source: Any = None, text: str | None = None) -> Voice:
        """A voice by name, from a recording (whose transcript is `text`) or from a voice file.

        A file is given as a path, as `hf://owner/repo/path@revision` or as bytes. A recording may be an `Audio` too.
        """
        self._check_voice(source)
        if isinstance(source, Voice):
            return source
        if isinstance(source, Audio | bytes):
            return self._kept_voice((_digest(source), text), lambda: self.read_voice(source, text))
        if self._is_named(source):
            return self._kept_voice(source, lambda: self._named_voice(source))
        path = _voice_path(source)
        status = path.stat()
        key = (path.absolute(), status.st_mtime_ns, status.st_size, text)
        return self._kept_voice(key, lambda: self.read_voice(path, text))

    def generate(
        self, text: str | Iterable[str] | SpeechRequest = "", *, outputs: Iterable[str] = (), **settings: Any
    ) -> Audio:
        """Speak `text`. The settings are the fields of `SpeechRequest`.

        `outputs` names what the stages pass to each other. For each name, the result's `outputs` has a list with an
        array for each segment.

        - Pocket TTS has `latents` [frames, 32], normalised, as its language model makes and reads them.
        - CosyVoice3 has `tokens` [tokens], the language model's `logprobs` of them [tokens], and `mel` [frames, 80].
        """
        [audio] = self.engine.run([self._preparer(outputs)(_as_request(text, settings))])
        if audio.truncated:
            warn(TRUNCATED)
        return audio

    def generate_pieces(self, text: str | Iterable[str] | SpeechRequest = "", **settings: Any) -> Iterator[Audio]:
        """Yield the audio of `generate` in order, as its chunks finish. Memory does not grow with the text."""
        job = self.prepare(_as_request(text, settings))
        job.in_pieces = True
        return self._pieces(job)

    def generate_batch(
        self, requests: Iterable[str | SpeechRequest], *, outputs: Iterable[str] = (), **settings: Any
    ) -> list[Audio]:
        """Speak many texts together, with `settings` applied to each. Results come in the requests' order.

        If some fail, the rest still finish, and the `BatchError` holds their results. `outputs` is as in `generate`.
        """
        if isinstance(requests, str):
            raise JaxAudioError("generate_batch takes a list of texts or requests. For one text, use generate.")
        shared = _as_request("", settings)  # a bad setting is one mistake, not one for each request
        settings = {name: getattr(shared, name) for name in settings}  # and a lexicon is read once
        prepare = self._preparer(outputs)
        results = self.engine.run_each(requests, lambda request: prepare(_as_request(request, settings)))
        if any(audio.truncated for audio in results):
            warn(TRUNCATED)
        return results

    def _preparer(self, outputs: Iterable[str]) -> Callable[[SpeechRequest], SpeechJob]:
        names = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else list(outputs)
        if outputs is None or not names:
            return self.prepare
        self._check_outputs(names, self.traits.output_names)

        def prepare(request: SpeechRequest) -> SpeechJob:
            (job := self.prepare(request)).ask_for(names)
            return job

        return prepare

    def _check_outputs(self, names: Iterable[Any], known: tuple[str, ...]) -> None:
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise JaxAudioError(f"{self.name} has no output {name!r:.60}. It has {', '.join(known) or 'none'}.")

    def decode_audio(self, values: Any, **settings: Any) -> Any:
        """Run only the later stages, in batches. A list of arrays gives a list of `Audio`, and one array one `Audio`.

        The arrays are like those of `generate`'s `outputs`: Pocket TTS's latents, or CosyVoice3's mels or tokens.
        Of the settings, `speed` applies to all of them, and `voice`, `steps` and `guidance` to tokens.
        """
        self.check_settings(request := _as_request("", settings))
        return one_or_many(values, lambda value: self._decoding_job(value, request), self.engine.run)

    def _decoding_job(self, value: Any, request: SpeechRequest) -> SpeechJob:
        raise JaxAudioError(f"{self.name} makes audio from text only.")

    def encode_audio(self, audio: Any, output: str | None = None) -> Any:
        """Turn recordings into what `decode_audio` takes. A list gives a list of arrays, and one recording one array.

        A recording is an `Audio`, a file's path or bytes, or mono samples at the model's rate, of up to an hour. Its
        silences are kept. Pocket TTS gives `latents`, and needs weights with an encoder. CosyVoice3 gives the `mel`,
        or with `output="tokens"` the speech tokens.
        """
        self._check_outputs([] if output is None else [output], self.traits.encoded_names)
        return self._encoded(audio, output)

    def _encoded(self, audio: Any, output: str | None) -> Any:
        raise JaxAudioError(f"{self.name} has no encoder.")

    def stream(self, text: str | Iterable[str] | SpeechRequest = "", **settings: Any) -> Iterator[Audio]:
        """Speak `text`, yielding pieces as they are made. A bad request is refused here, not at the first piece."""
        return self._pieces(self.prepare(_as_request(text, settings), stream=True))

    def _pieces(self, job: SpeechJob) -> Iterator[Audio]:
        def pieces() -> Generator[Audio, None, None]:
            yield from job.timed(self.engine.stream(job))
            if job.truncated:
                warn(TRUNCATED)

        self._streams.add(stream := pieces())
        return stream

    def update(self, networks: Any) -> None:
        # The engine learns of a stream only at its first piece, but its voice was made with the present weights.
        if any(inspect.getgeneratorstate(stream) == inspect.GEN_CREATED for stream in self._streams.copy()):
            raise JaxAudioError(f"{self.name} cannot be updated while it has a stream open. Finish it, or close it.")
        super().update(networks)

    def workload(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return self.workloads.even(seed, seconds)

    def workload_voice(self, seed: int, share: float) -> Voice:
        return self.workloads.voice(seed, share)

    def _drop_caches(self) -> None:
        super()._drop_caches()
        self._kept_voice.cache_clear()


def only_language(model: SpeechModel) -> str | None:
    """None where a recogniser has to detect it."""
    return model.languages[0] if len(model.languages) == 1 else None


def why_no_words(model: Model) -> str | None:
    """Why a speech recogniser cannot judge its audio, if it cannot."""
    if not isinstance(model, SpeechModel):
        return f"{model.name} makes songs, and a speech recogniser is no judge of singing."
    return f"{model.name} has random weights, so there are no words to hear." if model.is_noise else None


def _voice_path(source: PathLike) -> Path:
    return hub.fetch(source) if isinstance(source, str) and hub.is_address(source) else Path(source)


def _digest(recording: Audio | bytes) -> tuple[Any, ...]:
    if isinstance(recording, bytes):
        return (hashlib.sha256(recording).digest(),)
    samples = np.ascontiguousarray(recording.samples)
    return hashlib.sha256(samples.data).digest(), samples.shape, samples.dtype, recording.sample_rate


def _as_request(text: str | Iterable[str] | SpeechRequest, settings: dict[str, Any]) -> SpeechRequest:
    if unknown := settings.keys() - _SETTINGS:
        raise JaxAudioError(f"Unknown setting {', '.join(sorted(unknown))}. There are: {', '.join(_SETTINGS[1:])}.")
    if isinstance(text, SpeechRequest):
        return replace(text, **settings) if settings else text
    return SpeechRequest(text, **settings)
