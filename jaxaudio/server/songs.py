"""Songs take minutes, so they are jobs: submitted, watched, and fetched when they are done."""

import asyncio
import re
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.responses import FileResponse
from starlette.types import Receive, Scope, Send

from jaxaudio.audio.shaping import Shaping
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_json, write_bytes, write_json
from jaxaudio.models.yue2.recipe.stages import SongJob
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.server.errors import ApiError, as_api_error
from jaxaudio.server.fields import Fields, Text
from jaxaudio.server.http import (
    MEDIA_TYPES,
    SHAPING,
    json_reply,
    long_work,
    read_object,
    read_shaping,
    warning_header,
    warnings_into,
)
from jaxaudio.server.metrics import Metrics
from jaxaudio.server.model_pool import ModelPool, Served, result_of
from jaxaudio.server.settings import SONG_BYTES, Settings
from jaxaudio.server.store import Record, Store

_AUDIO, _SCORE, _REQUEST = "audio.flac", "score.abc", "request.json"
_REQUEST_VERSION = 1
_CAPTION_CHARACTERS = 100
_STOPPED = ApiError("The server stopped before the song was made. Submit it again.", 500, "interrupted")
_INTERRUPTED = {"status": "failed", **_STOPPED.body}


class _Words(Fields):
    """The fields that the server holds to its own limit. `SongRequest` checks the rest."""

    style: Text = None
    tags: Text = None
    lyrics: Text = None


class _HeldFile(FileResponse):
    """A song's file, sent whole even if the song is deleted meanwhile."""

    def __init__(self, store: Store, song_id: str, path: Path, **options: Any) -> None:
        super().__init__(path, **options)
        self._store, self._song_id = store, song_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._store.holding(self._song_id):
            await super().__call__(scope, receive, send)


@dataclass
class _Unfinished:
    record: Record
    request: dict[str, Any]  # as it was submitted, with its model and seed
    job: SongJob | None = None  # none until its model is loaded
    score: str | None = None  # shown only once it is on disk
    planned: asyncio.Event = field(default_factory=asyncio.Event)
    making: asyncio.Task[SongResult] = field(init=False)
    keeping: asyncio.Task[None] = field(init=False)

    @property
    def planned_score(self) -> str | None:
        return self.job.song.abc if self.job else None

    def state(self) -> Record:
        stage, (done, total) = (self.job.stage, self.job.progress) if self.job else ("loading", (0, 0))
        status = "queued" if stage in ("loading", "waiting") else "running"
        progress = {"done": int(done), "total": int(total)}
        return self.record | {"status": status, "stage": stage, "progress": progress, "has_score": bool(self.score)}


