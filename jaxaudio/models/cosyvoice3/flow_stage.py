"""The stage that packs requests into calls of the flow, and keeps the KV cache of streams."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.models.cosyvoice3.networks import EULER_STEPS
from jaxaudio.models.cosyvoice3.packing import BRANCHES, Part, Schedule, Shape, laid_out
from jaxaudio.models.cosyvoice3.solver import FlowItem, Solver
from jaxaudio.nn.ranges import Even
from jaxaudio.runtime.calls import Call, CallStage, Entry, Urgency
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask
from jaxaudio.runtime.stages import Pending

_PATIENCE = 6  # steps that a finished segment waits for others to share its call
_CALLS = {"cpu": 1, "gpu": 4}  # in one step
_CANDIDATES = 64  # how far down the queue a call looks for what fills it
_CALL_COST = 600  # what a call costs by itself, in packed frames
# In frames. A rung has room for the margins of short requests, and a batch needs no rung beyond its long ones.
_SHORT_REQUEST, LONG_REQUEST, _LONG_PIECE = 100, 1600, 200
_EVEN_REQUESTS = 4  # in a call whose rows are padded to one size
_KEYS_PER_QUERY = 5  # the room for cached frames, each of which is copied once
# The fused blocks stop at the tile that holds the last frame, so only the layers around them pay for padding.
_FUSED_TILE, _FUSED_PADDING_COST, _FUSED_RUNG_RATIO = 128, 0.1, 4


class Pages:
    """Which chunk each page of the cache holds. The least recently used gives way, and is solved again if needed."""

    def __init__(self, count: int) -> None:
        self._pages: OrderedDict[Hashable, int] = OrderedDict((page, page) for page in range(count))

    def __len__(self) -> int:
        return len(self._pages)

    def held(self, rows: Sequence[Sequence[Hashable]]) -> int:
        """How many chunks at the start of all these rows are in the cache."""
        return min(len(list(itertools.takewhile(self._pages.__contains__, names))) for names in rows)

    def reserve(self, rows: Sequence[Sequence[Hashable]]) -> list[list[int]]:
        """A page for each chunk of one call. A row's last chunks will give way first, since they need the others."""
        names = [name for row in rows for name in reversed(row)]
        for name in [*filter(self._pages.__contains__, names), *names]:
            if name not in self._pages:
                self._pages[name] = self._pages.popitem(last=False)[1]
            self._pages.move_to_end(name)
        return [[self._pages[name] for name in row] for row in rows]


class _Kind(NamedTuple):
    """Requests of one kind can share a call."""

    steps: int
    is_cached: bool
    even: Even


