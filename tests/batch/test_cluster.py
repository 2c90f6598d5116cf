import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import soundfile

from jaxaudio.batch import run_batch
from jaxaudio.runtime.snr import snr_db
from tests.batch.jobs import (
    TINY_FLAGS,
    assert_complete,
    run_suite,
    seeds_in,
    short_rows,
    stamps_in,
    start_command,
    wait_for_files,
    write_manifest,
)
from tests.support import ROOT, run_command

pytestmark = pytest.mark.ray
HEAD = """
import sys, ray
head = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20,
                _memory=4 << 30, _temp_dir=sys.argv[1], log_to_driver=False)
print(head.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def loopback_only():
    """An environment in which Ray contacts nothing but this machine."""
    with tempfile.TemporaryDirectory() as home:  # short, since Ray puts its sockets here
        # Without this file, Ray asks the clouds' metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield os.environ | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PYTHONPATH": str(ROOT),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use 127.0.0.1, and look for no route outside
        }


@pytest.fixture
def head(loopback_only):
    command = [sys.executable, "-c", HEAD, loopback_only["HOME"]]
    with subprocess.Popen(command, env=loopback_only, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        head.address = head.stdout.readline().strip()
        assert head.address.startswith("127.0.0.1:")
        yield head


def test_a_killed_workers_rows_are_made_with_the_seeds_of_one_device(head, loopback_only, tiny, tmp_path):
    import psutil

    rows, out = short_rows(600), tmp_path / "out"
    arguments = [write_manifest(tmp_path, rows), "-o", out, *TINY_FLAGS, "--ray", head.address, "--json"]
    with start_command(*arguments, env=loopback_only, stderr=subprocess.PIPE, text=True) as job:
        wait_for_files(job, out, 150)
        family = psutil.Process(head.pid).children(recursive=True)
        actors = [process for process in family if process.name().startswith("ray::BatchActor")]
        assert len(actors) == 2
        before = stamps_in(out)
        max(actors, key=lambda actor: actor.cpu_times().user).kill()
        printed, said = job.communicate()
    assert job.returncode == 0, said
    assert "has stopped; others take its" in said and "its 0 rows" not in said
    assert sum(json.loads(printed)["workers"].values()) == len(rows)
    assert_complete(out, rows)
    assert before.items() < stamps_in(out).items()
    run_batch(tmp_path / "rows.jsonl", tmp_path / "one", tiny)
    assert seeds_in(out) == seeds_in(tmp_path / "one")


def test_every_layout_keeps_its_promises_on_the_cluster(head, loopback_only):
    selection = os.environ.get("JAXAUDIO_RAY_SUITE", "disk and (interrupted or finished_job)")
    run_suite(selection, loopback_only, ray=head.address, workers=1)


def test_a_job_ends_while_spare_workers_wait_for_machines(head, loopback_only, tmp_path):
    rows, out = short_rows(6), tmp_path / "out"
    arguments = [write_manifest(tmp_path, rows), "-o", out, *TINY_FLAGS, "--ray", head.address, "--workers", 3]
    arguments += ["--sample-rate", 16_000]
    job = start_command(*arguments, env=loopback_only, stderr=subprocess.PIPE, text=True)
    assert "1 of 3 CPU workers wait" in job.communicate()[1]
    assert_complete(out, rows)
    assert soundfile.info(out / "r0.wav").samplerate == 16_000


def test_workers_store_a_layer_as_the_override_says(head, loopback_only, tmp_path):
    manifest, override = write_manifest(tmp_path, short_rows(1)), ["--override", "lm.0=int4"]
    arguments = [manifest, "-o", tmp_path / "ray", *TINY_FLAGS, *override, "--ray", head.address, "--workers", 1]
    with start_command(*arguments, env=loopback_only) as job:
        assert run_command("batch", manifest, "-o", tmp_path / "same", *TINY_FLAGS, *override) == 0
        assert run_command("batch", manifest, "-o", tmp_path / "plain", *TINY_FLAGS) == 0
        job.communicate()
    assert job.returncode == 0
    made, same, plain = (soundfile.read(tmp_path / name / "r0.wav")[0] for name in ("ray", "same", "plain"))
    assert snr_db(same, made) > snr_db(plain, made) + 20


def test_an_address_without_a_cluster_is_refused_at_once(loopback_only, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = ["-o", tmp_path / "out", "-m", "starter", "--ray", "{}:{}".format(*unused.getsockname())]
        job = start_command(write_manifest(tmp_path, short_rows(1)), *flags, env=loopback_only, stderr=subprocess.PIPE)
        assert b"Cannot join a Ray cluster" in job.communicate()[1]
    assert job.returncode == 2
