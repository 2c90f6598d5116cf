"""Sampling speech tokens: a segment as the host sees it, and the programs that prefill and advance it."""

import math
from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Ids
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.models.cosyvoice3 import sample_phase
from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.models.cosyvoice3.networks import SpeechLM
from jaxaudio.models.cosyvoice3.text import TextSegment
from jaxaudio.nn.chain.recorder import Chain, can_chain, can_multiply
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.target import target
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.ladder import Ladder, stacked
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import RowMover
from jaxaudio.runtime.sampling import best, nucleus, pick

SILENCE = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323})
LONGEST_SILENCE = 5
FEWEST_PER_TEXT_TOKEN, MOST_PER_TEXT_TOKEN = 2, 20
TEXT_TURN, SPEECH_TURN = 5, 15  # streamed text and speech take turns of these lengths
# Enough to hide the host's share of a call, and few enough that a stream's first 28 tokens are not kept waiting.
ACCELERATOR_STEPS = 10


class StepInputs(NamedTuple):
    """What each row does at each step of one call. Every array begins [steps, rows]."""

    wanted: Any  # whether it takes the step
    draws: Any  # [..., 2], for `sample_token`
    forced: Any  # the id to take, or −1 to sample
    banned: Any  # how many ids, from the first that is not speech, cannot be sampled

    @classmethod
    def idle(cls, steps: int, rows: int) -> "StepInputs":
        shape = (steps, rows)
        return cls(
            np.zeros(shape, bool),
            np.zeros((*shape, 2), np.float32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.int32),
        )


