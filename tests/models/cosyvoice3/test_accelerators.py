"""A GPU's path, run on the CPU: several steps a call, a call in flight, and the programs that warming up compiles."""

import pytest

from jaxaudio import SpeechRequest
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.program import compile_all
from jaxaudio.study.packs import open_pack
from tests.models.cosyvoice3.support import END, TINY, forcing, random_voice, recorded
from tests.support import assert_equal_to_80_db, assert_lowers_for_tpu

RUNGS = (
    "batch=1,2 capacity=80,256 prefill=16 prefill_rows=1,2 frames=128 stream_frames=128 flow_rows=1,2 "
    "codec_frames=64 codec_rows=1"
)


@pytest.fixture(scope="module")
def warm(cosy):
    model = open_pack(TINY, rungs=RUNGS, device=Backend.of(cosy.device, "gpu"))
    model.warm_up()
    assert {"prefill", "decode", "flow", "hift"} <= {program.name for program in model.programs if program.variants}
    return model


def jobs_of(model):
    """A stream, two whole texts that end together, and text that arrives in pieces."""
    words = ["And the ", "shadows grow ", "long on the hill."]
    return [
        recorded(model, SpeechRequest("Hi.", voice=random_voice(), seed=1, force_seconds=2), stream=True),
        recorded(model, SpeechRequest("One.", voice=random_voice(5, seed=1), seed=2, force_seconds=0.2)),
        recorded(model, SpeechRequest("Two.", voice=random_voice(0, "", 2), seed=3, force_seconds=0.28)),
        recorded(model, SpeechRequest(words, voice=random_voice()), draws=forcing(*range(100, 130), *[END] * 20)),
    ]


def assert_same_speech(references, jobs):
    for reference, job in zip(references, jobs, strict=True):
        ((expected_tokens, expected),), ((tokens, buffer),) = reference.record, job.record
        assert (job.error, tokens, buffer.frames_done) == (None, expected_tokens, expected.frames_done)
        assert_equal_to_80_db(expected.mel, buffer.mel)


@pytest.mark.full
def test_it_equals_the_cpus_alone_and_batched_and_compiles_nothing_once_warm(cosy, warm):
    compiled = warm.programs.compiled_count
    references, alone, together = jobs_of(cosy), jobs_of(warm), jobs_of(warm)
    for reference, job in zip(references, alone, strict=True):
        cosy.engine.run([reference])
        warm.engine.run([job])
    assert_same_speech(references, alone)

    engine, shapes = warm.new_engine(), []
    for joining in (together[:1], together[1:]):
        for job in joining:
            engine.add(job)
        engine.step()
        shapes.append((engine.stages.lm.rows, engine.stages.lm.capacity))
    while engine.busy:
        engine.step()
        shapes.append((engine.stages.lm.rows, engine.stages.lm.capacity))
    assert_same_speech(references, together)
    rows, capacities = zip(*shapes, strict=True)
    assert (rows[0], max(rows), rows[-1], set(capacities)) == (1, 2, 1, {80, 256})
    assert warm.programs.compiled_count == compiled


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.full
def test_the_programs_guessed_for_a_first_request_are_ones_that_warming_up_compiles(warm, stream):
    job = warm.prepare(SpeechRequest("Hi.", voice=random_voice(), force_seconds=2), stream)
    tasks, compiled = list(warm.recipe.likely_tasks(warm.engine.stages, [job])), warm.programs.compiled_count
    compile_all(tasks)
    assert {task.program.name for task in tasks} >= {"prefill", "decode", "flow", "hift"}
    assert {task.arguments[0] is not None for task in tasks if task.program.name == "flow"} == {stream}  # the cache
    assert warm.programs.compiled_count == compiled


@pytest.mark.full
def test_a_tpus_programs_lower():
    rungs = "batch=2 capacity=128 prefill_rows=1 frames=128 stream_frames=128 flow_rows=1 codec_frames=64 codec_rows=1"
    assert_lowers_for_tpu(TINY, rungs=rungs)
