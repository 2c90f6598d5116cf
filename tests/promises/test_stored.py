"""What users stored with the first release opens whole. Only the public interface is used."""

import io
import json
import shutil

import numpy as np
import pytest
import soundfile

import jaxaudio
from jaxaudio import SongResult
from tests.promises.support import (
    BATCHES,
    CONVERTED_FROM,
    COSY,
    POCKET,
    ROOT,
    RUNGS,
    SONG,
    SPEECH,
    STORED,
    TRANSCRIPT,
    assert_same_sound,
    recording,
)
from tests.support import run_command

BATCH, SONGS, SERVER = (STORED / f"{name}_version_1" for name in ("batch", "songs", "server"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_a_conversion_speaks_as_its_source_does():
    converted, source = (
        jaxaudio.load(folder, weights="f32", rungs=RUNGS[POCKET], batch_size=1).generate("Go on.", **SPEECH)
        for folder in (STORED / "converted_version_1", ROOT / CONVERTED_FROM)
    )
    assert converted.is_noise
    assert_same_sound(source.samples, converted.samples)


@pytest.mark.parametrize("family", BATCHES)
def test_a_batch_resumes_with_nothing_made_again(family, tmp_path):
    model, manifest = BATCHES[family]
    folder = shutil.copytree(BATCH / family, tmp_path / "moved", copy_function=shutil.copyfile)
    before = files_in(folder / "out")
    records = [json.loads(line) for line in before.pop("results.jsonl").splitlines()]
    summary = jaxaudio.run_batch(folder / manifest, folder / "out", ROOT / model, weights="f32")
    assert (summary.made, summary.skipped, summary.errors) == (0, len(records), [])
    after = files_in(folder / "out")
    for old, line in zip(records, after.pop("results.jsonl").splitlines(), strict=True):
        new = json.loads(line)
        assert all(new[key] == old[key] for key in ("id", "line", "status", "path", "seconds", "seed", "truncated"))
        assert new["text"] is not None and new["sample_rate"] in (24000, 48000)
    assert len(after.pop("metadata.jsonl").splitlines()) == len(records)
    assert after == before


def test_a_changed_row_of_a_stored_batch_is_made_again(tmp_path):
    folder = shutil.copytree(BATCH / "pocket_tts", tmp_path / "moved", copy_function=shutil.copyfile)
    rows = folder / "rows.csv"
    rows.write_bytes(rows.read_bytes().replace(b"0.24", b"0.16"))
    summary = jaxaudio.run_batch(rows, folder / "out", ROOT / POCKET, weights="f32", rungs=RUNGS[POCKET])
    assert (summary.made, summary.skipped, soundfile.info(folder / "out" / "a.wav").duration) == (1, 1, 0.16)


def test_a_pocket_voice_file_speaks_as_it_did(pocket):
    audio = pocket.generate("Go on.", voice=BATCH / "pocket_tts" / "me.safetensors", **SPEECH)
    assert_same_sound(soundfile.read(BATCH / "pocket_tts" / "out" / "a.wav")[0], audio.samples)


def test_a_cosyvoice_voice_file_speaks_as_it_did_and_keeps_its_transcript(cosy):
    def speak(**settings):
        return cosy.generate("Go on.", normalize=False, **SPEECH, **settings).samples

    file = BATCH / "cosyvoice3" / "me.safetensors"
    assert_same_sound(soundfile.read(BATCH / "cosyvoice3" / "out" / "a.wav")[0], speak(voice=file))
    assert not np.array_equal(speak(voice=file, voice_text=""), speak(voice=file))
    pytest.importorskip("onnxruntime")
    assert_same_sound(speak(voice=recording(), voice_text=TRANSCRIPT), speak(voice=file))


@pytest.mark.parametrize("folder", [SONGS / "finished", BATCH / "yue2" / "out" / "a"], ids=["sung", "batch"])
def test_a_finished_song_opens_whole(folder):
    song = SongResult.load(folder)
    assert song.stages == ("plan", "semantic", "latents", "audio") and song.is_noise and song.abc_truncated
    assert song.request.to_json().items() >= read_json(folder / "progress.json")["request"].items()
    assert song.abc == (folder / "score.abc").read_bytes().decode()
    np.testing.assert_array_equal(song.codes, np.load(folder / "semantic.npy"))
    np.testing.assert_array_equal(song.latents, np.load(folder / "latent.npy"))
    np.testing.assert_array_equal(song.audio.samples, soundfile.read(folder / "audio.flac", dtype="float32")[0])


def test_a_plan_goes_on_to_the_song_that_it_made_before(yue, tmp_path):
    folder = shutil.copytree(SONGS / "plan", tmp_path / "song")
    plan, finished = SongResult.load(folder), SongResult.load(SONGS / "finished")
    assert (plan.stages, plan.abc, plan.request.lyrics) == (("plan",), finished.abc, SONG["lyrics"])
    yue.run(plan).save(folder)
    song = SongResult.load(folder)
    np.testing.assert_array_equal(song.codes, finished.codes)
    assert_same_sound(finished.audio.samples, song.audio.samples)


def test_the_server_still_has_its_voice(server):
    voice = read_json(SERVER / "replies.json")["voice"]
    assert server.get("/v1/audio/voices").json()["data"][-1].items() >= voice.items()
    request = {"input": "Go on.", "voice": voice["name"], "response_format": "wav", "stream": False, **SPEECH}
    reply = server.post("/v1/audio/speech", json=request)
    assert reply.headers["x-voice"] == voice["id"]
    same_recording = BATCH / "pocket_tts" / "out" / "a.wav"
    assert_same_sound(soundfile.read(same_recording)[0], soundfile.read(io.BytesIO(reply.content))[0])


def test_the_server_still_has_its_song(server):
    song = read_json(SERVER / "replies.json")["song"]
    place, folder = f"/v1/songs/{song['id']}", SERVER / "data" / "songs" / song["id"]
    (listed,) = server.get("/v1/songs").json()["data"]
    assert listed == server.get(place).json() and listed.items() >= song.items()
    assert server.get(f"{place}/audio").content == (folder / "audio.flac").read_bytes()
    assert server.get(f"{place}/score").content == (folder / "score.abc").read_bytes()


def test_an_rknn_manifest_prices_its_engines(tmp_path, capsys):
    folder = shutil.copytree(STORED / "rknn_version_1", tmp_path / "engines")
    before = files_in(folder)
    (record,) = read_json(folder / "rknn-manifest.json")["engines"].values()
    assert run_command("rknn", "plan", folder, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    (engine,) = report["engines"]
    assert (report["chip"], report["checkpoint"], engine["cost_mib"]) == ("rk3588", COSY, 5)
    assert engine["record"].items() >= record.items()
    assert files_in(folder)["flow_estimator_seq32.rknn"] == before["flow_estimator_seq32.rknn"]
