"""The files layout in a bucket, on fsspec's memory://. test_s3.py has a real server."""

import hashlib
import json
import sys
import threading
import uuid
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxaudio.batch import bucket_uploads, run_batch, storage
from jaxaudio.batch.addresses import explained, is_address
from jaxaudio.batch.bucket_files import BucketFiles
from jaxaudio.batch.bucket_journal import BucketJournal
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import open_store
from jaxaudio.errors import JaxAudioError
from tests.batch.jobs import short_rows, write_manifest


class Killed(BaseException):
    pass


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(bucket_uploads, "_GATHER_SECONDS", 0)
    yield f"memory://{uuid.uuid4().hex}/out"
    MemoryFileSystem.store.clear()


@pytest.fixture
def objects(address):
    return fsspec.get_mapper(address)


def records_of(objects, name="results.jsonl"):
    return [json.loads(line) for line in objects[name].splitlines()]


def make(address, wanted, shard=None, meanwhile=lambda: None):
    """A job without a model. `wanted` maps ids to the audio, or to a song's files. Returns the ids that it made."""
    with closing(RowIndex()) as index:
        output, finished = BucketFiles(open_store(address), shard, index, False), []
        with output.opened():
            for line, (id, content) in enumerate(wanted.items(), 1):
                files, path = (content, id) if isinstance(content, dict) else ({"": content}, f"{id}.wav")
                row = Row(line, id, path, SimpleNamespace(text=id, seed=0), ascii(content), "", 1.0)
                if output.is_made(row):
                    continue
                if row.replaces:
                    output.check_replaceable(row)
                whole = b"".join(files.values())
                facts = {"size": len(whole), "sha256": hashlib.sha256(whole).hexdigest(), "files": files}
                finished.append((row, Outcome(line, seconds=1.0, **facts)))
            meanwhile()
            output.commit(finished)
    return [row.id for row, _ in finished]


def watch_requests(monkeypatch, before):
    """Calls `before(kind, name)` ahead of each request to the bucket."""

    def watch(kind):
        request = getattr(storage.BucketStore, kind)

        def watched(store, *arguments, **options):
            before(kind.strip("_"), arguments[0] if arguments else "")
            return request(store, *arguments, **options)

        monkeypatch.setattr(storage.BucketStore, kind, watched)

    for kind in ("list", "exists", "open", "_upload", "copy", "delete"):
        watch(kind)


def test_a_job_in_a_bucket_gives_what_it_gives_on_a_disk(tiny, tmp_path, out, address, objects):
    rows = [*short_rows(3), {"id": "in/side", "text": "Hi.", "force_seconds": 0.16}, {"id": "bad", "text": 5}]
    manifest = write_manifest(tmp_path, rows)
    run_batch(manifest, out, tiny)
    summary = run_batch(manifest, address, tiny)
    assert (summary.made, summary.failed, summary.results) == (4, 1, f"{address}/results.jsonl")
    on_disk = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.*")}
    assert {name: len(content) for name, content in objects.items()} == {n: len(c) for n, c in on_disk.items()}
    assert objects["metadata.jsonl"] == on_disk["metadata.jsonl"]
    assert all(hashlib.sha256(objects[r["path"]]).hexdigest() == r["sha256"] for r in records_of(objects)[:4])
    assert run_batch(manifest, address, tiny).skipped == 4


def test_a_recording_in_the_bucket_is_not_replaced_by_a_row(tiny, tmp_path, address, objects):
    objects["r0.wav"] = b"my voice"
    rows = [*short_rows(1), {"id": "other", "text": "Hi.", "voice": f"{address}/r0.wav"}]
    summary = run_batch(write_manifest(tmp_path, rows), address, tiny, shard="0/2")
    assert "line 2's own recording" in summary.errors[0] and objects["r0.wav"] == b"my voice"


def test_resuming_lists_the_bucket_once_and_asks_nothing_about_a_row(address, objects, monkeypatch):
    wanted = {f"deep/r{number}": b"sound" for number in range(40)}
    make(address, wanted)
    del objects["deep/r3.wav"]
    objects["deep/r4.wav"] = b"sou"
    requests = []
    watch_requests(monkeypatch, lambda kind, name: requests.append((kind, name)))
    assert make(address, wanted) == ["deep/r3", "deep/r4"]
    assert requests.count(("list", "")) == 1
    assert {name[:7] for _, name in requests if name.startswith("deep")} == {"deep/r3", "deep/r4"}


def test_after_a_kill_at_any_request_the_next_run_ends_with_the_right_objects(address, objects, monkeypatch):
    song = {"audio.flac": b"old", "plan.json": b"one"}
    old = {"same": b"1", "changed": b"2", "leaves": b"3", "song": song}
    new = {
        "same": b"1",
        "changed": b"4",
        "back": b"5",
        "new": b"6",
        "song": {"audio.flac": b"new", "plan.json": b"two"},
    }
    make(address, {"back": b"5"})
    make(address, old)
    start, left = dict(objects), [float("inf")]

    def count(kind, _):
        left[0] -= kind in ("upload", "delete")
        if left[0] < 0:
            raise Killed

    watch_requests(monkeypatch, count)
    for allowed in range(100):
        objects.clear()
        objects.update(start)
        left[0] = allowed
        try:
            make(address, new)
            break
        except Killed:
            left[0] = float("inf")
        assert not {"same", "back"} & set(make(address, new))
        assert {name: content for name, content in objects.items() if not name.endswith((".jsonl", ".partial"))} == {
            **{"same.wav": b"1", "changed.wav": b"4", "leaves.wav": b"3", "back.wav": b"5", "new.wav": b"6"},
            **{"song/audio.flac": b"new", "song/plan.json": b"two"},
        }
        assert [record["id"] for record in records_of(objects)] == list(new)
        assert not [name for name in objects if "journal" in name] and make(address, {"leaves": b"3"}) == []
    assert 12 < allowed < 99