class Songs:
    def __init__(self, pool: ModelPool, metrics: Metrics, settings: Settings) -> None:
        self._pool, self._metrics, self._settings = pool, metrics, settings
        self._store = Store(settings.data, "song")
        self._unfinished: dict[str, _Unfinished] = {}
        self._highest_number: Counter[str] = Counter()  # by title
        for record in self._store.records():
            self._store.remember(self._numbered(record))

    def _numbered(self, record: Record) -> Record:
        """Give a song a number, if it has none, that tells it apart from others with its title."""
        title = record.get("title") or record.get("style", "")
        number = record.get("number", self._highest_number[title] + 1)
        self._highest_number[title] = max(number, self._highest_number[title])
        return record | {"number": number}

    async def submit(self, request: Request) -> Response:
        body = await read_object(request)
        served = self._pool.find(body.pop("model", None), "song")
        if "stop_after" in body:
            raise ApiError("The server makes whole songs. Leave stop_after out.", param="stop_after")
        _Words.read(body, self._settings)
        shaping = read_shaping("flac", body)
        shaped = {name: getattr(shaping, name) for name in SHAPING if body.pop(name, None) is not None}
        notes = served.warnings
        with ExitStack() as place:
            place.enter_context(self._pool.admitted(served))
            with warnings_into(notes):
                wanted = SongRequest.from_json(body, base=None)  # without a base it opens no files
                await asyncio.to_thread(served.model.check, wanted)
            under_way = sum(each.requests for each in self._pool.models.values() if each.kind == "song")
            self._store.require_space(under_way * SONG_BYTES)
            record = self._store.new_record(served.source, object="song", seed=wanted.seed, warnings=notes, **shaped)
            given = {name: value for name, value in wanted.to_json().items() if name in {*body, "style", "seed"}}
            asked = {"model": served.source, **given, **shaped}
            song = _Unfinished(self._numbered(record | _captions(wanted)), asked)
            # On disk a song has failed until it ends otherwise, so that no way of stopping can lose it.
            await asyncio.to_thread(self._store.write, song.record | _INTERRUPTED, partial(_write_request, asked))
            song.making = asyncio.create_task(self._make(served, wanted, song))
            song.keeping = asyncio.create_task(self._keep(song, place.pop_all()))
        self._unfinished[song.record["id"]] = song
        return json_reply(self._pool.public(song.state()), 202, {"Location": f"/v1/songs/{song.record['id']}"})

    async def _make(self, served: Served, wanted: SongRequest, song: _Unfinished) -> SongResult:
        await self._pool.load(served)
        with warnings_into([]):  # `check` gave the same ones
            song.job = job = await asyncio.to_thread(served.model.prepare, wanted)
        with self._metrics.counting_outcome(served, job), served.running(job) as news:
            while not job.done and not song.planned_score:
                await news.wait()
                news.clear()
            song.planned.set()
            result = await result_of(job, news)
        self._metrics.count_audio(served, len(result.audio.samples))
        return result

    async def _keep(self, song: _Unfinished, place: ExitStack) -> None:
        """Store each state of the song in turn. It holds its place until the last, so a stopping server waits."""
        song.making.add_done_callback(lambda _: song.planned.set())
        with place:
            try:
                await song.planned.wait()
                if song.planned_score:
                    await self._save_without_audio(song, _INTERRUPTED)
                await asyncio.wait([song.making])
                if song.making.cancelled():
                    await self._save_without_audio(song, {"status": "cancelled"})
                else:
                    await long_work(self._save, song.record, song.making.result())
            except Exception as error:
                await self._save_without_audio(song, {"status": "failed", **as_api_error(error).body})
            finally:
                del self._unfinished[song.record["id"]]

    def _save(self, record: Record, result: SongResult) -> None:
        audio = result.audio
        assert audio is not None

        def write_files(folder: Path) -> None:
            audio.save(folder / _AUDIO)
            _write_score(result.abc, folder)

        facts = {"seconds": audio.seconds, "has_score": bool(result.abc), "truncated": result.truncated}
        self._store.put(record | {"status": "completed", **facts}, write_files)

    async def _save_without_audio(self, song: _Unfinished, outcome: Record) -> None:
        """Store a song that has no audio. Its score stays: a song is often cancelled so that it can be edited."""
        record, score = song.record | outcome, song.planned_score

        def write_files(folder: Path) -> None:
            (folder / _AUDIO).unlink(missing_ok=True)
            with suppress(JaxAudioError):
                _write_score(score, folder)
            record["has_score"] = (folder / _SCORE).exists()

        with suppress(ApiError):  # the disk may be why it failed
            await asyncio.to_thread(self._store.write, record, write_files)
        self._store.remember(record)
        song.score = score

    def _state(self, song_id: str) -> Record:
        return song.state() if (song := self._unfinished.get(song_id)) else self._store.get(song_id)

    async def listing(self) -> Response:
        songs = {record["id"]: record for record in self._store.records()}
        songs |= {id_: song.state() for id_, song in self._unfinished.items()}
        newest_first = [self._pool.public(songs[id_]) for id_ in sorted(songs, reverse=True)]
        return json_reply({"object": "list", "data": newest_first})

    async def status(self, song_id: str) -> Response:
        return json_reply(self._pool.public(self._state(song_id)))

    async def cancel(self, song_id: str) -> Response:
        """A song that has ended stays as it is."""
        if song := self._unfinished.get(song_id):
            song.making.cancel()
            await asyncio.wait([song.keeping])
        return await self.status(song_id)

    async def delete(self, song_id: str) -> Response:
        await self.cancel(song_id)
        await asyncio.to_thread(self._store.delete, song_id)
        return json_reply({"id": song_id, "object": "song.deleted", "deleted": True})

    def _file(self, song_id: str, name: str) -> Path:
        state = self._state(song_id)
        if (status := state["status"]) != "completed" and not (name == _SCORE and state.get("has_score")):
            raise ApiError(f"The song's status is {status}, so there is nothing to fetch.", code="song_not_completed")
        path = self._store.folder(song_id) / name
        if not path.is_file():
            raise ApiError(f"The song has no {path.stem}.", 404, "file_not_found")
        return path

    async def request(self, song_id: str) -> Response:
        """What to submit to make the song again."""
        if song := self._unfinished.get(song_id):
            return json_reply(self._pool.public(song.request))
        with self._store.holding(song_id) as folder:
            return json_reply(self._pool.public(await asyncio.to_thread(_read_request, folder)))

    async def score(self, song_id: str) -> Response:
        """It can be read as soon as it is planned."""
        if (song := self._unfinished.get(song_id)) and song.score:
            return Response(song.score.encode(errors="replace"), media_type="text/plain")
        return _HeldFile(self._store, song_id, self._file(song_id, _SCORE), media_type="text/plain")

    async def audio(self, request: Request, song_id: str, response_format: str = "flac") -> Response:
        """The stored audio is as the model made it. The query's shaping, or else the submission's, is applied now."""
        shaping = read_shaping(response_format, {**self._state(song_id), **request.query_params})
        path, kind = self._file(song_id, _AUDIO), MEDIA_TYPES[response_format]
        headers = {"Content-Disposition": f'attachment; filename="{song_id}.{response_format}"'}
        if shaping == Shaping("flac"):
            return _HeldFile(self._store, song_id, path, headers=headers, media_type=kind)
        with self._store.holding(song_id):
            content, facts = await long_work(_converted, path, shaping)
        return Response(content, headers=headers | facts, media_type=kind)


