"""One request's fault, or a stream that nobody reads, leaves the others alone."""

import gc
import pickle
import threading
import warnings

import numpy as np
import pytest

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning, SpeechRequest
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.program import _signature, distinct
from tests.support import PACKS, ROOT, SENTENCES, assert_equal_to_80_db


@pytest.fixture(scope="module")
def tts():
    with warnings.catch_warnings(action="ignore"):
        return jaxaudio.load(PACKS / "pocket_tts" / "tiny", weights="f32", batch_size=4)


@pytest.fixture(scope="module")
def recording():
    return jaxaudio.Audio(np.random.default_rng(0).standard_normal(24_000, np.float32) / 10, 24_000)


def _abandon_in_a_cycle(tts, voice):
    box = [tts.stream("Hello there.", voice=voice, force_seconds=2)]
    box.append(box)
    next(box[0])


def test_the_collector_does_not_wait_for_a_step_that_waits_for_it(tts, recording):
    gc.disable()
    try:
        _abandon_in_a_cycle(tts, recording)
        collector = threading.Thread(target=gc.collect, daemon=True)
        with tts.engine._lock:  # as during a step that waits for the codec's thread
            collector.start()
            collector.join(30)
            assert not collector.is_alive()
            assert len(tts.engine.jobs) == 1
    finally:
        gc.enable()
    tts.engine.step()
    assert not tts.engine.jobs


@pytest.mark.parametrize("rounds", [100, pytest.param(600, marks=pytest.mark.soak)])
def test_streams_abandoned_in_cycles_disturb_no_other_thread(tts, recording, rounds):
    voice = tts.voice(recording)
    request = SpeechRequest("Hello there.", voice=voice, seed=1, force_seconds=0.4)
    expected, finished, failures = tts.generate(request).samples, threading.Event(), []

    def generate():
        while not finished.is_set():
            assert_equal_to_80_db(expected, tts.generate(request).samples)

    def abandon():
        try:
            for _ in range(rounds):
                _abandon_in_a_cycle(tts, voice)
                assert_equal_to_80_db(expected, tts.generate(request).samples)
        finally:
            finished.set()

    def recorded(work):
        try:
            work()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=recorded, args=[work], daemon=True) for work in (abandon, generate)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(600)
    assert not failures and not any(thread.is_alive() for thread in threads)
    gc.collect()
    tts.engine.step()
    assert not tts.engine.jobs


@pytest.mark.parametrize("number", [10**400, 10**5000], ids=["400 digits", "5000 digits"])
@pytest.mark.parametrize("setting", ["noise_clamp", "temperature", "seed"])
def test_a_number_that_no_float_holds_is_refused(setting, number):
    with pytest.raises(JaxAudioError, match=setting):
        SpeechRequest("Hi.", **{setting: number})


def test_a_fault_in_one_requests_draws_fails_only_that_request(starter):
    def overflow(frames):
        raise OverflowError("planted")

    request = SpeechRequest("The ferry leaves.", seed=1)
    sound, faulty = starter.prepare(request), starter.prepare(request, noise=lambda *_: overflow)
    with pytest.raises(OverflowError):
        starter.engine.run([sound, faulty])
    assert_equal_to_80_db(starter.generate(request).samples, sound.result.samples)


