"""The table of routes."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from jaxaudio.server.errors import ApiError
from jaxaudio.server.http import json_reply
from jaxaudio.server.metrics import Metrics
from jaxaudio.server.middleware import RequestMiddleware
from jaxaudio.server.model_pool import ModelPool, Served
from jaxaudio.server.realtime import Realtime
from jaxaudio.server.session import Session
from jaxaudio.server.settings import REALTIME_ROUTE, SOCKET_ROUTE, Settings
from jaxaudio.server.songs import Songs
from jaxaudio.server.speaker import Speaker
from jaxaudio.server.speech import Speech
from jaxaudio.server.speech_socket import SpeechSocket
from jaxaudio.server.voices import Voices

_PAGE = Path(__file__).parent / "page"
_REVALIDATE = {"Cache-Control": "no-cache"}  # or a browser may mix the scripts of two releases


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_REVALIDATE)
        return response


class _Overview:
    def __init__(self, pool: ModelPool) -> None:
        self._pool, self._started = pool, int(time.time())

    async def page(self) -> Response:
        return FileResponse(_PAGE / "index.html", headers=_REVALIDATE)

    async def health(self) -> Response:
        return json_reply({"status": self._pool.state}, 200 if self._pool.state == "healthy" else 503)

    async def models(self) -> Response:
        return json_reply({"object": "list", "data": list(map(self._describe, self._pool.models.values()))})

    async def speech_models(self) -> Response:
        """List the speech models, in the shape that Open WebUI reads."""
        models = [served for served in self._pool.models.values() if served.kind == "speech"]
        return json_reply({"models": list(map(self._describe, models))})

    async def model(self, name: str) -> Response:
        named = (served for served in self._pool.models.values() if served.is_called(name))
        return json_reply(self._describe(next(named, None) or self._pool.find(name, "speech")))

    def _describe(self, served: Served) -> dict[str, Any]:
        settings = served.model.traits.settings if served.kind == "speech" else ()
        return {
            "id": served.name,
            "object": "model",
            "created": self._started,
            "owned_by": "jaxaudio",
            "kind": served.kind,
            "loaded": bool(served.worker),
            "memory_bytes": served.needs,
            "sample_rate": served.model.sample_rate,
            "takes_instructions": "instruct" in settings,
            "takes_transcript": "voice_text" in settings,
            "can_clone": served.can_clone,
            "is_noise": served.model.is_noise,
        }


async def _in_our_shape(request: Request, error: Any) -> Response:
    """For the framework's own refusals: an unknown route, a wrong method, a broken form."""
    message = f"{request.method} {request.scope['path']!r:.100}: {error.detail}"
    code = "unknown_url" if error.status_code == 404 else "invalid_request"
    return json_reply(ApiError(message, error.status_code, code).body, error.status_code, error.headers)


async def _not_upgraded() -> Response:
    raise ApiError("This is a WebSocket. A proxy must pass the Upgrade and Connection headers on.", 400, "not_upgraded")


async def _converse(protocol: type[Session], speaker: Speaker, websocket: WebSocket) -> None:
    await protocol(speaker, websocket).serve()


def create_app(pool: ModelPool, settings: Settings) -> FastAPI:
    metrics, overview, voices = Metrics(pool), _Overview(pool), Voices(pool, settings)
    speaker = Speaker(pool, voices, metrics, settings)
    speech, songs = Speech(speaker), Songs(pool, metrics, settings)
    routes: dict[str, Callable[..., Any]] = {
        "POST /v1/audio/speech": speech.openai,
        f"GET {SOCKET_ROUTE}": _not_upgraded,
        f"GET {REALTIME_ROUTE}": _not_upgraded,
        "POST /tts": speech.pocket,
        "GET /v1/audio/models": overview.speech_models,
        "GET /v1/audio/voices": voices.listing,
        "POST /v1/audio/voices": voices.upload,
        "DELETE /v1/audio/voices/{voice_id}": voices.delete,
        "POST /v1/songs": songs.submit,
        "GET /v1/songs": songs.listing,
        "GET /v1/songs/{song_id}": songs.status,
        "POST /v1/songs/{song_id}/cancel": songs.cancel,
        "DELETE /v1/songs/{song_id}": songs.delete,
        "GET /v1/songs/{song_id}/request": songs.request,
        "GET /v1/songs/{song_id}/score": songs.score,
        "GET /v1/songs/{song_id}/audio": songs.audio,
        "GET /v1/models": overview.models,
        "GET /v1/models/{name:path}": overview.model,
        "GET /health": overview.health,
        "GET /metrics": metrics.report,
        "GET /": overview.page,
    }
    app = FastAPI(openapi_url=None)  # the generated documentation loads its scripts from another site
    for route, handler in routes.items():
        method, path = route.split()
        app.add_api_route(path, handler, methods=[method])
    app.add_api_websocket_route(SOCKET_ROUTE, partial(_converse, SpeechSocket, speaker))
    app.add_api_websocket_route(REALTIME_ROUTE, partial(_converse, Realtime, speaker))
    app.mount("/page", _PageFiles(directory=_PAGE))
    app.add_exception_handler(HTTPException, _in_our_shape)
    app.add_middleware(RequestMiddleware, settings=settings, metrics=metrics)
    return app
