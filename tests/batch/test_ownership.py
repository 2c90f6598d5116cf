"""A job never replaces one of its inputs, nor removes a file that it did not write."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from jaxaudio import Audio, JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.files import LOCK, locked
from jaxaudio.models.local_files import local_files, model_files
from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY, assert_complete, records_in, short_rows, whole_seconds, write_manifest
from tests.batch.outputs import before_each_change
from tests.models.yue2 import support as yue


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def drop_digests(out):
    """Records as the first release wrote them."""
    records = [{key: value for key, value in record.items() if key != "sha256"} for record in records_in(out)]
    (out / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("spelling", ["out/r0.wav", "link/r0.wav", "out/../out/r0.wav", "soft.wav", "hard.wav"])
@pytest.mark.parametrize("how", [{}, {"shard": "0/2"}])
def test_no_row_replaces_another_rows_recording(run, out, tmp_path, spelling, how):
    rows = short_rows(2)
    run(rows[:1], seed=1)
    before = (out / "r0.wav").read_bytes()
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "soft.wav").symlink_to(out / "r0.wav")
    os.link(out / "r0.wav", tmp_path / "hard.wav")
    errors = run([rows[0], rows[1] | {"voice": spelling, "speed": "bad"}], **how).errors
    assert any(error.startswith("Line 1:") and "line 2's own recording" in error for error in errors)
    assert (out / "r0.wav").read_bytes() == before


def test_the_jobs_voice_and_a_seed_tts_lists_real_recordings_are_inputs(run, tiny, out, tmp_path):
    out.mkdir()
    (out / "r0.wav").write_bytes(b"mine")
    assert run([short_rows(1)[0] | {"voice": "synthetic"}], settings={"voice": out / "r0.wav"}).failed == 1
    (tmp_path / "meta.lst").write_text("r0||synthetic|Go on.|out/r0.wav\n")
    assert run_batch(tmp_path / "meta.lst", out, tiny, settings={"force_seconds": 0.16}).failed == 1
    assert (out / "r0.wav").read_bytes() == b"mine"


def test_the_manifest_is_an_input(tiny, tmp_path):
    manifest = write_manifest(tmp_path, short_rows(1)).rename(tmp_path / "r0.wav")
    before = manifest.read_bytes()
    assert "the manifest" in run_batch(manifest, tmp_path, tiny).errors[0]
    assert manifest.read_bytes() == before
    with pytest.raises(JaxAudioError, match="the manifest"):
        run_batch(tmp_path / "results.jsonl", tmp_path, tiny)


def test_the_models_files_are_inputs(tmp_path, out):
    voice = shutil.copytree(TINY, tmp_path / "pack") / "checkpoint" / "embeddings" / "synthetic.safetensors"
    out.mkdir()
    voice.symlink_to(voice.rename(out / "r0.wav"))
    before, model = voice.read_bytes(), open_model(tmp_path / "pack", weights="f32", rungs=FEW_RUNGS).load()
    assert "a file of the model" in run_batch(write_manifest(tmp_path, short_rows(1)), out, model).errors[0]
    assert voice.read_bytes() == before


@pytest.mark.parametrize("edit", ["longer", "trimmed", "same size"])
def test_an_edited_file_is_moved_aside_and_named(run, out, caplog, edit):
    rows, path = short_rows(1), out / "r0.wav"
    run(rows)
    if edit == "same size":
        path.write_bytes(path.read_bytes()[:-4] + b"edit")
        rows[0]["seed"] = 1
    else:
        Audio(np.full(9000 if edit == "longer" else 900, 0.5, np.float32), 24000).save(path)
    edited = path.read_bytes()
    (out / "r0.wav.kept-1").write_bytes(b"older")
    assert run(rows).made == 1 and whole_seconds(path) == 0.16
    assert [(out / f"r0.wav.kept-{number}").read_bytes() for number in (1, 2)] == [b"older", edited]
    assert records_in(out)[0]["kept"] == "r0.wav.kept-2" and "r0.wav.kept-2" in caplog.text


def test_files_cut_short_are_named_and_made_again(run, out, caplog):
    run(short_rows(2))
    os.truncate(out / "r0.wav", 0)
    os.truncate(out / "r1.wav", 100)
    assert run(short_rows(2)).made == 2
    assert_complete(out, short_rows(2))
    assert "r0.wav was cut short" in caplog.text and "r1.wav was cut short" in caplog.text


def test_files_that_the_job_did_not_write_are_kept_even_if_they_come_while_it_runs(run, out, tiny, monkeypatch):
    (out / ".results.partial").mkdir(parents=True)
    (out / ".results.partial" / "notes.txt").write_bytes(b"notes")
    (out / "r0.wav").write_bytes(b"early")
    prepare = tiny.prepare

    def prepare_and_intrude(request, **read):
        if request.seed == 1:
            (out / "r1.wav").write_bytes(b"late")
        return prepare(request, **read)

    monkeypatch.setattr(tiny, "prepare", prepare_and_intrude)
    assert run([row | {"seed": seed} for seed, row in enumerate(short_rows(2))]).made == 2
    assert {b"notes", b"early", b"late"} <= set(contents_of(out).values())


@pytest.mark.parametrize("is_resumed_first", [True, False])
def test_an_edit_of_the_same_size_is_kept_though_its_record_had_no_digest(run, out, is_resumed_first):
    rows = short_rows(2)
    run(rows)
    drop_digests(out)
    if is_resumed_first:
        assert run(rows).skipped == 2
    (out / "r0.wav").write_bytes(edited := (out / "r0.wav").read_bytes()[:-4] + b"edit")
    assert run(rows, seed=1).made == 2
    assert (out / "r0.wav.kept-1").read_bytes() == edited
    assert (out / "r1.wav.kept-1").exists() != is_resumed_first


@pytest.fixture(scope="module")
def singer():
    return open_model(yue.TINY, weights="f32", rungs=yue.RUNGS, vae_tile_frames=16, batch_size=1).load()


@pytest.fixture
def sing(singer, tmp_path, out):
    def sing(*rows, output=out, **how):
        settings = {"style": "folk", "lyrics": "rain", "cot": "off", "stop_after": "plan"}
        return run_batch(write_manifest(tmp_path, rows), output, singer, settings=settings, **how)

    return sing


def test_a_folder_is_not_a_song_for_having_a_file_of_that_name(sing, out):
    (out / "notes").mkdir(parents=True)
    (out / "notes" / "progress.json").write_text('{"done": 3}')
    (out / "notes" / "todo.txt").write_text("mine")
    before = contents_of(out / "notes")
    assert "holds no song" in sing({"id": "notes"}).errors[0]
    assert contents_of(out / "notes") == before


@pytest.mark.parametrize("has_digests", [True, False])
def test_only_an_untouched_song_is_removed(sing, out, has_digests):
    rows = [{"id": id} for id in ("plain", "added", "edited", "nested", "read")]
    assert sing(*rows).made == 5
    if not has_digests:
        drop_digests(out)
        assert sing(*rows).skipped == 5
    (out / "added" / "empty.txt").touch()
    (out / "edited" / "plan.json").write_text((out / "edited" / "plan.json").read_text().replace("rain", "snow"))
    (out / "nested" / "stems").mkdir()
    before = {row["id"]: contents_of(out / row["id"]) for row in rows}
    summary = sing(*rows, {"abc_path": "out/read/plan.json", "steps": "bad"}, seed=1)
    assert (summary.made, summary.failed) == (3, 3)
    assert sorted(path.name for path in out.glob("*kept*")) == ["added.kept-1", "edited.kept-1"]
    for name in ("added.kept-1", "edited.kept-1", "nested", "read"):
        assert contents_of(out / name) == before[name.partition(".")[0]]
    assert (out / "nested" / "stems").is_dir()


def test_a_song_that_another_run_holds_is_left_alone_until_it_lets_go(sing, out):
    rows = [{"id": "held"}, {"id": "free"}]
    sing(*rows)
    with locked(out / "held" / LOCK, "busy"):
        before = contents_of(out / "held")
        summary = sing(*rows, seed=1)
        assert summary.made == 1 and "Another run is writing" in summary.errors[0]
        assert contents_of(out / "held") == before
    (out / "held" / LOCK).touch()  # as a killed run leaves it
    summary = sing(*rows, seed=1)
    assert (summary.made, summary.skipped) == (1, 1)
    assert not list(out.glob("*kept*")) and not list(out.rglob(LOCK))


def test_a_song_is_locked_while_the_job_removes_it(sing, out):
    sing({"id": "song"})
    tried = []

    def intrude(method, name):
        if method == "delete" and name.startswith("song/"):
            with pytest.raises(JaxAudioError, match="busy"), locked(out / "song" / LOCK, "busy"):
                pass
            tried.append(name)

    with before_each_change(intrude):
        assert sing({"id": "song"}, seed=1).made == 1
    assert tried


@pytest.mark.parametrize(("store", "layout"), [("memory", "files")])
def test_in_a_bucket_part_of_a_song_is_replaced_and_the_users_objects_are_kept(sing, job):
    rows, moments = [{"id": "song"}], []
    sing(*rows, output=job.address)
    with before_each_change(lambda *_: moments.append(job.objects())):
        sing(*rows, output=job.address, seed=1)
    whole = job.objects()
    for objects in moments[3:-3:2]:
        job.restore(objects)
        assert sing(*rows, output=job.address, seed=1).failed == 0 and job.names() == sorted(whole)
    job.write("song/notes", b"mine")
    job.write("photos/me.jpg", b"mine")
    summary = sing(*rows, {"id": "photos"}, output=job.address, seed=2)
    assert summary.made == 1 and "holds no song" in summary.errors[0]
    assert job.read("song.kept-1/notes") == job.read("photos/me.jpg") == b"mine"


def test_jobs_and_other_commands_spare_the_same_files_of_a_model(singer, tmp_path, monkeypatch):
    (adapter := tmp_path / "adapter.safetensors").touch()
    monkeypatch.setattr(singer, "options", SimpleNamespace(lora={adapter: 0.5}))
    assert {adapter, singer.checkpoint.root / "pipeline.json"} <= set(model_files(singer)) <= set(local_files(singer))