def test_objects_of_the_user_are_kept_aside(address, objects):
    song = {"audio.flac": b"made"}
    make(address, {"edited": b"made", "plain": b"made", "song": song})
    objects.update({"edited.wav": b"mine", "edited.wav.kept-1": b"older", "early.wav": b"early", "song/notes": b"hm"})
    wanted = dict.fromkeys(["edited", "plain", "early", "late"], b"new") | {"song": {"audio.flac": b"new"}}
    make(address, wanted, meanwhile=lambda: objects.update({"late.wav": b"late"}))
    assert {name: content for name, content in objects.items() if "kept" in name} == {
        **{"edited.wav.kept-1": b"older", "edited.wav.kept-2": b"mine", "early.wav.kept-1": b"early"},
        **{"late.wav.kept-1": b"late", "song.kept-1/notes": b"hm", "song.kept-1/audio.flac": b"made"},
    }
    kept = [record.get("kept") for record in records_of(objects)]
    assert kept == ["edited.wav.kept-2", None, "early.wav.kept-1", "late.wav.kept-1", "song.kept-1"]
    assert {content for name, content in objects.items() if "kept" not in name and "json" not in name} == {b"new"}


def test_a_song_does_not_take_a_folder_of_the_user(address, objects):
    objects["photos/me.jpg"] = b"mine"
    with pytest.raises(JaxAudioError, match="the records do not know"):
        make(address, {"photos": {"audio.flac": b"made"}})


def test_a_job_goes_on_with_another_number_of_shards(address, objects):
    make(address, {"a": b"1"}, (0, 2))
    make(address, {"b": b"2"}, (1, 2))
    assert [entry["id"] for entry in records_of(objects, "metadata.jsonl")] == ["a", "b"]
    assert make(address, {"a": b"1", "b": b"2", "c": b"3"}) == ["c"]


def test_a_second_job_on_this_machine_is_refused(address):
    with pytest.raises(JaxAudioError, match="Another job"):
        make(address, {}, meanwhile=lambda: make(address, {}))


def test_uploads_run_side_by_side_and_only_a_full_queue_holds_up_the_job(address, objects, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_uploads, "MOST_BYTES", 8 << 20)
    together, gate, store = threading.Barrier(9, timeout=20), threading.Event(), open_store(address)

    def slow_network(_, name):
        if name.endswith(".wav") and not gate.is_set():
            together.wait()
            gate.wait(20)

    def uploads(numbers):
        return [bucket_uploads.Upload({"path": f"{n}.wav"}, {"": bytes(1 << 20)}, {}, False) for n in numbers]

    watch_requests(monkeypatch, slow_network)
    with closing(bucket_uploads.Uploader(store, BucketJournal(store, "results", tmp_path))) as uploader:
        uploader.add(uploads(range(8)))
        together.wait()
        more = threading.Thread(target=uploader.add, args=[uploads([8])])
        more.start()
        more.join(0.1)
        was_held_up = more.is_alive()
        gate.set()
        more.join()
        uploader.wait()
    assert was_held_up and sum(name.endswith(".wav") for name in objects) == 9


def test_a_long_journal_has_few_parts_and_every_record(address, objects, tmp_path):
    journal, lines = BucketJournal(open_store(address), "results", tmp_path), [f"{n}\n" for n in range(300)]
    for line in lines:
        for name in journal.add([line]):
            del objects[name]
    assert len(objects) == 1 + 2 + 12  # 300 is 12C in base 16
    assert b"".join(objects[name] for name in sorted(objects)).decode() == "".join(lines)


def test_a_server_is_waited_for_but_not_for_ever(address, objects, monkeypatch):
    monkeypatch.setattr(storage, "PATIENCE_SECONDS", 0.25)
    faults = Counter({"a.wav": 2, "b.wav": 1000})

    def drop(kind, name):
        if kind == "upload" and faults[name]:
            faults[name] -= 1
            raise ConnectionResetError("reset")

    watch_requests(monkeypatch, drop)
    with pytest.raises(JaxAudioError, match=r"not answering.*run the same command again"):
        make(address, {"a": b"1", "b": b"2"})
    faults.clear()
    assert make(address, {"a": b"1", "b": b"2"}) == ["b"]


def test_an_upload_whose_answer_was_lost_is_not_taken_for_the_users(address, objects, monkeypatch):
    store, lost = open_store(address), [TimeoutError()]

    def arrive_unheard(*_):
        if lost:
            objects["a"] = b"ours"
            raise lost.pop()

    watch_requests(monkeypatch, arrive_unheard)
    store.put("a", b"ours", replace=False)
    with pytest.raises(FileExistsError):
        store.put("a", b"ours", replace=False)


@pytest.mark.parametrize(
    ("output", "cause"), [("ftp://me:secret@127.0.0.1/out", "starts with s3:// or gs://"), ("s3://", "names no bucket")]
)
def test_an_output_that_cannot_serve_is_refused(output, cause):
    with pytest.raises(JaxAudioError, match=cause) as refusal:
        open_store(output)
    assert "secret" not in str(refusal.value)


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)
    with pytest.raises(JaxAudioError, match="the `gcs` extra"):
        open_store("gs://bucket/out")


def test_a_message_holds_no_password_or_signature():
    signed = "https://me:secret@127.0.0.1/rows.csv?X-Amz-Signature=secret"
    with pytest.raises(JaxAudioError, match=r"rows\.csv") as refusal, explained(signed):
        raise OSError(f"Bad answer, url='{signed}'")
    assert "secret" not in str(refusal.value) and is_address(signed) and not is_address("C://out")
