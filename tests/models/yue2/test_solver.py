"""The acoustic stage: songs side by side, and the layers that Hopper runs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio import SongRequest, capture
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2.recipe.acoustic import AcousticStage, Chunk
from jaxaudio.models.yue2.recipe.memory import SongSize
from jaxaudio.models.yue2.solver import Counts, layer_memory, velocity
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.job import Usage
from tests.support import assert_equal_to_80_db


def chunk_of(seed, prefix, frames, steps=2):
    rng = np.random.default_rng(seed)
    ids = (rng.integers(100, size=size, dtype=np.int32) for size in (prefix, frames))
    return Chunk(*ids, rng.standard_normal((frames, 64), np.float32), steps)


def solved(acoustic, chunks, dropped=None):
    """Returns the number of midpoint steps that were taken."""
    stage, steps = AcousticStage(acoustic, 2, Usage()), 0
    for chunk in chunks:
        stage.submit(chunk)
    while stage.step():
        steps += 1
        if dropped:
            dropped.pending.is_dropped = True
    return steps


def test_songs_solved_together_equal_each_alone(yue):
    acoustic = yue.recipe.acoustic
    chunks = [chunk_of(0, 40, 3), chunk_of(1, 9, 12, steps=3), chunk_of(2, 7, 30), chunk_of(3, 20, 5)]
    # Each call has one more step, to deliver. The first and the third share theirs.
    assert solved(acoustic, chunks) == 3 + 4 + 3
    for chunk in chunks:
        assert_equal_to_80_db(acoustic.solve_alone(chunk), chunk.pending.result())


@pytest.mark.parametrize("mishap", ["not finite", "cancelled"])
def test_a_song_is_not_spoilt_by_its_neighbour(yue, mishap):
    acoustic, (other, song) = yue.recipe.acoustic, (chunk_of(0, 40, 30), chunk_of(1, 9, 12))
    other.noise[3, 5] = np.nan if mishap == "not finite" else 0
    assert solved(acoustic, [other, song], dropped=other if mishap == "cancelled" else None) == 3
    assert_equal_to_80_db(acoustic.solve_alone(song), song.pending.result())
    if mishap == "not finite":
        with pytest.raises(JaxAudioError, match="not finite"):
            other.pending.result()


@pytest.mark.full
def test_a_capture_gives_each_of_them_its_own_values(yue):
    song = {"style": "folk", "lyrics": "La.", "cot": "off", "steps": 1, "cfg_scale": 1, "force_seconds": 0.12}
    requests = [SongRequest(**song, seed=seed) for seed in (1, 2)]

    def captured(requests, **how):
        with capture(yue, "flow.1", **how) as values:
            yue.engine.run(list(map(yue.prepare, requests)))
        return values

    assert [len(value) for value in captured(requests)["flow.1"]] == [2, 2], "they share each call"
    for values, request in zip(captured(requests, per_request=True), requests, strict=True):
        [alone] = captured([request], per_request=True)
        assert_equal_to_80_db(np.array(alone["flow.1"]), np.array(values["flow.1"]))


@pytest.mark.full
def test_where_hoppers_kernels_cannot_run_the_keys_need_no_room(yue):
    networks, rng = yue.programs.weights.get("flow"), np.random.default_rng(0)
    counts, latents = Counts(np.array([8, 3]), np.array([4, 6])), rng.standard_normal((2, 8, 64), np.float32)
    roomy = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), networks[0].transformer.blank_cache(2, 16))

    def moved(memory, has_kernel):
        attention = replace(yue.attention, has_kernel=has_kernel)
        return jax.jit(velocity, static_argnums=5)(networks, memory, counts, latents, np.float32(0.5), attention)

    result, kept = moved(tight := jax.tree.map(lambda x: x[:, :8], roomy), True)
    assert_equal_to_80_db(moved(roomy, False)[0], result)
    np.testing.assert_array_equal(kept, tight)


def test_what_a_cache_holds_past_its_length_is_left_behind():
    half = jnp.arange(6.0).at[4:].set(jnp.nan).reshape(1, 6, 1)
    memory = layer_memory([KeyValues(half, half)] * 2, jnp.array([4, 2]), 5)
    assert memory.values[..., 0].tolist() == [[0, 1, 2, 3, 0], [0, 1, 0, 0, 0]]


@pytest.mark.full
@pytest.mark.parametrize(("has_kernels", "size"), [(False, SongSize(1, 5000, 9000)), (True, SongSize(4, 1500, 1500))])
def test_the_memory_plan_covers_the_solvers_keys(has_kernels, size):
    model = open_model("synthetic:yue2", device=Backend(None, "gpu", flash_attention=True, matrix_kernels=has_kernels))
    rung, capacity = model.recipe.acoustic.rung(size.frames), model.ladders["capacity"].fit(size.prefix + size.frames)
    task, _ = model.recipe.acoustic.tasks(rung, capacity, size.prefix, size.rows)
    held = size_in_bytes(task.arguments)
    assert held < model.plan_for_size(size).stages["latents"] < held + 2**30


def test_only_several_songs_plan_for_a_solve_beside_their_audio():
    model, song = open_model("synthetic:yue2", device=Backend.of(None, "gpu")), SongSize(1, 100, 500)
    guided, pair = (model.plan_for_size(size).stages for size in (song._replace(rows=2), SongSize.together([song] * 2)))
    assert guided["latents"] == pair["latents"]
    assert guided["audio"] < pair["audio"] > pair["latents"]
