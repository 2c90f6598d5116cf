"""Listening and retries, with a stand-in for the recogniser that goes by each take's seed."""

import hashlib
import sys
import tarfile
import threading

import numpy as np
import pytest
import soundfile

from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.batch import Summary, run_batch
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules, Takes, retry_seed
from jaxaudio.batch.workers import device as worker
from jaxaudio.batch.workers import local
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.runtime.engine import Engine
from tests.batch.jobs import FEW_RUNGS, TINY, records_in, short_rows, write_manifest
from tests.batch.test_cluster_rules import ray  # noqa: F401
from tests.models.yue2 import support as yue

ROWS = [row | {"seed": seed} for seed, row in enumerate(short_rows(3))]
# The first row passes at once, the second at its third take, and the last never, being best at its second.
MISHEARD = {1: "", retry_seed(1, 1): "Go", 2: "", retry_seed(2, 1): "Go", retry_seed(2, 2): "No, no, no."}


def stand_in(audio):
    return MISHEARD.get(audio.seed, "go on")


@pytest.fixture
def speaks(tiny, monkeypatch):
    """The tiny pack passes for a trained model."""
    monkeypatch.setattr(PocketTTS, "is_noise", False)


def assert_retried(records):
    first, second, last = records
    assert (first["status"], first["seed"], first["flags"], "attempts" in first) == ("ok", 0, [], False)
    assert (second["status"], second["seed"], second["word_error_rate"]) == ("ok", retry_seed(1, 2), 0)
    assert second["attempts"] == [
        {"seed": 1, "flags": ["misheard"], "word_error_rate": 1},
        {"seed": retry_seed(1, 1), "flags": ["misheard"], "word_error_rate": 0.5},
        {"seed": retry_seed(1, 2), "flags": [], "word_error_rate": 0},
    ]
    assert (last["status"], last["seed"], last["transcript"]) == ("rejected", retry_seed(2, 1), "Go")
    assert [attempt["word_error_rate"] for attempt in last["attempts"]] == [1, 0.5, 1.5]


def test_a_flagged_row_is_made_again_and_its_seed_repeats_the_take_that_is_kept(speaks, run, tiny, out):
    summary = run(ROWS, listen=stand_in, retries=2)
    assert_retried(records_in(out))
    assert (summary.made, summary.rejected, summary.retried, summary.retries) == (2, 1, 2, 4)
    assert (summary.flags, summary.word_error_rate, sum(summary.workers.values())) == ({"misheard": 1}, 0, 2)
    kept = soundfile.read(out / "r1.wav")[0]
    again, first = (tiny.generate("Go on.", force_seconds=0.16, seed=seed).samples for seed in (retry_seed(1, 2), 1))
    assert np.abs(kept - again).max() < 1e-3 < np.abs(kept - first).max()
    assert not list(out.glob(".*partial*"))
    assert run(ROWS, listen=stand_in, retries=2).audio_seconds == 0
    assert run(ROWS, listen=stand_in, retries=3).made == 1


def test_without_retries_or_a_limit_flags_only_inform(speaks, run, out):
    summary = run(ROWS, listen=stand_in)
    assert [(record["status"], record["flags"]) for record in records_in(out)] == [
        ("ok", []),
        ("ok", ["misheard"]),
        ("ok", ["misheard"]),
    ]
    assert (summary.made, summary.retries, summary.word_error_rate) == (3, 0, 4 / 6)


def test_retries_work_in_a_shard_on_ray_with_no_shared_disk(speaks, ray, tmp_path, out):  # noqa: F811
    rows = [other for row in ROWS for other in (row, row | {"id": f"other-{row['id']}"})]
    how = {"ray": "auto", "shard": "0/2", "weights": "f32", "rungs": FEW_RUNGS, "batch_size": 1}
    run_batch(write_manifest(tmp_path, rows), out, TINY, listen=stand_in, retries=2, layout="webdataset", **how)
    assert_retried(records := records_in(out, "results-0-of-2.jsonl"))
    [shard] = out.glob("*.tar")
    with tarfile.open(shard) as tar:
        digests = {
            hashlib.sha256(tar.extractfile(part).read()).hexdigest() for part in tar if part.name.endswith("wav")
        }
    assert digests == {record["sha256"] for record in records[:2]}


def test_flags_are_of_the_models_samples_and_not_of_those_at_the_loudness(run, out, monkeypatch):
    finish = worker.SpeechJob.finish

    def too_loud(job):
        job.parts = [np.sin(np.arange(sum(map(len, job.parts)), dtype=np.float32) / 9) * 3]
        return finish(job)

    monkeypatch.setattr(worker.SpeechJob, "finish", too_loud)
    assert run(short_rows(1), loudness=-30).flags == {"clipped": 1}
    assert np.abs(soundfile.read(out / "r0.wav")[0]).max() < 0.5


