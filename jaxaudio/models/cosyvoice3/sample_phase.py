"""`decoding.sample_token` as a phase of the kernel that runs a whole step. XLA takes about thirty launches for it.

One block serves each row, and each thread has a run of the logits. Those have 16 bits, so a logit and its id make one
integer key, whose order is that of `best`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.nn.chain.grid import WARPS, WORKERS, Block, Phase, Place, narrowed, widened
from jaxaudio.nn.chain.ptx import WARP, Value, summed
from jaxaudio.nn.chain.recorder import Chain
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.target import target

_LAST_ID = 0xFFFF
_NO_KEY = -(2**31)
_LOG2_E = math.log2(math.e)


def fits(lm: Any) -> bool:
    config = lm.config
    if not target().kernels or "f32" in (lm.head.storage, lm.speech_embedding.storage) or config.width % 4:
        return False
    return config.top_k <= WARP and config.window <= WARP and config.vocabulary <= 32 * WORKERS


def record(chain: Chain, lm: Any, logits: Any, history: jax.Array, inputs: Any) -> tuple[Place, Place]:
    """`inputs` are the `StepInputs` of every step. Returns the `picked` and `embedded` of `Sample`."""
    table, picked = lm.speech_embedding, chain.fresh(2)
    places = [chain.given(logits), *chain.carried(history.astype(jnp.float32))]
    places += [chain.given(array, each_step=True) for array in (inputs.draws, inputs.forced, inputs.banned)]
    places += [chain.given(table.values), chain.given(table.scale), picked, embedded := chain.fresh(table.width)]
    chain.add(Sample(len(history), lm.config, *places))
    return picked, embedded


def sampled(lm: Any, logits: jax.Array, history: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One step's picks, their log-probabilities and their embeddings, for any number of rows."""
    chain = Chain(len(logits), blocks=len(logits))
    logits = jnp.pad(logits.astype(compute_type(lm.head.storage)), ((0, 0), (0, -logits.shape[1] % 8)))
    picked, embedded = record(chain, lm, logits, history, jax.tree.map(lambda array: array[None], inputs))
    chain.run("sample")
    return chain[picked][0, :, 0].astype(jnp.int32), chain[picked][0, :, 1], chain[embedded][0]


def _ordered(word: Value) -> Value:
    """Between a 16-bit float in the upper half, and a signed integer that sorts as it does. It is its own inverse."""
    return (word < 0).where(word ^ 0x7FFF0000, word)


