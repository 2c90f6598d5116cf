"""The language model's two programs: prefill, and a few steps of sampling."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.cosyvoice3.lm import SpeechLM, sample
from jaxaudio.models.cosyvoice3.sequence import Orders, TokenSequence
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoder import Decoder
from jaxaudio.runtime.ladder import Ladder, stacked
from jaxaudio.runtime.program import CompileTask, Programs

# Enough to hide the host's share of a call, and few enough that a stream's first 28 tokens are not kept waiting.
ACCELERATOR_STEPS = 10


class LMState(NamedTuple):
    cache: Cache
    lengths: jax.Array  # [rows]
    hidden: jax.Array  # [rows, width], of the last input
    history: jax.Array  # [rows, window], the latest picks
    running: jax.Array  # [rows], until it picks an id that is not speech


def _prefill(lm: SpeechLM, state: LMState, inputs: jax.Array, counts: jax.Array, history: jax.Array) -> LMState:
    """Feed the first `counts` [rows] of `inputs` [rows, time]. Later inputs overwrite the padding in the cache."""
    hidden, cache = lm.transformer(lm.embed(inputs), state.cache, state.lengths)
    last = hidden[jnp.arange(len(counts)), jnp.maximum(counts - 1, 0)]
    fed = counts > 0
    return LMState(
        cache, state.lengths + counts, jnp.where(fed[:, None], last, state.hidden), history, jnp.ones_like(fed)
    )


def _step(lm: SpeechLM, state: LMState, orders: Orders) -> tuple[LMState, tuple[jax.Array, jax.Array]]:
    """Pick an id and feed it, if it is speech. Returns the picks (−1 in idle rows) and their log-probabilities."""
    config = lm.config
    with jax.named_scope("lm.sample"):
        logits = lm.logits(state.hidden)
        extra = jnp.arange(config.vocabulary) - config.speech_tokens
        allowed = jnp.where((extra >= 0) & (extra < orders.banned[:, None]), -jnp.inf, logits)
        picks = jnp.where(orders.forced >= 0, orders.forced, sample(config, allowed, state.history, orders.draws))
        logp = jnp.take_along_axis(logits, picks[:, None], axis=1, mode="clip")[:, 0] - jax.nn.logsumexp(logits, -1)
    picking = state.running & orders.wanted
    feeding = picking & (picks < config.speech_tokens)
    hidden, cache = lm.transformer(lm.speech_embedding.rows(picks)[:, None], state.cache, state.lengths)
    history = jnp.concatenate([state.history[:, 1:], picks[:, None]], axis=1)
    state = LMState(
        cache,
        state.lengths + feeding,
        jnp.where(feeding[:, None], hidden[:, 0], state.hidden),
        jnp.where(feeding[:, None], history, state.history),
        jnp.where(picking, feeding, state.running),
    )
    return state, (jnp.where(picking, picks, -1), logp)


def _decode(lm: SpeechLM, state: LMState, orders: Orders) -> tuple[LMState, tuple[jax.Array, ...]]:
    """`orders` is [steps, rows, ...], and each output [rows, steps]."""
    if len(orders.wanted) == 1:
        state, outputs = _step(lm, state, Orders(*(order[0] for order in orders)))
        return state, tuple(output[:, None] for output in outputs)
    state, outputs = jax.lax.scan(lambda state, orders: _step(lm, state, orders), state, orders)
    return state, tuple(output.T for output in outputs)


class TokenDecoder(Decoder[TokenSequence]):
    def __init__(self, programs: Programs, lm: SpeechLM, ladders: dict[str, Ladder], steps: int | None = None) -> None:
        steps = steps or (1 if programs.device.platform == "cpu" else ACCELERATOR_STEPS)
        super().__init__(programs, ladders["capacity"], ladders["prefill_batch"], steps)
        self.lm = lm
        self._pieces = ladders["prefill"]
        self._feed = programs.add("prefill", _prefill, lm, donate=[0])
        self._steps = programs.add("decode", _decode, lm, donate=[0])

    def blank(self, rows: int, capacity: int) -> LMState:
        config = self.lm.config
        return LMState(
            self.lm.transformer.blank_cache(rows, capacity),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros((rows, config.width), jnp.float32),
            jnp.zeros((rows, config.window), jnp.int32),
            jnp.zeros(rows, bool),
        )

    def prefill(self, sequences: list[TokenSequence], rows: int, capacity: int) -> LMState:
        state = self.make_blank(rows=rows, capacity=capacity)
        for row, sequence in enumerate(sequences):
            if sequence.state is not None:
                kept = self.regroup(sequence.state, np.zeros(1, np.int32), rows=1, capacity=capacity)
                state, sequence.state = self.place(state, kept, np.full(1, row, np.int32), rows=rows), None
        history = stacked((sequence.recent_picks() for sequence in sequences), rows, self.lm.config.window)
        inputs = [np.array(sequence.inputs, np.int32) for sequence in sequences]
        for start, count, rung in self._pieces.pieces(max(map(len, inputs))):
            parts = [row[start : start + count] for row in inputs]
            counts = np.array([len(part) for part in parts] + [0] * (rows - len(parts)), np.int32)
            state = self._feed(state, stacked(parts, rows, rung), counts, history)
        return state

    def decode(self, state: LMState, sequences: list[TokenSequence], rows: int) -> tuple[LMState, tuple]:
        orders = Orders.idle(self.steps_per_call, rows)
        for sequence in sequences:
            sequence.give_orders(orders)
        return self._steps(state, orders)

    def compile_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        one = np.zeros(1, np.int32)
        groups = self.prefill_rows.up_to_fit(batches.top)
        for capacity in self.capacities:
            for rows in batches:
                yield self._steps.task(self.state_shapes(rows, capacity), Orders.idle(self.steps_per_call, rows))
            for rows in groups:
                state, counts = self.state_shapes(rows, capacity), np.zeros(rows, np.int32)
                for piece in self._pieces:
                    yield self._feed.task(state, np.zeros((rows, piece), np.int32), counts, state.history)
                yield self.make_blank.task(rows=rows, capacity=capacity)
                # The rest move a sequence that pauses for more text out of its slot and back.
                yield self.place.task(state, self.state_shapes(1, capacity), one, rows=rows)
            for rows in batches:
                yield self.regroup.task(self.state_shapes(rows, capacity), one, rows=rows, capacity=capacity)
            for earlier in self.capacities:
                yield self.regroup.task(self.state_shapes(1, earlier), one, rows=1, capacity=capacity)
        yield from self.slot_tasks(batches)
