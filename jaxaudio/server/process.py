"""The server's life: listen, warm up, serve, and finish what is running before it stops."""

import asyncio
import logging
import signal
import socket
import time
from contextlib import ExitStack
from types import FrameType

import uvicorn

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import locked
from jaxaudio.server.app import create_app
from jaxaudio.server.model_pool import ModelPool
from jaxaudio.server.settings import STALLED_READER_SECONDS_WHILE_STOPPING, Settings, is_loopback

log = logging.getLogger(__name__)
_LAST_DOWNLOADS_SECONDS = 30


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise JaxAudioError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a stream's small pieces leave at once
    return listener


class Server(uvicorn.Server):
    """It listens from the start, so that /health can answer while the models warm up and while work drains."""

    def __init__(self, pool: ModelPool, settings: Settings) -> None:
        busy = f"Another server is using {settings.data}. Stop it, or give this one its own folder with --data."
        with ExitStack() as held:
            held.enter_context(locked(settings.data / ".lock", busy))
            app = create_app(pool, settings)
            self._listener = _listen(settings.host, settings.port)
            self._lock = held.pop_all()
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=_LAST_DOWNLOADS_SECONDS,
            ws="websockets-sansio",
            ws_max_size=settings.max_cloning_bytes,
            ws_ping_interval=None,  # a player that reads in real time would find the ping minutes late
            ws_per_message_deflate=False,  # audio hardly shrinks
        )
        super().__init__(config)
        self.pool = pool
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        self._stop_asked = False
        if not is_loopback(settings.host) and not settings.api_key:
            warn(f"Anyone who can reach {self.url} can use this server. Set --api-key to prevent that.")

    def stop(self) -> None:
        """Safe on any thread."""
        self._stop_asked = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._stop_asked or self.pool.state == "starting":  # a download or a compilation cannot be interrupted
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        self.stop()

    def run_until_stopped(self) -> None:
        with self._lock:
            asyncio.run(self._serve_until_stopped())

    async def _serve_until_stopped(self) -> None:
        serving = asyncio.create_task(self.serve([self._listener]))
        log.info("Listening on %s", self.url)
        try:
            await self.pool.start()
            log.info("Ready on %s", self.url)
            while not self._stop_asked and not serving.done():
                await asyncio.sleep(0.05)
            log.info("Finishing what is running. Interrupt again to quit at once.")
        finally:
            dropping = asyncio.create_task(self._drop_stalled_readers())
            await self.pool.stop()
            self.should_exit = True
            await serving
            dropping.cancel()

    async def _drop_stalled_readers(self) -> None:
        """Ending the response is not enough: a closed connection still waits to send what it has buffered."""
        since: dict[tuple[asyncio.Transport, int], float] = {}  # when it was first seen with that much unsent
        while True:
            now, transports = time.monotonic(), [each.transport for each in self.server_state.connections]
            waiting = [(transport, size) for transport in transports if (size := transport.get_write_buffer_size())]
            since = {state: since.get(state, now) for state in waiting}
            for (transport, _), first_seen in since.items():
                if now - first_seen >= STALLED_READER_SECONDS_WHILE_STOPPING:
                    transport.abort()
            await asyncio.sleep(0.05)
