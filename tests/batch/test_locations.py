"""Manifests, recordings and scores at URLs."""

import functools
import gzip
import http.server
import io
import pickle
import threading
import warnings
import zipfile

import pyarrow as pa
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.batch.input import voices as recordings
from jaxaudio.batch.input.locations import folder_of, named_in_cell
from tests.batch.jobs import records_in, short_rows
from tests.batch.manifests import parquet, put, rows_of


def test_a_recording_counts_by_content_wherever_it_is(save, bucket):
    save("me.wav", b"sound")
    (local,) = rows_of(save("a.csv", "id,text,voice\n1,Hi.,me.wav"))
    put(bucket, "clips/me.wav", b"sound")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("a.csv", "id,text,voice\n1,Hi.,clips/me.wav")
        zipped.writestr("clips/me.wav", b"sound")
    table = {"text": ["Hi."], "voice": [{"bytes": b"sound", "path": "x.wav"}]}
    for location, name in [
        (put(bucket, "lists/a.csv.gz", gzip.compress(b"id,text,voice\n1,Hi.,../clips/me.wav")), "../clips/me.wav"),
        (save("b.csv", f"id,text,voice\n1,Hi.,{bucket}/clips/me.wav"), f"{bucket}/clips/me.wav"),
        ("zip://a.csv::" + put(bucket, "all.zip", archive.getvalue()), "clips/me.wav"),
        (put(bucket, "a.parquet", parquet(table)), "x.wav"),
        (
            put(bucket, "b.parquet", parquet(table | {"voice": [{"bytes": None, "path": "clips/me.wav"}]})),
            "clips/me.wav",
        ),
    ]:
        (row,) = rows_of(location)
        assert (row.fingerprint, row.voice_name) == (local.fingerprint, name)
        assert pickle.loads(pickle.dumps(row)).local_request().voice == b"sound"
    (row,) = rows_of(save("c.csv", "id,text\n1,Hi."), voice=f"{bucket}/clips/me.wav")
    assert (row.fingerprint, row.voice_name) == (local.fingerprint, f"{bucket}/clips/me.wav")


def test_a_recording_is_fetched_once_by_each_process(bucket, monkeypatch):
    fetched, read_whole = [], recordings.read_whole
    monkeypatch.setattr(recordings, "read_whole", lambda *given: fetched.append(given) or read_whole(*given))
    put(bucket, "me.wav", b"sound")
    rows = rows_of(put(bucket, "a.csv", "text,voice\n" + "Hi.,me.wav\n" * 5))
    assert {row.local_request().voice for row in rows} == {b"sound"} and len(fetched) == 1
    recordings._contents.clear()  # as on another machine
    assert {row.local_request().voice for row in rows} == {b"sound"} and len(fetched) == 2
    recordings._contents.clear()
    put(bucket, "me.wav", b"other")
    with pytest.raises(JaxAudioError, match="has changed since the job began"):
        rows[0].local_request()
    assert rows_of(f"{bucket}/a.csv")[0].fingerprint != rows[0].fingerprint


def test_a_voice_on_the_hub_comes_from_its_cache(save, monkeypatch):
    monkeypatch.setattr(recordings.hub, "cached", lambda address: address.endswith("@v1") and save("me.wav", b"sound"))
    (row,) = rows_of(save("a.csv", "text,voice\nHi.,hf://owner/repo/me.wav@v1"))
    assert row.local_request().voice == b"sound"


def test_a_score_follows_the_manifests_address(bucket):
    put(bucket, "tune.abc", "X:1\r\n")
    (row,) = rows_of(put(bucket, "a.csv", "style,lyrics,abc_path\nfolk,la,tune.abc"), model="yue2")
    assert (row.request.abc, row.text) == ("X:1\n", "la")


def test_a_web_server_that_sends_only_whole_files(save, tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    save("my #1.wav", b"sound")
    save("a.parquet", parquet({"text": ["Hi."], "voice": ["my #1.wav"]}))
    save("a.csv.gz", gzip.compress(b"text,voice\nHi.,my #1.wav"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            for name in ("a.parquet", "a.csv.gz"):
                assert rows_of(f"{site}/{name}?key=a/secret")[0].local_request().voice == b"sound"
            with pytest.raises(JaxAudioError, match=r"Cannot read .*/none.csv: there is no such file\.$"):
                rows_of(f"{site}/none.csv?key=secret")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "cell",
    [
        *(f"{protocol}://a.wav" for protocol in ("ssh", "dask", "git", "reference", "hdfs", "blockcache")),
        "filecache::memory://b/a.wav",
        "zip://a.wav::dask",
        "memory://b/a.wav::SSH://b",
        "./a.wav::dask://b",
        "../../other/a.wav",
    ],
)
def test_a_cell_reaches_only_stored_bytes(cell):
    with pytest.raises(JaxAudioError, match=r"cannot name the address|leads out of"):
        named_in_cell(folder_of("memory://b/lists/a.csv"), cell)


def test_a_row_is_held_to_those_addresses_and_the_command_is_not(save, bucket):
    address = "simplecache::" + put(bucket, "me.wav", b"sound")
    with pytest.raises(JaxAudioError, match="cannot name the address"):
        rows_of(save("a.csv", f"text,voice\nHi.,{address}"))
    assert rows_of(save("a.txt", "Hi."), voice=address)[0].local_request().voice == b"sound"


def test_a_job_runs_from_a_bucket_and_resumes_from_a_disk(tiny, tmp_path, out, bucket):
    tiny.voice().save(tmp_path / "me.safetensors")
    voice = (tmp_path / "me.safetensors").read_bytes()
    rows = [row | {"year": 1999, "clip": None} for row in short_rows(3)]
    rows[0]["clip"] = {"bytes": voice, "path": "own.safetensors"}
    for folder, keep, counts in ((bucket, None, (3, 0)), (tmp_path, "year", (0, 3))):
        put(folder, "pool/me.safetensors", voice)
        manifest = put(folder, "a.parquet", parquet(pa.Table.from_pylist(rows)))
        with warnings.catch_warnings(action="ignore"):
            summary = run_batch(manifest, out, tiny, columns={"voice": "clip"}, keep=keep, voices=f"{folder}/pool")
        assert (summary.made, summary.skipped) == counts, summary.errors
    expected = [("own.safetensors", 1999), ("me.safetensors", 1999), ("me.safetensors", 1999)]
    assert [(record["voice"], record["year"]) for record in records_in(out)] == expected
