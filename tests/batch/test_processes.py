"""Jobs whose work is spread over processes, as on a host with cores to spare."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.batch import job as job_module
from jaxaudio.batch import run_batch
from jaxaudio.batch.workers import helpers, local
from jaxaudio.errors import JaxAudioWarning, warn
from jaxaudio.models.registry import open_model
from jaxaudio.process import Process, ProcessLost
from tests.batch import kills
from tests.batch.jobs import records_in, run_suite, short_rows, write_manifest
from tests.batch.stand_in import Speller
from tests.support import PACKS, ROOT, eventually

pytestmark = pytest.mark.filterwarnings("ignore:Ignoring the column")
ROWS = kills.numbered_rows(200)


@pytest.fixture(params=["files", "parquet", "webdataset"])
def layout(request):
    return request.param


def job_processes(parent=None):
    """Oldest first."""
    children = psutil.Process(parent).children(recursive=True)
    ours = [child for child in children if child.status() != "zombie" and Process.__module__ in child.cmdline()]
    return sorted(ours, key=lambda child: (child.create_time(), child.pid))


@pytest.fixture
def spread(monkeypatch):
    """One process for the output and one helper, which has started before the first row. None may outlast the test."""
    monkeypatch.setattr(local, "spare_cores", lambda: 1)
    monkeypatch.setattr(local, "FEW_ROWS", 0)
    monkeypatch.setattr(job_module, "LARGE_MANIFEST_BYTES", 0)
    start = helpers.Helpers.__init__

    def start_and_wait(self, *arguments):
        start(self, *arguments)
        for thread in self._starters:
            thread.join()

    monkeypatch.setattr(helpers.Helpers, "__init__", start_and_wait)
    yield
    assert not job_processes()


def once_rows_are_made(action):
    done = []

    def on_progress(summary):
        if any(summary.workers.values()) and not done:
            done.append(action())

    return on_progress


def test_this_process_neither_reads_texts_nor_encodes_and_the_audio_is_the_same(tiny, tmp_path, request, monkeypatch):
    manifest = write_manifest(tmp_path, short_rows(1))
    run_batch(manifest, tmp_path / "here", tiny, loudness=-20)
    request.getfixturevalue("spread")
    for owner, name in ((helpers, "stage"), (job_module.Supply, "exchange"), (helpers.HostWork, "_read")):
        monkeypatch.delattr(owner, name)
    monkeypatch.setattr(type(tiny.chunker), "_chunk", None)
    summary = run_batch(manifest, tmp_path / "spread", tiny, loudness=-20)
    assert (summary.made, summary.errors) == (1, [])
    assert records_in(tmp_path / "spread") == records_in(tmp_path / "here")


def test_a_killed_helper_costs_no_row(job, spread):
    summary = job.run(ROWS, rows_per_file=64, on_progress=once_rows_are_made(lambda: job_processes()[0].kill()))
    assert summary.made == len(ROWS)
    job.assert_holds(ROWS)


def test_a_killed_writer_stops_the_job_and_the_next_run_finishes_it(job, spread, monkeypatch):
    with pytest.raises(JaxAudioError, match="Run the job again"):
        job.run(ROWS, rows_per_file=8, on_progress=once_rows_are_made(lambda: job_processes()[1].kill()))
    assert not job_processes()
    monkeypatch.setattr(local, "spare_cores", lambda: 0)
    job.run(ROWS, rows_per_file=8)
    job.assert_holds(ROWS)


@pytest.mark.soak
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_process_or_shared_memory_outlives_a_job(ending, tmp_path, out):
    rows, shared = kills.numbered_rows(1500), set(os.listdir("/dev/shm"))
    manifest = write_manifest(tmp_path, rows)
    with kills.start_job(manifest, out, spare_cores=2, pause=0.5) as process:
        kills.wait_for_rows(process, 40)
        started = job_processes(process.pid)
        mapped = {region.path for each in started for region in each.memory_maps()}
        process.send_signal(ending)
        process.communicate(timeout=60)
    assert len(started) == 3 and not {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - shared} & mapped
    assert not any("jaxlib" in path for path in mapped)
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in started))
    assert run_batch(manifest, out, Speller(), **kills.ARGUMENTS).skipped >= 40
    kills.assert_data_set(out, "files", rows)


@pytest.mark.soak
def test_each_of_four_devices_has_a_process_and_the_others_make_a_killed_ones_rows(tmp_path, out, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    rows = kills.numbered_rows(3000)
    manifest = kills.write_table(tmp_path / "rows.parquet", rows)
    process = kills.start_job(manifest, out, spare_cores=1, by_name=True, pause=0.1)
    kills.wait_for_rows(process, 100)
    _, *devices = job_processes(process.pid)
    assert len(devices) == 4
    max(devices, key=lambda device: device.io_counters().write_chars).kill()
    kills.finish(process)
    kills.assert_data_set(out, "files", rows)


@pytest.mark.soak
def test_every_layout_keeps_its_promises_on_four_devices():
    run_suite("disk", os.environ | {"JAX_NUM_CPU_DEVICES": "4"})


@pytest.mark.soak
def test_a_script_needs_no_main_guard(tmp_path, out):
    script = f"""
from jaxaudio.batch import job, run_batch
from jaxaudio.batch.workers import local
from tests.batch.stand_in import Speller
local.spare_cores, job.LARGE_MANIFEST_BYTES = lambda: 1, 0
print(run_batch({str(write_manifest(tmp_path, short_rows(99)))!r}, {str(out)!r}, Speller()).made)
"""
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment) == b"99\n"


@pytest.mark.parametrize("family", ["pocket_tts", "cosyvoice3"])
def test_a_copy_of_a_models_text_reader_reads_alike(family):
    read, request = open_model(PACKS / family / "tiny").text_reader(), SpeechRequest("It is 3. Go on.")
    assert pickle.loads(pickle.dumps(read))(request.text, request) == read(request.text, request)


def test_arrays_warnings_and_errors_cross_between_processes(caplog):
    arrays = [np.arange(size, dtype=np.float32) for size in (0, 3, 1 << 21, *range(600))]
    with closing(Process()) as process:
        process.build(list, arrays)
        assert [array.tolist() for array in process.call("copy")] == [array.tolist() for array in arrays]
        with pytest.raises(IndexError):
            process.call("pop", 999)
        with pytest.warns(JaxAudioWarning, match="Careful"):
            process.build(warn, "Careful.")
        process.build(logging.getLogger, "jaxaudio.batch")
        process.call("warning", "100% done")
        assert "100% done" in caplog.text
        with pytest.raises(ProcessLost, match="status 3"):
            process.build(os._exit, 3)
