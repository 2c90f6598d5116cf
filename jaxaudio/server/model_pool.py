"""Which models are in memory, and how many requests each may hold. It lives on the event loop."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from itertools import count
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import warn_if_noise
from jaxaudio.models.registry import open_model, resolve
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.yue2.model import FULL_SONG
from jaxaudio.nn.override import matching, require_matching, rules_of
from jaxaudio.runtime.devices import find_device
from jaxaudio.runtime.job import Job
from jaxaudio.runtime.memory import free_memory, in_units, parse_size
from jaxaudio.server.errors import ApiError, without_paths
from jaxaudio.server.warm_up import collect_garbage, get_ready
from jaxaudio.server.worker import Worker

log = logging.getLogger(__name__)
# OpenAI's speech and Realtime models, with any version or date.
_OPENAI_MODEL = re.compile(r"(?:tts-1|gpt-4o-mini-tts|gpt-(?:4o-(?:mini-)?)?realtime)(?:-[\w.-]+)?")


def _share_for_songs(model: Any) -> int:
    """A song model plans for short songs, and takes longer ones as far as its budget goes. This is that budget."""
    return int(min(model.budget, max(model.memory_plan().peak, model.plan_for_size(FULL_SONG).peak)))


def _public_name(source: str) -> str:
    """A path that leads out of the working folder is shown to clients by its last name only."""
    is_outside = os.path.isabs(source) or os.path.normpath(source).startswith(os.pardir)
    return os.path.basename(os.path.abspath(source)) if is_outside else source


class Served:
    """One model of the server. While it is unloaded, `model` has no weights but can still check requests."""

    def __init__(self, source: str, options: Mapping[str, Any], has_company: bool = False) -> None:
        self.source = source  # as --model gave it; stored voices and songs name their model by this
        self.name = _public_name(source)  # as clients see it
        self._open = partial(open_model, source, **options)
        self.model: Any = self._open()
        self.kind = "speech" if isinstance(self.model, SpeechModel) else "song"
        remedy = "Use a smaller --batch-size or narrower --weights, or raise --memory."
        self.model.memory_plan().require(self.model.budget, source, remedy)
        self.needs = int(self.model.memory_plan().peak)  # bytes
        if self.kind == "song" and has_company:
            self.needs = _share_for_songs(self.model)
            self._open = partial(self._open, memory=self.needs)
            self.model = self._open()
        self.worker: Worker | None = None
        self.can_clone: bool | None = None  # known once it has been loaded
        self.loading: asyncio.Task[None] | None = None
        self.requests = 0  # admitted and not yet ended
        self.last_used = 0.0

    def is_called(self, name: object) -> bool:
        return name in (self.name, self.source)

    @property
    def warnings(self) -> list[str]:
        """The warnings that all of its audio comes with."""
        return [f"{self.name} has random weights, so its audio is noise."] * self.model.is_noise

    def load(self) -> None:
        started = time.perf_counter()
        log.info("Loading %s, which needs %s.", self.name, in_units(self.needs))
        model = self._open().load()  # a new one, so that a failure leaves no weights behind
        warn_if_noise(model)
        self.can_clone = isinstance(model, SpeechModel) and model.can_clone()
        self.model, self.worker = model, get_ready(model)
        log.info("Loaded %s in %.1f s.", self.name, time.perf_counter() - started)

    def begin_unloading(self) -> Callable[[], None]:
        """It counts as unloaded at once. Returns the slow part, to be run on a thread."""
        worker, self.worker = self.worker, None

        def finish() -> None:
            assert worker
            log.info("Unloading %s.", self.name)
            worker.stop()
            self.model.release()
            self.model = self._open()

        return finish

    @contextmanager
    def running(self, job: Job) -> Iterator[asyncio.Event]:
        """Run `job` until the block ends. The event is set whenever the job has news."""
        news = asyncio.Event()
        if job.done:  # it needed no model
            news.set()
            yield news
            return
        assert self.worker, "a model with admitted requests stays loaded"
        self.worker.submit(job, partial(asyncio.get_running_loop().call_soon_threadsafe, news.set))
        try:
            yield news
        finally:
            self.worker.cancel(job)


async def result_of(job: Job, news: asyncio.Event) -> Any:
    while not job.done:
        await news.wait()
        news.clear()
    if job.error:
        raise job.error
    return job.result


def _overrides(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Each rule goes to the models that have a layer to match it."""
    if not (rules := rules_of(options.get("override"))):
        return {name: {} for name in names}
    layers = {name: open_model(name, device=options.get("device")).loader.layers() for name in names}
    for pattern, _ in rules:
        require_matching(pattern, {layer: None for own in layers.values() for layer in own}, " or ".join(layers))
    return {
        name: {layer: kind for pattern, kind in rules for layer in matching(pattern, own)}
        for name, own in layers.items()
    }


