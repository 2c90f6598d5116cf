"""The voices that clients can name: a model's own, OpenAI's aliases, and uploads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

from fastapi import Request, Response

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.models.pocket_tts.voices import is_voice_file
from jaxaudio.models.speech import Voice
from jaxaudio.server.errors import ApiError
from jaxaudio.server.fields import Fields, File, Text, limited
from jaxaudio.server.http import Form, blaming, json_reply, long_work, warnings_into
from jaxaudio.server.model_pool import ModelPool, Served
from jaxaudio.server.settings import MAX_NAME_CHARACTERS, MAX_VOICES, Settings
from jaxaudio.server.store import Record, Store

OPENAI_VOICES = frozenset(
    {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"}
)
_FILE = "voice.safetensors"


class _UploadForm(Fields):
    name: Annotated[str, limited(MAX_NAME_CHARACTERS, is_required=True)]
    transcript: Text = None
    ref_text: Text = None
    audio_sample: File = None


class KnownVoice(NamedTuple):
    id: str
    is_built_in: bool
    param: str  # the field that named it


class Upload(NamedTuple):
    """A recording or a voice file that came with a request."""

    read: Callable[[], bytes]
    transcript: str | None
    param: str

    async def voice(self, served: Served, pool: ModelPool) -> Voice:
        transcript = self.transcript
        if transcript and "voice_text" not in served.model.traits.settings:  # clients send one whatever the model
            warn(f"{served.name} clones from the recording alone, so the transcript was ignored.")
            transcript = None
        with blaming(self.param):
            content = await long_work(self.read)
            try:
                return await long_work(served.model.read_voice, content, transcript)
            except JaxAudioError as error:
                cloners = " or ".join(each.name for each in pool.models.values() if each.can_clone)
                if served.can_clone or not cloners or is_voice_file(content[:9]):
                    raise
                advice = f"Choose the model {cloners}, which can, or send a voice file."
                raise JaxAudioError(f"{served.name} cannot clone a recording. {advice}") from error


class Voices:
    def __init__(self, pool: ModelPool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self._store = Store(settings.data, "voice")

    def _of(self, served: Served) -> list[Record]:
        """The default comes first."""
        own = [
            {"id": name, "object": "audio.voice", "type": "built_in", "name": name, "model": served.name}
            for name in served.model.voice_names()
        ]
        return own + [self._pool.public(each) for each in self._store.records() if each["model"] == served.source]

    def find(self, served: Served, wanted: object, param: str) -> KnownVoice:
        """By id or name. An upload that is called `alloy` wins over the alias."""
        name = wanted.get("id", wanted) if isinstance(wanted, dict) else wanted
        if not isinstance(name, str | None):
            raise ApiError(f'{param} must be a name, or an object such as {{"id": "voice_1234"}}.', param=param)
        name, voices = name if name and name.strip() else None, self._of(served)
        found = [voice for voice in voices if name in (voice["id"], voice["name"])]
        if found := found or (voices if name is None or name in OPENAI_VOICES else []):
            return KnownVoice(found[0]["id"], found[0]["type"] == "built_in", param)
        message = (
            f"{served.name} has no voice called {name!r:.100}. GET /v1/audio/voices lists them; "
            "the server opens no paths or addresses."
            if voices
            else f"{served.name} has no voice yet. Upload a recording on the page, or to POST /v1/audio/voices."
        )
        raise ApiError(message, code="voice_not_found", param=param)

    @contextmanager
    def source_of(self, voice: KnownVoice) -> Iterator[str | Path]:
        """What to give `model.voice`: a name of the model's, or a file that stays until the block ends."""
        with ExitStack() as held:
            try:
                source = voice.id if voice.is_built_in else held.enter_context(self._store.holding(voice.id)) / _FILE
            except ApiError as gone:
                raise ApiError(str(gone), code="voice_not_found", param=voice.param) from gone
            yield source

    async def listing(self, request: Request) -> Response:
        name = request.query_params.get("model")
        models = [self._pool.find(name, "speech")] if name else self._pool.models.values()
        voices = [voice for served in models if served.kind == "speech" for voice in self._of(served)]
        names = {voice["id"]: voice["name"] for voice in voices}  # as Open WebUI reads them
        brief = [{"id": voice_id, "name": name} for voice_id, name in names.items()]
        return json_reply({"object": "list", "data": voices, "voices": brief})

    async def upload(self, form: Form) -> Response:
        served = self._pool.find(form.get("model") or None, "speech")
        given = _UploadForm.read(form, self._settings)
        name, transcript, ref_text, sample = given.name.strip(), given.transcript, given.ref_text, given.audio_sample
        if sample is None:
            message = "Upload a recording or a voice file as audio_sample."
            raise ApiError(message, code="missing_required_parameter", param="audio_sample")
        self._check_place(served, name)
        differ = transcript and ref_text and transcript != ref_text
        notes = ["transcript and ref_text differ, so ref_text was ignored."] if differ else []
        with self._pool.admitted(served):
            await self._pool.load(served)
            with warnings_into(notes):
                voice = await Upload(sample.file.read, transcript or ref_text, "audio_sample").voice(served, self._pool)
            record = self._store.new_record(served.source, object="audio.voice", type="audio_sample", name=name)
            await long_work(self._keep, served, record, voice)
        return json_reply({**self._pool.public(record), "warnings": notes})

    def _check_place(self, served: Served, name: str) -> None:
        if any(name in (voice["id"], voice["name"]) for voice in self._of(served)):
            message = f"{served.name} has a voice called {name!r} already. Choose another name, or delete that one."
            raise ApiError(message, code="voice_exists", param="name")
        if len(self._store.records()) >= MAX_VOICES:
            raise ApiError(f"The server keeps at most {MAX_VOICES} voices. Delete one first.", code="too_many_voices")

    def _keep(self, served: Served, record: Record, voice: Voice) -> None:
        with self._store.lock:
            self._check_place(served, record["name"])  # again: another upload may have ended meanwhile
            self._store.put(record, lambda folder: voice.save(folder / _FILE))

    def delete(self, voice_id: str) -> Response:
        self._store.delete(voice_id)
        return json_reply({"id": voice_id, "object": "audio.voice.deleted", "deleted": True})
