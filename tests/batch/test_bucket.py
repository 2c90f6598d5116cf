"""What is particular to buckets, on fsspec's memory://. test_s3.py has a real server."""

import json
import logging
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import fsspec
import pytest

from jaxaudio.batch import bucket
from jaxaudio.batch.bucket import BucketStore, explained, open_store
from jaxaudio.batch.output import writer
from jaxaudio.batch.output.writer import Commit, Result, Writer
from jaxaudio.batch.store import CannotWrite, Share, is_address
from jaxaudio.errors import JaxAudioError
from tests.batch.kills import numbered_rows


@pytest.fixture
def store():
    return "memory"


@pytest.fixture
def layout():
    return "files"


@pytest.fixture
def opened(job):
    with (store := open_store(job.address)).opened(Share(), "files"):
        yield store


def watch_requests(monkeypatch, before):
    """Calls `before(kind, name)` ahead of each request to the bucket."""

    def watch(kind):
        request = getattr(BucketStore, kind)

        def watched(store, *arguments, **options):
            before(kind.strip("_"), arguments[0] if arguments else "")
            return request(store, *arguments, **options)

        monkeypatch.setattr(BucketStore, kind, watched)

    for kind in ("list", "sizes", "open", "_upload", "move", "delete"):
        watch(kind)


def test_resuming_lists_the_bucket_once_and_asks_nothing_about_a_finished_row(job, monkeypatch):
    rows, requests = [row | {"id": f"deep/r{row['number']}"} for row in numbered_rows(20)], []
    job.run(rows)
    job.delete("deep/r3.wav")
    watch_requests(monkeypatch, lambda kind, name: requests.append((kind, name)))
    assert job.run(rows).made == 1
    assert requests.count(("list", "")) == 1
    assert [request for request in requests if request[1].startswith("deep")] == [("upload", "deep/r3.wav")]


def test_uploads_run_side_by_side_and_only_a_full_queue_holds_up_the_job(job, opened, monkeypatch):
    monkeypatch.setattr(writer, "MOST_BYTES", 8 << 20)
    together, gate = threading.Barrier(9, timeout=20), threading.Event()

    def slow_network(_, name):
        if name.endswith(".wav") and not gate.is_set():
            together.wait()
            gate.wait(20)

    def results(numbers):
        return [Result({}, content={f"{number}.wav": bytes(1 << 20)}, size=1 << 20) for number in numbers]

    def write(results):
        uploads.commit(Commit("results.jsonl", [], dict(item for one in results for item in one.content.items())))

    watch_requests(monkeypatch, slow_network)
    uploads = Writer(opened, write)
    uploads.submit(results(range(8)))
    together.wait()
    more = threading.Thread(target=uploads.submit, args=[results([8])])
    more.start()
    more.join(0.1)
    was_held_up = more.is_alive()
    gate.set()
    more.join()
    uploads.drain()
    uploads.close()
    assert was_held_up and sum(name.endswith(".wav") for name in job.names()) == 9


def test_a_long_journal_has_few_parts_and_every_record(job, opened):
    for line in (lines := [f"{number}\n" for number in range(300)]):
        opened.append("results.jsonl", [line])
    assert len(job.names()) == 1 + 2 + 12  # 300 is 12C in base 16
    assert b"".join(map(job.read, job.names())).decode() == "".join(lines)


def test_a_server_is_waited_for_but_not_for_ever(job, opened, monkeypatch):
    faults = Counter({"a": 2, "b": 1000})

    def drop(kind, name):
        if faults[name]:
            faults[name] -= 1
            raise ConnectionResetError("reset")

    watch_requests(monkeypatch, drop)
    opened.put("a", b"1")
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(JaxAudioError, match=r"not answering.*run the same command again"):
        opened.put("b", b"2")
    assert job.names() == ["a"]


def test_an_upload_whose_answer_was_lost_is_not_taken_for_the_users(job, opened, monkeypatch):
    lost = [TimeoutError()]

    def arrive_unheard(*_):
        if lost:
            job.write("a", b"ours")
            raise lost.pop()

    watch_requests(monkeypatch, arrive_unheard)
    opened.put("a", b"ours", replace=False)
    with pytest.raises(FileExistsError):
        opened.put("a", b"ours", replace=False)


@pytest.fixture
def google(monkeypatch):
    """A server on loopback that gives its `pages` in turn, and then 503. The driver looks for no key."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    pytest.importorskip("gcsfs")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.queries.append(dict(parse_qsl(urlsplit(self.path).query)))
            self.send_response(200 if server.pages else 503)
            self.end_headers()
            self.wfile.write(json.dumps(server.pages.pop(0) if server.pages else {"error": {"code": 503}}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.queries = [], []
        settings = {"token": "anon", "project": "test", "endpoint_url": "http://{}:{}".format(*server.server_address)}
        monkeypatch.setattr(fsspec.config, "conf", {"gs": settings, "gcs": settings})
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.s3
def test_googles_storage_is_listed_one_level_and_one_page_at_a_time(google):
    google.pages += [{"items": [{"name": "out/a", "size": "3"}], "nextPageToken": "more"}, {"prefixes": ["out/in/"]}]
    assert list(open_store("gs://bucket/out").list()) == [("a", 3)]
    query = {"prefix": "out/", "delimiter": "/"}
    assert google.queries == [query, query | {"pageToken": "more"}]


@pytest.mark.s3
def test_googles_driver_adds_no_retries_or_tracebacks_and_its_logger_is_left_alone(google, monkeypatch, caplog):
    monkeypatch.setattr(bucket, "FIRST_PATIENCE_SECONDS", 0)
    with pytest.raises(CannotWrite, match="not answering"):
        next(open_store("gs://bucket/out").list())
    assert len(google.queries) == 1 and not caplog.records and not logging.getLogger("gcsfs").handlers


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