def _captions(wanted: SongRequest) -> Record:
    """A song's title and style, for lists. The title is the first sung line, without tags such as [Verse]."""
    sung = re.sub(r"\[[^][]*\]", "", wanted.lyrics).strip().partition("\n")[0]
    title, style = (text.strip()[:_CAPTION_CHARACTERS] for text in (sung, wanted.style))
    return {"title": title, "style": style, "score_given": wanted.abc is not None}


def _write_score(score: str | None, folder: Path) -> None:
    if score and not (folder / _SCORE).exists():
        write_bytes(folder / _SCORE, score.encode(errors="replace"))


def _write_request(request: dict[str, Any], folder: Path) -> None:
    write_json(folder / _REQUEST, {"version": _REQUEST_VERSION, "request": request})


def _read_request(folder: Path) -> dict[str, Any]:
    with suppress(JaxAudioError):
        match read_json(folder / _REQUEST):
            case {"version": version, "request": {"model": str()} as request} if version == _REQUEST_VERSION:
                return request
    raise ApiError("The song was kept without a request that this release can read.", 404, "file_not_found")


def _converted(path: Path, shaping: Shaping) -> tuple[bytes, dict[str, str]]:
    """The content, and the headers that describe it."""
    import soundfile

    samples, rate = soundfile.read(path, dtype="float32")
    notes: list[str] = []
    content = shaping.encode(samples, rate, notes.append)
    return content, {"X-Sample-Rate": str(shaping.rate_for(rate))} | warning_header(notes)
