"""Every layout on every store: whatever happens to a job, each id ends there once, with its own text and audio."""

import errno
import json
import os

import pytest

from jaxaudio import JaxAudioError
from tests.batch import kills
from tests.batch.outputs import before_each_change, changed
from tests.batch.stand_in import text_in
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Ignoring the column")
ROWS = kills.numbered_rows(6)
NEW_ROWS = [row | {"sentence": f"Now row {row['number']}."} for row in ROWS]
STORED = ROOT / "tests" / "stored" / "batch_089a3b6"
# For rules that the format of a shard and the kind of bucket have no part in.
some_outputs = pytest.mark.parametrize(
    ("layout", "store"), [("files", "disk"), ("files", "memory"), ("parquet", "disk"), ("webdataset", "memory")]
)


def only(*layouts):
    return pytest.mark.parametrize("layout", layouts)


@pytest.fixture(params=["files", "parquet", "webdataset"])
def layout(request):
    return request.param


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.s3)])
def store(request):
    return request.param


def audio_names(job):
    return [name for name in job.names() if name.endswith((".wav", ".parquet", ".tar"))]


def assert_no_wrong_pair(job):
    """What `datasets` would load from an audio folder at this moment."""
    objects = job.objects()
    for name in (name for name in objects if name.endswith("metadata.jsonl")):
        for entry in map(json.loads, objects[name].strip().splitlines()):
            assert text_in(objects[name.removesuffix("metadata.jsonl") + entry["file_name"]]) == entry["text"]


def test_a_finished_job_is_left_as_it_is(job):
    first = job.run(ROWS)
    job.assert_holds(ROWS)
    before, changes = job.objects(), []
    with before_each_change(lambda method, name: changes.append(name)):
        again = job.run(ROWS)
    assert (first.made, again.made, again.skipped, job.objects()) == (6, 0, 6, before)
    assert set(changes) <= {"metadata.jsonl", ".results.probe"}
    assert again.hours == pytest.approx(first.hours) and again.hours > 0 == again.audio_seconds


def test_after_a_kill_at_any_store_call_the_next_run_ends_with_each_id_once(job):
    """Against the first run, rows have a new text, a new kept value, a failure, no change, and no earlier audio."""
    job.run(ROWS[:4])
    rows = changed(
        ROWS[:5], {0: {"sentence": ROWS[0]["sentence"].upper()}, 1: {"speaker": "x"}, 2: {"sentence": "FAIL"}}
    )
    moments = []
    with before_each_change(lambda *_: moments.append(job.objects())):
        assert job.run(rows).made == 2
    moments = [objects for number, objects in enumerate(moments) if objects not in moments[:number]]
    assert len(moments) > 5
    for number, objects in enumerate(moments):
        job.restore(objects)
        assert_no_wrong_pair(job)
        if number % 2:  # the user puts the rows back
            assert job.run(ROWS[:5]).made <= 2
            job.assert_holds(ROWS[:5])
        else:
            assert job.run(rows).made <= 2
            if job.layout == "files":
                job.delete(f"{ROWS[2]['id']}.wav")  # the earlier audio of a row that fails stays, unlisted
            job.assert_holds(rows[:2] + rows[3:])
        assert not [name for name in job.names() if ".kept-" in name]


@pytest.mark.parametrize("calls", [0, 1, 2])
@some_outputs
def test_a_store_that_fills_up_stops_the_job_with_one_message(job, calls):
    room = iter(range(calls))

    def fill(method, name):
        if method != "delete" and "probe" not in name and next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with before_each_change(fill), pytest.raises(JaxAudioError, match=r"No space left.*run the same command again"):
        job.run(ROWS)
    job.run(ROWS)
    job.assert_holds(ROWS)


@some_outputs
def test_an_interrupted_job_stores_what_is_finished(job):
    summaries = []

    def interrupt(summary):
        if summary.made:
            summaries.append(summary)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.run(
            rows := kills.numbered_rows(150),
            on_progress=interrupt,
            rows_per_file=200,
        )
    assert job.run(rows).skipped >= summaries[0].made
    job.assert_holds(rows)