def open_served(names: Sequence[str], options: Mapping[str, Any]) -> tuple[list[Served], int]:
    """The models, without weights, and the budget they share. An option goes to each model that has it."""
    memory = options.get("memory")
    budget = free_memory(find_device(options.get("device"))) if memory is None else parse_size(memory)
    known = {name: {field.name for field in fields(resolve(name)[0].traits.options_type)} for name in names}
    if unknown := options.keys() - set().union(*known.values()):
        raise JaxAudioError(f"None of these models has the option {', '.join(sorted(unknown))}.")
    shared, overrides = {**options, "memory": budget}, _overrides(names, options)
    return [
        Served(
            name,
            {key: shared[key] for key in shared.keys() & own} | {"override": overrides[name] or None},
            has_company=len(known) > 1,
        )
        for name, own in known.items()
    ], budget


class ModelPool:
    def __init__(self, models: Sequence[Served], budget: int, queue: int) -> None:
        self.models = {served.source: served for served in models}
        taken = set(self.models)
        for served in models:
            if served.name != served.source:  # two folders may have the same last name
                names = (f"{served.name}-{number}" if number > 1 else served.name for number in count(1))
                served.name = next(name for name in names if name not in taken)
                taken.add(served.name)
        self.budget, self._queue = budget, queue
        self.state = "starting"  # then "healthy", and at last "stopping"
        self._swapping = asyncio.Lock()

    def public(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a stored record as clients see it, without the path of its model."""
        served = self.models.get(record["model"])
        warnings = {"warnings": list(map(without_paths, record["warnings"]))} if "warnings" in record else {}
        return record | {"model": served.name if served else _public_name(record["model"]), **warnings}

    def find(self, name: object, kind: str) -> Served:
        """A client's name is only ever looked up among the models being served."""
        offered = [served for served in self.models.values() if served.kind == kind]
        means_default = name is None or (kind == "speech" and isinstance(name, str) and _OPENAI_MODEL.fullmatch(name))
        named = [served for served in offered if served.is_called(name)]
        if found := named or (offered if means_default else []):
            return found[0]
        missing = f"no {kind} model" if means_default else f"no {kind} model called {name!r:.100}"
        there = f"It has {', '.join(served.name for served in offered)}." if offered else "Start it with one."
        raise ApiError(f"This server has {missing}. {there}", 404, "model_not_found", "model")

    @contextmanager
    def admitted(self, served: Served) -> Iterator[None]:
        """Hold one of the model's places, which also keeps it from being unloaded."""
        if self.state == "stopping":
            raise ApiError("The server is stopping.", 503, "stopping")
        places = served.model.batch_size + self._queue
        if served.requests >= places:
            raise ApiError(f"{served.name} has {places} requests already. Try again shortly.", 429, "queue_full")
        if not served.worker and not self._swapping.locked():
            self._to_unload(served)
        served.requests += 1
        try:
            yield
        finally:
            served.requests -= 1
            served.last_used = time.monotonic()

    async def load(self, served: Served) -> None:
        """Wait until the model is in memory. Loading goes on if the request that began it leaves."""
        if not served.worker:
            served.loading = served.loading or asyncio.create_task(self._swap_in(served))
            await asyncio.shield(served.loading)

    async def start(self) -> None:
        """Load, in order, the models that fit together. The others load when they are asked for."""
        async with self._swapping:
            for served in self.models.values():
                if served.needs <= self._room():
                    await asyncio.to_thread(served.load)
                else:
                    log.info("%s does not fit beside the others, so it will load when it is asked for.", served.name)
        self.state = "healthy"

    async def stop(self) -> None:
        """Admit nothing more, and wait for what has been admitted."""
        self.state = "stopping"
        while any(served.requests or served.loading for served in self.models.values()):
            await asyncio.sleep(0.05)
        for served in self.models.values():
            if served.worker:
                await asyncio.to_thread(served.worker.stop)
                served.model.release()

    def _room(self) -> int:
        return self.budget - sum(served.needs for served in self.models.values() if served.worker)

    def _to_unload(self, wanted: Served) -> list[Served]:
        """The idle models, longest idle first, that must go for `wanted` to fit."""
        loaded = sorted((each for each in self.models.values() if each.worker), key=lambda each: each.last_used)
        room, chosen = self._room(), []
        for served in loaded:
            if room < wanted.needs and not served.requests:
                chosen.append(served)
                room += served.needs
        if room < wanted.needs:
            busy = ", ".join(f"{served.name} ({in_units(served.needs)})" for served in loaded if served.requests)
            message = (
                f"{wanted.name} needs {in_units(wanted.needs)} of memory, but only {in_units(room)} of "
                f"{in_units(self.budget)} can be freed. In use: {busy}. Try again when that work has ended."
            )
            raise ApiError(message, 503, "insufficient_memory", "model")
        return chosen

    async def _swap_in(self, served: Served) -> None:
        try:
            async with self._swapping:
                if not served.worker:  # `start` may have loaded it meanwhile
                    await self._make_room(served)
                    await asyncio.to_thread(served.load)
        except ApiError:
            raise
        except JaxAudioError as error:
            log.error("Cannot load %s. %s", served.name, error)
            raise ApiError(without_paths(error), 503, "model_unavailable", "model") from error
        finally:
            served.loading = None

    async def _make_room(self, wanted: Served) -> None:
        # All are marked before any wait, so that a new request finds them unloaded.
        steps = [served.begin_unloading() for served in self._to_unload(wanted)]
        if steps:
            while steps:
                await asyncio.to_thread(steps.pop())
            await asyncio.to_thread(collect_garbage)  # programs and weights refer to each other
