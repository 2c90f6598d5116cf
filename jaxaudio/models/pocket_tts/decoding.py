"""The language model's programs: open a row from a voice, read its text, and sample frames until it ends."""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.pocket_tts.networks import LanguageModel, StoredHead
from jaxaudio.models.pocket_tts.noise import Noise
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.chain.product import MOST_ROWS
from jaxaudio.nn.stored_linear import with_narrow_biases
from jaxaudio.nn.target import target
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.ladder import Ladder, padded, stacked
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import RowMover
from jaxaudio.runtime.shared_lock import device_put

_ACCELERATOR_STEPS = 16  # per call
_FIRST_EOS_FRAME = 6  # the logit is unreliable before speech has begun


class Rules(NamedTuple):
    """A row's settings: numbers on the host, arrays [rows] on the device."""

    max_frames: Any
    frames_after_eos: Any
    eos_threshold: Any
    steps: Any


_RULE_TYPES = Rules(np.int32, np.int32, np.float32, np.int32)
_SETTINGS = np.dtype([("voice", np.int32), ("length", np.int32), *zip(Rules._fields, _RULE_TYPES, strict=True)])


class RowState(NamedTuple):
    cache: Cache
    length: jax.Array  # positions filled
    latent: jax.Array  # the next input
    hidden: jax.Array  # of the last step
    frame: jax.Array  # frames made
    eos_frame: jax.Array  # −1 until the logit crosses the threshold
    rules: Rules  # `max_frames` comes down at that crossing
    voice: jax.Array  # [rows, 2]: a number that only rows of the same voice share, and the voice's length


class Frames(NamedTuple):
    latents: Any  # [rows, steps, latent], normalised
    eos_logits: Any  # [rows, steps]
    eos_frame: Any  # [rows]
    max_frames: Any


class Utterance(Sequence):
    """One chunk of text being spoken."""

    def __init__(self, voice: PocketVoice, tokens: list[int], rules: Rules, noise: Noise | bytes) -> None:
        """`noise` is a function, or all its draws. Draws and latents are kept as bytes of float32, since a large batch
        handles each row's at every call, and NumPy takes several times as long for so little."""
        super().__init__(voice.length + len(tokens), rules.max_frames)
        self.voice, self.tokens, self.rules = voice, np.array(tokens, np.int32), rules
        self._noise = noise
        self._draws = b"" if callable(noise) else noise
        self._drawn: int = 0 if callable(noise) else rules.max_frames
        self._made, self._logits, self._width = bytearray(), bytearray(), 0
        self.frames = 0
        self.eos_frame = -1

    def begin(self) -> None:
        self._draw(_ACCELERATOR_STEPS)

    def _draw(self, frames: int) -> None:
        """Only a little ahead of the device, which would otherwise wait for a whole batch's draws at the start."""
        if callable(self._noise) and self._drawn < min(frames, self.rules.max_frames):
            self._drawn = min(max(frames, 2 * self._drawn), self.rules.max_frames)
            self._draws = np.asarray(self._noise(self._drawn), np.float32).tobytes()

    def upcoming_draws(self, count: int, frame_bytes: int) -> bytes:
        start = self.rules.max_frames - self.steps_left
        self._draw(start + count)
        return self._draws[start * frame_bytes : (start + count) * frame_bytes].ljust(count * frame_bytes, b"\0")

    def receive(self, outputs: Frames) -> bool:
        steps, self._width = outputs.latents.shape
        self._made += outputs.latents.tobytes()
        self._logits += outputs.eos_logits.tobytes()
        self.is_urgent, self.eos_frame, limit = False, int(outputs.eos_frame), int(outputs.max_frames)
        self.frames = min(limit, self.frames + steps)
        return self.frames == limit

    def latents_from(self, start: int, end: int) -> np.ndarray:
        made = self._made[4 * self._width * start : 4 * self._width * end]
        return np.frombuffer(made, np.float32).reshape(end - start, self._width)

    @property
    def latents(self) -> np.ndarray:
        return self.latents_from(0, self.frames)

    @property
    def eos_logits(self) -> np.ndarray:
        return np.frombuffer(self._logits[: 4 * self.frames], np.float32)

    @property
    def draws(self) -> np.ndarray:
        return np.frombuffer(self._draws, np.float32).reshape(-1, self._width)[: self.frames]


