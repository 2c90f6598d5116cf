import contextlib
import copy
import fcntl
import json
import os
import subprocess
from datetime import datetime

import pytest

from jaxaudio.models import speech, workloads
from jaxaudio.models.pocket_tts import workloads as pocket
from jaxaudio.models.registry import open_model
from jaxaudio.study.bench import plots, sweep
from jaxaudio.study.bench.point import Point
from jaxaudio.study.common import figures
from tests.support import PACKS, ROOT, run_command

pytestmark = pytest.mark.full
RUNGS = "batch=1,3 capacity=128 prefill=40 codec_frames=4"
TINY = ("--model", PACKS / "pocket_tts" / "tiny", "--weights", "f32", "--seconds", 0.48, "--rungs", RUNGS)
SAVED = ROOT / "tests" / "study" / "bench_version_1.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A sweep whose middle point runs out of memory."""
    folder, run = tmp_path_factory.mktemp("bench"), Point.run

    def run_or_exhaust(point):
        if len(point.requests) == 3:
            raise MemoryError("RESOURCE_EXHAUSTED")
        return run(point)

    places = ("--output", folder / "result.json", "--trace", folder / "traces", "--hlo", folder / "hlo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Point, "run", run_or_exhaust)
        assert run_command("bench", *TINY, "--batch", "1,3,2", "--runs", 2, *places) == 1
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return {result["batch"]: result for result in json.loads((folder / "result.json").read_text())["results"]}


def test_a_failed_point_loses_no_other(results):
    assert "RESOURCE_EXHAUSTED" in results[3]["error"]
    assert results[3]["audio_s_per_s"] is None
    for batch in (1, 2):
        result = results[batch]
        assert result["audio_s"] == pytest.approx(0.48 * batch)
        assert result["audio_s_per_s"] == pytest.approx(1000 * result["audio_s"] / result["median_ms"])
        assert result["tokens_per_s"] == pytest.approx(12.5 * result["audio_s_per_s"])
        assert len(result["runs_ms"]) == 2
        assert result["first_audio_ms"] > 0


def test_a_profiler_that_fails_finds_every_timing_already_saved(tmp_path, monkeypatch, capsys):
    output, saved = tmp_path / "result.json", []

    def failing(run, folder):
        saved.append([result["audio_s_per_s"] for result in json.loads(output.read_text())["results"]])
        raise RuntimeError("CUDA_ERROR_LAUNCH_FAILED")

    monkeypatch.setattr(sweep, "traced", failing)
    flags = ("--batch", "1,2", "--runs", 1, "--no-stages", "--no-first-audio", "--trace", tmp_path, "-o", output)
    assert run_command("bench", *TINY, *flags) == 1
    assert len(saved[0]) == 2 and all(saved[0])
    for result in json.loads(output.read_text())["results"]:
        assert "error" not in result and "LAUNCH_FAILED" in result["trace_error"]
    assert capsys.readouterr().out.count("FAILED: RuntimeError") == 2


def test_stages_account_for_every_call(results):
    stages = {stage["stage"]: stage for stage in results[1]["stages"]}
    assert {name: stage["calls"] for name, stage in stages.items()} == {"prefill": 2, "decode": 6, "codec": 2}
    (step,) = stages["decode"]["programs"]
    assert stages["decode"]["operations"] == 6 * step["operations"] > 0
    for stage in stages.values():
        assert min(stage[key] for key in ("compile_s", "memory_bytes", "bandwidth_share", "arithmetic_share")) > 0


def test_padding_is_counted_by_rung(results):
    shares = {(rung["stage"], rung["rung"]): rung["padding"] for rung in results[2]["padding"]}
    model = open_model(TINY[1], rungs=RUNGS)
    row = next(model.prepare(model.workload(0, 0.48)).segments.contents)
    inputs = {("prefill", 40): 1 - len(row.tokens) / 40, ("capacity", 128): 1 - (row.length + 3.5) / 128}
    assert shares == pytest.approx({("decode", 3): 1 / 3, ("codec", 4): 2 / 8, **inputs})


def test_each_program_that_ran_is_written_as_hlo(folder):
    files = {path.name: path.read_text() for path in (folder / "hlo").iterdir()}
    assert all(text.startswith(f"HloModule jit_{name.split('_')[0]}") for name, text in files.items())
    assert len([name for name in files if name.startswith("decode_") and "x128x" in name]) == 2


def test_programs_are_lowered_for_an_absent_device(tmp_path, capsys):
    rungs = "batch=1 capacity=64,128 prefill=40 codec_frames=4"
    assert run_command("bench", *TINY[:2], "--rungs", rungs, "--hlo", tmp_path, "--as", "tpu", "--json") == 0
    assert sorted(json.loads(capsys.readouterr().out)["files"]) == sorted(map(str, tmp_path.iterdir()))
    small, large = (next(tmp_path.glob(f"decode_*x{capacity}x*.mlir")).read_text() for capacity in (64, 128))
    assert small != large and "bf16" in small and "stablehlo.while" in small
    assert run_command("bench", *TINY, "--as", "tpu") == 2
    assert "Use --as with --hlo" in capsys.readouterr().err


def test_a_comparison_names_the_code_and_marks_what_is_within_the_noise(folder, tmp_path, capsys):
    before = json.loads((folder / "result.json").read_text())
    assert datetime.fromisoformat(before["date"]).tzinfo and before["xla_flags"] == os.environ.get("XLA_FLAGS", "")
    if (ROOT / ".git").exists():
        assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)[:12] == before["commit"][:12]
    del before["results"][1:]
    point = before["results"][0]
    for part in (point, *point["stages"]):
        part |= {"spread": 0.1, "first_audio_spread": 0.1}
    after = copy.deepcopy(before) | {"commit": "abc123", "xla_flags": "--xla_flag"}
    for stage in after["results"][0]["stages"]:
        stage["median_ms"] /= 2 if stage["stage"] == "codec" else 1.05
    after["results"][0]["runs_ms"].pop()
    for name, document in (("before", before), ("after", after)):
        (tmp_path / name).write_text(json.dumps(document))
    assert run_command("bench", "--compare", tmp_path / "before", tmp_path / "after") == 0
    said = capsys.readouterr().out
    assert "commit abc123" in said and "XLA_FLAGS=--xla_flag" in said and "one run, so the spread is unknown" in said
    assert "first audio 1.00 (within the spread)" in said and "decode 1.05 (within the spread)" in said
    assert "codec 2.00" in said and "codec 2.00 (" not in said