def test_a_batch_names_its_failures_and_keeps_the_other_results(starter):
    with pytest.raises(JaxAudioError, match=r"1 of 3 requests failed.*\nRequest 1: ") as caught:
        starter.generate_batch(["One.", "?!", "Three."], seed=1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert list(error.errors) == [1] and error.results[1] is None
    assert_equal_to_80_db(starter.generate("Three.", seed=1).samples, error.results[2].samples)


@pytest.mark.parametrize("call", ["generate(text, **forever)", "generate_batch([text], **forever)", "stream"])
def test_each_truncated_call_warns_at_the_callers_line(starter, call):
    line = "list(tts.stream(text, **forever))" if call == "stream" else f"tts.{call}"
    program = compile(f"for _ in range(3):\n    {line}", "caller.py", "exec")
    with warnings.catch_warnings(record=True, action="default", category=JaxAudioWarning) as seen:
        exec(program, {"tts": starter, "text": "Hi.", "forever": {"eos_threshold": 1e3}})
    assert [(warning.filename, warning.lineno) for warning in seen] == [("caller.py", 2)] * 3


def test_a_recording_in_memory_is_cloned_once(tts, recording):
    twin = jaxaudio.Audio(recording.samples.copy(), 24_000)
    assert tts.voice(twin) is tts.voice(recording)
    assert tts.voice(jaxaudio.Audio(recording.samples, 16_000)) is not tts.voice(recording)
    assert tts.voice(jaxaudio.Audio(recording.samples[::-1], 24_000)) is not tts.voice(recording)


@pytest.mark.parametrize("speed", [1, 1.3])
def test_pieces_join_to_the_whole(starter, speed):
    request = SpeechRequest(" ".join(SENTENCES[:4]), seed=2, speed=speed, max_tokens=20)
    pieces = [piece.samples for piece in starter.generate_pieces(request)]
    assert len(pieces) > 2
    np.testing.assert_array_equal(np.concatenate(pieces), starter.generate(request).samples)


def test_a_long_list_is_prepared_while_the_first_batch_runs(tts, recording, monkeypatch):
    voice, steps, step, seen = tts.voice(recording), [], tts.engine.step, []
    monkeypatch.setattr(tts.engine, "step", lambda: steps.append(None) or step())

    def requests():
        for seed in range(11):
            seen.append(len(steps))
            yield SpeechRequest("Hello there.", voice=voice, seed=seed, force_seconds=0.4)

    audios = tts.generate_batch(requests())
    assert seen[:4] == [0] * 4 and min(seen[4:]) > 0
    assert [audio.seed for audio in audios] == list(range(11))
    alone = tts.generate("Hello there.", voice=voice, seed=10, force_seconds=0.4)
    assert_equal_to_80_db(alone.samples, audios[10].samples)


def test_what_is_compiled_ahead_is_what_a_first_request_runs(monkeypatch):
    asked = []
    monkeypatch.setattr(Backend, "compiles_ahead", True)
    monkeypatch.setattr("jaxaudio.runtime.engine.compile_ahead", asked.extend)
    monkeypatch.setattr("jaxaudio.models.base.compile_ahead", asked.extend)
    model = jaxaudio.load("starter", weights="f32", rungs="prefill=24")
    while_loading = {task.program.name for task in asked}
    model.generate("The ferry leaves.", seed=1, force_seconds=0.4)
    count = model.programs.compiled_count
    assert {"prefill", "decode", "codec"} <= while_loading
    assert len({id(task()) for task in asked}) == count == model.programs.compiled_count


def test_nothing_is_compiled_ahead_where_every_length_is_a_rung(monkeypatch):
    asked = []
    monkeypatch.setattr(Backend, "compiles_ahead", True)
    monkeypatch.setattr("jaxaudio.runtime.engine.compile_ahead", asked.extend)
    monkeypatch.setattr("jaxaudio.models.base.compile_ahead", asked.extend)
    model = jaxaudio.load("starter", weights="f32", rungs={"prefill": range(1, 57)})
    assert model.generate("The ferry leaves.", seed=1, force_seconds=0.4).seconds and not asked


def test_a_job_compiles_what_it_runs_first_and_then_only_the_rungs_that_it_can_reach(monkeypatch):
    asked, rungs = [], "batch=1,2,8 capacity=32,64,512 prefill=16 prefill_rows=1 codec_rows=1,8 codec_frames=4"
    monkeypatch.setattr("jaxaudio.runtime.engine.compile_ahead", lambda tasks: asked.extend(distinct(tasks)))
    model = open_model(ROOT / "jaxaudio/models/pocket_tts/tiny_pack", rungs=rungs).load()
    requests = [jaxaudio.SpeechRequest("Go.", voice=model.workload_voice(0, 0.15), force_seconds=s) for s in (0.3, 2)]
    jobs = [model.engine.add(model.prepare(request)) for request in requests]
    model.engine.compile_for_jobs()
    steps = [task.arguments[0].cache[0].keys.shape[1] for task in asked if task.program.name == "decode"]
    assert steps == [32, 32, 64, 64] and len(asked) < len(model.compile_tasks()) / 2
    while model.engine.busy:
        model.engine.step()
    ran = {(program, key[0]) for program in model.programs for key in program.variants}
    assert all(job.result for job in jobs)
    assert ran <= {(task.program, _signature(task.arguments, task.static)) for task in asked}
