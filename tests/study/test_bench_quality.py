"""`bench` on real sentences, with word error and SNR."""

import copy
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.audio.sound import Audio
from jaxaudio.models import speech
from jaxaudio.study import listening
from jaxaudio.study.bench import plots, point, snr, word_error
from jaxaudio.study.bench.texts import Texts
from jaxaudio.study.common import figures
from tests.study.test_bench import RUNGS, SAVED, _held
from tests.support import PACKS, run_command

pytestmark = pytest.mark.full
QUICK = ("--runs", 1, "--no-stages", "--no-first-audio")
LINES = ["Good morning.", "See you very soon.", "Thank you."]


@pytest.fixture(scope="module")
def heard(tmp_path_factory):
    """The starter at two batches, and twice at the first. The recogniser drops a word of the line with seed 4."""
    folder, generate = tmp_path_factory.mktemp("heard"), speech.SpeechModel.generate_batch
    seen, requests_by_audio = SimpleNamespace(folder=folder, calls=[], listens=[]), {}

    def noting(model, requests):
        seen.calls.append((_held(folder / "lock"), [(request.text, request.seed) for request in requests]))
        audios = generate(model, requests)
        requests_by_audio.update(zip((audio.samples.tobytes() for audio in audios), requests, strict=True))
        return audios

    def transcribe(audio):
        seen.listens.append((_held(folder / "lock"), audio.samples.tobytes()))
        request = requests_by_audio[audio.samples.tobytes()]
        return "see you soon" if request.seed == 4 else request.text.upper()

    (folder / "texts.txt").write_text("\n".join(LINES))
    flags = ("--texts", folder / "texts.txt", "--listen", "ear", "--seeds", 2, "--lock", folder / "lock", *QUICK)
    model = ("--model", "starter", "--weights", "f32", "--rungs", "batch=4 capacity=256 codec_frames=8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speech.SpeechModel, "generate_batch", noting)
        patch.setattr(listening, "whisper", lambda name, language: transcribe)
        assert run_command("bench", *model, *flags, "--batch", "2,4,2", "-o", folder / "result.json") == 0
    seen.document = json.loads((folder / "result.json").read_text())
    return seen


def test_sentences_are_timed_in_full_batches(heard):
    timed = [requests for lock, requests in heard.calls if lock == "alone"]
    assert list(map(len, timed)) == [2, 2, 2, 4, 4, 2, 2, 2]
    assert timed[3] + timed[4] == [(LINES[seed % 3], seed) for seed in range(8)]
    small, large, _ = heard.document["results"]
    assert large["audio_s"] > small["audio_s"] > 3
    assert (small["workload"], small["sentences"], heard.document["recogniser"]) == ("texts", 3, "ear")


def test_every_point_is_judged_on_the_same_utterances(heard):
    for result in heard.document["results"]:
        assert (result["word_errors"], result["words"], result["word_error_rate"]) == (1, 16, 1 / 16)
        assert result["word_error_interval"][0] < 1 / 16 < result["word_error_interval"][1]
        assert result["misheard"] == [{"text": LINES[1], "seed": 4, "heard": "see you soon", "errors": 1}]


def test_listening_leaves_the_device_to_others_and_hears_nothing_twice(heard):
    locks, audios = zip(*heard.listens, strict=True)
    assert set(locks) == {"shared"}
    assert 6 <= len(audios) == len(set(audios)) <= 12


def drawn(plot, document):
    """The ends of each horizontal and each vertical bar."""
    plot(axes := figures().Figure().subplots(), document)
    bars = [segment for lines in axes.collections for segment in lines.get_segments()]
    return [[tuple(bar[:, axis]) for bar in bars if bar[0, axis] != bar[1, axis]] for axis in (0, 1)]


def test_plots_show_the_spread(heard):
    result = heard.document["results"][0] | {"audio_s_per_s": 10, "runs_ms": [500, 1000, 2000]}
    document = heard.document | {"results": [result]}
    assert drawn(plots._word_error, document) == [[pytest.approx(result["word_error_interval"])], [(5, 20)]]
    assert drawn(plots._throughput, document) == [[], [(5, 20)]]
    padded = [result | {"padding": [{"stage": "decode", "rung": 4, "padding": share}]} for share in (0.25, 0.5)]
    assert drawn(plots._padding, document | {"results": padded}) == [[], [(25, 50)]]
    stage = {"stage": "decode", "operations": 1e6, "bytes": 1e6, "median_ms": 1, "spread": 0.5}
    assert drawn(plots._roofline, document | {"results": [result | {"stages": [stage]}]}) == [[], [(0.8, 1.25)]]


def test_a_caption_names_the_device_the_versions_and_the_weights(heard):
    document = heard.document
    words = plots.caption(document).replace("\n", " ")
    for part in (document["host"]["cpu"], f"JAX {document['jax']}", f"jaxaudio {document['jaxaudio']}"):
        assert part in words
    assert "starter, trained weights in f32" in words


def test_saved_word_error_is_shown_and_plotted_beside_an_earlier_version(heard, tmp_path, capsys):
    assert run_command("bench", "--from", heard.folder / "result.json", "--from", SAVED, "--plot", tmp_path) == 0
    assert "word error 6.2% (0.0% to 34.8%): 1 in 16 words" in capsys.readouterr().out
    assert {path.stem for path in tmp_path.iterdir()} == {"throughput", "roofline", "padding", "word_error"}


def test_compare_pairs_by_sentences_steps_and_override(heard, tmp_path, capsys):
    def compared(before, after, **changes):
        first = heard.document["results"][0]
        for name, variants, more in (("before", before, {}), ("after", after, changes)):
            (tmp_path / name).write_text(json.dumps(heard.document | more | {"results": [first | v for v in variants]}))
        status = run_command("bench", "--compare", tmp_path / "before", tmp_path / "after", "--json")
        return status or json.loads(capsys.readouterr().out)["results"]

    variants = [{"steps": 1}, {"steps": 2}, {"steps": 2, "override": "lm.0=bf16,lm.1=f32"}]
    variants = [variant | {"audio_s_per_s": speed} for speed, variant in enumerate(variants, 1)]
    points = compared(variants, variants[::-1])
    assert [point["audio_s_per_s"] for point in points] == [[1, 1], [2, 2], [3, 3]]
    assert (
        points[2]["settings"][0]
        == "f32 (lm.0=bf16,lm.1=f32), 2 steps, 3 sentences, " + heard.document["results"][0]["rungs"]
    )
    assert compared([{}], [{"word_error_rate": 0.5}])[0]["word_error_rate"] == [1 / 16, 0.5]
    assert "word_error_rate" not in compared([{}], [{}], recogniser="another")[0]
    assert compared([{}], [{"texts": "other sentences"}]) == 2


@pytest.mark.parametrize("change", [{"word_error_interval": [0]}, {"words": None}, {"snr_db": 3}])
def test_a_result_with_part_of_its_quality_is_refused(heard, tmp_path, capsys, change):
    document = copy.deepcopy(heard.document)
    document["results"][0] |= change
    (tmp_path / "bad.json").write_text(json.dumps(document))
    assert run_command("bench", "--from", tmp_path / "bad.json") == 2
    assert "parts of it are missing" in capsys.readouterr().err


def test_a_clean_run_is_not_called_certain():
    assert word_error.interval(np.zeros((10, 3), int), np.full((10, 3), 10)) == pytest.approx([0, -np.log(0.025) / 300])


def test_errors_of_one_sentence_count_for_less_than_errors_all_over():
    words, scattered, together = np.full((20, 5), 10), np.zeros((20, 5), int), np.zeros((20, 5), int)
    scattered[:, 0], together[0] = 2, 8
    assert word_error.interval(together, words) == [0, pytest.approx(0.12)]  # it is drawn up to three times
    assert word_error.interval(scattered, words) == pytest.approx([0.0286, 0.0545], abs=1e-4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_an_interval_holds_its_rate_and_repeats(sentences, seeds, seed):
    errors, words = np.random.default_rng(seed).integers(6, size=(2, sentences, seeds))
    low, high = word_error.interval(errors, words + 1)
    assert 0 <= low <= errors.sum() / (words + 1).sum() < high
    assert word_error.interval(errors, words + 1) == [low, high]


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "clean").write_text("Un café.\nSee you soon.", encoding="utf-8")
    (tmp_path / "saved").write_bytes("\ufeff\r\n Un cafe\u0301.\t\r\n \r\n\ufeffSee\xa0you  soon.\r\n\r\n".encode())
    clean, saved = Texts.read(tmp_path / "clean"), Texts.read(tmp_path / "saved")
    assert saved.lines == {2: "Un café.", 4: "See you soon."}
    assert saved.digest == clean.digest != Texts(tmp_path, {1: "Un café."}).digest


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "Cannot read"),
        (b"\r\n...\r\n", [], "has no words. Write"),
        (b"Hello.\n\n---\n", [], "Line 3 of"),
        (b"\x1b[32mHello.", [], "escape codes"),
        ("Hello.".encode("utf-16"), [], "Save it as UTF-8"),
        (b"Hello.\n" * 2000, [], "over the limit of 4,096"),
        (b"Hello.", ["--seeds", 0], "seeds must be"),
        (b"Hello.", ["--seconds", 2], "Leave out --seconds"),
        (b"Hello.", ["--voice", "nobody"], "neither a file nor a voice"),
        (b"Hello.", ["--language", "de"], "goes with --listen"),
        (b"Hello.", ["--steps", "1,2"], "always takes one step"),
        (b"Hello.", ["--steps", "1,999", "--model", PACKS / "pocket_tts" / "tiny"], "from 1 to 256"),
        (b"Hello.", ["--model", PACKS / "yue2" / "tiny"], "--texts is for speech"),
        (b"Hello.", ["--listen", "ear", "--model", PACKS / "yue2" / "tiny"], "no judge of singing"),
        (b"Hello.", ["--listen", "ear", "--model", "synthetic:pocket-tts"], "random weights"),
        (b"Hello.", ["--listen", "ear"], "`listen` extra"),
        (b"Hello.", ["--override", "lm.99=f32"], "lm.99"),
        (b"Hello.", ["-o", "texts.txt"], "which is an input"),
        (b"Hello.", ["--from", SAVED], "measure nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, content, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    if content:
        (tmp_path / "texts.txt").write_bytes(content)
    assert run_command("bench", "--model", "starter", "--texts", "texts.txt", *flags) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out


def test_listening_needs_sentences(capsys):
    assert run_command("bench", "--model", "starter", "--listen", "ear") == 2
    assert "--listen needs sentences" in capsys.readouterr().err


@pytest.fixture
def snr_sweep(tmp_path, monkeypatch):
    """A tiny model's sweep, whose timed calls only note their steps: that halves the compiling."""

    def noting(model, requests):
        sweep.asked.append(requests[0].steps)
        return [Audio(np.zeros(8, np.float32), 8)]

    def sweep(family, *flags, status=0):
        model = ("--model", PACKS / family / "tiny", "--seeds", 2, "-o", tmp_path / "result.json")
        assert run_command("bench", *model, *QUICK, *flags) == status
        return json.loads((tmp_path / "result.json").read_text())

    sweep.asked = []
    monkeypatch.setattr(point, "public_call", noting)
    return sweep


def test_a_plot_of_random_weights_has_the_snr_of_each_count_of_steps(snr_sweep, tmp_path, capsys):
    document = snr_sweep("pocket_tts", "--weights", "f32", "--steps", "1,2", "--rungs", RUNGS, "--plot", tmp_path)
    assert snr_sweep.asked == [1, 2, 1, 2]  # all points warm up before any is timed
    exact, stepped = document["results"]
    assert (exact["snr_db"], exact["snr_range"]) == (None, [None, None])
    assert 0 < stepped["snr_range"][0] < stepped["snr_db"] < stepped["snr_range"][1] < 80
    assert drawn(plots._audio_snr, document)[0] == [pytest.approx(stepped["snr_range"])]
    assert (tmp_path / "snr.png").exists()
    assert "SNR of f32, 1 step: spectrogram exact\n" in capsys.readouterr().out


def test_storage_and_its_override_are_set_against_plain_float32(snr_sweep):
    flags = ("--weights", "f32,int8", "--override", "lm.0=f16, lm.0=bf16", "--rungs", RUNGS, "--snr")
    wide, narrow = snr_sweep("pocket_tts", *flags)["results"]
    assert wide["override"] == narrow["override"] == "lm.0=f16,lm.0=bf16"
    assert 0 < narrow["snr_db"] < wide["snr_db"] < 80


@pytest.mark.parametrize(("family", "default"), [("yue2", 32), ("cosyvoice3", 10)])
def test_the_snr_rises_with_the_solvers_steps_until_the_default(snr_sweep, family, default):
    flags = ("--weights", "f32", "--steps", f"1,4,{default}", "--seeds", 1, "--snr")
    few, more, usual = snr_sweep(family, *flags)["results"]
    assert few["snr_db"] < more["snr_db"] < 80 < (usual["snr_db"] or np.inf)
    assert plots._logits_of(few)["snr_db"] is None


def test_stages_that_ignore_the_steps_are_not_called_exact(snr_sweep, monkeypatch):
    monkeypatch.setattr(snr, "_at_steps", lambda model, study, request, reference, steps: reference)
    (result,) = snr_sweep("pocket_tts", "--weights", "f32", "--rungs", RUNGS, "--steps", 2, "--snr", status=1)[
        "results"
    ]
    assert "ignore its steps" in result["snr_error"] and "snr_db" not in result


def test_a_reference_that_does_not_fit_loses_no_timing(snr_sweep, monkeypatch, capsys):
    def exhausted(subject):
        raise MemoryError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(snr.Subject, "load_reference", exhausted)
    (result,) = snr_sweep("pocket_tts", "--weights", "f32", "--rungs", RUNGS, "--snr", status=1)["results"]
    assert result["audio_s_per_s"] > 0 and "RESOURCE_EXHAUSTED" in result["snr_error"]
    assert "SNR of f32 FAILED" in capsys.readouterr().out