def test_a_trace_names_the_kernels_of_each_stage(folder, results):
    assert len(list((folder / "traces").rglob("*.xplane.pb"))) == 2
    trace = results[1]["trace"]
    assert {"prefill", "decode", "codec"} <= trace["stages"].keys()
    totals = [kernel["total_ms"] for kernel in trace["kernels"]]
    assert totals == sorted(totals, reverse=True)
    assert totals[0] > 0


def test_saved_results_are_shown_and_plotted(folder, capsys):
    assert run_command("bench", "--from", folder / "result.json", "--plot", folder / "plots") == 0
    assert "FAILED: MemoryError" in capsys.readouterr().out
    for name in ("throughput", "roofline", "padding"):
        assert (folder / "plots" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def _held(path):
    """How another process would find the lock."""
    for mode, state in ((fcntl.LOCK_EX, "free"), (fcntl.LOCK_SH, "shared")):
        with path.open() as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, mode | fcntl.LOCK_NB)
            return state
    return "alone"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Both workloads under a lock: the result file, and the lock's state and voices at each public call."""
    folder, calls, generate = tmp_path_factory.mktemp("both"), [], speech.SpeechModel.generate_batch

    def noting(model, requests):
        calls.append((_held(folder / "lock"), "ragged" if requests[0].voice else "even"))
        return generate(model, requests)

    flags = ("--batch", 2, "--ragged", "--runs", 1, "--no-stages", "--no-first-audio", "--lock", folder / "lock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speech.SpeechModel, "generate_batch", noting)
        patch.setattr(workloads, "_RAGGED_SECONDS", (1.0, 2.0))  # these two keep it on the even workload's rungs
        patch.setattr(pocket, "_WORKLOAD_VOICE_FRAMES", 20)
        assert run_command("bench", *TINY, *flags, "--output", folder / "result.json") == 0
    return folder / "result.json", calls


def test_every_point_warms_up_beside_others_and_is_then_timed_alone_through_the_public_call(both):
    path, calls = both
    assert calls == [("shared", "even"), ("shared", "ragged"), ("alone", "even"), ("alone", "ragged")]
    assert _held(path.with_name("lock")) == "free"
    assert all(result["peak_bytes"] > 0 for result in json.loads(path.read_text())["results"])


def test_the_host_is_recorded_and_shown(both, capsys):
    host = json.loads(both[0].read_text())["host"]
    assert host["cpu"] and host["cores"] >= 1
    assert run_command("bench", "--from", both[0]) == 0
    assert f"Host: {host['cpu']}, {host['cores']} cores. GPU kernels: off." in capsys.readouterr().out


def test_workloads_are_compared_and_plotted_apart(both, tmp_path, capsys):
    document = json.loads(both[0].read_text())
    even, ragged = document["results"]
    assert (even["workload"], ragged["workload"]) == ("even", "ragged")
    even["seconds"] = None
    for plot in (plots._throughput, plots._padding):
        plot(axes := figures().Figure().subplots(), document)
        assert ["ragged" in label for label in axes.get_legend_handles_labels()[1]] == [False, True]
    for name, result in (("even", even), ("ragged", ragged)):
        (tmp_path / name).write_text(json.dumps(document | {"results": [result]}))
    assert run_command("bench", "--compare", tmp_path / "even", tmp_path / "ragged") == 2
    assert "no measured point in common" in capsys.readouterr().err


def test_a_result_of_version_1_is_compared_with_an_even_one_of_today(both, tmp_path, capsys):
    document, old = json.loads(both[0].read_text()), json.loads(SAVED.read_text())["results"][0]
    for result in document["results"]:
        result |= {"batch": old["batch"], "seconds": old["seconds"]}
    (tmp_path / "new.json").write_text(json.dumps(document))
    assert run_command("bench", "--compare", SAVED, tmp_path / "new.json", "--json") == 0
    (point,) = json.loads(capsys.readouterr().out)["results"]
    assert point["audio_s_per_s"] == [old["audio_s_per_s"], document["results"][0]["audio_s_per_s"]]


@pytest.mark.parametrize(("family", "tokens", "part"), [("pocket_tts", 35, "cache"), ("cosyvoice3", 30, "mel")])
def test_the_ragged_workload_varies_lengths_and_voices(family, tokens, part):
    model = open_model(PACKS / family / "tiny")
    requests = model.workloads.ragged(60)
    seconds = [request.force_seconds for request in requests]
    assert 2 <= min(seconds) < 3 and 19 < max(seconds) <= 20
    sizes = [model.prepare(request).input_tokens for request in requests]
    assert sizes == pytest.approx([tokens * each / 10 for each in seconds], abs=4)
    voices = [getattr(request.voice, part) for request in requests]
    assert len({voice.tobytes() for voice in voices}) == 50
    assert len({voice.shape for voice in voices}) > 25
    again = model.workloads.ragged(2)[1]
    assert (again.text, getattr(again.voice, part).tobytes()) == (requests[1].text, voices[1].tobytes())


def test_the_start_is_timed_cold_and_warm_and_its_cache_is_kept(tmp_path, monkeypatch, capsys):
    entries, run = [], subprocess.run

    def counting(*arguments, **options):
        process = run(*arguments, **options)
        if arguments[0][0] != "git":
            entries.append({path.stat().st_ino for path in (tmp_path / "cache").glob("*.program")})
        return process

    monkeypatch.setattr(subprocess, "run", counting)
    monkeypatch.setenv("JAXAUDIO_CACHE", "0")  # later tests keep their own cache
    flags = ("--start", "--batch", "none", "--cache", tmp_path / "cache", "--output", tmp_path / "start.json")
    assert run_command("bench", *TINY, *flags) == 0
    assert entries[0] and entries == [entries[0]] * 2  # the warm start compiled nothing new
    document = json.loads((tmp_path / "start.json").read_text())
    assert document["results"] == []
    for name in ("cold", "warm"):
        total, *parts = (document["start"][name][f"{key}_s"] for key in ("total", "import", "load", "first_request"))
        assert min(parts) > 0 and total == pytest.approx(sum(parts))
    capsys.readouterr()
    assert run_command("bench", "--compare", tmp_path / "start.json", tmp_path / "start.json") == 0
    assert "warm start: " in capsys.readouterr().out


def test_a_start_that_fails_is_recorded(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", "a\nNo memory\n"))
    assert run_command("bench", *TINY, "--start", "--batch", "none") == 1
    assert "start FAILED: The process ended with status 1: No memory" in capsys.readouterr().out


def test_compare_gives_speed_ups(tmp_path, capsys):
    before = json.loads(SAVED.read_text())
    after = copy.deepcopy(before)
    after["results"][0]["audio_s_per_s"] *= 2
    after["results"][0]["stages"][0]["median_ms"] /= 4
    (tmp_path / "after.json").write_text(json.dumps(after), encoding="utf-8-sig", newline="\r\n")
    assert run_command("bench", "--compare", SAVED, tmp_path / "after.json", "--json") == 0
    faster, same = json.loads(capsys.readouterr().out)["results"]
    assert (faster["speed_up"], faster["within_spread"], faster["stages"]["prefill"]) == (2, False, 4)
    assert (same["speed_up"], same["within_spread"]) == (1, True)


def test_compare_adds_up_the_stages_that_are_now_one_program(tmp_path, capsys):
    times = {
        "old": {"flow_encoder": 2, "flow": 10, "hift_pitch": 1, "hift_source": 3, "hift": 8},
        "new": {"flow": 6, "hift": 4},
    }
    for name, stages in times.items():
        document = json.loads(SAVED.read_text())
        point = document["results"][0]
        point["stages"] = [point["stages"][0] | {"stage": stage, "median_ms": ms} for stage, ms in stages.items()]
        (tmp_path / name).write_text(json.dumps(document))

    def speed_ups(before, after):
        assert run_command("bench", "--compare", tmp_path / before, tmp_path / after, "--json") == 0
        return json.loads(capsys.readouterr().out)["results"][0]["stages"]

    assert speed_ups("old", "new") == {"flow": 2, "hift": 3}
    assert speed_ups("new", "old") == {"flow": 1 / 2, "hift": 1 / 3}
    assert speed_ups("old", "old") == dict.fromkeys(times["old"], 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1]", "not a result file"),
        ("{", "not valid JSON"),
        ('{"version": 99}', "later jaxaudio"),
        (SAVED.read_text().replace('"median_ms"', '"time"'), "parts of it are missing"),
    ],
    ids=["list", "cut", "later", "incomplete"],
)
def test_a_bad_result_file_is_named(tmp_path, capsys, content, cause):
    (tmp_path / "bad.json").write_text(content)
    assert run_command("bench", "--from", tmp_path / "bad.json") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch", "1,0"], "--batch takes positive numbers"),
        (["--batch", "100000"], "from 1 to 4096"),
        (["--runs", 0], "runs must be"),
        (["--weights", "f32,int3"], "not 'int3'"),
        (["--seconds", "1,9999"], "force_seconds"),
        (["--plot", SAVED], "Cannot write"),
        (["--lock", SAVED.parent], "Cannot write"),
        (["--batch", "none"], "nothing to measure"),
        (["--start", "--cache", SAVED.parent], "needs an empty cache"),
        (["--start", "--weights", "f32,int8"], "--start times one model"),
        (["--model", PACKS / "yue2" / "tiny", "--ragged"], "only speech has a ragged workload"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(capsys, flags, cause):
    assert run_command("bench", "--model", "starter", *flags) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out