def _open(language: LanguageModel, voices: list[jax.Array], settings: jax.Array, capacity: int) -> RowState:
    """`voices` are each [layers, 2, ...] of one row's `KeyValues`, with at most `capacity` positions.

    `settings` holds the bits of each row's `voice` and `rules`, since each array costs a transfer of its own.
    """
    rules = Rules(*map(jax.lax.bitcast_convert_type, settings[:, 2:].T, _RULE_TYPES))
    rows = len(voices)
    joined = jnp.concatenate(voices, axis=2)
    joined = jnp.pad(joined, [(0, 0)] * 3 + [(0, capacity - joined.shape[3]), (0, 0)])
    return RowState(
        tuple(KeyValues(layer[0], layer[1]) for layer in joined),
        settings[:, 1],
        jnp.tile(language.first_latent[...], (rows, 1)),
        jnp.zeros((rows, language.hidden_width), jnp.float32),
        jnp.zeros(rows, jnp.int32),
        jnp.full(rows, -1, jnp.int32),
        rules,
        settings[:, :2],
    )


def _read_text(language: LanguageModel, state: RowState, tokens: jax.Array, counts: jax.Array) -> RowState:
    _, cache = language.backbone(language.embed_text(tokens), state.cache, state.length)
    return state._replace(cache=cache, length=state.length + counts)


def latent_sampler(head: StoredHead, looped: bool) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
    """From each row's hidden vector, noise and number of steps to its latent."""
    if looped:
        return head.many_steps
    time = head.embed_time(0, jnp.ones(1))  # the same for every frame
    return lambda hidden, noise, steps: head.one_step(hidden, noise, time)


def _shared_voices(voices: jax.Array) -> jax.Array | None:
    """For each row, the first that has its voice, and the voice's length."""
    if len(voices) == 1:
        return None
    return jnp.stack([jnp.argmax(voices[:, :1] == voices[:, 0], axis=1).astype(jnp.int32), voices[:, 1]], axis=1)


def _counted(state: RowState, eos_logit: jax.Array) -> RowState:
    """After one more frame. A row that has ended stands still."""
    rules = state.rules
    live = state.frame < rules.max_frames
    ends = live & (state.eos_frame < 0) & (state.frame >= _FIRST_EOS_FRAME) & (eos_logit > rules.eos_threshold)
    limit = jnp.where(ends, jnp.minimum(state.frame + rules.frames_after_eos, rules.max_frames), rules.max_frames)
    eos_frame, rules = jnp.where(ends, state.frame, state.eos_frame), rules._replace(max_frames=limit)
    return state._replace(length=state.length + live, frame=state.frame + live, eos_frame=eos_frame, rules=rules)


def _step_by_step(language: LanguageModel, state: RowState, noise: jax.Array, looped: bool) -> tuple[RowState, Any]:
    head = language.head if noise.shape[1] <= MOST_ROWS else with_narrow_biases(language.head)
    sample, shared = latent_sampler(head, looped), _shared_voices(state.voice)

    def step(state: RowState, noise: jax.Array) -> tuple[RowState, Any]:
        live = state.frame < state.rules.max_frames
        lengths = state.length if shared is None else jnp.where(live, state.length, -1)
        hidden, eos_logit, cache = language.step_sharing(state.latent, state.cache, lengths, shared)
        with jax.named_scope("head"):
            latent = sample(hidden, noise, jnp.where(live, state.rules.steps, 1))
        return _counted(state._replace(cache=cache, latent=latent, hidden=hidden), eos_logit), (latent, eos_logit)

    return jax.lax.scan(step, state, noise)


def _chained(language: LanguageModel, state: RowState, noise: jax.Array) -> tuple[RowState, Any]:
    """Counting would take ten launches after each frame's one, so it comes last. What follows an end is dropped."""
    lengths = state.length + jnp.minimum(jnp.arange(len(noise))[:, None], state.rules.max_frames - state.frame)
    latents, hidden, eos_logits, cache = language.chained_frames(state.latent, state.cache, lengths, noise)
    state, _ = jax.lax.scan(lambda state, logit: (_counted(state, logit), None), state, eos_logits, unroll=True)
    return state._replace(cache=cache, latent=latents[-1], hidden=hidden[-1]), (latents, eos_logits)


def _speak(language: LanguageModel, state: RowState, noise: jax.Array, looped: bool) -> tuple[RowState, Frames]:
    """One frame for each of `noise` [steps, rows, latent]."""
    target().has_fused_matvec |= noise.shape[1] == 1 and target().platform == "cpu"  # in float32 too
    is_chained = not looped and language.can_chain(noise.shape[1], state.cache)
    state, made = _chained(language, state, noise) if is_chained else _step_by_step(language, state, noise, looped)
    latents, eos_logits = made
    return state, Frames(latents.swapaxes(0, 1), eos_logits.T, state.eos_frame, state.rules.max_frames)


