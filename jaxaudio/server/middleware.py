"""What every request passes first: who may ask, how much they may send, the shape of errors, and the log."""

import logging
import re
import secrets
import time
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxaudio.server.errors import ApiError, as_api_error, request_id
from jaxaudio.server.http import json_reply, too_large
from jaxaudio.server.metrics import Metrics
from jaxaudio.server.settings import MAX_JSON_BYTES, REALTIME_ROUTE, SOCKET_ROUTE, Settings, is_loopback

log = logging.getLogger(__name__)
_UPLOAD_ROUTES, _CLONING_ROUTE = ("/tts", "/v1/audio/voices"), "/v1/audio/speech"
_DOCKER_HOST = "host.docker.internal"  # how a container reaches its host's loopback
_POLICY = "default-src 'self'; media-src blob:; img-src data:; base-uri 'none'; frame-ancestors 'none'"
_SAFETY_HEADERS = [(b"content-security-policy", _POLICY.encode()), (b"x-content-type-options", b"nosniff")]
_OPENINGS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_CALLERS_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_KEY_PREFIX = "openai-insecure-api-key."  # of a subprotocol, since a browser's WebSocket cannot set a header
_LEFT = 499  # nginx's status for a client that went before its answer


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return host


class RequestMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, status, arrived = Headers(scope=scope), None, time.perf_counter()
        given = headers.get("x-request-id", "")  # a proxy's, so that both logs name the request alike
        request_id.set(name := given if _CALLERS_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")

        async def send_and_count(message: Message) -> None:
            nonlocal status
            if message["type"] in _OPENINGS:
                status = message.get("status", 101)
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS, (b"x-request-id", name.encode())]
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), status).inc()
            await send(message)

        try:
            self._check_caller(scope["path"], headers, scope.get("subprotocols", []))
            if scope["type"] == "http":
                receive = self._limited(scope["path"], headers, receive)
            elif scope["path"] not in (SOCKET_ROUTE, REALTIME_ROUTE):
                raise ApiError(f"The WebSockets are at {SOCKET_ROUTE} and {REALTIME_ROUTE}.", 404, "unknown_url")
            await self._app(scope, receive, send_and_count)
        except ClientDisconnect:
            pass
        except Exception as error:
            api_error = as_api_error(error)
            # Left unfinished, a response closes its connection, so the client cannot take it for complete.
            if not status:
                await json_reply(api_error.body, api_error.status, api_error.headers)(scope, receive, send_and_count)
        finally:
            path, seconds = quote(scope["path"][:200], errors="replace"), time.perf_counter() - arrived
            log.info("%s %s %s %d %.3f s", name, scope.get("method", "WS"), path, status or _LEFT, seconds)

    def _check_caller(self, path: str, headers: Headers, subprotocols: list[str]) -> None:
        if path in ("/", "/health") or path.startswith("/page/"):
            return
        if key := self._settings.api_key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (unquote(name.removeprefix(_KEY_PREFIX)) for name in subprotocols if name.startswith(_KEY_PREFIX))
            given = bearer.strip() if scheme.lower() == "bearer" else next(offered, "")
            if not secrets.compare_digest(given.encode(), key.encode()):
                raise ApiError("Send this server's API key as `Authorization: Bearer KEY`.", 401, "invalid_api_key")
            return
        # Without a key, any site that the user visits could post forms here, or point its own name at loopback.
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        is_local = is_loopback(_host_name(host)) or _host_name(host) in (_DOCKER_HOST, "0.0.0.0")
        if is_loopback(self._settings.host) and not is_local:
            raise ApiError("Call this server as localhost, or start it with --api-key.", 403, "host_not_allowed")
        if origin is not None and origin.partition("://")[2] != host:
            raise ApiError("Other sites may call this server only if it has an --api-key.", 403, "origin_not_allowed")

    def _limited(self, path: str, headers: Headers, receive: Receive) -> Receive:
        """Refuses by the declared length at once, and by the bytes received where none is declared."""
        is_upload = path in _UPLOAD_ROUTES and headers.get("content-type", "").lower().startswith("multipart/")
        most = limit = self._settings.max_upload_mib << 20 if is_upload else MAX_JSON_BYTES
        if path == _CLONING_ROUTE:  # the route itself holds all but the recording to the lower limit
            most, limit = self._settings.max_cloning_bytes, self._settings.max_upload_mib << 20
        received = 0

        def check(size: int) -> None:
            if size > most:
                raise too_large(limit)

        async def receive_and_count() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(int(headers.get("content-length", 0)))
        return receive_and_count
