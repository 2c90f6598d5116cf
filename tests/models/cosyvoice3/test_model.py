import queue
import threading

import numpy as np
import pytest

import jaxaudio
from jaxaudio import Audio, JaxAudioError, JaxAudioWarning, SpeechRequest, Timing
from jaxaudio.models.cosyvoice3.text import TextSegment
from jaxaudio.models.registry import open_model
from tests.models.cosyvoice3.support import END, RUNGS, TINY, clip, forcing, need_onnxruntime, random_voice, recorded
from tests.support import run_command

VOICE = random_voice()


@pytest.mark.parametrize(
    ("settings", "prompt", "continues_the_recording"),
    [
        ({}, "You are a helpful assistant.<|endofprompt|>Hello there.", True),
        ({"voice_text": " Other words.\n"}, "You are a helpful assistant.<|endofprompt|>Other words.", True),
        ({"voice_text": ""}, "You are a helpful assistant.<|endofprompt|>", False),
        ({"instruct": "Whisper."}, "You are a helpful assistant. Whisper.<|endofprompt|>", False),
        ({"instruct": "Be a cat.<|endofprompt|>"}, "Be a cat.<|endofprompt|>", False),
        ({"text": "Be a cat.<|endofprompt|>Hi."}, "Be a cat.<|endofprompt|>", False),
    ],
)
def test_the_prompt_is_written_for_the_user(cosy, settings, prompt, continues_the_recording):
    job = cosy.prepare(SpeechRequest(**{"text": "Hi.", "voice": VOICE, **settings}))
    sequence = job.new_sequence(0, next(job.segments.contents))
    sequence.resume()
    assert cosy.tokenizer.decode([token for token in sequence.inputs if token >= 0]) == prompt + "Hi."
    speech = [~token for token in sequence.inputs if token < 0]
    assert speech == [6561, 6563, *(VOICE.tokens if continues_the_recording else [])]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"voice": None}, "jaxaudio voice"),
        ({"voice": "nobody"}, "neither a file nor a voice"),
        ({"text": "?!…"}, "nothing to say"),
        ({"text": "System.<|endofprompt|> "}, "nothing to say"),
        ({"text": iter([" ", "?"])}, "nothing to say"),
        ({"text": iter(["Hello", 3])}, "must be a string"),
        ({"text": iter(["Hello"]), "force_seconds": 1}, "whole"),
        ({"text": "a" * 9000, "split": "upstream"}, "default split"),
        ({"temperature": 0.5}, "no setting temperature"),
        ({"instruct": "x" * 2001}, "2,000 characters"),
        ({"source": clip()}, "Leave out the text"),
        ({"text": "", "source": "missing.wav"}, "not a file"),
        ({"force_seconds": 300}, "at most 299 s"),
        ({"voice": clip(30.1)}, "limit of 30 s"),
        ({"voice": clip(0.05)}, "minimum"),
        ({"voice": clip(rate=8000)}, "16000 or more"),
        ({"voice": Audio(np.zeros(80000, np.float32), 16000)}, "silent"),
    ],
)
def test_a_bad_request_names_its_cause(cosy, settings, message):
    with pytest.raises(JaxAudioError, match=message):
        cosy.generate(**{"text": "Hi.", "voice": VOICE, **settings})


def test_a_seed_gives_the_same_pieces_every_time(cosy):
    def pieces(seed):
        return [piece.samples.tobytes() for piece in cosy.stream("Hi.", voice=VOICE, seed=seed, force_seconds=2)]

    assert pieces(7) == pieces(7) != pieces(8)
    assert len(pieces(7)) == 2


@pytest.mark.parametrize(("tokens", "count"), [(44, 1), (45, 2), (46, 2)])
def test_a_stream_has_the_exact_length_around_a_hop(cosy, tokens, count):
    pieces = list(cosy.stream("Hi.", voice=VOICE, seed=0, force_seconds=tokens / 25))
    assert (len(pieces), sum(len(piece.samples) for piece in pieces)) == (count, 960 * tokens)


