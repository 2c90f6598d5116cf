"""The forms that only accelerators run: on the CPU in float32, and traced in their 16-bit types."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.study.packs import open_pack
from tests.models.yue2.support import PLANNED, RUNGS, TINY, assert_same_song, short_song
from tests.support import assert_lowers_for_tpu


@pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
@pytest.mark.full
def test_a_gpus_path_equals_the_cpus_alone_and_batched_and_compiles_nothing_once_warm(yue):
    """Several steps a call, a call in flight, a batch that grows and shrinks, and a cache that moves up a rung."""
    rungs = RUNGS.replace("capacity=128", "capacity=64,128")
    model = open_pack(TINY, rungs=rungs, vae_tile_frames=16, device=Backend.of(yue.device, "gpu"))
    model.warm_up()
    compiled = model.programs.compiled_count
    song = short_song(force_seconds=1.2)
    longer = replace(song, lyrics=song.lyrics + "1" * (40 - len(yue.plan(song).prefix)))  # its codes pass position 64
    requests = [longer, song, short_song(cfg_scale=2, force_seconds=0.12)]
    requests += [short_song(**PLANNED, seed=seed) for seed in (3, 4)]
    references = [yue.run(request) for request in requests]
    for reference, request in zip(references, requests, strict=True):
        assert_same_song(reference, model.run(request))
    for reference, song in zip(references, model.run_batch(requests), strict=True):
        assert_same_song(reference, song)

    engine, shapes = model.new_engine(), []
    jobs = [engine.add(model.prepare(requests[0]))]
    while engine.busy:
        engine.step()
        shapes.append((engine.stages.semantic.rows, engine.stages.semantic.capacity))
        if len(jobs) == 1:
            jobs.append(engine.add(model.prepare(requests[1])))
    for reference, job in zip(references, jobs, strict=False):
        assert_same_song(reference, job.result)
    assert list(dict.fromkeys(shapes)) == [(1, 128), (2, 128), (1, 64)]
    assert model.programs.compiled_count == compiled


@pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
@pytest.mark.full
@pytest.mark.parametrize("memory_saver", [False, True])
def test_one_songs_audio_is_decoded_while_the_next_is_solved_unless_memory_is_short(yue, memory_saver):
    device = Backend.of(yue.device, "gpu")
    model = open_pack(TINY, rungs=RUNGS, vae_tile_frames=16, device=device, memory_saver=memory_saver)
    requests = [short_song(force_seconds=1.2, steps=steps) for steps in (2, 4)]  # which cannot be solved together
    jobs, steps = [model.engine.add(model.prepare(request)) for request in requests], []
    while model.engine.busy:
        steps.append({job.stage for job in model.engine.step() if job.progress[0]})
    assert ({"audio", "latents"} in steps) != memory_saver
    for request, job in zip(requests, jobs, strict=True):
        assert_same_song(yue.run(request), job.result)


@pytest.mark.parametrize(
    "controls",
    [{}, {"attention_tile_rows": 4, "packed_projections": False, "memory_saver": True}],
    ids=["plain", "lean"],
)
@pytest.mark.full
def test_a_tpus_programs_lower(controls):
    assert_lowers_for_tpu(TINY, rungs=RUNGS.replace("batch=1,2", "batch=2"), vae_tile_frames=16, **controls)


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_gpu_programs_have_no_sort_or_branch(monkeypatch, weights):
    backend, texts = Backend(None, "gpu", flash_attention=True), {}
    rungs = RUNGS.replace("batch=1,2", "batch=2")
    model = open_model(TINY, rungs=rungs, vae_tile_frames=16, weights=weights, device=backend)
    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn(jax.nn.dot_product_attention, texts))
    for task in model.compile_tasks():
        if task.program.name not in ("slots", "plan"):
            texts[task.program.name] = str(task.program.trace(backend.target(), task.arguments, task.static).jaxpr)
    assert texts.pop("flash") == np.dtype("bfloat16")
    assert texts.keys() == {"prefill", "semantic", "latents", "audio"}
    assert " scan[" in texts["semantic"]
    for text in texts.values():
        assert not [name for name in (" sort[", " top_k[", " while[", " cond[") if name in text]


def without_cudnn(attention, seen):
    def plain(queries, *arguments, implementation, **options):
        seen["flash"] = queries.dtype
        return attention(queries, *arguments, **options)

    return plain


def test_a_decode_call_leaves_an_idle_rows_cache_alone(yue):
    """A finished song's row is idle in the call that runs ahead, and its cache is taken only afterwards."""
    decoder = yue.recipe.decoders["semantic"]
    state = decoder.mover.blank(rows=2, capacity=128)._replace(length=np.int32([5, 9]))
    sequence = yue.prepare(short_song()).prompts.sequence(yue.plan(short_song()))
    sequence.slots = [0]
    keys = np.asarray(decoder.decode(state, [sequence], 2)[0].cache[0].keys, np.float32)
    running, idle = np.split(keys, 2)
    assert running[:, 5].any() and not idle.any()
