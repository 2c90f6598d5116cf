import json
import random

import pytest

from jaxaudio import run_batch
from jaxaudio.models import workloads
from jaxaudio.models.registry import open_model
from jaxaudio.study.bench import job
from jaxaudio.study.bench.trace import covered
from tests.batch.jobs import write_manifest
from tests.study.test_bench import _held
from tests.support import PACKS, run_command


def test_kernels_that_overlap_count_once():
    assert covered([(7, 9), (0, 4), (1, 2), (3, 5)]) == 7


def test_the_jobs_rows_stay_the_same_so_that_results_compare(tmp_path):
    rows = open_model(PACKS / "pocket_tts" / "tiny").workloads.job(9, tmp_path)
    assert rows[0]["force_seconds"] == round(random.Random(0).uniform(2, 14), 2) == 12.13
    assert len(rows[0]["text"].split()) == 30 and len({row["text"] for row in rows}) == 9
    assert rows[8]["voice"] == rows[0]["voice"] and len(list(tmp_path.glob("*.safetensors"))) == 8


def test_a_job_of_songs_has_rows_that_the_model_takes(tmp_path):
    rows = job._rows(open_model("synthetic:yue2"), 2, tmp_path)
    assert [row["force_seconds"] for row in rows] == [221, 211]
    assert run_batch(write_manifest(tmp_path, rows), model="synthetic:yue2", dry_run=True).errors == []


@pytest.mark.full
def test_a_job_is_timed_in_each_layout_while_no_other_benchmark_runs(tmp_path, monkeypatch, own_lock, capsys):
    seen = []

    def noting(*arguments, layout, **how):
        seen.append((layout, _held(own_lock)))
        return run_batch(*arguments, layout=layout, **how)

    monkeypatch.setattr(job, "run_batch", noting)
    monkeypatch.setattr(workloads, "_JOB_SECONDS", (0.8, 0.8))
    rungs = "batch=1 capacity=256 prefill=40 codec_frames=4"
    model = ("--model", PACKS / "pocket_tts" / "tiny", "--weights", "f32", "--rungs", rungs)
    flags = ("--job", 3, "--layout", "files,parquet", "--runs", 1, "--trace", tmp_path, "-o", tmp_path / "job.json")
    assert run_command("bench", *model, *flags) == 0
    assert seen == [(layout, lock) for lock in ("shared", "alone", "alone") for layout in ("files", "parquet")]
    for result in json.loads((tmp_path / "job.json").read_text())["results"]:
        assert result["audio_s"] == pytest.approx(2.4) and result["busy_share"] > 0
        assert 0 < 1000 * result["first_row_s"] < result["median_ms"]
    assert run_command("bench", "--compare", tmp_path / "job.json", tmp_path / "job.json") == 0
    assert capsys.readouterr().out.count("1.00 times the speed") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--job", 0], "--job must"),
        (["--job", 1, "--layout", "zip"], "--layout must"),
    ],
)
def test_a_job_that_cannot_be_timed_is_refused(flags, message, capsys):
    assert run_command("bench", *flags) == 2
    assert message in capsys.readouterr().err
