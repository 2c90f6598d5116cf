"""Properties of the whole pipeline, on the tiny pack's weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.stages import completed
from jaxaudio.study.packs import open_pack, snr_db
from tests.models.yue2.support import PLANNED, RUNGS, TINY, assert_same_song, short_song
from tests.support import assert_equal_to_80_db

pytestmark = pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")


def test_stages_apart_equal_one_run_that_reuses_the_cache(yue):
    request = short_song(**PLANNED)
    with pytest.warns(JaxAudioWarning, match="max_tokens"):
        whole = yue.run(request)
    plan = yue.plan(request)
    assert (plan.stages, plan.abc, plan.abc_truncated, plan.audio) == (("plan",), whole.abc, True, None)
    semantic = yue.generate_semantic(plan)
    assert (len(semantic.codes), semantic.semantic_truncated, semantic.truncated) == (10, False, True)
    latents = yue.synthesize_latents(semantic)
    assert_same_song(whole, replace(semantic, latents=latents, audio=yue.decode_audio(latents)))


def test_batched_equals_alone(yue):
    requests = [
        short_song(seed=1, force_seconds=0.2),
        short_song(seed=2, semantic_sampling={"temperature": 2.0, "top_k": 5}, steps=3),
        short_song(seed=3, cfg_scale=3),
        short_song(seed=4),
    ]
    songs = yue.run_batch(requests)
    for request, song in zip(requests, songs, strict=True):
        assert_same_song(yue.run(request), song)
    assert songs[0].codes.tolist() != songs[3].codes[:5].tolist()


@pytest.mark.full
def test_exact_shapes_and_every_memory_control_leave_the_song_alone(yue):
    request = short_song(force_seconds=1.0)
    reference = yue.run(request)
    known = len(reference.prefix)
    model = open_pack(
        TINY,
        rungs={"batch": [1], "capacity": [known + 26], "prefill": [known - 1], "frames": [27], "codec_frames": [25]},
        attention="eager",
        attention_tile_rows=4,
        packed_projections=False,
        cache_alignment=known + 26,
        vae_tile_frames=9,
        memory_saver=True,
    )
    job, held = model.engine.add(model.prepare(request)), []
    while not job.done:
        model.engine.step()
        held.append(tuple(model.programs.weights.on_device))
    assert list(dict.fromkeys(held)) == [("tokens",), ("flow",), ("codec",)]
    assert_same_song(reference, job.result)


def test_capacities_are_aligned():
    assert open_model(TINY, rungs="capacity=100,300", cache_alignment=256).ladders["capacity"].rungs == (256, 512)


@given(frames=st.integers(1, 48), core=st.integers(5, 16))
def test_tiled_equals_whole_at_every_seam(yue, frames, core):
    latents = np.random.default_rng(frames).normal(size=(frames, 64)).astype(np.float32)
    whole, tiled = (completed(yue.recipe.codec.decode(latents, size)) for size in (frames, core))
    assert whole.shape == (1920 * frames - 64, 2)
    for seam in range(0, len(whole), 1920 * core):
        near = slice(max(0, seam - 100), seam + 100)
        assert_equal_to_80_db(whole[near], tiled[near])


@pytest.mark.parametrize("length", [1920 * 40 - 65, 1920 * 40 - 64, 1920 * 32 + 1])
def test_tiled_encoding_equals_whole(yue, monkeypatch, length):
    samples = np.random.default_rng(0).normal(size=(length, 2)).astype(np.float32) / 4
    tiled, _ = yue.encode_audio(samples)
    monkeypatch.setattr(yue.recipe.codec, "_core", 48)
    assert len(tiled) == (length + 64) // 1920
    assert_equal_to_80_db(yue.encode_audio(samples)[0], tiled)


@pytest.mark.full
@pytest.mark.parametrize(("weights", "floor"), [("bf16", 40), ("int8", 20)])
def test_narrow_weights_stay_close(yue, weights, floor):
    semantic = yue.generate_semantic(short_song())
    model = open_pack(TINY, rungs=RUNGS, vae_tile_frames=16, weights=weights, codec_weights="f16")
    assert snr_db(yue.run(semantic).audio.samples, model.run(semantic).audio.samples) > floor
    assert len(model.generate_semantic(short_song()).codes) == 10


@pytest.mark.full
def test_warm_up_leaves_nothing_to_compile_and_release_drops_it():
    model = open_pack(TINY, rungs="batch=1,2 capacity=64,128 prefill=64 frames=32 codec_frames=48", vae_tile_frames=16)
    model.warm_up()
    compiled = model.programs.compiled_count
    requests = [short_song(force_seconds=1.2), short_song(**PLANNED), short_song(**PLANNED), short_song(cfg_scale=2)]
    songs = model.run_batch(requests)
    assert model.programs.compiled_count == compiled
    model.release()
    assert model.programs.compiled_count == 0
    assert_same_song(songs[0], model.run(requests[0]))


@pytest.mark.parametrize("stage", ["semantic", "latents"])
def test_cancelling_one_job_leaves_the_other(yue, stage):
    engine = yue.new_engine()
    leaving, staying = (engine.add(yue.prepare(short_song(seed=seed))) for seed in (1, 2))
    while leaving.stage != stage or not leaving.progress[0]:
        engine.step()
    engine.cancel(leaving)
    while engine.busy:
        assert leaving not in engine.step()
    assert_same_song(yue.run(short_song(seed=2)), staying.result)


def test_songs_that_do_not_fit_together_take_turns(yue, monkeypatch):
    engine = yue.new_engine()
    first, second = (engine.add(yue.prepare(short_song())) for _ in range(2))
    monkeypatch.setattr(yue, "budget", yue.plan_for_size(first.size).peak)
    while not first.done:
        assert second.stage == "waiting"
        engine.step()
    while engine.busy:
        engine.step()
    assert_same_song(first.result, second.result)


def test_a_song_too_large_for_the_budget_is_refused_with_the_amount():
    model = open_model(TINY, memory="150MiB")
    model.check(short_song())
    with pytest.raises(JaxAudioError, match=r"up to 9,000 codes .* needs \d+ MiB of memory, but has 150 MiB"):
        model.check(short_song(force_seconds=None))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda yue: yue.run(short_song(force_seconds=990)), "do not fit the context"),
        (lambda yue: yue.run(short_song(semantic_sampling={"max_tokens": 9})), "Set both"),
        (lambda yue: yue.run("folk"), "Give a SongRequest"),
        (lambda yue: yue.run(yue.plan(short_song()), lyrics="other"), "different lyrics"),
        (lambda yue: yue.run(replace(yue.plan(short_song()), codes=np.array([32768]))), "from 0 to 32767"),
        (lambda yue: yue.run(replace(yue.plan(short_song()), codes=np.zeros(0, int))), "before its first code"),
        (lambda yue: yue.decode_audio(np.zeros((3, 63))), r"\[frames, 64\]"),
        (lambda yue: yue.decode_audio(np.full((3, 64), 3e38)), "not finite"),
        (lambda yue: yue.encode_audio(np.zeros((1919, 2))), "1920 or more"),
        (lambda yue: yue.prepare(short_song(), stream=True), "cannot be streamed"),
        (lambda yue: open_model(TINY, attention="flash", device="cpu"), "NVIDIA"),
    ],
)
def test_mistakes_are_named(yue, call, message):
    with pytest.raises(JaxAudioError, match=message):
        call(yue)
