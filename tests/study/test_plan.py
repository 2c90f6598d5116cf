"""`jaxaudio plan`, against the padding that real jobs report."""

import json
import random

import pytest

import jaxaudio
from jaxaudio.models.loader import Loader
from jaxaudio.runtime.program import Program
from jaxaudio.study.packs import open_pack
from tests.models.cosyvoice3 import support as cosyvoice3
from tests.models.yue2 import support as yue2
from tests.support import PACKS, SENTENCES, run_command

pytestmark = pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
POCKET = PACKS / "pocket_tts" / "tiny"
POOR = "batch=4 capacity=512 prefill=96 prefill_rows=1 codec_rows=1 codec_frames=16"


def manifest(path, count, row=lambda draw: {"text": draw.choice(SENTENCES)[: draw.randint(9, 40)]}, seconds=(0.3, 3)):
    draw = random.Random(0)
    forced = ({"force_seconds": round(draw.uniform(*seconds), 2)} if seconds else {} for _ in range(count))
    path.write_text("".join(json.dumps({"id": f"r{n}", **row(draw), **more}) + "\n" for n, more in enumerate(forced)))
    return path


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Program, "compile", lambda *_, **__: pytest.fail("it compiled"))
            patch.setattr(Loader, "load", lambda *_: pytest.fail("it loaded weights"))
            assert run_command("plan", *arguments, "--json") == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


def padding_of_job(rows, output, pack, rungs):
    with open_pack(pack, rungs=rungs) as model:
        summary = jaxaudio.run_batch(rows, output, model)
    assert not summary.errors
    return summary.padding


def test_a_real_job_has_the_planned_padding_and_less_on_the_proposed_rungs(tmp_path, plan):
    rows = manifest(tmp_path / "rows.jsonl", 14)
    report = plan(rows, "-m", POCKET, "--rungs", POOR)
    current, proposed = (
        padding_of_job(rows, tmp_path / name, POCKET, report[name]["rungs"]) for name in ("current", "proposed")
    )
    assert current.keys() == {"prefill", "decode", "capacity", "codec"}
    assert report["current"]["padding"] == pytest.approx(current, abs=0.05)
    assert report["proposed"]["padding"] == pytest.approx(proposed, abs=0.05)
    assert report["proposed"]["programs"] == report["current"]["programs"] == 3
    assert sum(proposed.values()) < sum(current.values()) - 0.5


def test_more_programs_leave_less_padding_and_a_sample_stands_for_the_whole(tmp_path, plan, monkeypatch):
    arguments = manifest(tmp_path / "rows.jsonl", 300), "-m", POCKET, "--rungs", POOR
    whole = plan(*arguments, "--programs", 6)
    monkeypatch.setattr("jaxaudio.study.planning.sample.WINDOW_ROWS", 200)
    monkeypatch.setattr("jaxaudio.study.planning.families.Family.slot_seconds", 30)
    part = plan(*arguments, "--programs", 20)
    assert (whole["rows_rehearsed"], part["rows"]) == (300, 300) and part["rows_rehearsed"] < 90
    assert part["current"]["padding"] == pytest.approx(whole["current"]["padding"], abs=0.05)
    assert whole["proposed"]["programs"] <= 6 < part["proposed"]["programs"] <= 20
    assert sum(part["proposed"]["padding"].values()) < sum(whole["proposed"]["padding"].values()) - 0.1


def test_an_earlier_jobs_results_give_the_lengths(tmp_path, plan):
    rows = manifest(tmp_path / "rows.jsonl", 4, lambda draw: {"text": "Go on."}, None)
    record = {"version": 1, "line": 1, "status": "ok", "path": None, "seconds": 1.36, "text": "Go on."}
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(record | {"id": f"r{n}"}) + "\n" for n in range(3)))
    report = plan(rows, "-m", POCKET, "--rungs", POOR, "--results", tmp_path)
    assert report["lengths_from"] == {"results": 0.75, "text": 0.25}
    assert report["current"]["padding"]["codec"] == pytest.approx(1 - 17 / 32)
    assert plan(rows, "-m", POCKET, "--rungs", POOR)["current"]["padding"]["codec"] == pytest.approx(1 - 5 / 16)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--programs", 2], "at least 3 programs"),
        (["--rungs", "frames=4"], "A ladder's name must be one of"),
        (["--as", "npu"], "--as must be one of gpu, tpu"),
        (["--results", "missing.jsonl"], "Cannot read missing.jsonl"),
        (["--voice", "nobody"], "No row can be made. Line"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, flags, message):
    assert run_command("plan", manifest(tmp_path / "rows.jsonl", 2), "-m", POCKET, *flags) == 2
    assert message in capsys.readouterr().err


def song(draw):
    return {"style": "folk", "lyrics": "la " * draw.randint(1, 9), "cot": "off", "cfg_scale": draw.choice([1, 2])}


@pytest.mark.full
def test_cosyvoice3_and_yue2_have_the_planned_padding(tmp_path, plan):
    cosyvoice3.random_voice(20).save(tmp_path / "voice.safetensors")
    speech = manifest(tmp_path / "speech.jsonl", 6, lambda _: {"text": "Go on.", "voice": "voice.safetensors"})
    songs = manifest(tmp_path / "songs.jsonl", 4, song, (0.2, 1.2))
    for rows, family in ((speech, cosyvoice3), (songs, yue2)):
        report = plan(rows, "-m", family.TINY, "--rungs", family.RUNGS)
        real = padding_of_job(rows, tmp_path / rows.stem, family.TINY, family.RUNGS)
        assert report["current"]["padding"] == pytest.approx(real, abs=0.05)
        assert sum(report["proposed"]["padding"].values()) < sum(real.values()) - 0.1
