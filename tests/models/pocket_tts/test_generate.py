import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning, SpeechRequest
from jaxaudio.models.pocket_tts.config import read_config
from jaxaudio.models.pocket_tts.noise import SeededNoise
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.models.registry import open_model
from jaxaudio.study.packs import open_pack
from tests.models.pocket_tts.folders import TINY
from tests.support import assert_equal_to_80_db

FRAME = 1920
WORDS = ["the", "ferry", "left", "before", "the", "sun", "was", "up"] * 3
LONG = "The ferry left the harbour. Nobody said a word. Where had the gulls gone? We thank him."


def _voice(length):
    backbone = read_config(TINY / "checkpoint" / "config.yaml").flow_lm.transformer
    shape = (backbone.num_layers, 2, length, backbone.heads.key_values, backbone.heads.width)
    return PocketVoice(np.random.default_rng(length).standard_normal(shape, np.float32))


def _request(words, voice, frames, seed, **more):
    return SpeechRequest(" ".join(WORDS[:words]), voice=voice, force_seconds=frames / 12.5, seed=seed, **more)


def _joined(pieces):
    return np.concatenate([piece.samples for piece in pieces])


rows = st.tuples(st.integers(1, 20), st.integers(1, 40), st.integers(1, 11), st.integers(0, 99))


@settings(max_examples=8)
@given(st.lists(rows, min_size=2, max_size=6))
def test_batched_equals_alone_in_any_order(tiny, sizes):
    requests = [
        _request(words, _voice(voice), frames, seed, temperature=seed / 99, steps=1 + seed % 3)
        for words, voice, frames, seed in sizes
    ]
    together, reordered = tiny.generate_batch(requests), tiny.generate_batch(requests[::-1])[::-1]
    for request, size, *batched in zip(requests, sizes, together, reordered, strict=True):
        alone = tiny.generate(request).samples
        assert len(alone) == size[2] * FRAME
        for audio in batched:
            assert_equal_to_80_db(alone, audio.samples)


@pytest.mark.parametrize("frames", [1, 3, 4, 5, 10])
def test_streamed_equals_whole_at_every_seam(tiny, frames):
    request = _request(5, None, frames, 7)
    pieces = [list(tiny.stream(request)) for _ in range(3)]
    assert len(pieces[0][0].samples) == FRAME
    assert_equal_to_80_db(tiny.generate(request).samples, _joined(pieces[0]))
    assert len({tuple(piece.samples.tobytes() for piece in attempt) for attempt in pieces}) == 1


def test_padded_equals_exact(tiny):
    request = _request(9, _voice(30), 7, 3)
    tokens = len(tiny.chunker.chunks(request.text)[0].tokens)
    exact = open_pack(
        TINY, rungs={"batch": [1], "capacity": [30 + tokens + 7], "prefill": [tokens], "codec_frames": [7]}
    )
    assert_equal_to_80_db(exact.generate(request).samples, tiny.generate(request).samples)


def test_a_long_texts_chunks_decode_together_and_stream_alike(tiny):
    request = SpeechRequest(LONG, max_tokens=12, force_seconds=2, seed=1)
    assert len(tiny.chunker.chunks(LONG, 12)) >= 4
    calls = []
    tiny.programs.observer = lambda program, variant, call: (calls.append(program.name), call())[1]
    try:
        whole = tiny.generate(request)
    finally:
        tiny.programs.observer = None
    assert whole.seconds == 2
    assert calls.count("decode") < 25 / 2
    assert_equal_to_80_db(whole.samples, _joined(tiny.stream(request)))


def test_a_seed_gives_the_same_speech_first_later_and_under_load(tiny):
    request = _request(6, None, 6, 7)
    first = tiny.generate(request).samples
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(tiny.generate, [_request(3, None, 9, 1), request] * 4))
    assert np.array_equal(first, tiny.generate(request).samples)
    for audio in loaded[1::2]:
        assert_equal_to_80_db(first, audio.samples)
    assert not np.allclose(first, tiny.generate(request, seed=8).samples, atol=1e-3)


def test_an_unseeded_result_says_how_to_repeat_it(tiny):
    audio = tiny.generate("Hello.", force_seconds=0.3)
    assert audio.is_noise
    assert np.array_equal(audio.samples, tiny.generate("Hello.", force_seconds=0.3, seed=audio.seed).samples)


