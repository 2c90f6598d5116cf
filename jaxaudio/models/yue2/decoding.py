"""The two sampled stages: the sampler, over a phase's choices and not the vocabulary, and the decode step."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.models.yue2.networks import TokenStack
from jaxaudio.models.yue2.request import MAX_PENALTY_WINDOW, Sampling, SongRequest
from jaxaudio.models.yue2.text import PLAN, SEMANTIC, Phase, joined
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import RowMover
from jaxaudio.runtime.sampling import best, nucleus, pick, top_k
from jaxaudio.runtime.shared_lock import device_put

_LARGEST_PENALTY = 1e20  # compounded; keeps scores finite
_CLOSING_STEPS = 2  # one feeds the last token, and one the end
_NOT_FINITE = -1  # in place of a choice
Networks = tuple[TokenStack, RMSNorm, StoredLinear]
_ACCELERATOR_STEPS = 16  # per call
LONGEST_USUAL_PREFIX = 6144  # positions; longer ones compile when first met


class Rules(NamedTuple):
    """Each row's settings, as arrays [rows]. The two rows of a guided request hold the same values."""

    temperature: Any
    top_p: Any
    top_k: Any
    repetition_penalty: Any
    penalty_window: Any
    min_tokens: Any
    max_tokens: Any
    at_least: Any  # entries that top_p cannot remove
    guidance: Any
    positive: Any  # the rows whose logits guidance combines; the same row if there is none
    negative: Any

    @classmethod
    def idle(cls, rows: int) -> "Rules":
        """With no tokens allowed, a row ends at once and stands still."""
        floats = ("temperature", "top_p", "repetition_penalty", "guidance")
        rules = cls(*(np.ones(rows, np.float32 if name in floats else np.int32) for name in cls._fields))
        rules.max_tokens[:] = 0
        rules.positive[:] = rules.negative[:] = np.arange(rows)
        return rules

    def assign(self, slots: list[int], sampling: Sampling, guidance: float, cot: str) -> None:
        pairing = {"guidance": guidance, "positive": slots[0], "negative": slots[-1]}
        for name, value in {**asdict(sampling), **pairing, "at_least": 3 if cot == "off" else 1}.items():
            getattr(self, name)[slots] = value


def _penalised(scores: jax.Array, history: jax.Array, count: jax.Array, rules: Rules) -> jax.Array:
    """Touches only the few entries in the window."""
    is_recent = jnp.arange(history.shape[1]) < jnp.minimum(count, rules.penalty_window)[:, None]
    repeats = ((history[:, :, None] == history[:, None]) & is_recent[:, None]).sum(-1)
    factor = jnp.clip(rules.repetition_penalty[:, None] ** repeats, 1 / _LARGEST_PENALTY, _LARGEST_PENALTY)
    old = jnp.take_along_axis(scores, history, axis=1, mode="clip")
    place = jnp.arange(len(scores))[:, None], jnp.where(is_recent, history, scores.shape[1])
    return scores.at[place].set(jnp.where(old < 0, old * factor, old / factor), mode="drop")


def distribution(
    logits: jax.Array, history: jax.Array, count: jax.Array, rules: Rules, rung: int
) -> tuple[jax.Array, jax.Array]:
    """The `rung` best choices [rows, rung] and their weights, which are zero for those ruled out.

    `logits` [rows, choices] has the end token last. `history` holds the `count` tokens so far, newest first.
    """
    scores = logits.astype(jnp.float32)
    if len(scores) > 1:
        positive, negative = (jnp.take(scores, rows, axis=0, mode="clip") for rows in (rules.positive, rules.negative))
        scores = negative + rules.guidance[:, None] * (positive - negative)
    is_end = jnp.arange(scores.shape[1]) == scores.shape[1] - 1
    scores = jnp.where(is_end & (count < rules.min_tokens)[:, None], -jnp.inf, scores)
    scores, choices = best(_penalised(scores, history, count, rules), rung)
    scores = top_k(scores, rules.top_k)
    shares = jax.nn.softmax((scores - scores[:, :1]) / jnp.maximum(rules.temperature, 1e-30)[:, None])
    is_greedy = (rules.temperature == 0)[:, None]
    return choices, jnp.where(is_greedy, jnp.arange(shares.shape[1]) == 0, nucleus(shares, rules.top_p, rules.at_least))


