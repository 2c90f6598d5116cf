"""The flow on packed rows and with its KV cache: neither may change a request's mel."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.models.cosyvoice3.flow_stage import FlowStage, fullest
from jaxaudio.models.cosyvoice3.solver import FlowItem, Stream
from jaxaudio.models.registry import open_model
from jaxaudio.nn import stored_linear
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.job import Usage
from tests.models.cosyvoice3.support import random_voice
from tests.support import assert_equal_to_80_db

TOKENS = np.random.default_rng(0).integers(6561, size=200)
VOICE = random_voice(60)  # two chunks, and a part of the third


class Flow:
    """A stage of its own, with a count of the frames that it has solved."""

    def __init__(self, model, kept_frames=800):
        self.usage = Usage()
        self.stage = FlowStage(model.recipe.solver, 4, self.usage, kept_frames)

    def __call__(self, *items):
        results = [self.stage.submit(item) for item in items]
        self.usage.useful.clear()
        self.usage.total.clear()
        while self.stage.step():
            pass
        return [result.result() for result in results]

    @property
    def solved(self):
        return self.usage.useful["flow"]


def pieces(voice, first_token=0, **settings):
    """Three of one stream, each ending with a chunk."""
    stream, heard = Stream(voice), 0
    for chunks in (1, 2, 3):
        end = 25 * chunks - len(voice.tokens) % 25
        yield FlowItem(voice, TOKENS[first_token:][: end + 3], True, stream=stream, heard=heard, **settings)
        heard = 2 * end


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(30, 90))
def test_no_other_choice_fills_a_call_better(sizes, room):
    others = (each for count in range(len(sizes)) for each in itertools.combinations(sizes[1:], count))
    best = max(total for each in others if (total := sizes[0] + sum(each)) <= room)
    chosen = fullest(sizes, room)
    assert chosen[0] == 0 and len(set(chosen)) == len(chosen) and sum(sizes[index] for index in chosen) == best


@settings(max_examples=4)
@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.integers(4, 33), st.booleans(), st.sampled_from([0, 0.7])),
        min_size=2,
        max_size=4,
    )
)
def test_packed_equals_alone(cosy, rows):
    items = [
        FlowItem(random_voice(voice, seed=row), TOKENS[row:][:count], chunked, guidance=guidance)
        for row, (voice, count, chunked, guidance) in enumerate(rows)
    ]
    flow = Flow(cosy)
    for item, mel in zip(items, flow(*items), strict=True):
        assert_equal_to_80_db(flow(item)[0], mel)


def test_without_guidance_a_request_takes_half_the_room(cosy):
    flow = Flow(cosy)
    flow(FlowItem(VOICE, TOKENS[:68], guidance=0))
    assert flow.usage.total["flow"] == flow.solved == 128  # of 256 frames


def test_a_request_that_is_not_finite_spoils_no_other(cosy):
    items = [FlowItem(random_voice(5, seed=row), TOKENS[:45]) for row in range(3)]
    flow = Flow(cosy)
    before, _, after = flow(*items)
    results = flow(items[0], replace(items[1], noise=np.full((100, 80), np.nan, np.float32)), items[2])
    assert flow.usage.total["flow"] == 640 and np.isnan(results[1]).all()
    assert np.array_equal(results[0], before) and np.array_equal(results[2], after)


@pytest.mark.parametrize("guidance", [None, pytest.param(0, marks=pytest.mark.full)])
def test_a_stream_solves_each_chunk_once_and_a_later_one_skips_the_voice(cosy, guidance):
    flow, runs = Flow(cosy), []
    for expected in ([150, 50, 50], [50, 50, 50]):
        runs.append([(flow(item)[0], flow.solved) for item in pieces(VOICE, guidance=guidance)])
        assert [solved for _, solved in runs[-1]] == [count // (2 if guidance == 0 else 1) for count in expected]
    for item, (first, _), (second, _) in zip(pieces(VOICE, guidance=guidance), *runs, strict=True):
        assert np.array_equal(first, second)
        assert_equal_to_80_db(flow(replace(item, stream=None))[0], first)


@pytest.mark.parametrize("kept_frames", [800, 200])
@pytest.mark.full
def test_cached_equals_uncached_while_streams_take_each_others_pages(cosy, kept_frames):
    flow, short_mel = Flow(cosy, kept_frames), replace(VOICE, mel=VOICE.mel[:99])
    voices = [VOICE, VOICE, random_voice(52, seed=1), random_voice(0), short_mel]
    streams = [pieces(voice, row) for row, voice in enumerate(voices)] + [pieces(VOICE, guidance=2)]
    for items in zip(*streams, strict=True):
        for item, mel in zip(items, flow(*items), strict=True):
            assert_equal_to_80_db(flow(replace(item, stream=None))[0], mel)


@pytest.mark.full
def test_rows_of_one_size_as_cudnn_takes_them_equal_packed_ones(cosy, monkeypatch):
    def mels():
        flow, voices = Flow(cosy), [VOICE, random_voice(52, seed=1), VOICE]
        streams = [pieces(voice, row, guidance=row) for row, voice in enumerate(voices)]
        whole = [FlowItem(random_voice(row), TOKENS[: 50 + row], row > 3, guidance=row) for row in range(6)]
        return [mel for items in (*zip(*streams, strict=True), whole, whole[:1]) for mel in flow(*items)], flow

    expected, _ = mels()
    monkeypatch.setattr(cosy.recipe.solver, "needs_even_rows", True)
    results, flow = mels()
    assert flow.usage.total["flow"] == 128 // 2  # the last, with no guidance, has one row
    for pair in zip(expected, results, strict=True):
        assert_equal_to_80_db(*pair)


def test_a_stream_that_is_not_finite_spoils_neither_its_voice_nor_its_pages(cosy):
    flow, noise = Flow(cosy), np.random.default_rng(0).standard_normal((250, 80), np.float32)
    expected = [flow(item)[0] for item in pieces(VOICE, noise=noise)]
    for _ in range(6):  # until every page has held one
        assert all(np.isnan(flow(item)[0]).all() for item in pieces(VOICE, noise=np.r_[noise[:100], np.nan * noise]))
    assert all(map(np.array_equal, (flow(item)[0] for item in pieces(VOICE, noise=noise)), expected))


def test_new_weights_do_not_use_the_old_ones_voices(cosy):
    flow = Flow(cosy)
    flow(next(pieces(VOICE)))
    cosy.recipe.drop_caches()
    flow(next(pieces(VOICE)))
    assert flow.solved == 150


@pytest.mark.parametrize(("memory", "frames"), [("140GiB", 12800), ("22GiB", 800), ("4GiB", 0)])
def test_the_plan_holds_the_cache_that_the_spare_memory_allows(memory, frames):
    model = open_model("synthetic:cosyvoice3", device=Backend.of(None, "gpu"), memory=memory)
    caches = [task.result_shapes() for task in model.compile_tasks() if task.program.name == "flow_cache"]
    plan = model.memory_plan()
    assert plan.resident["stream cache"] == size_in_bytes(caches) == frames * 1_808_640
    assert plan.peak <= model.budget


@pytest.mark.parametrize(("weights", "rungs"), [("bf16", [800, 3200, 12800]), ("f16", [400, 750, 1600, 3200, 12800])])
def test_only_the_fused_blocks_do_without_close_rungs(weights, rungs):
    hopper = Backend(None, "gpu", matrix_kernels=True)
    model = open_model("synthetic:cosyvoice3", device=hopper, weights=weights, rungs="frames=400,750,1600,3200,12800")
    tasks = model.engine.stages.flow.tasks_within(128, 0)
    assert [len(task.arguments[1].noise) // 2 for task in tasks if task.program.name == "flow"] == rungs


def test_a_gate_that_is_folded_into_the_weights_gives_the_same_sum(monkeypatch):
    h, x, weight, gate, bias = (np.random.default_rng(n).standard_normal((16, 16), np.float32) for n in range(5))
    monkeypatch.setattr(stored_linear, "_FOLDED_ROWS", 16)
    with tracing_for(Target("gpu")):
        layer = stored_linear.StoredLinear(weight, bias[0], "f32")
        folded = jax.jit(stored_linear.gated_residual)(h[None], gate[0], layer, x[None])
    assert_equal_to_80_db(h + gate[0] * (x @ weight.T + bias[0]), folded[0])