class _Need(NamedTuple):
    branches: int
    first: int  # the first frame to solve
    end: int

    @property
    def packed(self) -> int:
        return self.branches * (self.end - self.first)

    def size_in(self, shape: Shape) -> int:
        """Its share of the packed frames or of the keys, whichever is larger, counted in packed frames."""
        frames = max(self.end - self.first, -(-self.end * shape.packed // shape.keys))
        span = shape.span(frames, shape.packed)
        return self.branches * span if frames <= span else shape.packed + 1


def fullest(sizes: Sequence[int], room: int) -> list[int]:
    """The indices of the first size, and of those others that best fill the `room` with it. Earlier ones win a tie."""
    sums = [1 << sizes[0]]  # bit n of entry i: some of the sizes up to i add up to n
    for size in sizes[1:]:
        sums.append((sums[-1] | sums[-1] << size) & ((2 << room) - 1))
    total, chosen = sums[-1].bit_length() - 1, []
    for index in range(len(sizes) - 1, 0, -1):
        if not sums[index - 1] >> total & 1:
            total -= sizes[index]
            chosen.append(index)
    return [0, *reversed(chosen)]


def _fused_ladder(ladder: Ladder, chunk: int) -> Ladder:
    """Where padding is cheap, rungs that are close to a larger one are not worth compiling.

    The products take rows in eights. Two chunks of both branches are that, and whole pages too.
    """
    kept = [ladder.top]
    for rung in reversed(ladder.rungs):
        kept += [rung] * (_FUSED_RUNG_RATIO * rung <= kept[-1])
    return Ladder(rung + -rung % (2 * chunk) for rung in kept)


class FlowStage(CallStage[FlowItem, np.ndarray]):
    def __init__(self, solver: Solver, batch_size: int, usage: Usage, kept_frames: int) -> None:
        """The cache, which the first stream makes, holds both branches of `kept_frames`."""
        backend = solver.backend
        calls = backend.choose(_CALLS) * (_EVEN_REQUESTS if solver.needs_even_rows else 1)
        super().__init__("flow", "flow", batch_size, usage, _PATIENCE, calls, backend.is_accelerator)
        self._solver, self._chunk = solver, solver.chunk
        self._most_requests = solver.ladders["flow_rows"].top
        self._pages = Pages(BRANCHES * (kept_frames // self._chunk))
        self._cache: Any = None  # touched only by the thread that makes the calls

    def submit(self, item: FlowItem, urgency: Urgency = Urgency.NONE) -> Pending[np.ndarray]:
        self._queue.append(entry := Entry(item, self._kind(item), None, urgency, Pending()))
        return entry.pending

    def _kind(self, item: FlowItem) -> _Kind:
        fits = self._solver.branches(item) * item.frames <= len(self._pages) * self._chunk
        is_cached = item.stream is not None and item.chunked and item.steps <= EULER_STEPS and fits
        return _Kind(item.steps, is_cached, self._even(item.chunked, is_cached))

    def _even(self, chunked: bool, is_cached: bool) -> Even:
        if self._solver.needs_even_rows:
            return "masked" if chunked else "whole"
        # A request that has a call to itself gains nothing from packing.
        return "masked" if self._most_requests == 1 and not (is_cached or self._solver.backend.is_accelerator) else None

    def _page_names(self, item: FlowItem) -> list[list[Hashable]]:
        """For each chunk of each branch. Only a voice alone writes shared pages, so no stream can spoil them."""
        rows = self._solver.voice_pages(item)
        shared = 0 if len(item.tokens) and self._pages.held(rows) < len(rows[0]) else len(rows[0])
        own = range(shared, item.frames // self._chunk)
        return [[*row[:shared], *((item.stream, branch, chunk) for chunk in own)] for branch, row in enumerate(rows)]

    def _need(self, item: FlowItem, is_cached: bool) -> _Need:
        held = self._pages.held(self._page_names(item)) if is_cached else 0
        return _Need(
            self._solver.branches(item), min(held, item.first_wanted // self._chunk) * self._chunk, item.frames
        )

    def _shapes(self, kind: _Kind, batch_size: int, branches: int = BRANCHES) -> Iterator[tuple[Shape, bool]]:
        """Smallest first, each with whether a batch of this size may need it. Past the top, rungs go on doubling."""
        has_own_programs = kind.is_cached or (kind.even == "masked" and self._solver.needs_even_rows)
        ladder = self._solver.ladders["stream_frames" if has_own_programs else "frames"]
        ladder = _fused_ladder(ladder, self._chunk) if self._solver.is_fused else ladder
        longest = LONG_REQUEST if kind.even else batch_size * (_LONG_PIECE if kind.is_cached else LONG_REQUEST)
        top, together = ladder.up_to_fit(longest)[-1], min(_EVEN_REQUESTS, self._most_requests) if batch_size > 1 else 1
        for rung in itertools.chain(ladder, (ladder.top << power for power in itertools.count(1))):
            if not kind.even:
                packed, keys = self._room(BRANCHES * rung, 1, kind.is_cached)
                yield (
                    Shape(packed, keys, min(self._most_requests, -(-rung // _SHORT_REQUEST)), kind.is_cached),
                    rung <= top,
                )
            for rows in sorted({branches, BRANCHES, BRANCHES * together}) if kind.even else ():
                packed, keys = self._room(rung, rows, kind.is_cached)
                if keys:
                    yield Shape(packed, keys, rows, kind.is_cached, kind.even, rows), rung <= top

    def _room(self, frames: int, rows: int, is_cached: bool) -> tuple[int, int]:
        """The packed frames and the keys. With the cache, both are whole pages."""
        if not is_cached:
            return rows * frames, rows * frames
        pages = -(-frames // self._chunk)
        return rows * pages * self._chunk, rows * min(_KEYS_PER_QUERY * pages, len(self._pages) // rows) * self._chunk

    def _best_call(self, needs: Sequence[_Need], kind: _Kind) -> tuple[list[int], Shape]:
        """Of the calls that take the first of `needs`, the one that solves most for its cost."""
        options: list[tuple[float, list[int], Shape]] = []
        for shape, is_usual in self._shapes(kind, self._batch_size, needs[0].branches):
            if options and (not is_usual or len(options[-1][1]) == len(needs)):
                break
            if needs[0].size_in(shape) <= shape.packed:
                chosen = fullest([need.size_in(shape) for need in needs], shape.packed)[: shape.requests]
                solved = sum(needs[index].packed for index in chosen)
                padding = (shape.packed - solved) * (_FUSED_PADDING_COST if self._solver.is_fused else 1)
                options.append((solved / (solved + padding + _CALL_COST), chosen, shape))
        return max(options, key=lambda option: option[0])[1:]

    def _due(self, more_coming: bool) -> list[Entry]:
        """The first kind of entries that fills a call, or that has one which cannot wait."""
        by_key: dict[Hashable, list[Entry]] = {}
        for entry in sorted(self._queue, key=lambda entry: entry.urgency < Urgency.FIRST):
            by_key.setdefault(entry.key, []).append(entry)
        for alike in by_key.values():
            # With a quarter to spare, some of them will fill it well.
            is_full = sum(entry.item.frames for entry in alike) >= 1.25 * self._solver.ladders["frames"].top
            if is_full or len(alike) >= self._most_requests or not all(self._can_wait(e, more_coming) for e in alike):
                return alike[:_CANDIDATES]
        return []

    def _next_calls(self, more_coming: bool) -> list[Call]:
        self._queue = [entry for entry in self._queue if not entry.pending.is_dropped]
        for entry in self._queue:
            entry.waited += 1
        calls: list[Call] = []
        while len(calls) != self._calls_per_step and (alike := self._due(more_coming)):
            kind = alike[0].key
            if kind.is_cached and (voices := self._new_voices([entry.item for entry in alike])):
                while voices:
                    chosen, call = self._packed_call(voices, kind)
                    calls.append(Call([], call, lambda _: []))
                    voices = [voice for index, voice in enumerate(voices) if index not in chosen]
                return calls
            chosen, call = self._packed_call([entry.item for entry in alike], kind)
            group = [alike[index] for index in chosen]
            self._queue = [entry for entry in self._queue if entry not in group]
            calls.append(Call(group, call, partial(_mels, [entry.item for entry in group], *call.args[:2])))
        return calls

    def _new_voices(self, items: Sequence[FlowItem]) -> list[FlowItem]:
        """A voice is solved apart from its streams, so that the first of them gets the same bytes as a later one."""
        voices = {}
        for item in items:
            assert item.stream is not None
            if not item.stream.has_begun and self._pages.held(rows := self._solver.voice_pages(item)) < len(rows[0]):
                voices[rows[0][0]] = self._solver.voice_alone(item)
            item.stream.has_begun = True
        return list(voices.values())

    def _packed_call(self, items: Sequence[FlowItem], kind: _Kind) -> tuple[list[int], partial]:
        is_cached = kind.is_cached
        solver, needs = self._solver, [self._need(item, is_cached) for item in items]
        chosen, shape = self._best_call(needs, kind)
        rows: list[Any] = [
            self._page_names(items[i]) if is_cached else [[]] * solver.branches(items[i]) for i in chosen
        ]
        pages = iter(self._pages.reserve([names for own in rows for names in own]))
        parts = [
            solver.part(items[index], needs[index].first, [next(pages) for _ in own])
            for index, own in zip(chosen, rows, strict=True)
        ]
        solved = sum(needs[index].packed for index in chosen)
        computed = min(shape.packed, solved + -solved % _FUSED_TILE) if solver.is_fused else shape.packed
        self._usage.count("flow", solved // BRANCHES, computed // BRANCHES)
        return chosen, partial(self._call, parts, shape, solver.schedule(items[0].steps, items[0].modulations))

    def _call(self, parts: list[Part], shape: Shape, schedule: Schedule | None) -> Any:
        program = partial(self._solver.program, even=shape.even, rows=shape.rows)
        inputs = laid_out(parts, shape, self._chunk), schedule, self._solver.vectors(schedule)
        if not shape.is_cached:
            return program(None, *inputs)[1]
        cache, self._cache = self._cache or self._solver.blank_cache(pages=len(self._pages)), None
        self._cache, mel = program(cache, *inputs)
        return mel

    def _tasks(self, shape: Shape, steps: int) -> Iterator[CompileTask]:
        solver, cache = self._solver, None
        if shape.is_cached:
            yield solver.blank_cache.task(pages=len(self._pages))
            cache = solver.cache_shapes(len(self._pages))
        layout, schedule = laid_out([], shape, self._chunk), solver.schedule(steps, None)
        yield solver.program.task(
            cache, layout, schedule, solver.vector_shapes(schedule), even=shape.even, rows=shape.rows
        )
        if solver.is_fused:
            yield solver.fold.task(schedule and schedule.modulations)

    def tasks_for(self, items: Sequence[FlowItem]) -> Iterator[CompileTask]:
        """For the first call of each kind, if these arrive together."""
        for kind, alike in itertools.groupby(items, self._kind):
            needs = [
                _Need(self._solver.branches(item), self._solver.voice_alone(item).frames * kind.is_cached, item.frames)
                for item in itertools.islice(alike, _CANDIDATES)
            ]
            voice = [_Need(needs[0].branches, 0, needs[0].first)]
            for call in [voice, needs] if needs[0].first else [needs]:
                yield from self._tasks(self._best_call(call, kind)[1], kind.steps)

    def _usual_tasks(self, batch_size: int, is_cached: bool, chunked: bool) -> Iterator[CompileTask]:
        shapes = self._shapes(_Kind(EULER_STEPS, is_cached, self._even(chunked, is_cached)), batch_size)
        for shape, _ in itertools.takewhile(lambda pair: pair[1], shapes):
            yield from self._tasks(shape, EULER_STEPS)

    def tasks_within(self, rows: int, longest: int) -> Iterator[CompileTask]:
        return self._usual_tasks(min(rows, self._batch_size), False, False)

    def compile_tasks(self) -> Iterator[CompileTask]:
        for is_cached, chunked in [(False, False), (False, True), (True, True)][: 3 if self._pages else 2]:
            yield from self._usual_tasks(self._batch_size, is_cached, chunked)


def _mels(items: Sequence[FlowItem], parts: Sequence[Part], shape: Shape, packed: np.ndarray) -> list[np.ndarray]:
    mels, start = [], 0
    for item, part in zip(items, parts, strict=True):
        mels.append(packed[start + item.first_wanted - part.first : start + part.end - part.first])
        start += len(part.pages) * shape.span(part.end - part.first, shape.packed)
    return mels