class Slots(NamedTuple):
    cache: Cache
    length: jax.Array  # [rows], the position of the pending token
    pending: jax.Array  # [rows], a vocabulary id
    drawn: jax.Array  # [rows], how many tokens
    history: jax.Array  # [rows, window], the latest choices, newest first


class Tokens(Sequence):
    """One request's pass through a phase. A second prompt is the negative branch of guidance.

    A step feeds a row's pending token and draws the next. Once the end token is pending, the row stands still and feeds
    it again on every step. So a finished row's cache holds its prompt, its tokens and the end: what the flow reads.
    """

    def __init__(
        self,
        phase: Phase,
        prompts: list[np.ndarray],
        sampling: Sampling,
        request: SongRequest,
        given: np.ndarray | None = None,
    ) -> None:
        """The `given` choices are read with the prompts. Later ones get the draws of a pass that made them all."""
        self.choices: list[int] = [] if given is None else given.tolist()
        self.prompt_length = len(prompts[0])
        prompts = prompts if given is None else [joined(prompt, given + phase.first) for prompt in prompts]
        most_steps = sampling.max_tokens + _CLOSING_STEPS
        super().__init__(max(map(len, prompts)) - 1, most_steps - len(self.choices))
        self.phase, self._prompts, self.sampling, self.request = phase, prompts, sampling, request
        self.draws = np.random.default_rng([request.seed, phase.first]).random(most_steps, np.float32)
        self._ends_seen = 0

    @property
    def prompts(self) -> list[np.ndarray]:
        return self._prompts

    def receive(self, outputs: np.ndarray) -> bool:
        if _NOT_FINITE in outputs:
            raise not_finite()
        self.choices += outputs[outputs != self.phase.size].tolist()
        self._ends_seen += int((outputs == self.phase.size).sum())
        return self._ends_seen >= _CLOSING_STEPS


def _feed(network: TokenStack, cache: Cache, ids: jax.Array, start: jax.Array) -> Cache:
    with jax.named_scope("prefill"):
        return network(ids[None], cache, start[None])[1]


class Prefiller:
    """Runs a prompt through the token stack in pieces. Both phases and the acoustic stage share its programs."""

    def __init__(self, programs: Programs, ladders: Mapping[str, Ladder]) -> None:
        self.pieces, self._transformer = ladders["prefill"], programs.weights.shapes["tokens"]["stack"].transformer
        self._feed = programs.add("prefill", _feed, "tokens", lambda part: part["stack"], donate=[0])
        # A row is hundreds of megabytes and moves seldom, so the calls cost nothing beside the programs they save.
        self.mover = RowMover(programs, self._blank, ladders["capacity"], by_row=True)

    def _blank(self, rows: int, capacity: int) -> Slots:
        zeros, history = jnp.zeros(rows, jnp.int32), jnp.zeros((rows, MAX_PENALTY_WINDOW), jnp.int32)
        return Slots(self._transformer.blank_cache(rows, capacity), zeros, zeros, zeros, history)

    def __call__(self, ids: np.ndarray, capacity: int) -> Slots:
        """Padding is written too, after the real positions, where nothing reads it before it is overwritten."""
        least = min(capacity, self.mover.capacities.fit(len(ids)))  # each piece attends to the whole capacity
        state = self.mover.blank(rows=1, capacity=least)
        for start, count, rung in self.pieces.pieces(len(ids)):
            piece = padded(ids[start : start + count], rung)
            state = state._replace(cache=self._feed(state.cache, piece, np.int32(start)))
        return self.mover.resized(state, least, capacity)

    def tasks(self, capacity: int) -> Iterator[CompileTask]:
        for rung in self.pieces:
            yield self._feed.task(self.mover.shapes(1, capacity).cache, np.zeros(rung, np.int32), np.int32(0))