def test_noise_is_truncated_and_not_clipped():
    noise = SeededNoise(1, 0, 32, temperature=4.0, clamp=1.0)(500)
    assert 0.99 < np.abs(noise).max() < 1
    assert (np.abs(noise) > 0.99).mean() < 0.02
    assert SeededNoise(1, 0, 32, temperature=4.0, clamp=None)(500).std() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed_changes_only_the_length(tiny, speed):
    settings = {"seed": 1, "eos_threshold": -1e9, "frames_after_eos": 4}
    whole = tiny.generate("Hello.", speed=speed, **settings).samples
    assert len(whole) == round(10 * FRAME / speed)
    assert len(_joined(tiny.stream("Hello.", speed=speed, **settings))) == len(whole)


def test_hitting_the_length_limit_is_reported(tiny):
    with pytest.warns(JaxAudioWarning, match="length limit"):
        assert tiny.generate("Hi.", eos_threshold=1e9).truncated
    assert not tiny.generate("Hi.", eos_threshold=-1e9).truncated


def test_closing_a_stream_frees_its_slot(tiny):
    pieces = tiny.stream(LONG * 20, seed=1)
    next(pieces)
    pieces.close()
    tiny.engine.step()
    assert not tiny.engine.jobs
    assert not tiny.engine.busy


def test_a_row_that_overflows_fails_alone(tiny):
    broken = PocketVoice(np.full_like(_voice(5).cache, np.inf))
    good = _request(4, None, 6, 1)
    jobs = [tiny.engine.add(tiny.prepare(request)) for request in (_request(4, broken, 6, 1), good)]
    while tiny.engine.jobs:
        tiny.engine.step()
    assert "not finite" in str(jobs[0].error)
    assert_equal_to_80_db(jobs[1].result.samples, tiny.generate(good).samples)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        *((text, {}, "nothing to say") for text in ("", "  \n", "?!…", "🎉🎉")),
        (None, {}, "must be a string"),
        ("Hi.", {"temperature": -1}, "temperature"),
        ("Hi.", {"temperature": float("nan")}, "temperature"),
        ("Hi.", {"steps": 1.5}, "whole number"),
        ("Hi.", {"speed": 9}, "0.25 to 4"),
        ("Hi.", {"instruct": "Whisper."}, "no setting instruct"),
        ("Hi.", {"tempo": 2}, "Unknown setting tempo"),
        ("Hi.", {"voice": "nobody"}, "neither a file nor a voice"),
        pytest.param("a" * 5_000_001, {}, "limit", id="too long"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(tiny, text, given, message):
    for method in (tiny.generate, tiny.stream):
        with pytest.raises(JaxAudioError, match=message):
            method(text, **given)


def test_after_warm_up_nothing_compiles(tiny):
    tiny.warm_up()
    compilations = []

    def listen(event, seconds, **_):
        compilations.extend([event] * ("backend_compile" in event))

    random = np.random.default_rng(0)
    sizes = random.integers(1, (20, 40, 14, 100), (100, 4)).tolist()
    requests = [_request(w, _voice(v), f, seed, temperature=seed / 50, steps=1 + seed % 2) for w, v, f, seed in sizes]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for request in requests[:20]:
            tiny.generate(request)
        for request in requests[20:30]:
            _joined(tiny.stream(request))
        tiny.generate_batch(requests[30:])
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
        assert compilations, "the listener must be able to hear a compilation"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_streaming_ten_times_the_text_holds_no_more_memory(tiny):
    def peak(repeats):
        tracemalloc.start()
        try:
            for _ in tiny.stream(f"{LONG} " * repeats, seed=1, eos_threshold=-1e9):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(40) < 2 * peak(4)  # two or three chunks are alive at once, as the threads happen to run


def test_the_budget_chooses_the_batch_size_or_refuses():
    plan = open_model(TINY).memory_plan
    assert open_model(TINY, memory=plan(4).peak).batch_size == 4
    with pytest.raises(JaxAudioError, match=r"needs \d+ MiB"):
        jaxaudio.load(TINY, memory=plan(1).peak - 1)
