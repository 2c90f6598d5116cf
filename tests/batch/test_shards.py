"""The Parquet and WebDataset layouts: what they hold, and that each row stays in them exactly once."""

import datetime
import errno
import hashlib
import io
import itertools
import json
import os
import shutil
import threading
import tracemalloc
from contextlib import nullcontext
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from jaxaudio import JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.batch.output import formats
from jaxaudio.batch.output.writer import Writer
from jaxaudio.batch.store import Store
from jaxaudio.models.registry import open_model
from tests.batch.jobs import records_in, write_manifest
from tests.batch.kills import ARGUMENTS, assert_data_set, assert_same_rows, numbered_rows, rows_in, write_table
from tests.batch.outputs import before_each_change, changed
from tests.batch.stand_in import Speller
from tests.models.yue2 import support as yue

both_layouts = pytest.mark.parametrize("layout", ["parquet", "webdataset"])
pytestmark = pytest.mark.filterwarnings("ignore:Ignoring the column")
ROWS = numbered_rows(6)
FACTS = ["seconds", "voice", "seed", "flags"]


@pytest.fixture
def layout():
    return "parquet"


@pytest.fixture
def run(layout, tmp_path, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    model, numbers = Speller(), itertools.count()

    def run(rows, output=out, **how):
        manifest = write_table(tmp_path / f"rows{next(numbers)}.parquet", rows)
        return run_batch(manifest, output, model, **ARGUMENTS | {"layout": layout, "rows_per_file": 4} | how)

    return run


@pytest.fixture
def hooks(monkeypatch):
    """Functions to call before each change of the output. They may run jobs, as if on other machines."""
    hooks = []
    monkeypatch.setattr(Writer, "start_commit", lambda writer, prepare: writer.commit(prepare()))
    monkeypatch.setattr(Writer, "each", lambda _, call, items: list(map(call, items)))
    monkeypatch.setattr(Store, "_locked", lambda *_: nullcontext())
    monkeypatch.setattr("jaxaudio.batch.store.clear_staging", lambda staging: None)
    with before_each_change(lambda *_: [hook() for hook in hooks], take_turns=False):
        yield hooks


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def shards_in(folder):
    return sorted(folder.glob("part-*"))


def test_parquet_keeps_types_and_has_small_row_groups(run, out, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "GROUP_ROWS", 2)
    kept = {
        "small": pa.array([1, None, 3], pa.int8()),
        "when": pa.array([datetime.datetime(2020, 1, 2)] * 3, pa.timestamp("ms", "UTC")),
        "price": pa.array([Decimal("1.50")] * 3),
        "tags": pa.array([[], None, ["a"]]),
        "raw": pa.array([b"\xff"] * 3),
        "score": pa.array([float("inf"), 0.5, None], pa.float32()),
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
    }
    for texts in (["A", "B", "C"], ["A", "B", "Changed"]):  # the second time, the shard is copied
        pq.write_table(pa.table({"id": ["a", "b", "c"], "text": texts, **kept}), manifest := tmp_path / "m.parquet")
        run_batch(manifest, out, Speller(), layout="parquet", keep=",".join(kept))
        assert pq.ParquetFile(shards_in(out)[0]).metadata.row_group(0).num_rows <= 2
        table = pa.concat_tables(map(pq.read_table, shards_in(out)))
        assert table.column_names == ["id", "text", *FACTS, *kept, "audio"]
        source = pq.read_table(manifest)
        assert table.drop_columns(["audio", *FACTS]).schema.types == source.schema.types
        assert (
            sorted(table.drop_columns(["audio", *FACTS]).to_pylist(), key=lambda row: row["id"]) == source.to_pylist()
        )
    assert json.loads(table.schema.metadata[b"huggingface"])["info"]["features"] == {"audio": {"_type": "Audio"}}
    assert {audio["path"] for audio in table["audio"].to_pylist()} == {"a.wav", "b.wav", "c.wav"}
    in_record = [records_in(out)[0][name] for name in kept]
    assert in_record == [1, "2020-01-02T00:00:00+00:00", "1.50", [], "/w==", None, "a"]


@pytest.mark.soak
def test_a_shard_holds_a_songs_audio(layout, tmp_path, out):
    model = open_model(yue.TINY, weights="f32", rungs=yue.RUNGS, vae_tile_frames=16, batch_size=1).load()
    song = {"tags": "folk", "lyrics": "rain on the road", "cot": "off", "cfg_scale": 1, "force_seconds": 0.4}
    rows = [song | {"id": "whole", "steps": 2}, song | {"id": "part", "stop_after": "semantic"}]
    summary = run_batch(write_manifest(tmp_path, rows), out, model, layout=layout, sample_rate=44_100)
    assert summary.made == 1 and "stops before its audio" in summary.errors[0]
    [row], record = rows_in(out, layout), records_in(out)[0]
    sound = soundfile.info(io.BytesIO(row["audio"]))
    assert (row["text"], sound.format, sound.channels, sound.samplerate) == (song["lyrics"], "FLAC", 2, 44_100)
    assert record["sha256"] == hashlib.sha256(row["audio"]).hexdigest()


def test_a_column_that_is_kept_later_costs_no_audio(run, out):
    run(ROWS, keep="number")
    assert run(ROWS).made == 0
    assert_data_set(out, "parquet", ROWS)


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.soak), 3])
def test_two_jobs_can_take_rows_out_of_one_shard_at_once(count, run, out, tmp_path, hooks):
    """The second job runs from start to end at each point where the first is about to change the folder."""
    run(ROWS[:count])
    rows = changed(ROWS[:count], {0: {"sentence": "New."}, 1: {"sentence": "Newer."}})
    for point in itertools.count():
        folder, points, made = shutil.copytree(out, tmp_path / f"at{point}"), itertools.count(), []

        def other_job(point=point, folder=folder, points=points, made=made):
            if next(points) == point:
                made.append(run(rows, folder, shard="1/2").made)

        hooks[:] = [other_job]
        made.append(run(rows, folder, shard="0/2").made)
        if len(made) == 1:
            break
        assert made == [1, 1]
        assert_same_rows(rows_in(folder, "parquet"), rows)
    assert point > 5