class TokenDecoder(Decoder[Tokens]):
    def __init__(self, phase: Phase, programs: Programs, prefiller: Prefiller, top_ks: Ladder) -> None:
        # Prefill takes a row at a time: a prompt is long enough to fill the device.
        super().__init__(prefiller.mover, Ladder([1]), programs.backend.steps_per_call(_ACCELERATOR_STEPS), "tokens")
        self.phase, self.prefill_lengths = phase, prefiller.pieces
        self._prefiller, self._top_ks, self._device = prefiller, top_ks, programs.backend.device

        def networks(part: dict) -> Networks:
            return part["stack"], part["norm"], part[phase.name]

        self._decode = programs.add(phase.name, self._steps, "tokens", networks, donate=[0], is_tuned=True)
        self.predict = programs.add(f"{phase.name}_logits", self._predict, "tokens", networks, donate=[0])

    def prompt_length(self, prompt: np.ndarray) -> int:
        return len(prompt) - 1  # the first step feeds its last token

    def prefill(self, prompts: list[np.ndarray], rows: int, capacity: int) -> Slots:
        (prompt,) = prompts
        length, pending = device_put((np.array([len(prompt) - 1], np.int32), prompt[-1:]), self._device)
        state = self._prefiller(prompt[:-1], capacity)._replace(length=length, pending=pending)
        if prompt[-1] < SEMANTIC.first:
            return state
        # The prompt ends in given codes, which count towards the limits and the repetition penalty.
        given = prompt[prompt >= SEMANTIC.first] - SEMANTIC.first
        history = padded(given[::-1][:MAX_PENALTY_WINDOW], MAX_PENALTY_WINDOW)[None]
        drawn, history = device_put((np.array([len(given)], np.int32), history), self._device)
        return state._replace(drawn=drawn, history=history)

    def top_k_rung(self, top_k: int) -> int:
        """With room for scores that tie with the k-th, as 16-bit logits often do."""
        return min(self._top_ks.fit(top_k + top_k // 4), self.phase.size + 1)

    def decode(self, state: Slots, sequences: list[Tokens], rows: int) -> tuple[Slots, jax.Array]:
        rules, draws = Rules.idle(rows), np.zeros((self.steps_per_call, rows), np.float32)
        for sequence in sequences:
            rules.assign(sequence.slots, sequence.sampling, sequence.request.guidance, sequence.request.cot)
            upcoming = sequence.draws[-sequence.steps_left :][: len(draws)]
            draws[: len(upcoming), sequence.slots] = upcoming[:, None]
        return self._decode(state, rules, draws, rung=self.top_k_rung(int(rules.top_k.max())))

    def _predict(self, networks: Networks, state: Slots, is_idle: Any = False) -> tuple[Slots, jax.Array]:
        """An idle row keeps the length of its last song. The kernels skip its cache."""
        stack, norm, head = networks
        hidden, cache = stack(state.pending[:, None], state.cache, jnp.where(is_idle, -1, state.length))
        with jax.named_scope("head"):
            logits = head(norm(hidden))[:, : self.phase.size + 1]
        return state._replace(cache=cache, length=state.length + (state.pending != self.phase.end)), logits

    def _steps(
        self, networks: Networks, state: Slots, rules: Rules, draws: jax.Array, rung: int
    ) -> tuple[Slots, jax.Array]:
        """`draws` is [steps, rows]. Returns the choices [rows, steps]."""
        phase = self.phase

        def step(state: Slots, uniform: jax.Array) -> tuple[Slots, jax.Array]:
            state, logits = self._predict(networks, state, rules.max_tokens == 0)
            with jax.named_scope("sample"):
                choices, weights = distribution(logits, state.history, state.drawn, rules, rung)
                choice = jnp.take_along_axis(choices, pick(weights, uniform)[:, None], axis=1, mode="clip")[:, 0]
                is_over = (state.pending == phase.end) | (state.drawn >= rules.max_tokens)
                choice = jnp.where(is_over, phase.size, choice)
                pending = jnp.where(choice == phase.size, phase.end, choice + phase.first)
                history = jnp.concatenate([choice[:, None], state.history[:, :-1]], axis=1)
                # An overflow anywhere in the stack reaches every logit.
                reported = jnp.where(jnp.isfinite(logits[:, 0]), choice, _NOT_FINITE)
            return state._replace(pending=pending, drawn=state.drawn + 1, history=history), reported

        with jax.named_scope(phase.name):
            if len(draws) == 1:
                state, choice = step(state, draws[0])
                return state, choice[:, None]
            state, choices = jax.lax.scan(step, state, draws)
            return state, choices.T

    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        state, draws = self.mover.shapes(rows, capacity), np.zeros((self.steps_per_call, rows), np.float32)
        is_usual = self.phase is not PLAN or capacity <= self.capacities.fit(LONGEST_USUAL_PREFIX)
        for rung in self._top_ks if is_usual else ():
            task = self._decode.task(state, Rules.idle(rows), draws, rung=min(rung, self.phase.size + 1))
            yield task

    def prefill_tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        return self._prefiller.tasks(capacity)
