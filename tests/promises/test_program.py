"""A program written against the documented interface. An edit that a change forces here needs an upgrade step."""

import io
import json
import re
from contextlib import closing

import numpy as np
import pytest
import soundfile
from safetensors.numpy import save_file

import jaxaudio
from jaxaudio import Audio, JaxAudioError, JaxAudioWarning, SongRequest, SongResult, SpeechRequest, Voice, run_batch
from tests.promises.support import (
    COSY,
    POCKET,
    ROOT,
    SONG,
    SPEECH,
    STORED,
    TRANSCRIPT,
    YUE,
    assert_same_sound,
    load_tiny,
    recording,
)

STAGES = ("plan", "semantic", "latents", "audio")


def joined(pieces):
    pieces = list(pieces)
    assert pieces and all(isinstance(piece, Audio) for piece in pieces)
    return np.concatenate([piece.samples for piece in pieces])


def layer_kinds(values):
    assert all(array.dtype == np.float32 for arrays in values.values() for array in arrays)
    return {re.sub(r"\d+$", "N", name) for name in values}


def test_audio(tmp_path):
    audio = Audio(recording().samples, 16_000, True, 7, True)
    assert (audio.seconds, audio.sample_rate, audio.truncated, audio.seed, audio.is_noise) == (
        0.4,
        16_000,
        True,
        7,
        True,
    )
    for format in ("wav", "flac", "mp3", "opus", "aac", "pcm"):
        audio.save(str(tmp_path / f"a.{format}"))
        assert len((tmp_path / f"a.{format}").read_bytes()) == len(audio.encode(format=format)) > 0
    audio.save(path=tmp_path / "named.bin", format="flac")
    for file in (tmp_path / "named.bin", io.BytesIO(audio.encode())):
        assert_same_sound(audio.samples, soundfile.read(file)[0])


def test_errors_and_warnings(pocket):
    assert issubclass(JaxAudioWarning, UserWarning)
    with pytest.warns(JaxAudioWarning, match="noise"):
        jaxaudio.load(model=str(ROOT / POCKET), weights=None, rungs={"batch": [1], "prefill": (24,)})
    with pytest.warns(JaxAudioWarning, match="cut short"):
        assert pocket.generate("Go.", eos_threshold=1e3).truncated
    for mistake in (
        lambda: SpeechRequest("Go.", speed=9),
        lambda: SongRequest("folk", "la", cot="other"),
        lambda: pocket.generate("?!"),
        lambda: pocket.stream("Go.", instruct="Slowly."),
        lambda: pocket.generate_batch(["Go.", "?!"]),
        lambda: load_tiny(POCKET, rungs="unknown=1"),
        lambda: load_tiny(POCKET, memory="1MiB"),
    ):
        with pytest.raises(JaxAudioError):
            mistake()


@pytest.mark.parametrize("storage", ["bf16", "f16", "int8"])
def test_storage_types(storage):
    model = load_tiny(POCKET, weights=storage, codec_weights="f16", memory=8 << 30)
    assert (model.weights, model.codec_weights) == (storage, "f16")


def test_pocket_tts_speaks_whole_streamed_and_batched(pocket):
    assert (pocket.sample_rate, pocket.batch_size, pocket.family, pocket.is_noise) == (24_000, 2, "pocket_tts", True)
    audio = pocket.generate("Go on.", **SPEECH)
    assert (audio.samples.shape, audio.samples.dtype, audio.seed, audio.truncated) == ((5760,), np.float32, 5, False)
    assert_same_sound(audio.samples, joined(pocket.stream(text="Go on.", **SPEECH)))
    first, second = pocket.generate_batch([SpeechRequest(text="Go on.", seed=5), "Stop."], force_seconds=0.24)
    assert_same_sound(audio.samples, first.samples)
    assert_same_sound(second.samples, pocket.generate("Stop.", seed=second.seed, force_seconds=0.24).samples)
    stream = pocket.stream("Go on.", force_seconds=2)
    assert 0 < next(stream).seconds < 2
    stream.close()
    assert pocket.generate(pocket.workload(0, 0.16)).seconds == 0.16