def test_a_slow_job_does_not_bring_back_a_shard_that_others_have_emptied(run, out, hooks):
    run(ROWS[:3])
    rows = [row | {"sentence": f"New {row['number']}."} for row in ROWS[:3]]
    points = itertools.count()
    hooks.append(lambda: next(points) == 3 and [run(rows, shard=(i, 3)) for i in range(3)])
    run(rows, shard=(0, 2))
    assert_same_rows(rows_in(out, "parquet"), rows)


def test_jobs_that_made_the_same_rows_keep_one_copy(run, out, hooks):
    points = itertools.count()
    hooks.append(lambda: next(points) == 1 and [run(ROWS, shard=(i, 3)) for i in range(3)])
    assert run(ROWS, shard=(0, 2)).made == 3
    assert_same_rows(rows_in(out, "parquet"), ROWS)
    assert run(ROWS).made == 0
    assert_data_set(out, "parquet", ROWS)


def test_an_edited_shard_is_kept(run, out):
    run(ROWS)
    shard = shards_in(out)[0]
    pq.write_table(pq.read_table(shard, columns=["id"]), shard)
    edited = shard.read_bytes()
    assert run(ROWS).made == 4
    assert_data_set(out, "parquet", ROWS)
    assert (out / f"{shard.name}.kept-1").read_bytes() == edited