@pytest.mark.parametrize("speed", [0.5, 2])
def test_speed_applies_to_whole_and_streamed_audio(cosy, speed):
    request = SpeechRequest("Hi.", voice=VOICE, speed=speed)
    for stream in (False, True):
        job = cosy.prepare(request, stream, forcing(*range(100, 120), END))
        samples = np.concatenate(list(cosy.engine.stream(job))) if stream else cosy.engine.run([job])[0].samples
        assert len(samples) == 20 * 960 / speed


def test_the_segments_of_a_long_text_come_back_in_order(cosy):
    def draws(index):
        return forcing(*[100 + index] * (12 - 2 * index), END)(index)  # the later ones finish first

    job = recorded(cosy, SpeechRequest("The boat drifts on past the pier. " * 20, voice=VOICE), draws=draws)
    (audio,) = cosy.engine.run([job])
    assert job.progress == (len(job.record),) * 2 and 2 < len(job.record) < 6
    first = cosy.engine.run([cosy.prepare(SpeechRequest("Hi.", voice=VOICE), draws=draws)])[0].samples
    np.testing.assert_allclose(audio.samples[: len(first)], first, atol=1e-2)
    assert len(audio.samples) == 960 * job.output_tokens


def test_reaching_the_length_limit_is_reported(cosy):
    job = cosy.prepare(SpeechRequest("a", voice=VOICE), draws=forcing(*range(100, 200)))
    assert cosy.engine.run([job])[0].truncated


def test_a_segment_that_stops_before_speaking_is_tried_again(cosy):
    job = cosy.prepare(SpeechRequest("Hi.", voice=VOICE), draws=forcing(END, 100, 101, END))
    assert len(cosy.engine.run([job])[0].samples) == 2 * 960


def test_text_that_is_slow_to_arrive_holds_up_nobody_and_changes_nothing(cosy):
    words, arriving = ["And the ", "shadows grow ", "long on the hill."], queue.Queue()
    slow = cosy.engine.add(cosy.prepare(SpeechRequest(iter(arriving.get, None), voice=VOICE, seed=3)))
    for word in [*words, None]:
        assert cosy.generate("Hi.", voice=VOICE, force_seconds=0.2).seconds == 0.2
        assert not slow.done
        arriving.put(word)
    while not slow.done:
        cosy.engine.step()
    at_once = cosy.prepare(SpeechRequest(words, voice=VOICE, seed=3))
    np.testing.assert_allclose(slow.result.samples, cosy.engine.run([at_once])[0].samples, atol=1e-2)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_pauses_and_timings_hold_at_another_speed(cosy, is_streamed):
    pieces = ["<break time='1s'/>Hi.<bre", "ak time='0.25s'/> Go.", "<break time='0.5s'/>"]
    request = SpeechRequest(pieces if is_streamed else "".join(pieces), voice=VOICE, speed=2)
    job = cosy.prepare(request, is_streamed, draws=forcing(*range(100, 110), END))
    parts = list(job.timed(cosy.engine.stream(job))) if is_streamed else cosy.engine.run([job])
    assert [timing for part in parts for timing in part.segments] == [Timing("Hi.", 1, 1.2), Timing("Go.", 1.45, 1.65)]
    spans = np.split(np.concatenate([part.samples for part in parts]), [24_000, 28_800, 34_800, 39_600])
    assert [span.any() for span in spans] == [False, True, False, True, False] and len(spans[-1]) == 12_000
    assert cosy.generate(pieces[-1:] if is_streamed else pieces[-1], voice=VOICE).seconds == 0.5


def test_an_error_in_the_text_iterator_reaches_its_caller(cosy):
    def pieces():
        yield "Hello there, good morning to you all "
        raise ConnectionError("the writer went away")

    with pytest.raises(ConnectionError, match="went away"):
        cosy.generate(pieces(), voice=VOICE)
    assert not cosy.engine.jobs


