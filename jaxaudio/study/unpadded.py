"""A capture's values sorted by request, without padding.

The model gets an engine whose stages note whose work each call holds, so the usual engine pays nothing for this.
"""

import copy
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaudio.models.base import Model
from jaxaudio.models.checks import ProbedCall
from jaxaudio.models.registry import checks_of
from jaxaudio.runtime.calls import CallStage
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.program import Program, Variant
from jaxaudio.runtime.stages import SerialStage
from jaxaudio.study.common import observed

Pieces = dict[str, dict[Hashable, list[np.ndarray]]]  # a segment's values: by layer, the pieces of each array


class _Share(NamedTuple):
    """One segment's part in a call."""

    pieces: Pieces
    item: Any = None  # as in `ProbedCall.items`
    track: Hashable = None  # calls on the same track continue one sequence


class Recorder:
    def __init__(self, model: Model, reduce: Callable[[np.ndarray], np.ndarray]) -> None:
        self._model, self._reduce, self._real_parts = model, reduce, checks_of(model).STUDY.real_parts
        self._jobs: dict[Any, list[Pieces]] = {}
        self._owners: dict[Any, Pieces] = {}  # of each open sequence and pending item
        self._probed: dict[str, list[np.ndarray]] = {}  # in the present call
        self._thread, self._one_call = threading.local(), threading.Lock()

    def receive(self, name: str, value: np.ndarray) -> None:
        self._probed.setdefault(name, []).append(value)

    @contextmanager
    def recording(self) -> Iterator[list[dict[str, list[np.ndarray]]]]:
        model, usual, requests = self._model, self._model.recipe, list[dict[str, list[np.ndarray]]]()
        engine, model.recipe = vars(model).pop("engine", None), copy.copy(usual)
        model.recipe.stages = lambda *settings: self._watched(usual.stages(*settings))
        model.recipe.run = lambda stages, job, segment: self._run(job, usual.run(stages, job, segment))
        try:
            with observed(model, self._observe):
                yield requests
        finally:
            model.engine.end_threads()
            model.recipe = usual
            model.engine = engine or model.new_engine()
        requests += map(self._joined, self._jobs.values())

    def _joined(self, segments: list[Pieces]) -> dict[str, list[np.ndarray]]:
        values: dict[str, list[np.ndarray]] = {}
        for name, tracks in (entry for pieces in segments for entry in pieces.items()):
            values.setdefault(name, []).extend(self._reduce(np.concatenate(each, axis=1)) for each in tracks.values())
        return values

    def _run_as(self, shares: list[_Share], work: Callable[..., Any], *arguments: Any) -> Any:
        earlier, self._thread.shares = getattr(self._thread, "shares", []), shares
        try:
            return work(*arguments)
        finally:
            self._thread.shares = earlier

    def _steps_for(self, owners: list[Pieces], steps: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
        try:
            while True:
                yield self._run_as(list(map(_Share, owners)), next, steps)
        except StopIteration as stop:
            return stop.value
        finally:
            steps.close()

    def _run(self, job: Any, steps: Generator[Any, None, None]) -> Generator[Any, None, None]:
        self._jobs.setdefault(job, []).append(pieces := Pieces())
        return self._steps_for([pieces], steps)

    def _note_owner(self, work: Any) -> Any:
        """Note that it belongs to the segment whose recipe is running."""
        self._owners[work] = self._thread.shares[0].pieces
        return work

    def _watched(self, stages: Any) -> Any:
        for stage in stages:
            if isinstance(stage, DecodeStage):
                self._watch_decoding(stage)
            elif isinstance(stage, CallStage):
                self._watch_calls(stage)
            elif isinstance(stage, SerialStage):
                stage.submit = partial(self._submit_work, stage.submit)  # type: ignore[method-assign]
            else:
                self._watch_solving(stage)
        return stages

    def _submit_work(self, submit: Callable[..., Any], work: Any, *rest: Any) -> Any:
        return submit(self._steps_for([self._thread.shares[0].pieces], work), *rest)

    def _watch_solving(self, stage: Any) -> None:
        submit, solve = stage.submit, stage.solve
        stage.submit = lambda item: submit(self._note_owner(item))
        stage.solve = lambda group: self._steps_for(list(map(self._owners.pop, group)), solve(group))

    def _watch_calls(self, stage: Any) -> None:
        def noted(call: Any) -> Any:
            shares = [_Share(self._owners.pop(entry.pending), entry.item) for entry in call.group]
            return call._replace(start=partial(self._run_as, shares, call.start))

        submit, next_calls = stage.submit, stage._next_calls
        stage.submit = lambda *item, **settings: self._note_owner(submit(*item, **settings))
        stage._next_calls = lambda more_coming: list(map(noted, next_calls(more_coming)))

    def _watch_decoding(self, stage: Any) -> None:
        """A guided sequence has two rows, and each is a track."""
        decoder, open_sequence, by_prompt = stage.decoder, stage.open, dict[int, _Share]()

        def opened(sequence: Any) -> Any:
            for branch, prompt in enumerate(self._note_owner(sequence).prompts):
                by_prompt[id(prompt)] = _Share(self._owners[sequence], prompt, (sequence, branch))
            return open_sequence(sequence)

        def prefill(prompts: list[Any], *sizes: int) -> Any:
            return self._run_as([by_prompt[id(prompt)] for prompt in prompts], decoder.prefill, prompts, *sizes)

        def decode(state: Any, sequences: list[Any], rows: int) -> Any:
            pairs = (pair for each in sequences for pair in zip(each.prompts, each.slots, strict=True))
            shares = [by_prompt[id(prompt)]._replace(item=slot) for prompt, slot in pairs]
            return self._run_as(shares, decoder.decode, state, sequences, rows)

        stage.open, stage.decoder = opened, copy.copy(decoder)
        stage.decoder.prefill, stage.decoder.decode = prefill, decode

    def _observe(self, program: Program, variant: Variant, call: Any) -> Any:
        # A state is donated, so its counters are copied first.
        arguments = jax.tree.map(lambda leaf: np.array(leaf) if leaf.ndim < 2 else leaf, call.args[1:])
        with self._one_call:
            results = jax.block_until_ready(call())
            jax.effects_barrier()
            probed, self._probed = self._probed, {}
        shares, parts = getattr(self._thread, "shares", []), self._real_parts.get(program.name)
        if not (shares and parts):  # work on a voice, which requests share
            return results
        items = [share.item for share in shares]
        for name, values in probed.items():
            for value in values if parts.are_apart else [np.concatenate(values, axis=1)]:
                seen = ProbedCall(self._model, items, arguments, results, name, value.shape[1])
                for share, spans in zip(shares, parts.spans(seen), strict=False):
                    real = np.stack([value[row, start:end] for row, start, end in spans])
                    track = object() if parts.are_apart else share.track
                    share.pieces.setdefault(name, {}).setdefault(track, []).append(real)
        return results