@both_layouts
def test_an_edit_of_a_text_that_keeps_the_size_is_not_lost(run, out):
    run(ROWS[:1])
    [shard] = shards_in(out)
    shard.write_bytes(edited := shard.read_bytes().replace(b"hallo", b"hello"))
    with pytest.raises(JaxAudioError, match="has changed since it was made"):
        run(changed(ROWS[:1], {0: {"number": -1}}))
    assert (out / f"{shard.name}.kept-1").read_bytes() == edited


def test_a_shard_that_was_copied_without_its_ledger_is_refused(run, out):
    run(ROWS)
    next(out.glob(".parquet-*")).unlink()
    before = stamps(out)
    with pytest.raises(JaxAudioError, match="has lost its records"):
        run(ROWS)
    assert stamps(out) == before


@both_layouts
def test_a_row_that_now_fails_leaves_the_shards_and_its_audio_is_not_lost(run, out, layout):
    run(ROWS)
    rows = [row | {"seed": None} for row in changed(ROWS, {0: {"sentence": "FAIL"}})]
    rows[1]["seed"] = "x"
    for _ in range(2):
        assert run([*rows, rows[2]]).failed == 3  # the duplicate must not take its twin along
        assert_data_set(out, layout, ROWS[2:])
    assert [record["status"] for record in records_in(out)] == ["error"] * 2 + ["ok"] * 4 + ["error"]
    assert [record["number"] for record in records_in(out)] == [*range(6), 2]
    assert run(ROWS).made == 0
    assert_data_set(out, layout, ROWS)
    assert not list(out.glob("*held*"))


def test_a_rejected_row_is_only_in_the_records_until_the_rules_change(run, out):
    rows = changed(ROWS[:1], {0: {"sentence": "aaa"}})  # its samples are all alike, which is silence
    assert run(rows).made == 1
    assert run(rows, retries=1).rejected == 1
    before = stamps(out)
    assert (run(rows, retries=1).rejected, stamps(out)) == (1, before)
    [record] = records_in(out)
    assert (record["status"], record["path"], record["number"], len(record["attempts"])) == ("rejected", None, 0, 2)
    assert not shards_in(out)
    assert run(rows).made == 1
    assert_data_set(out, "parquet", rows)


def test_rows_that_leave_the_manifest_stay(run, out, caplog):
    run(ROWS)
    run(ROWS[:2])
    assert "4 rows that have left the manifest" in caplog.text
    assert run(ROWS).made == 0


def test_the_users_files_stay(out):
    out.mkdir()
    manifest = write_table(out / "part-00000.parquet", ROWS)
    (out / ".huggingface.yaml").write_text("pretty_name: Mine\n")
    before = stamps(out)
    for seed in (0, 1):
        assert run_batch(manifest, out, Speller(), layout="parquet", seed=seed, **ARGUMENTS).made == 6
    assert before.items() <= stamps(out).items()
    [shard] = set(shards_in(out)) - {manifest}
    with pytest.raises(JaxAudioError, match="it is the manifest"):
        run_batch(shard, out, Speller(), layout="parquet")


@pytest.mark.parametrize(("first", "second"), [("files", "parquet"), ("parquet", "webdataset"), ("parquet", "files")])
def test_a_folder_takes_one_layout(run, first, second):
    run(ROWS[:1], layout=first, rows_per_file=None)
    with pytest.raises(JaxAudioError, match=f"holds the {first} layout"):
        run(ROWS[:1], layout=second, rows_per_file=None)


def test_a_ledger_of_a_later_release_is_refused(run, out):
    run(ROWS[:1])
    [ledger] = out.glob(".parquet-*")
    ledger.write_text(ledger.read_text().replace('"version": 2', '"version": 3', 1))
    with pytest.raises(JaxAudioError, match="format version 3"):
        run(ROWS[:1])