def test_a_stream_rests_while_its_reader_is_behind_and_frees_its_slot_when_closed(cosy, monkeypatch):
    monkeypatch.setattr("jaxaudio.models.speech_job._UNREAD_SECONDS", 0.5)
    running = cosy.new_engine(1)
    job = running.add(cosy.prepare(SpeechRequest("Hi.", voice=VOICE, force_seconds=8), stream=True))
    while running.busy:
        running.step()
    assert len(job.pieces) == 1 and not job.done
    running.cancel(job)
    assert running.run([cosy.prepare(SpeechRequest("Hi.", voice=VOICE, force_seconds=0.2))])[0].seconds == 0.2


def test_closing_a_stream_stops_reading_its_text(cosy):
    gate, left = threading.Event(), threading.Event()

    def pieces():
        try:
            while gate.wait():
                yield "and on "
        finally:
            left.set()

    job = cosy.engine.add(cosy.prepare(SpeechRequest(pieces(), voice=VOICE), stream=True))
    cosy.engine.cancel(job)
    segments, job = job.segments, None
    gate.set()
    segments._pieces = None
    assert left.wait(30) and segments.text_tokens == 0


def test_values_that_are_not_finite_fail_only_their_own_job(cosy):
    loud = random_voice(seed=1)
    loud.mel[:] = 3e38
    bad, good = (cosy.engine.add(cosy.prepare(SpeechRequest("Hi.", voice=v, force_seconds=0.2))) for v in (loud, VOICE))
    while cosy.engine.busy:
        cosy.engine.step()
    assert "not finite" in str(bad.error) and good.result.seconds == 0.2


def test_a_long_source_is_converted_in_parts_with_nothing_lost(cosy):
    need_onnxruntime()
    segments = cosy.prepare(SpeechRequest(voice=VOICE, source=clip(64))).segments
    parts = list(segments.contents)
    assert segments.count == 3 and sum(map(len, parts)) == 64 * 25
    assert not any(isinstance(part, TextSegment) or len(part) > 750 for part in parts)


def test_the_commands_save_a_voice_and_speak_with_it(tmp_path, cosy):
    need_onnxruntime()
    clip().save(wav := tmp_path / "me.wav")
    common = "--model", TINY, "--rungs", RUNGS
    assert run_command("voice", wav, "--voice-text", "Hello.", "-o", tmp_path / "me.safetensors", *common) == 0
    arguments = "Hi.", "--voice", tmp_path / "me.safetensors", "--seed", 1, "--force-seconds", 0.4
    assert run_command("speak", *arguments, "-o", tmp_path / "out.wav", *common) == 0
    expected = cosy.generate("Hi.", voice=wav, voice_text="Hello.", seed=1, force_seconds=0.4)
    assert (tmp_path / "out.wav").read_bytes() == expected.encode()


def test_the_workload_is_the_same_for_every_tokenizer(cosy):
    for model in (cosy, open_model("synthetic:cosyvoice3")):
        job = model.prepare(model.workload(0))
        (segment,) = job.segments.contents
        assert (len(job.voice.tokens), len(segment.ids), segment.forced_tokens) == (150, 30, 250)


@pytest.mark.full
def test_the_synthetic_model_speaks_with_no_files():
    with pytest.warns(JaxAudioWarning, match="noise"):
        model = jaxaudio.load("synthetic:cosyvoice3", rungs="prefill=64 frames=32 codec_frames=64")
    plan = model.memory_plan()
    assert plan.peak - plan.resident["stream cache"] < 4e9  # that takes spare memory, and only once a stream needs it
    audio = model.generate("Gate 7.", voice=clip(0.3), seed=0, force_seconds=0.2)
    assert audio.seconds == 0.2 and 0.001 < audio.samples.std() < 0.9