def test_pocket_tts_settings(pocket):
    plain = pocket.generate("Go on.", **SPEECH).samples
    for setting in ({"temperature": 0.9}, {"steps": 2}, {"noise_clamp": 0.1}, {"speed": 2}):
        assert not np.array_equal(pocket.generate("Go on.", **SPEECH, **setting).samples, plain), setting
    short, longer = (
        pocket.generate("Go on.", eos_threshold=-1e3, frames_after_eos=frames, max_tokens=20, split="upstream")
        for frames in (1, 3)
    )
    assert longer.seconds - short.seconds == pytest.approx(0.16)


def test_pocket_tts_voices(pocket, tmp_path):
    def speak(voice):
        return pocket.generate("Go on.", voice=voice, **SPEECH).samples

    voice = pocket.voice(source=recording())
    assert isinstance(voice, Voice) and pocket.voice_names()[0] == "synthetic"
    voice.save(path=tmp_path / "me.safetensors")
    recording().save(tmp_path / "me.wav")
    for source in (tmp_path / "me.safetensors", str(tmp_path / "me.wav"), recording().encode()):
        assert_same_sound(speak(voice), speak(source))
    assert_same_sound(speak(None), speak(pocket.voice("synthetic")))
    assert not np.array_equal(speak(None), speak(voice))


def test_warming_up_and_releasing():
    model = load_tiny(POCKET, batch_size=1)
    model.warm_up()
    before = model.generate("Go on.", **SPEECH)
    model.release()
    np.testing.assert_array_equal(model.generate("Go on.", **SPEECH).samples, before.samples)


def test_cosyvoice3_has_its_four_modes_and_streams(cosy):
    pytest.importorskip("onnxruntime")
    me = cosy.voice(recording(), text=TRANSCRIPT)
    settings = {"voice": me, "normalize": False, **SPEECH}
    cosy.backends_used.clear()
    modes = [cosy.generate("Go on.", **settings, **mode) for mode in ({}, {"voice_text": ""}, {"instruct": "Slowly."})]
    assert isinstance(me, Voice) and cosy.backends_used == {"xla": 3}
    assert {audio.seconds for audio in modes} == {0.24} and len({audio.samples.tobytes() for audio in modes}) == 3
    assert cosy.generate(source=recording(), voice=me).seconds == pytest.approx(0.4, abs=0.05)
    for audio in cosy.generate_batch(["Go on.", SpeechRequest("Go on.", split="upstream")], **settings):
        assert_same_sound(modes[0].samples, audio.samples)
    assert len(joined(cosy.stream("Go on.", **settings))) == 0.24 * cosy.sample_rate
    with closing(cosy.stream(iter(["G", "o"]), voice=me, voice_text="", seed=5)) as pieces:
        assert next(pieces).samples.any()
    assert isinstance(cosy.workload(0), SpeechRequest)


def test_cosyvoice3_takes_the_npu_options_and_says_that_there_is_none():
    with pytest.raises(JaxAudioError, match="NPU"):
        load_tiny(COSY, rknn=STORED / "rknn_version_1", rknn_budget=100, rknn_core_mask=1)


def test_yue2_runs_whole_or_by_stages(yue, tmp_path):
    with pytest.warns(JaxAudioWarning, match="cut short"):
        song = yue.run(**SONG)
    assert isinstance(song, SongResult) and song.stages == STAGES and song.audio.sample_rate == yue.sample_rate
    assert (song.truncated, song.abc_truncated, song.semantic_truncated) == (True, True, False)
    assert (song.codes.shape, song.latents.shape, song.audio.samples.shape[1]) == ((3,), (3, 64), 2)
    plan = yue.plan(SongRequest(**SONG))
    assert (plan.abc, plan.stages, plan.codes, plan.audio) == (song.abc, STAGES[:1], None, None)
    semantic = yue.generate_semantic(plan)
    np.testing.assert_array_equal(semantic.codes, song.codes)
    assert_same_sound(song.audio.samples, yue.decode_audio(yue.synthesize_latents(semantic, steps=2)).samples)
    semantic.save(folder=str(tmp_path / "song"))
    assert_same_sound(song.audio.samples, yue.run(SongResult.load(folder=tmp_path / "song")).audio.samples)
    mean, deviation = yue.encode_audio(np.tile(song.audio.samples, (2, 1)))
    assert mean.shape == deviation.shape and mean.shape[1] == 64 and (deviation > 0).all()
    assert isinstance(yue.workload(0), SongRequest)