def test_missing_and_cut_objects_are_made_again(job):
    job.run(ROWS, rows_per_file=1)
    lost, cut, *_ = audio_names(job)
    job.delete(lost)
    job.write(cut, job.read(cut)[:50])
    assert job.run(ROWS).made == 2
    job.assert_holds(ROWS)
    assert not [name for name in job.names() if ".kept-" in name]


@pytest.mark.parametrize("edit", ["longer", "same size"])
def test_an_edit_is_never_lost(job, edit):
    job.run(ROWS[:1])
    [name] = audio_names(job)
    content, audio = job.read(name), job.rows()[0]["audio"]
    edited = content + b"more" if edit == "longer" else content.replace(audio, audio[:-4] + b"edit")
    job.write(name, edited)
    if job.layout != "files" and edit != "longer":  # only reading the shard shows it
        with pytest.raises(JaxAudioError, match="has changed since it was made"):
            job.run(NEW_ROWS[:1])
    job.run(NEW_ROWS[:1])
    job.assert_holds(NEW_ROWS[:1])
    assert job.read(f"{name}.kept-1") == edited


@only("files")
def test_a_users_file_is_kept_aside_even_if_it_comes_while_the_job_runs(job):
    job.write("r0.wav", b"early")
    job.write("r0.wav.kept-1", b"older")
    late = ["r3.wav"]
    with before_each_change(lambda _, name: name in late and job.write(late.pop(), b"late")):
        assert job.run(ROWS).made == 6
    job.assert_holds(ROWS)
    kept = {record["kept"]: job.read(record["kept"]) for record in job.records() if "kept" in record}
    assert kept == {"r0.wav.kept-2": b"early", "r3.wav.kept-1": b"late"} and job.read("r0.wav.kept-1") == b"older"


@only("files")
def test_a_row_does_not_replace_a_recording_that_a_later_window_names(job, monkeypatch):
    monkeypatch.setattr("jaxaudio.batch.output.output.WINDOW_ROWS", 1)
    job.write("r0.wav", b"my voice")
    summary = job.run([*ROWS[:5], ROWS[5] | {"voice": f"{job.address}/r0.wav"}], shard="0/2")
    assert "line 6's own recording" in summary.errors[0] and job.read("r0.wav") == b"my voice"


@some_outputs
def test_rows_that_leave_the_manifest_are_not_made_again(job):
    job.run(ROWS)
    job.run(ROWS[:2])
    assert len(job.records()) == 2 and job.run(ROWS).made == 0
    job.assert_holds(ROWS)


def test_the_number_of_shards_can_change(job):
    job.run(ROWS, shard="0/2")
    assert [job.run(ROWS, shard=(part, 3)).made for part in range(3)] == [1, 1, 1]
    kills.assert_same_rows(job.rows(), ROWS)


@some_outputs
def test_a_shard_after_a_whole_job_lists_no_old_text(job):
    for shard in ("0/2", "1/2"):
        job.run(ROWS, shard=shard)
    job.run(NEW_ROWS)
    assert job.run(NEW_ROWS, shard="0/2").made == 0
    kills.assert_same_rows(job.rows(), NEW_ROWS)


@some_outputs
def test_every_results_file_names_the_place_that_has_the_row(job):
    job.run(ROWS)
    rows = NEW_ROWS[:2] + ROWS[2:]
    for shard in ("0/2", "1/2"):
        job.run(rows, shard=shard)
    places = {row["id"]: row["path"] for row in job.rows()}
    for name in ("results.jsonl", "results-0-of-2.jsonl", "results-1-of-2.jsonl"):
        assert all(record["path"] == places[record["id"]] for record in job.records(name))


@only("files")
def test_a_row_that_moves_to_another_split_leaves_the_first(job):
    job.run([ROWS[0] | {"id": "train/a"}, ROWS[1] | {"id": "test/b"}])
    job.run([ROWS[0] | {"id": "train/a"}, ROWS[1] | {"id": "train/b"}])
    assert len(job.records("train/metadata.jsonl")) == 2 and not job.read("test/metadata.jsonl").strip()