def test_a_slow_listener_leaves_the_engine_working_until_so_many_takes_wait(speaks, run, monkeypatch):
    monkeypatch.setattr(worker, "_UNHEARD", 2)
    monkeypatch.setattr(worker, "_UNFINISHED", 1)
    depth = 4 * 2 + 1 + 2
    added, add, is_full, most_waiting, heard = [], Engine.add, threading.Event(), [0], []

    def counted(engine, job):
        added.append(job)
        most_waiting[0] = max(most_waiting[0], len(added) - len(heard))
        if len(added) == depth:
            is_full.set()
        return add(engine, job)

    def slow(audio):
        assert is_full.wait(60), "the engine waited for the listener"
        heard.append(audio)
        return "go on"

    monkeypatch.setattr(Engine, "add", counted)
    assert run(short_rows(2 * depth), listen=slow).made == 2 * depth
    assert most_waiting == [depth]


def test_a_recogniser_that_fails_fails_that_row_alone(speaks, run):
    summary = run(ROWS, listen=lambda audio: {0: "go on", 1: None}[audio.seed])
    assert summary.made == 1
    assert "must return a string" in summary.errors[0] and "Cannot listen to it. KeyError" in summary.errors[1]


def review_all(rules, folder, takes):
    """Each take's staged file is named by its number."""
    reviewer, row = Takes(rules, folder), Row(1, "a", "a.wav", SpeechRequest("Go.", seed=7), "", "", 1)
    for number, facts in enumerate(takes):
        if "error" not in facts:
            (folder / str(number)).touch()
        row, outcome = reviewer.review(row, Outcome(1, staged=str(number), seed=row.request.seed, **facts))
        assert (outcome is None) == (number < len(takes) - 1)
    assert row.request.seed == 7
    return outcome, [path.name for path in folder.iterdir()]


@pytest.mark.parametrize(
    ("takes", "best", "rejected"),
    [
        ([{"flags": ("clipped",), "word_error_rate": 0.0}, {"word_error_rate": 0.2}], "1", False),
        ([{"flags": ("silent",)}, {"flags": ("clipped", "too_long")}, {"flags": ("silent",)}], "1", True),
        ([{"flags": ("cut_short", "too_long")}, {"flags": ("too_long",)}, {"flags": ("clipped",)}], "1", True),
    ],
)
def test_only_the_best_take_stays_staged(tmp_path, takes, best, rejected):
    outcome, staged = review_all(TakeRules(retries=2), tmp_path, takes)
    assert (outcome.staged, staged, outcome.rejected, len(outcome.attempts)) == (best, [best], rejected, len(takes))


def test_a_retry_that_fails_leaves_an_error_and_no_file(tmp_path):
    outcome, staged = review_all(TakeRules(retries=2), tmp_path, [{"flags": ("silent",)}, {"error": "Broken."}])
    assert (outcome.error, staged) == ("Broken.", [])


@pytest.mark.parametrize(("max_wer", "rejected"), [(0, True), (0.1, False)])
def test_a_limit_alone_rejects_with_no_retry(tmp_path, max_wer, rejected):
    assert review_all(TakeRules(stand_in, max_wer), tmp_path, [{"word_error_rate": 0.1}])[0].rejected == rejected


def test_the_summary_weighs_word_error_by_words():
    summary, made = Summary(), {"status": "ok", "truncated": False, "flags": []}
    summary.count(made | {"seconds": 1800, "word_error_rate": 0.5, "reference_words": 2, "flags": ["misheard"]}, True)
    summary.count(made | {"seconds": 3600, "word_error_rate": 0.0, "reference_words": 18}, False)
    summary.count({"status": "rejected", "seconds": 900, "word_error_rate": 1.0, "flags": ["silent", "misheard"]}, True)
    assert summary.quality_lines()[:2] == [
        "The rows have 1.500 hours of audio. Flags: misheard 2, silent 1.",
        "Word error rate: 5.0% of 20 words.",
    ]


@pytest.mark.parametrize(
    ("model", "how", "missing", "message"),
    [
        (TINY, {"listen": stand_in}, None, "random weights"),
        (yue.TINY, {"listen": stand_in}, None, "makes songs"),
        ("starter", {"listen": stand_in}, "jiwer", "`listen` extra"),
        ("starter", {"listen": "openai/whisper-tiny"}, "torch", "`listen` extra"),
        ("starter", {"listen": 3}, None, "takes a Whisper model"),
        ("starter", {"max_wer": 0.1}, None, "needs a recogniser"),
        ("starter", {"listen": stand_in, "max_wer": 20}, None, "a share of the words"),
        ("starter", {"retries": -1}, None, "--retries must be"),
        pytest.param("starter", {"listen": TINY}, None, "Name a Whisper model", marks=pytest.mark.peers),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(tmp_path, out, monkeypatch, model, how, missing, message):
    monkeypatch.delattr(local, "start_workers")
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(JaxAudioError, match=message):
        run_batch(write_manifest(tmp_path, ROWS), out, model, **how)
    assert not out.exists()
