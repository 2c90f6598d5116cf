import copy
import json

import pytest

from jaxaudio.study.bench.point import Point
from tests.support import PACKS, ROOT, run_command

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

    places = ("--output", folder / "result.json", "--trace", folder / "traces")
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
        assert len(result["runs_ms"]) == 2
        assert result["first_audio_ms"] > 0


def test_stages_account_for_every_call(results):
    stages = {stage["stage"]: stage for stage in results[1]["stages"]}
    assert {name: stage["calls"] for name, stage in stages.items()} == {"prefill": 2, "decode": 6, "codec": 2}
    (step,) = stages["decode"]["programs"]
    assert stages["decode"]["operations"] == 6 * step["operations"] > 0
    for stage in stages.values():
        assert min(stage[key] for key in ("compile_s", "memory_bytes", "bandwidth_share", "arithmetic_share")) > 0


def test_padding_is_counted_by_rung(results):
    shares = {(rung["stage"], rung["rung"]): rung["padding"] for rung in results[2]["padding"]}
    assert shares == pytest.approx({("decode", 3): 1 / 3, ("codec", 4): 2 / 8})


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
        (["--weights", "f32,int4"], "not 'int4'"),
        (["--seconds", "1,9999"], "force_seconds"),
        (["--plot", SAVED], "Cannot write"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(capsys, flags, cause):
    assert run_command("bench", "--model", "starter", *flags) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out