def test_a_second_job_runs_only_beside_one_with_other_rows_and_the_same_layout(job):
    other = {"layout": "webdataset" if job.layout == "files" else "files"}
    manifest, tried = kills.write_table(job.scratch / "rows.parquet", ROWS), []

    def start_others(_):
        if not tried:
            tried.append(True)
            for how in ({"shard": "0/2"}, {}, {"shard": "0/1", "seed": 1}, {"shard": "1/3"}, {"shard": "1/2", **other}):
                with pytest.raises(JaxAudioError, match="Another job"):
                    job.run(manifest, **how)
            assert job.run(manifest, shard="1/2").made == 3

    assert job.run(manifest, shard="0/2", on_progress=start_others).made == 3 and tried
    kills.assert_same_rows(job.rows(), ROWS)
    with pytest.raises(JaxAudioError, match=f"holds the {job.layout} layout"):
        job.run(manifest, **other)


@some_outputs
def test_another_list_does_not_replace_a_chapter_but_an_edit_does(job):
    one, two = job.scratch / "ch1.txt", job.scratch / "ch2.txt"
    one.write_text("One begins.\nOne ends.\n")
    two.write_text("Two begins.\nTwo ends.\n")
    job.arguments |= {"columns": None, "keep": None}
    job.run(one)
    before = job.objects()
    with pytest.raises(JaxAudioError, match=r"holds the rows of \S*ch1\.txt.*own output folder"):
        job.run(two)
    assert job.objects() == before
    one = one.rename(job.scratch / "first.txt")
    assert job.run(one).made == 0
    one.write_text("One begins.\nOne goes on.\n")
    assert job.run(one).made == 1
    assert sorted(text_in(row["audio"]) for row in job.rows()) == ["One begins.", "One goes on."]


@some_outputs
def test_a_refused_row_has_its_text_in_its_record(job):
    assert job.run([ROWS[0] | {"id": "../out"}, ROWS[1], ROWS[1], ROWS[2] | {"id": "\ud800"}]).failed == 3
    assert [record["text"] for record in job.records()] == [ROWS[number]["sentence"] for number in (0, 1, 1, 2)]


@some_outputs
def test_the_summary_covers_rows_of_earlier_runs(job):
    rows = changed(ROWS, {0: {"sentence": "aaa"}})  # its samples are all alike, which is silence
    job.run(rows[:3], retries=1)
    summary = job.run(rows, retries=1)
    assert (summary.made, summary.skipped, summary.rejected, summary.retries) == (3, 2, 1, 1)
    assert summary.flags["silent"] == 1 and summary.hours * 3600 == pytest.approx(summary.audio_seconds * 5 / 3)


@pytest.mark.parametrize(
    ("case", "layout", "made"),
    [
        *((f"finished_{layout}", layout, 0) for layout in ("files", "parquet", "webdataset")),
        *((f"killed_{layout}", layout, 2) for layout in ("files", "parquet", "webdataset")),
        ("held_shard", "parquet", 0),
        ("two_versions", "parquet", 0),
        ("bucket_journal", "files", 2),
    ],
)
@pytest.mark.parametrize("store", ["disk", "memory"])
def test_the_output_of_089a3b6_resumes_with_no_row_made_again(job, store, case, made):
    folder = STORED / case / "out"
    stored = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for name, content in stored.items():
        if store == "disk" or not (name.endswith(".lock") or ".partial/" in name):
            job.write(name, content)
    rows = [json.loads(line) for line in (STORED / case / "rows.jsonl").read_text().splitlines()]
    summary = job.run(rows)
    assert (summary.made, summary.skipped) == (made, 4 - made)
    job.assert_holds(rows)
    if case.startswith(("finished", "killed")):
        assert all(job.read(name) == stored[name] for name in audio_names(job) if name in stored)
    rows = changed(rows, {1: {"sentence": "Changed."}})
    assert job.run(rows).made == 1
    job.assert_holds(rows)
    assert not [name for name in job.names() if ".kept-" in name]
    assert job.layout == "files" or not any("seconds" in row for row in job.rows()), "the schema has changed"