class PocketDecoder(Decoder[Utterance]):
    prefill_lengths: Ladder

    def __init__(self, programs: Programs, ladders: dict[str, Ladder]) -> None:
        self._backend = backend = programs.backend
        mover = RowMover(programs, self.blank, ladders["capacity"])
        super().__init__(mover, ladders["prefill_rows"], backend.steps_per_call(_ACCELERATOR_STEPS))
        self._language: LanguageModel = programs.weights.shapes["lm"]
        self.prefill_lengths = ladders["prefill"]
        self._latent_width = self._language.first_latent.shape[0]
        self._cache_type = backend.compute_type(self._language.backbone.storage)
        self.placed_voice = lru_cache(backend.choose({"cpu": 4, "gpu": 64}))(self._place)
        self._voice_numbers = itertools.count(1)
        self._open = programs.add("prefill", _open, "lm")
        self._read_text = programs.add("prefill", _read_text, "lm", donate=[0])
        self.speak = programs.add("decode", _speak, "lm", donate=[0], is_tuned=True, is_overlapped=True)

    def blank(self, rows: int, capacity: int) -> RowState:
        counts = jnp.zeros(rows, jnp.int32)
        widths = (self._latent_width, self._language.hidden_width)
        latent, hidden = (jnp.zeros((rows, width), jnp.float32) for width in widths)
        rules = Rules(*(jnp.zeros(rows, dtype) for dtype in _RULE_TYPES))
        cache = self._language.backbone.blank_cache(rows, capacity, self._backend.flat_cache)
        return RowState(cache, counts, latent, hidden, counts, counts, rules, jnp.zeros((rows, 2), jnp.int32))

    def _place(self, voice: PocketVoice, positions: int) -> tuple[jax.Array, int]:
        cache = voice.cache.astype(self._cache_type)
        layers, _, length, kv_heads, width = cache.shape
        flat = self._backend.flat_cache
        cache = cache.reshape(layers, 2, 1, length, kv_heads * width) if flat else cache.swapaxes(2, 3)
        return device_put(padded(cache, positions, axis=3), self._backend.device), next(self._voice_numbers)

    def prompt_length(self, prompt: Utterance) -> int:
        return len(prompt.tokens)

    def prefill(self, prompts: list[Utterance], rows: int, capacity: int) -> RowState:
        filled = prompts + prompts[:1] * (rows - len(prompts))
        longest, lowest = max(sequence.voice.length for sequence in prompts), self.capacities.rungs[0]
        positions = lowest if longest <= lowest else capacity  # one copy of a short voice serves every capacity
        voices, numbers = zip(*(self.placed_voice(sequence.voice, positions) for sequence in filled), strict=True)
        settings = [(number, each.voice.length, *each.rules) for number, each in zip(numbers, filled, strict=True)]
        bits = np.array(settings, _SETTINGS).view(np.int32).reshape(rows, -1)
        state = self._open(list(voices), bits, capacity=capacity)
        for start, count, rung in self.prefill_lengths.pieces(max(len(sequence.tokens) for sequence in filled)):
            pieces = [sequence.tokens[start : start + count] for sequence in filled]
            state = self._read_text(state, stacked(pieces, rows, rung), np.array(list(map(len, pieces)), np.int32))
        return state

    def is_looped(self, steps: int) -> bool:
        """A loop of varying length is free on the CPU. On an accelerator it makes every frame wait for the host."""
        return self._language.head.takes_steps and (steps > 1 or not self._backend.is_accelerator)

    def decode(self, state: RowState, sequences: list[Utterance], rows: int) -> tuple[RowState, Frames]:
        steps, frame_bytes = self.steps_per_call, 4 * self._latent_width
        draws = [bytes(steps * frame_bytes)] * rows
        for sequence in sequences:
            draws[sequence.slots[0]] = sequence.upcoming_draws(steps, frame_bytes)
        noise = np.frombuffer(b"".join(draws), np.float32).reshape(rows, steps, -1).swapaxes(0, 1).copy()
        return self.speak(state, noise, looped=self.is_looped(max(sequence.rules.steps for sequence in sequences)))

    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        noise = np.zeros((self.steps_per_call, rows, self._latent_width), np.float32)
        yield self.speak.task(self.mover.shapes(rows, capacity), noise, looped=self.is_looped(1))

    def prefill_tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        state = self.mover.shapes(rows, capacity)
        entries, _, width = state.cache[0].keys.shape
        for positions in (self.capacities.rungs[0], capacity):
            shape = (len(state.cache), 2, entries // rows, positions, width)
            voices = [jax.ShapeDtypeStruct(shape, self._cache_type)] * rows
            yield self._open.task(voices, np.zeros((rows, _SETTINGS.itemsize // 4), np.int32), capacity=capacity)
        for rung in self.prefill_lengths:
            yield self._read_text.task(state, np.zeros((rows, rung), np.int32), state.length)
