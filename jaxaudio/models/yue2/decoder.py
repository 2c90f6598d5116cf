"""The two sampled stages, as the scheduler sees them.

A step feeds a row's pending token and draws the next. Once the end token is pending, the row stands still and feeds it
again on every step. So a finished row's cache holds its prompt, its tokens and the end: the acoustic conditioning.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.yue2.networks import TokenNetwork
from jaxaudio.models.yue2.request import CONTEXT, MAX_PENALTY_WINDOW, Sampling, SongRequest
from jaxaudio.models.yue2.residency import Residency
from jaxaudio.models.yue2.sampler import Rules, distribution
from jaxaudio.models.yue2.tokenizer import PLAN, Phase
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import CompileTask
from jaxaudio.runtime.sampling import pick

_CLOSING_STEPS = 2  # one feeds the last token, and one the end
_NOT_FINITE = -1  # in place of a choice
_CPU_STEPS, _ACCELERATOR_STEPS = 1, 16  # per call
_LONGEST_USUAL_PLAN = 6144  # positions; longer ones compile when first met


class Slots(NamedTuple):
    cache: Cache
    length: jax.Array  # [rows], the position of the pending token
    pending: jax.Array  # [rows], a vocabulary id
    drawn: jax.Array  # [rows], how many tokens
    history: jax.Array  # [rows, window], the latest choices, newest first


class Tokens(Sequence):
    """One request's pass through a phase. A second prompt is the negative branch of guidance."""

    def __init__(self, phase: Phase, prompts: list[np.ndarray], sampling: Sampling, request: SongRequest) -> None:
        super().__init__(max(map(len, prompts)) - 1, sampling.max_tokens + _CLOSING_STEPS)
        self.phase, self.prompts, self.sampling, self.request = phase, prompts, sampling, request
        self.width = len(prompts)
        self.draws = np.random.default_rng([request.seed, phase.first]).random(self.steps_left, np.float32)
        self.choices: list[int] = []
        self.is_finite = True
        self._ends_seen = 0

    def receive(self, outputs: np.ndarray) -> bool:
        self.is_finite = _NOT_FINITE not in outputs
        self.choices += outputs[outputs != self.phase.size].tolist()
        self._ends_seen += int((outputs == self.phase.size).sum())
        ended = self._ends_seen >= _CLOSING_STEPS or not self.is_finite
        if ended:
            self.slots = self.slots[:1]  # the negative branch's cache is not worth keeping
        return ended


def _feed(network: TokenNetwork, cache: Cache, ids: jax.Array, start: jax.Array) -> Cache:
    with jax.named_scope("prefill"):
        return network(ids[None], cache, start[None])[1]


class Prefiller:
    """Runs a prompt through the token stack in pieces. Both phases and the acoustic stage share its programs."""

    def __init__(self, residency: Residency, pieces: Ladder) -> None:
        self._residency, self._pieces = residency, pieces
        self.blank_cache = residency.shapes["tokens"]["trunk"].transformer.blank_cache
        self._blank = residency.programs.add("slots", lambda capacity: self.blank_cache(1, capacity))
        self._feed = residency.program("prefill", _feed, "tokens", lambda part: part["trunk"], donate=[0])

    def __call__(self, ids: np.ndarray, capacity: int) -> Cache:
        """Padding is written too, after the real positions, where nothing reads it before it is overwritten."""
        with self._residency.holding("tokens"):
            cache = self._blank(capacity=capacity)
            for start, count, rung in self._pieces.pieces(len(ids)):
                cache = self._feed(cache, padded(ids[start : start + count], rung), np.int32(start))
            return cache

    def cache_shapes(self, capacity: int) -> Cache:
        return self._residency.programs.shapes_of(lambda: self.blank_cache(1, capacity))

    def compile_tasks(self, capacities: Ladder) -> Iterator[CompileTask]:
        for capacity in capacities:
            yield self._blank.task(capacity=capacity)
            for rung in self._pieces:
                yield self._feed.task(self.cache_shapes(capacity), np.zeros(rung, np.int32), np.int32(0))