class Draws:
    """The draws behind each pick in turn. `draws` [n, 2] or `forced` [n] replace those of the seed."""

    def __init__(self, seed: Ids[int], draws: np.ndarray | None = None, forced: np.ndarray | None = None) -> None:
        self._generator = np.random.default_rng(list(seed))
        self._draws = np.zeros((0, 2), np.float32) if draws is None else draws
        self._forced = np.zeros(0, np.int32) if forced is None else forced

    def at(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The draws of `count` picks, and as many of their forced ids as there are."""
        while len(self._draws) < start + count:
            self._draws = np.concatenate([self._draws, self._generator.random((512, 2), np.float32)])
        return self._draws[start : start + count], self._forced[start : start + count]


def _speech(tokens: Ids[int]) -> list[int]:
    return [~int(token) for token in tokens]


class TokenSequence(Sequence):
    """Text that is whole from the start."""

    def __init__(
        self,
        config: LMConfig,
        prompt_text: Ids[int],
        prompt_speech: Ids[int],
        segment: TextSegment,
        draws: Draws,
        room: int,
    ) -> None:
        """`room` is the most tokens that the flow can take."""
        super().__init__(0, 0)
        self.config, self.segment, self._draws_of, self._room = config, segment, draws, room
        self._prompt_text, self._prompt_speech = list(prompt_text), _speech(prompt_speech)
        self.inputs: list[int] = []  # for the next prefill, as `SpeechLM.embed` takes them
        self.picks: list[int] = []
        self.logp: list[float] = []
        self.tokens: list[int] = []  # the picks that go to the flow
        self.truncated = False
        self._history: list[int] = []
        self._asked = 0  # picks asked of the device, which runs ahead of those received
        self._silent_run = 0
        self._bans = np.zeros(0, np.int32)  # for each pick, as in `StepInputs`

    def resume(self) -> bool:
        config, text, forced = self.config, self.segment.ids, self.segment.forced_tokens
        self.inputs = [~config.start, *self._prompt_text, *text, ~config.task, *self._prompt_speech]
        count = len(text)
        self.length, self.steps_left = len(self.inputs), forced or min(self._room, MOST_PER_TEXT_TOKEN * count)
        self._asked = len(self.picks)
        self._bans = np.zeros(self._asked + self.steps_left, np.int32)
        self._bans[: FEWEST_PER_TEXT_TOKEN * count] = 1  # upstream means to ban the end, and bans the start
        if forced:
            self._bans[:] = config.vocabulary
        elif self.picks:  # the first attempt stopped before it had said anything
            self._bans[self._asked] = config.vocabulary
        return True

    def recent_picks(self) -> np.ndarray:
        window = self.config.window
        return np.array(([-1] * window + self._history[-window:])[-window:], np.int32)

    def fill_inputs(self, inputs: StepInputs) -> None:
        row, start, count = self.slots[0], self._asked, min(len(inputs.wanted), self.steps_left)
        draws, forced = self._draws_of.at(start, count)
        inputs.wanted[:count, row] = True
        inputs.draws[:count, row] = draws
        inputs.forced[: len(forced), row] = forced
        inputs.banned[:count, row] = self._bans[start : start + count]
        self._asked += count

    def receive(self, outputs: tuple[np.ndarray, np.ndarray]) -> bool:
        picks = [pick for pick in outputs[0].tolist() if pick >= 0]  # the device gives nothing after a stop
        self.picks += picks
        self.logp += outputs[1].tolist()[: len(picks)]
        if not math.isfinite(self.logp[-1]):
            raise not_finite()
        stopped = self._stopped
        speech = picks[: len(picks) - stopped]
        self._history += speech
        for token in speech:
            self._silent_run = self._silent_run + 1 if token in SILENCE else 0
            if self._silent_run <= LONGEST_SILENCE or self.segment.forced_tokens:
                self.tokens.append(token)
        return stopped

    def token_logprobs(self) -> np.ndarray:
        """Of `tokens`, which are the picks without those that stop and those late in a silence."""
        picks = zip(self.picks, self.logp, strict=True)
        return np.array([next(logp for pick, logp in picks if pick == token) for token in self.tokens], np.float32)

    @property
    def _stopped(self) -> bool:
        return self.picks[-1] >= self.config.speech_tokens

    def is_finished(self) -> bool:
        self.truncated = not self._stopped and not self.segment.forced_tokens
        return bool(self.tokens) or len(self.picks) > 1


class StreamedSequence(TokenSequence):
    """Text that arrives over time: five ids of it are fed for every fifteen speech tokens."""

    keeps_state = True

    def __init__(
        self, config: LMConfig, prompt_text: Ids[int], prompt_speech: Ids[int], *rest: Any, marker: int
    ) -> None:
        super().__init__(config, prompt_text, prompt_speech, *rest)
        cut = self._prompt_text.index(marker) + 1
        self._held = [~config.start, *self._prompt_text[:cut]]  # fed next, unless a turn of text replaces it
        self._text = deque(self._prompt_text[cut:])
        self._turn = SPEECH_TURN - len(prompt_speech) % SPEECH_TURN
        self._fed = self._text_count = self._spoken = 0

    def _text_turn(self) -> list[int]:
        return [self._text.popleft() for _ in range(TEXT_TURN)]

    def resume(self) -> bool:
        closed = self.segment.closed  # read first: ids may arrive at any moment before it is set
        while self.segment.ids:
            self._text.append(self.segment.ids.popleft())
            self._text_count += 1
            while self._prompt_speech and len(self._text) >= TEXT_TURN:
                self._held += self._text_turn() + self._prompt_speech[:SPEECH_TURN]
                del self._prompt_speech[:SPEECH_TURN]
            if self._prompt_speech or (self._history and len(self._text) < TEXT_TURN):
                continue
            if self._history:
                self._held = self._text_turn()
            return self._feed(self._held, self._turn, banned=1)
        if not closed:
            return False
        self.keeps_state = False
        # Upstream sets no limit here. This one is far above any natural length.
        limit = MOST_PER_TEXT_TOKEN * (self._text_count + len(self._prompt_text))
        return self._feed([*self._held, *self._text, ~self.config.task], limit, banned=0)

    def _feed(self, inputs: list[int], steps: int, banned: int) -> bool:
        self.inputs = inputs
        self._fed += len(inputs)
        self._asked = len(self.picks)
        self.length, self.steps_left = self._fed + self._spoken, min(steps, self._room - self._spoken)
        self._bans = np.full(self._asked + self.steps_left, banned, np.int32)
        return True

    def is_finished(self) -> bool:
        """Any stop inside a turn asks for more text; upstream fails on all but the id meant for that."""
        spoken = sum(pick < self.config.speech_tokens for pick in self.picks)
        if spoken > self._spoken:
            self._held = _speech(self._history[-1:])  # fed already, but upstream feeds it again when the text ends
        self._spoken, self._turn = spoken, SPEECH_TURN
        self._history.append(self.config.fill)
        finished = not self.keeps_state or spoken >= self._room
        self.truncated = finished and not self._stopped
        return finished


class LMState(NamedTuple):
    cache: Cache
    lengths: jax.Array  # [rows]
    hidden: jax.Array  # [rows, width], of the last input
    history: jax.Array  # [rows, window], the latest picks
    running: jax.Array  # [rows], until it picks an id that is not speech


def without_banned(config: LMConfig, logits: jax.Array, banned: jax.Array) -> jax.Array:
    """`banned` [rows] is as in `StepInputs`."""
    extra = jnp.arange(config.vocabulary) - config.speech_tokens
    return jnp.where((extra >= 0) & (extra < banned[:, None]), -jnp.inf, logits)


def candidates(config: LMConfig, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `top_k` likeliest ids [rows, top_k], and their probabilities, which are zero outside the nucleus."""
    scores, ids = best(logits, config.top_k)
    return ids, nucleus(jnp.exp(scores - jax.nn.logsumexp(logits, axis=-1, keepdims=True)), config.top_p)


def sample_token(config: LMConfig, logits: jax.Array, history: jax.Array, draws: jax.Array) -> jax.Array:
    """Repetition-aware sampling: a pick that is frequent in `history` [rows, window] is drawn again from all the rest.

    `draws` [rows, 2] are uniform. A negative first draw takes the likeliest id, whatever the history.
    """
    ids, shares = candidates(config, logits)
    first = jnp.take_along_axis(ids, pick(shares, jnp.maximum(draws[:, 0], 0))[:, None], axis=1, mode="clip")
    repeats = (history == first).sum(-1) >= config.window * config.repeat_share
    others = jax.nn.softmax(jnp.where(jnp.arange(logits.shape[1]) == first, -jnp.inf, logits))
    return jnp.where(repeats & (draws[:, 0] >= 0), pick(others, draws[:, 1]), first[:, 0])


def _prefill(lm: SpeechLM, state: LMState, inputs: jax.Array, counts: jax.Array, history: jax.Array) -> LMState:
    """Feed the first `counts` [rows] of `inputs` [rows, time]. Later inputs overwrite the padding in the cache."""
    hidden, cache = lm.transformer(lm.embed(inputs), state.cache, state.lengths)
    last = hidden[jnp.arange(len(counts)), jnp.maximum(counts - 1, 0)]
    fed = counts > 0
    return LMState(
        cache, state.lengths + counts, jnp.where(fed[:, None], last, state.hidden), history, jnp.ones_like(fed)
    )


def _picked(lm: SpeechLM, state: LMState, inputs: StepInputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The picks, their log-probabilities and their embeddings."""
    config, logits = lm.config, lm.logits(state.hidden)
    if sample_phase.fits(lm):
        return sample_phase.sampled(lm, logits, state.history, inputs)
    allowed = without_banned(config, logits, inputs.banned)
    picks = jnp.where(inputs.forced >= 0, inputs.forced, sample_token(config, allowed, state.history, inputs.draws))
    logp = jnp.take_along_axis(logits, picks[:, None], axis=1, mode="clip")[:, 0] - jax.nn.logsumexp(logits, -1)
    return picks, logp, lm.speech_embedding.rows(picks)


def _counted(config: LMConfig, state: LMState, step: tuple[jax.Array, ...]) -> tuple[LMState, jax.Array]:
    """A pick counts as fed if it is speech. Returns the picks, with −1 in idle rows."""
    wanted, picks, hidden = step
    picking = state.running & wanted
    feeding = picking & (picks < config.speech_tokens)
    history = jnp.concatenate([state.history[:, 1:], picks[:, None]], axis=1)
    state = LMState(
        state.cache,
        state.lengths + feeding,
        jnp.where(feeding[:, None], hidden, state.hidden),
        jnp.where(feeding[:, None], history, state.history),
        jnp.where(picking, feeding, state.running),
    )
    return state, jnp.where(picking, picks, -1)


def _step(lm: SpeechLM, state: LMState, inputs: StepInputs) -> tuple[LMState, tuple[jax.Array, jax.Array]]:
    """Pick an id and feed it. Returns the picks and their log-probabilities."""
    with jax.named_scope("lm.sample"):
        picks, logp, embedded = _picked(lm, state, inputs)
    hidden, cache = lm.transformer(embedded[:, None], state.cache, state.lengths)
    state, picks = _counted(lm.config, state._replace(cache=cache), (inputs.wanted, picks, hidden[:, 0]))
    return state, (picks, logp)


def _can_chain(lm: SpeechLM, state: LMState) -> bool:
    rows, stack = len(state.lengths), lm.transformer
    fits = can_chain(rows, stack.blocks, stack.heads, state.cache) and can_multiply(rows, [lm.head])
    return fits and sample_phase.fits(lm) and target().probe_sink is None


def _chained(lm: SpeechLM, state: LMState, inputs: StepInputs) -> tuple[LMState, tuple[jax.Array, jax.Array]]:
    """Every `_step` in one launch. A row that is idle stays so for the rest of a call, so counting can come last."""
    (steps, rows), stack = inputs.wanted.shape, lm.transformer
    chain = Chain(rows, steps)
    previous, hidden = chain.carried(state.hidden)
    logits = chain.product(previous, lm.head, compute_type(lm.head.storage), lm.norm)
    picked, embedded = sample_phase.record(chain, lm, logits, state.history, inputs)
    lengths = state.lengths + jnp.arange(steps)[:, None]
    chain.layers(embedded, stack.blocks, stack.heads, state.cache, lengths, out=hidden)
    state = state._replace(cache=chain.run("tokens"))
    made = inputs.wanted, chain[picked][..., 0].astype(jnp.int32), chain[hidden]
    state, picks = jax.lax.scan(partial(_counted, lm.config), state, made, unroll=True)
    return state, (picks, chain[picked][..., 1])


def _decode(lm: SpeechLM, state: LMState, inputs: StepInputs) -> tuple[LMState, tuple[jax.Array, ...]]:
    """`inputs` is [steps, rows, ...], and each output [rows, steps]."""
    if _can_chain(lm, state):
        state, outputs = _chained(lm, state, inputs)
    elif len(inputs.wanted) == 1:
        state, outputs = _step(lm, state, StepInputs(*(array[0] for array in inputs)))
        return state, tuple(output[:, None] for output in outputs)
    else:
        state, outputs = jax.lax.scan(partial(_step, lm), state, inputs)
    return state, tuple(output.T for output in outputs)


class TokenDecoder(Decoder[TokenSequence]):
    pauses = True  # for more text
    prefill_lengths: Ladder

    def __init__(self, programs: Programs, ladders: dict[str, Ladder]) -> None:
        mover = RowMover(programs, self.blank, ladders["capacity"])
        super().__init__(mover, ladders["prefill_rows"], programs.backend.steps_per_call(ACCELERATOR_STEPS))
        self.lm: SpeechLM = programs.weights.shapes["lm"]
        self.prefill_lengths = ladders["prefill"]
        self._feed = programs.add("prefill", _prefill, "lm", donate=[0])
        self._steps = programs.add("decode", _decode, "lm", donate=[0], is_tuned=True)

    def blank(self, rows: int, capacity: int) -> LMState:
        config = self.lm.config
        return LMState(
            self.lm.transformer.blank_cache(rows, capacity, self.mover.programs.backend.flat_cache),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros((rows, config.width), jnp.float32),
            jnp.zeros((rows, config.window), jnp.int32),
            jnp.zeros(rows, bool),
        )

    def prompt_length(self, prompt: TokenSequence) -> int:
        return len(prompt.inputs)

    def prefill(self, prompts: list[TokenSequence], rows: int, capacity: int) -> LMState:
        state = self.mover.blank(rows=rows, capacity=capacity)
        for row, sequence in enumerate(prompts):
            if sequence.state is not None:
                kept, sequence.state = self.mover.resized(sequence.state, sequence.capacity, capacity), None
                state = kept if rows == 1 else self.mover.place(state, kept, np.full(1, row, np.int32), rows=rows)
        history = stacked((sequence.recent_picks() for sequence in prompts), rows, self.lm.config.window)
        inputs = [np.array(sequence.inputs, np.int32) for sequence in prompts]
        for start, count, rung in self.prefill_lengths.pieces(max(map(len, inputs))):
            parts = [row[start : start + count] for row in inputs]
            counts = np.array([len(part) for part in parts] + [0] * (rows - len(parts)), np.int32)
            state = self._feed(state, stacked(parts, rows, rung), counts, history)
        return state

    def decode(self, state: LMState, sequences: list[TokenSequence], rows: int) -> tuple[LMState, tuple]:
        inputs = StepInputs.idle(self.steps_per_call, rows)
        for sequence in sequences:
            sequence.fill_inputs(inputs)
        return self._steps(state, inputs)

    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        yield self._steps.task(self.mover.shapes(rows, capacity), StepInputs.idle(self.steps_per_call, rows))

    def prefill_tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        state, counts = self.mover.shapes(rows, capacity), np.zeros(rows, np.int32)
        for piece in self.prefill_lengths:
            yield self._feed.task(state, np.zeros((rows, piece), np.int32), counts, state.history)