def test_yue2_requests(yue, tmp_path):
    (tmp_path / "score.abc").write_text("X:1\nK:C\nCDE")
    written = {"tags": "folk", "lyrics": "la", "abc_path": "score.abc", "cot": "melody", "id": "mine", "cfg_scale": 2}
    request = SongRequest.from_json(written, tmp_path)
    assert request == SongRequest("folk", "la", abc="X:1\nK:C\nCDE", cot="melody", id="mine", cfg_scale=2)
    assert SongRequest.from_json(json.loads(json.dumps(request.to_json())), None) == request
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": 5, "repetition_penalty": 1.1, "penalty_window": 4}
    sampling |= {"min_tokens": 2, "max_tokens": 2}
    starts = [request, {"style": "folk", "lyrics": "la", "cot": "off"}]
    scored, plain = yue.run_batch(starts, semantic_sampling=sampling, stop_after="semantic")
    assert (scored.abc, plain.abc, scored.request.id) == (request.abc, None, "mine")
    assert all(len(song.codes) == 2 and song.stages == STAGES[:2] for song in (scored, plain))


def test_yue2_options(yue, tmp_path):
    memory = {"memory_saver": True, "attention": "eager", "attention_tile_rows": 16, "packed_projections": False}
    semantic = yue.generate_semantic(**SONG)
    adapter = tmp_path / "adapter.safetensors"
    save_file({"llm2vae.bias": np.full(64, 3, np.float32)}, adapter)
    for lora, is_changed in (({adapter: 0}, False), ({adapter: 0.5}, True)):
        latents = load_tiny(YUE, **memory, cache_alignment=64, lora=lora).synthesize_latents(semantic)
        assert np.allclose(latents, yue.synthesize_latents(semantic), atol=1e-3) != is_changed
    with pytest.raises(JaxAudioError, match=tmp_path.name):
        load_tiny(YUE, vae=tmp_path)


def test_capture(yue):
    with jaxaudio.capture(yue, pattern="vae.encoder.*", reduce=np.ravel) as values:
        yue.encode_audio(np.zeros((3840, 2), np.float32))
    assert layer_kinds(values) == {"vae.encoder.N"} and all(arrays[0].ndim == 1 for arrays in values.values())


@pytest.mark.soak  # every program compiles again
def test_capture_has_the_documented_layers(pocket, cosy, yue):
    with jaxaudio.capture(pocket) as values:
        pocket.generate("Go on.", voice=recording(0.32), **SPEECH)
    assert layer_kinds(values) >= {"lm.N", "mimi.N", "seanet.N", "encoder.N", "encoder.window.N"}
    with jaxaudio.capture(cosy) as values:
        cosy.generate(
            "Go on.", voice=STORED / "batch_version_1" / "cosyvoice3" / "me.safetensors", normalize=False, **SPEECH
        )
    assert layer_kinds(values) >= {"lm.N", "dit.N", "flow.step", "hift.pitch", "hift.source", "hift.N"}
    with jaxaudio.capture(yue) as values:
        yue.encode_audio(yue.run(**SONG | {"cot": "off"}).audio)
    assert layer_kinds(values) >= {"tokens.N", "flow.N", "vae.decoder.N", "vae.encoder.N"}


def test_batch_jobs(pocket, tmp_path):
    rows, out, seen = tmp_path / "rows.csv", tmp_path / "out", []
    rows.write_text("id,text\na,Go on.\nb,?!\nc,Stop.\n")
    checked = run_batch(str(rows), model=ROOT / POCKET, dry_run=True, device="cpu", batch_size=1)
    assert (checked.rows, checked.failed, checked.made) == (3, 1, 0)
    how = {"format": "flac", "seed": 4, "settings": {"force_seconds": 0.16}, "ray": None}
    part = run_batch(rows, out, pocket, shard="0/3", on_progress=seen.append, **how)
    assert (part.made, part.audio_seconds, part.truncated, part.is_noise) == (1, 0.16, 0, True)
    assert seen and part.padding and sum(part.workers.values()) == 1 and part.wall_seconds > 0
    whole = run_batch(manifest=rows, output=out, model=pocket, **how)
    assert (whole.made, whole.skipped, whole.failed, whole.results) == (1, 1, 1, str(out / "results.jsonl"))
    assert "Line 3" in whole.errors[0] and soundfile.info(out / "c.flac").duration == 0.16
