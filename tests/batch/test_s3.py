"""What only a real S3 server shows. test_output.py also runs on it."""

import json
import os
import socket
from contextlib import ExitStack

import pytest

from jaxaudio.batch import bucket, run_batch
from jaxaudio.batch.bucket import open_store
from jaxaudio.batch.workers import local
from jaxaudio.errors import JaxAudioError
from tests.batch import kills
from tests.batch.jobs import TINY_FLAGS, assert_complete, short_rows, start_command, write_manifest
from tests.batch.minio import wait_until
from tests.batch.stand_in import Speller
from tests.batch.test_cluster import head, loopback_only  # noqa: F401

pytestmark = pytest.mark.s3
ENDINGS = {"files": "wav", "parquet": "parquet", "webdataset": "tar"}


@pytest.fixture
def address(s3_address):
    return s3_address


def download(s3, address, folder):
    s3.get(f"{address}/", f"{folder}/", recursive=True)
    return folder


@pytest.mark.parametrize("layout", ENDINGS)
def test_two_shards_outlive_five_kills_and_a_stopped_server(
    layout, server, s3, address, tmp_path, out, capfd, monkeypatch
):
    rows, rows_per_file = kills.numbered_rows(1000), 1 if layout == "files" else 50
    manifest = kills.write_table(tmp_path / "rows.parquet", rows)
    how = {"layout": layout} | ({} if layout == "files" else {"rows_per_file": rows_per_file})
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 1)  # for this process's jobs; the others wait as long as usual
    jobs, gate = [], tmp_path / "gate"
    limits = {"limit": 100, "gate": str(gate)}

    def start(*shards):
        """Returns when rows have been stored, and each job has more to make."""
        wanted = server.count(address, ENDINGS[layout]) + (100 * len(shards) - 50) // rows_per_file
        jobs[:] = [kills.start_job(manifest, address, shard=shard, **limits, **how) for shard in shards]
        for job in jobs:
            stack.enter_context(job)
            stack.callback(job.kill)
        wait_until(lambda: server.count(address, ENDINGS[layout]) >= wanted, jobs)

    def stop_server(summary):
        if summary.made and not jobs:
            start("0/2")
            wait_until(lambda: int(jobs[0].stdout.readline()), jobs)  # or it may not have reached the server yet
            server.stop()
            gate.touch()

    def run_second_shard(**more):
        return run_batch(manifest, address, Speller(0.01, **limits), shard="1/2", **kills.ARGUMENTS, **how, **more)

    with ExitStack() as stack:
        for shards in (["0/2", "1/2"], ["1/2", "0/2"], ["1/2"]):
            start(*shards)
            while jobs:
                jobs[-1].kill()
                assert jobs.pop().wait() == -9
        with pytest.raises(JaxAudioError, match=r"the server is not answering.*run the same command again"):
            run_second_shard(on_progress=stop_server)
        wait_until(lambda: "The job tries again" in capfd.readouterr().err, jobs)
        server.start()
        summary = run_second_shard()
        assert summary.made and summary.skipped >= 50 and summary.made + summary.skipped == 500
        kills.finish(jobs[0])

    kills.assert_same_rows(kills.rows_in(download(s3, address, out), layout), rows)
    assert not [path for path in out.rglob("*") if ".kept-" in path.name or "journal" in path.name]
    summary = run_batch(manifest, address, Speller(), **kills.ARGUMENTS, **how)
    assert (summary.made, summary.skipped) == (0, len(rows))
    s3.get_file(f"{address}/results.jsonl", str(out / "results.jsonl"))
    kills.assert_data_set(out, layout, rows)


@pytest.mark.parametrize("layout", ["files", "parquet"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, r"refused the key \(SignatureDoesNotMatch\)"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, r"refused the key \(InvalidAccessKeyId\)"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no key to use"),
        ({}, "no such bucket"),
    ],
)
def test_a_wrong_key_or_bucket_stops_the_job_before_the_weights(changes, cause, layout, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "start_workers", lambda *_: pytest.fail("the weights were asked for"))
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(JaxAudioError, match=rf"^Cannot write to s3://absent/out: .*{cause}") as refusal:
        run_batch(write_manifest(tmp_path, short_rows(1)), "s3://absent/out", Speller(), layout=layout)
    assert "secret" not in str(refusal.value) and "\n" not in str(refusal.value)
    assert "absent" not in s3.ls("")


def test_a_server_that_never_answered_is_not_waited_for(server, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "FIRST_PATIENCE_SECONDS", 0.1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*unused.getsockname()))
        with pytest.raises(JaxAudioError, match=r"not answering.*AWS_ENDPOINT_URL"):
            run_batch(write_manifest(tmp_path, short_rows(1)), "s3://bucket/out", Speller())


def test_an_object_that_appears_while_the_job_runs_is_kept(s3, address, tmp_path):
    address = address.removesuffix("/out")  # the bucket's top
    rows = [{"id": id, "text": "Hi."} for id in ("a b+c[1]*?%20#", "late")]

    class Intruded(Speller):
        def prepare(self, request, stream=False):
            if request.seed == 1:
                s3.pipe_file(f"{address}/late.wav", b"mine")
            return super().prepare(request, stream)

    manifest = write_manifest(tmp_path, [row | {"seed": seed} for seed, row in enumerate(rows)])
    assert run_batch(manifest, address, Intruded()).made == 2
    assert s3.cat_file(f"{address}/late.wav.kept-1") == b"mine"
    assert run_batch(manifest, address, Speller()).skipped == 2
    assert run_batch(write_manifest(tmp_path, rows), address, Speller()).made == 2
    names = {name for name, _ in open_store(address).list(deep=True)}
    assert names == {"a b+c[1]*?%20#.wav", "late.wav", "late.wav.kept-1", "results.jsonl", "metadata.jsonl"}


def test_a_large_file_goes_up_in_parts_and_takes_no_name_that_is_taken(s3, address, tmp_path):
    store, large = open_store(address), tmp_path / "large"
    large.write_bytes(content := os.urandom(1 << 20) * 33)
    store.put("large", large, replace=False)
    store.put("mine", b"mine")
    large.write_bytes(content)
    with pytest.raises(FileExistsError):
        store.put("mine", large, replace=False)
    assert s3.cat_file(f"{address}/large") == content and s3.cat_file(f"{address}/mine") == b"mine"


def test_a_job_on_ray_writes_to_a_bucket(head, loopback_only, s3, address, tmp_path, out):  # noqa: F811
    rows, drivers = short_rows(6), {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    arguments = [write_manifest(tmp_path, rows), "-o", address, *TINY_FLAGS, "--ray", head.address, "--workers", 1]
    job = start_command(*arguments, "--json", env=loopback_only | drivers)
    assert json.loads(job.communicate()[0])["results"] == f"{address}/results.jsonl"
    assert_complete(download(s3, address, out), rows)