@pytest.mark.parametrize("format", [formats.Parquet("wav", dict), formats.WebDataset("wav")], ids=["parquet", "tar"])
def test_a_shard_is_never_whole_in_memory(format, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "GROUP_BYTES", 1_000_000)
    tracemalloc.start()
    try:
        writer = format.create(tmp_path / "shard", [])
        for number in range(100):
            writer.add(formats.Sample(str(number), "", {}, {}, bytes(200_000)))
        writer.close()
        with (tmp_path / "shard").open("rb") as file:
            assert sum(len(audio) for _, audio in format.audio_in(file)) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@both_layouts
def test_new_shards_hold_the_facts_of_each_row_and_end_at_their_size(run, out, layout):
    run(changed(ROWS, {0: {"sentence": "aaa"}}))  # its samples are all alike, which is silence
    found = {row["id"]: row for row in rows_in(out, layout)}
    assert [sum(row["path"] == path.name for row in found.values()) for path in shards_in(out)] == [4, 2]
    for record in records_in(out):
        as_text = {"voice": "", "flags": ",".join(record["flags"])} if layout == "webdataset" else {}
        assert [found[record["id"]][name] for name in FACTS] == [(record | as_text)[name] for name in FACTS]
    assert "silent" in found["r0"]["flags"] and "transcript" not in found["r0"]


@pytest.mark.parametrize("is_text_first", [False, True])
def test_a_second_manifest_cannot_give_a_kept_column_another_type(run, out, is_text_first):
    halves = [ROWS[:3], [row | {"number": "many"} for row in ROWS[3:]]]
    first, second = halves[::-1] if is_text_first else halves
    run(first)
    before = stamps(out)
    with pytest.raises(JaxAudioError, match=r"'int64'.*could not be read together"):
        run(second)
    assert stamps(out) == before
    assert run([row | {"number": str(row["number"])} for row in first + second]).made == 3
    assert pq.read_table(shards_in(out))["number"].type == pa.string()


def test_a_format_that_datasets_does_not_decode_is_named(run, caplog):
    run(ROWS[:1], layout="webdataset", format="ulaw")
    assert "loads ulaw as plain bytes" in caplog.text


def test_a_slow_store_holds_up_the_job_only_when_the_disk_has_its_share(run, out, monkeypatch):
    may_store, commit, wait, waiting = threading.Event(), Writer.commit, Writer.wait_for_commits, []
    monkeypatch.setattr(Writer, "commit", lambda *arguments: may_store.wait(30) and commit(*arguments))

    def noted_wait(writer, unfinished=0):
        if len(writer._commits) > unfinished and not may_store.is_set():
            waiting.append(len(list(out.glob(".*.partial/spooled-*"))))
            may_store.set()
        wait(writer, unfinished)

    monkeypatch.setattr(Writer, "wait_for_commits", noted_wait)
    run(ROWS, rows_per_file=1)
    assert waiting == [3]
    assert_data_set(out, "parquet", ROWS)


def test_the_next_shard_is_filled_while_one_is_still_being_written(run, out, monkeypatch):
    files, add, is_overtaken = [], formats._ParquetFile.add, threading.Event()

    def add_after_the_next(file, sample):
        files.append(file)
        if file is not files[0]:
            is_overtaken.set()
        assert is_overtaken.wait(30)
        add(file, sample)

    monkeypatch.setattr(formats._ParquetFile, "add", add_after_the_next)
    assert run(ROWS).made == len(ROWS)
    assert_data_set(out, "parquet", ROWS)


@pytest.mark.parametrize("failing", [1, 3, 5])
def test_a_shard_that_could_not_take_a_row_is_never_stored(failing, run, out, monkeypatch):
    add = formats._ParquetFile.add

    def add_or_fail(file, sample):
        if sample.id == ROWS[failing]["id"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        add(file, sample)

    with monkeypatch.context() as patch, pytest.raises(JaxAudioError, match="Free some space"):
        patch.setattr(formats._ParquetFile, "add", add_or_fail)
        run(ROWS)
    assert not any(thread.name.startswith("shard") for thread in threading.enumerate())
    assert run(ROWS).made
    assert_data_set(out, "parquet", ROWS)