class _Reducer:
    """Over the whole block. Two areas take turns, so that one barrier serves for each reduction."""

    def __init__(self, block: Block) -> None:
        self._block, self._turn = block, block.code.variable("s32", 0)

    def of_warps(self, value: Value) -> list[Value]:
        block, area = self._block, self._block.shared["reduced"] + self._turn
        block.code.store("shared", area + block.warp * 4, [value], block.lane < 1)
        block.meet()
        self._turn.set(self._turn ^ 4 * WARPS)
        return [each for half in (0, 16) for each in block.code.load("shared", area + half, 4, value.kind)]

    def __call__(self, values: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
        return summed(self.of_warps(summed(values, combine).across(combine)), combine)

    def before(self, total: Value) -> Value:
        """The sum of the earlier threads' totals."""
        block, terms = self._block, []
        for mask in (1, 2, 4, 8, 16):
            terms.append(((block.lane & mask) >= 1).where(other := total.of_lane(mask), 0.0))
            total += other
        return summed(terms + [(block.warp >= n + 1).where(each, 0.0) for n, each in enumerate(self.of_warps(total))])


@dataclass(frozen=True)
class Sample(Phase):
    """`picked` gets the id, as a float, and its log-probability. `embedded` gets that id's row of the `table`."""

    rows: int
    config: LMConfig
    logits: Place
    history: Place  # of ids as floats
    next_history: Place
    draws: Place
    forced: Place
    banned: Place
    table: Place
    table_scale: Place | None
    picked: Place
    embedded: Place

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        return {"reduced": 8 * WARPS}

    def run(self, block: Block, at: Any) -> None:
        code, config, row, reduced = block.code, self.config, block.number, _Reducer(block)
        with code.when(is_real := row < self.rows):
            forced, banned = (code.load("global", each.at(0, row), kind="s32")[0] for each in (at.forced, at.banned))
            draws, is_recent = code.load("global", at.draws.at(row, 0), 2), block.lane < config.window
            (recent,), (later,) = block.receive(
                [at.history.read(row, block.lane + n, 1, block.lane < config.window - n) for n in (0, 1)]
            )
            count = -(-config.vocabulary // (8 * WORKERS)) * 8
            ids = [block.thread * count + index for index in range(count)]
            reads = [at.logits.read(row, first, 4, first < config.vocabulary) for first in ids[::8]]
            values = [value for words in block.receive(reads) for value in widened(self.logits.dtype, words)]
            logits = [(n < config.vocabulary).where(value, -math.inf) for n, value in zip(ids, values, strict=True)]
            allowed = [
                ((n >= config.speech_tokens) & (n - config.speech_tokens < banned)).where(-math.inf, logit)
                for n, logit in zip(ids, logits, strict=True)
            ]
            first = self._from_nucleus(reduced, block, ids, allowed, draws[0].max(0))
            repeats = (is_recent & recent.equals(code.new("f32", "cvt.rn.f32.s32", first))).where(1, 0).across(add)
            pick = code.variable("s32", first)
            with code.when((repeats >= math.ceil(config.window * config.repeat_share)) & (draws[0] >= 0)):
                others = [n.equals(first).where(-math.inf, logit) for n, logit in zip(ids, allowed, strict=True)]
                pick.set(_from_all(reduced, ids, others, draws[1]))
            pick = (forced >= 0).where(forced, pick)
            row_of_table = pick.min(config.vocabulary - 1)
            self._embed(block, at, row_of_table)
            own = reduced([n.equals(row_of_table).where(v, 0.0) for n, v in zip(ids, logits, strict=True)], add)
            results = code.new("f32", "cvt.rn.f32.s32", pick), own - _log_total(reduced, logits)
            newer = (block.lane < config.window - 1).where(later, results[0])
            block.send(at.next_history, row, block.lane, [newer], block.thread < config.window)
            for column, value in enumerate(results):
                block.send(at.picked, row, column, [value], is_real & (block.thread < 1))

    def _from_nucleus(self, reduced: _Reducer, block: Block, ids: list[Value], logits: Any, draw: Value) -> Value:
        """Turn n finds the n-th best key, which lane n keeps."""
        code, dtype, log_total = block.code, self.logits.dtype, _log_total(reduced, logits)
        words = [_ordered(narrowed(dtype, logit, logit)) for logit in logits]
        keys = [word & -0x10000 | _LAST_ID - n for n, word in zip(ids, words, strict=True)]
        last, kept = code.variable("s32", 2**31 - 1), code.variable("s32", _NO_KEY)
        total, reach = code.variable("f32", 0.0), code.variable("f32", -1.0)
        with code.repeat(turns := code.variable("s32", self.config.top_k)) as turn:
            last.set(reduced([(key < last).where(key, _NO_KEY) for key in keys], Value.max))
            total.set(total + _exp(widened(dtype, [_ordered(last)])[1] - log_total))
            for own, value in ((kept, last), (reach, total)):
                own.set(block.lane.equals(turn).where(value, own))
            if self.config.top_p < 1:
                turns.set((total > self.config.top_p).where(0, turns))
        return _LAST_ID - ((reach >= draw * total).where(kept, _NO_KEY).across(Value.max) & _LAST_ID)

    def _embed(self, block: Block, at: Any, pick: Value) -> None:
        code, count = block.code, 4 // self.table.dtype.itemsize
        scale = code.load("global", at.table_scale.at(0, pick))[0] if self.table_scale else 1
        columns = [block.thread * count + start for start in range(0, self.table.width, WORKERS * count)]
        reads = [at.table.read(pick, column, 1, column < self.table.width) for column in columns]
        for column, read, words in zip(columns, reads, block.receive(reads), strict=True):
            for index, value in enumerate(widened(self.table.dtype, words)):
                block.send(at.embedded, block.number, column + index, [value * scale], read.guard)


def _exp(x: Value) -> Value:
    return (x * _LOG2_E).approximate("ex2")


def _log_total(reduced: _Reducer, logits: list[Value]) -> Value:
    peak = reduced(logits, Value.max)
    return peak + reduced([_exp(logit - peak) for logit in logits], add).approximate("lg2") * (1 / _LOG2_E)


def _from_all(reduced: _Reducer, ids: list[Value], logits: list[Value], draw: Value) -> Value:
    """As `sampling.pick` does."""
    peak = reduced(logits, Value.max)
    weights = [_exp(logit - peak) for logit in logits]
    total, reaches = reduced.before(summed(weights)), []
    for weight in weights:
        reaches.append((weight > 0).where(total := total + weight, -1.0))
    goal = draw * reduced(reaches, Value.max)
    return reduced([(reach >= goal).where(n, _LAST_ID) for n, reach in zip(ids, reaches, strict=True)], Value.min)
