"""Intermediate values of a loaded model, or of plain networks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from flax import nnx

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.models.base import Model
from jaxaudio.nn.override import described, matching, split_at_commas
from jaxaudio.nn.target import INSIDE_A_BLOCK, ProbeSink, target, tracing_for
from jaxaudio.study.unpadded import Recorder

Captured = dict[str, list[np.ndarray]]
Receiver = Callable[[str, np.ndarray], None]

_sinks: WeakKeyDictionary[Model, dict[frozenset[str], ProbeSink]] = WeakKeyDictionary()
_plain_sink = functools.cache(ProbeSink)
# As part of `jit`'s cache key, it keeps the user's functions with probes apart from those without.
_jit_context = functools.cache(jax.make_user_context)
_ALREADY = "{} being captured already. Use one capture at a time, with a wider pattern."


def _layer_names(model: Model | nnx.Module) -> list[str]:
    networks = model.loader.abstract if isinstance(model, Model) else model
    modules = (module for _, module in nnx.iter_modules(networks) if hasattr(module, "layer_names"))
    return [name for module in modules for name in module.layer_names()]


def _outermost(names: list[str]) -> list[str]:
    return [name for name in names if name.rpartition(".")[0] not in names]


def _chosen(model: Model | nnx.Module, patterns: str) -> frozenset[str]:
    names, chosen = _layer_names(model), set()
    for pattern in split_at_commas([patterns]) or [""]:
        if not (found := matching(pattern, names)):
            raise JaxAudioError(
                f"{pattern!r:.60} matches no layer. There are: {described(_outermost(names)) or 'none here'}. A "
                f"transformer's blocks also have {', '.join(INSIDE_A_BLOCK)}, as in lm.0.attention."
            )
        # To show the inside of a block, a loaded model must leave its fused kernels, so that has to be asked for.
        chosen.update(_outermost(found) if isinstance(model, Model) else found)
    return frozenset(chosen)


@contextmanager
def _receiving(sink: ProbeSink, receiver: Receiver | None) -> Iterator[None]:
    sink.receiver = receiver
    try:
        yield
    finally:
        jax.effects_barrier()
        sink.receiver = None


@contextmanager
def probed(model: Model, names: frozenset[str], receiver: Receiver | None) -> Iterator[None]:
    """The programs offer `names` and every layer's output, so that most patterns share one set of programs."""
    if model.programs.probe_sink is not None:
        raise JaxAudioError(_ALREADY.format("This model is"))
    names = names.union(_outermost(_layer_names(model)))
    model.programs.probe_sink = sink = _sinks.setdefault(model, {}).setdefault(names, ProbeSink(names))
    try:
        with _receiving(sink, receiver):
            yield
    finally:
        model.programs.probe_sink = None


@contextmanager
def _probed_plainly(names: frozenset[str], receiver: Receiver) -> Iterator[None]:
    if target().probe_sink or (sink := _plain_sink(names)).receiver:
        raise JaxAudioError(_ALREADY.format("Plain networks are"))
    with tracing_for(replace(target(), probe_sink=sink)), _jit_context()(sink), _receiving(sink, receiver):
        yield


@contextmanager
def capture(
    model: Model | nnx.Module,
    pattern: str = "*",
    reduce: Callable[[np.ndarray], np.ndarray] = np.asarray,
    *,
    per_request: bool = False,
) -> Iterator[Any]:
    """Collect the values whose names match `pattern`, such as "lm.*" or "lm.3.q,lm.3.k", while the block runs.

    `model` is a loaded model, or any part of what `load_networks` gives. The result is a dictionary with a float32
    array for each call of a layer, padding included. `reduce` picks what to keep of each array.

    With `per_request`, for a loaded model, the result is a list that is filled when the block ends. It has one such
    dictionary for each request, without padding, and with the calls that continue a sequence joined.

    The first capture compiles the programs again. Outside a capture they run as before.
    """
    if not isinstance(model, Model | nnx.Module) or not isinstance(pattern, str):
        given = f"{type(model).__name__} and {type(pattern).__name__}"
        raise JaxAudioError(f"capture takes what `load` or `load_networks` gives, and a pattern as text, not {given}.")
    if per_request and not isinstance(model, Model):
        raise JaxAudioError("per_request needs a loaded model. Plain networks add no padding of their own.")
    names, captured = _chosen(model, pattern), Captured()
    recorder = Recorder(model, reduce) if per_request and isinstance(model, Model) else None

    def keep(name: str, value: np.ndarray) -> None:
        if name in names:
            value = np.asarray(value).astype(np.float32)
            recorder.receive(name, value) if recorder else captured.setdefault(name, []).append(reduce(value))

    listening = probed(model, names, keep) if isinstance(model, Model) else _probed_plainly(names, keep)
    with listening, recorder.recording() if recorder else nullcontext(captured) as result:
        yield result
    if not any(result):
        warn(f"No layer that matches {pattern!r:.60} ran{' for a request' * per_request} during the capture.")