class TokenDecoder(Decoder[Tokens]):
    def __init__(self, phase: Phase, residency: Residency, prefiller: Prefiller, ladders: Mapping[str, Ladder]) -> None:
        steps = _CPU_STEPS if residency.programs.device.platform == "cpu" else _ACCELERATOR_STEPS
        super().__init__(residency.programs, ladders["capacity"], Ladder([1, 2]), steps)
        self.phase = phase
        self._residency, self._prefiller, self._top_ks = residency, prefiller, ladders["top_k"]

        def trunk_and_head(part: dict) -> tuple:
            return part["trunk"], part[phase.name]

        self._decode = residency.program(phase.name, self._steps, "tokens", trunk_and_head, donate=[0])
        self._logits = residency.program(f"{phase.name}_logits", self._predict, "tokens", trunk_and_head, donate=[0])

    def blank(self, rows: int, capacity: int) -> Slots:
        zeros, history = jnp.zeros(rows, jnp.int32), jnp.zeros((rows, MAX_PENALTY_WINDOW), jnp.int32)
        return Slots(self._prefiller.blank_cache(rows, capacity), zeros, zeros, zeros, history)

    def _start(self, prompt: np.ndarray, capacity: int) -> Slots:
        history = np.zeros((1, MAX_PENALTY_WINDOW), np.int32)
        counters = np.array([len(prompt) - 1], np.int32), prompt[-1:], np.zeros(1, np.int32), history
        return Slots(self._prefiller(prompt[:-1], capacity), *jax.device_put(counters, self.programs.device))

    def prefill(self, sequences: list[Tokens], rows: int, capacity: int) -> Slots:
        """A row at a time: a prompt is long enough to fill the device, and it saves programs."""
        prompts = [prompt for sequence in sequences for prompt in sequence.prompts]
        if rows == 1:
            return self._start(prompts[0], capacity)
        state = self.make_blank(rows=rows, capacity=capacity)
        for row, prompt in enumerate(prompts):
            state = self.place(state, self._start(prompt, capacity), np.array([row], np.int32), rows=rows)
        return state

    def top_k_rung(self, top_k: int) -> int:
        """With room for scores that tie with the k-th, as 16-bit logits often do."""
        return min(self._top_ks.fit(top_k + top_k // 4), self.phase.size + 1)

    def decode(self, state: Slots, sequences: list[Tokens], rows: int) -> tuple[Slots, jax.Array]:
        rules, draws = Rules.idle(rows), np.zeros((self.steps_per_call, rows), np.float32)
        for sequence in sequences:
            rules.assign(sequence.slots, sequence.sampling, sequence.request.guidance, sequence.request.cot)
            upcoming = sequence.draws[-sequence.steps_left :][: len(draws)]
            draws[: len(upcoming), sequence.slots] = upcoming[:, None]
        with self._residency.holding("tokens"):
            return self._decode(state, rules, draws, rung=self.top_k_rung(int(rules.top_k.max())))

    def _predict(self, networks: tuple[TokenNetwork, Linear], state: Slots) -> tuple[Slots, jax.Array]:
        trunk, head = networks
        hidden, cache = trunk(state.pending[:, None], state.cache, state.length)
        with jax.named_scope("head"):
            logits = head(hidden)[:, : self.phase.size + 1]
        return state._replace(cache=cache, length=state.length + (state.pending != self.phase.end)), logits

    def _steps(
        self, networks: tuple[TokenNetwork, Linear], state: Slots, rules: Rules, draws: jax.Array, rung: int
    ) -> tuple[Slots, jax.Array]:
        """`draws` is [steps, rows]. Returns the choices [rows, steps]."""
        phase = self.phase

        def step(state: Slots, uniform: jax.Array) -> tuple[Slots, jax.Array]:
            state, logits = self._predict(networks, state)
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

    def forced_logits(self, prompt: np.ndarray, forced: np.ndarray) -> np.ndarray:
        """Raw logits [1 + forced, choices]: after `prompt`, then after each of the `forced` ids."""
        state, rows = self._start(prompt, self.capacities.fit(len(prompt) + len(forced))), []
        with self._residency.holding("tokens"):
            for token in (prompt[-1], *forced):
                state, logits = self._logits(state._replace(pending=np.array([token], np.int32)))  # type: ignore[arg-type]
                rows.append(np.asarray(logits, np.float32)[0])
        return np.stack(rows)

    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        """Decoding at one pair of rungs, and taking a finished row's cache."""
        state, draws = self.state_shapes(rows, capacity), np.zeros((self.steps_per_call, rows), np.float32)
        for rung in self._top_ks:
            yield self._decode.task(state, Rules.idle(rows), draws, rung=min(rung, self.phase.size + 1))
        yield self.regroup.task(state, np.zeros(1, np.int32), rows=rows, capacity=capacity)

    def compile_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        for capacity in self.capacities.up_to_fit(_LONGEST_USUAL_PLAN if self.phase is PLAN else CONTEXT):
            for rows in batches:
                yield from self.tasks(rows, capacity)
