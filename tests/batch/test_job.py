import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import soundfile

from jaxaudio import JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.models.registry import open_model
from tests.batch.jobs import (
    TINY,
    assert_complete,
    records_in,
    seeds_in,
    short_rows,
    stamps_in,
    whole_seconds,
    write_manifest,
)


def rewritten(out, action):
    before = stamps_in(out)
    action()
    return {name for name, stamp in stamps_in(out).items() if before.get(name) != stamp}


def test_each_row_gets_its_own_audio_across_windows(run, out, tiny, monkeypatch):
    monkeypatch.setattr("jaxaudio.batch.output.output.WINDOW_ROWS", 4)
    rows = [row | {"force_seconds": 0.08 * (1 + number % 5)} for number, row in enumerate(short_rows(10))]
    summary = run(rows)
    assert_complete(out, rows)
    assert (summary.rows, summary.made, summary.audio_seconds) == (10, 10, pytest.approx(2.4))
    assert 0 < summary.padding["codec"] < 1
    for row, record in zip(rows, records_in(out), strict=True):
        alone = tiny.generate(row["text"], seed=record["seed"], force_seconds=row["force_seconds"])
        written = soundfile.read(out / record["path"])[0]
        assert abs(written - alone.samples.clip(-1, 1)).max() < 2e-4 < abs(written).max()


def test_a_seed_depends_only_on_the_jobs_seed_and_the_id(run, out):
    run(short_rows(4))
    first = seeds_in(out)
    shutil.rmtree(out)
    run(short_rows(4)[::-1])
    assert seeds_in(out) == first and len(set(first.values())) == 4
    assert run(short_rows(4), seed=1).made == 4
    assert not set(seeds_in(out).values()) & set(first.values())


def test_only_what_is_missing_damaged_or_changed_is_made_again(run, out):
    rows = short_rows(6)
    run(rows)
    (out / "r0.wav").unlink()
    os.truncate(out / "r1.wav", 100)
    rows[2]["text"] = "Go in."
    rows[3]["speed"] = 1.0
    assert rewritten(out, lambda: run(rows[::-1])) == {"r0.wav", "r1.wav", "r2.wav"}
    assert_complete(out, rows[::-1])


def test_a_voice_file_counts_by_its_content(run, out, tmp_path):
    voices = TINY / "checkpoint" / "embeddings"
    rows = [short_rows(1)[0] | {"voice": "me.safetensors"}]
    made = []
    for source in ("synthetic", "synthetic", "synthetic_no_pad"):
        shutil.copyfile(voices / f"{source}.safetensors", tmp_path / "me.safetensors")
        made.append(run(rows).made)
    assert made == [1, 0, 1]


def test_a_model_counts_by_its_content_and_precision_but_not_its_place_or_rungs(tmp_path):
    copy = shutil.copytree(open_model("starter").checkpoint.root, tmp_path / "copy")
    original = model_fingerprint(open_model("starter"))
    assert model_fingerprint(open_model(copy, batch_size=2, rungs="capacity=64", memory="9GiB")) == original
    assert model_fingerprint(open_model(copy, weights="f32")) != original
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    assert model_fingerprint(open_model(copy)) != original


def test_a_run_on_part_of_the_manifest_does_not_cost_the_rest(run, out):
    rows = short_rows(3)
    run(rows)
    run(rows[:1])
    assert len(records_in(out)) == 1
    assert run(rows).skipped == 3
    assert_complete(out, rows)


def test_bad_rows_are_recorded_with_their_lines_and_the_rest_go_on(tiny, tmp_path, out):
    good = short_rows(2)
    (tmp_path / "noise.wav").write_bytes(b"not audio")
    out.mkdir()
    (out / "link").symlink_to(tmp_path)
    bad = [
        {"id": "R0", "text": "Twice."},
        {"id": "../escape", "text": "Out."},
        {"id": "link/escape", "text": "Out."},
        {"text": "?!"},
        {"text": "Hi.", "voice": "nobody"},
        {"text": "Hi.", "voice": "noise.wav"},
    ]
    manifest = write_manifest(tmp_path, [good[0], *bad, good[1] | {"id": "deep/r1"}])
    manifest.write_text(manifest.read_text() + '{"text": \n')
    for made in (2, 0):
        summary = run_batch(manifest, out, tiny)
        records = records_in(out)
        assert (summary.made, summary.failed) == (made, 7)
        assert [record["line"] for record in records if record["status"] == "ok"] == [1, 8]
        assert [record["error"][:7] for record in records if record["error"]] == [f"Line {n}:" for n in "2345679"]
    assert "duplicate of the one on line 1" in records[1]["error"]
    assert whole_seconds(out / "deep" / "r1.wav") == 0.16
    assert not (tmp_path / "escape.wav").exists()


def test_a_row_does_not_replace_its_own_recording_or_a_folder(run, out):
    (out / "r1.wav").mkdir(parents=True)
    (out / "r0.wav").write_bytes(b"mine")
    rows = short_rows(2)
    errors = run([rows[0] | {"voice": "out/r0.wav"}, rows[1]]).errors
    assert "own recording" in errors[0] and "is a folder" in errors[1]
    assert (out / "r0.wav").read_bytes() == b"mine"


def test_shards_split_the_rows_and_another_split_goes_on_from_them(run, out):
    rows = short_rows(5)
    assert [run(rows, shard=shard).made for shard in ("0/3", (1, 3))] == [2, 2]
    assert [record["id"] for record in records_in(out, "results-1-of-3.jsonl")] == ["r1", "r4"]
    assert rewritten(out, lambda: run(rows)) == {"r2.wav"}
    run([row | {"text": "Go in."} for row in rows])
    assert run(rows, shard="0/3").made == 2, "that shard's records are older than the files"
    with pytest.raises(JaxAudioError, match="from 0 to N - 1"):
        run(rows, shard="3/3")


@pytest.mark.parametrize("format", ["flac", "mp3", "opus"])
def test_formats(run, out, format):
    run(short_rows(1, 0.48), format=format)
    assert soundfile.info(out / f"r0.{format}").duration == pytest.approx(0.48, abs=0.1)


def test_a_full_disk_leaves_a_folder_that_resumes(run, out, monkeypatch):
    rows, write, room = short_rows(8), Path.write_bytes, iter(range(3))

    def write_until_full(path, content):
        if next(room, None) is None:
            write(path, content[:50])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(JaxAudioError, match=r"No space left.*run the same command again"):
            run(rows)
    kept = [whole_seconds(path) for path in out.glob("*.wav")]
    with (out / "results.jsonl").open("a") as journal:
        journal.write('{"version": 1, "id": "r')
    assert run(rows).skipped == len(kept) > 0
    assert_complete(out, rows)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "Mine."}\n', "not a results file"),
        (json.dumps({"version": 2, "line": 1, "status": "ok", "path": "a"}), "Upgrade jaxaudio"),
    ],
)
def test_a_results_file_that_this_release_did_not_write_is_left_alone(run, out, content, cause):
    out.mkdir()
    (out / "results.jsonl").write_text(content)
    with pytest.raises(JaxAudioError, match=cause):
        run(short_rows(1))
    assert (out / "results.jsonl").read_text() == content


def test_any_fault_in_checking_a_row_fails_that_row_alone(run, tiny, monkeypatch):
    check = tiny.check
    monkeypatch.setattr(tiny, "check", lambda request: 1 / request.seed and check(request))
    summary = run([row | {"seed": seed} for seed, row in enumerate(short_rows(3))])
    assert (summary.made, summary.failed) == (2, 1) and "ZeroDivisionError" in summary.errors[0]
