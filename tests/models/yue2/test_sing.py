"""`jaxaudio sing` and the saved layout. The command runs on the shared model, to compile nothing more."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.cli import sing
from jaxaudio.models.yue2.song import SongResult
from tests.audio import meters
from tests.models.yue2.support import TINY, short_song
from tests.support import assert_equal_to_80_db, cases_of, run_command

SAVED_RUN = TINY / "saved_run"
LATER_FILES = ["semantic.npy", "latent.npy", "audio.flac", "request.json", "config.json", "result.json"]
SHORT = ["--style", "folk", "--lyrics", "la", "--cot", "melody", "--force-seconds", 0.2, "--steps", 2]
SHORT += ["--abc-sampling", "min_tokens=3,max_tokens=3"]


@pytest.fixture(autouse=True)
def shared_model(yue, monkeypatch):
    monkeypatch.setattr(sing, "open_model", lambda name, **options: yue)
    monkeypatch.setattr(yue, "load", lambda: yue)
    yield
    vars(yue).pop("engine", None)


@pytest.fixture
def upstream(tmp_path):
    return shutil.copytree(SAVED_RUN, tmp_path / "song", copy_function=shutil.copyfile)


@pytest.fixture
def request_file(tmp_path):
    (case,) = (case for case in cases_of("yue2/tiny") if case["name"] == "song_full")
    (tmp_path / "r.json").write_text(json.dumps(case["params"]["request"]))
    return tmp_path / "r.json"


def read(path):
    return json.loads(path.read_text())


def assert_is_upstreams_song(folder):
    reference, song = SongResult.load(SAVED_RUN), SongResult.load(folder)
    assert (song.abc, song.codes.tolist(), song.request) == (reference.abc, reference.codes.tolist(), reference.request)
    assert (song.abc_truncated, song.semantic_truncated) == (False, True)
    assert_equal_to_80_db(reference.audio.samples, song.audio.samples)


def test_a_request_gives_upstreams_files(request_file, tmp_path):
    assert run_command("sing", request_file, "-o", tmp_path) == 0
    folder = tmp_path / "song"
    assert_is_upstreams_song(folder)
    assert set(os.listdir(folder)) == {*os.listdir(SAVED_RUN), "progress.json"}
    for name in ("score.abc", "abc_tokens.npy", "prefix.npy", "semantic.npy"):
        assert (folder / name).read_bytes() == (SAVED_RUN / name).read_bytes()
    assert read(folder / "plan.json") | {"timing": 0} == read(SAVED_RUN / "plan.json") | {"timing": 0}
    assert read(folder / "config.json")["generation"] == read(SAVED_RUN / "config.json")["generation"]
    result, expected = read(folder / "result.json"), read(SAVED_RUN / "result.json")
    assert (result.keys(), result["artifacts"].keys()) == (expected.keys(), expected["artifacts"].keys())
    for name, record in result["artifacts"].items():
        content = (folder / name).read_bytes()
        assert record == {"sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}


def test_upstreams_plan_is_continued(upstream, request_file):
    for name in LATER_FILES:
        (upstream / name).unlink()
    assert run_command("sing", request_file, "-o", upstream.parent, "--resume") == 0
    assert_is_upstreams_song(upstream)
    assert (upstream / "plan.json").read_bytes() == (SAVED_RUN / "plan.json").read_bytes()


def test_a_deleted_stage_of_upstreams_run_is_made_again(upstream):
    (upstream / "latent.npy").unlink()
    assert run_command("sing", "-o", upstream, "--resume") == 0
    assert_is_upstreams_song(upstream)


def test_stopping_after_each_stage_repeats_none(request_file, tmp_path, capsys):
    arguments = [request_file]
    for stage in ("plan", "semantic", "latents", "audio"):
        stop = [] if stage == "audio" else ["--stop-after", stage]
        assert run_command("sing", *arguments, "-o", tmp_path, *stop, "--json") == 0
        output = capsys.readouterr()
        assert json.loads(output.out)["songs"][0]["stages"][-1] == stage
        assert output.err.count("saved the") == 1
        arguments = ["--resume"]
    assert_is_upstreams_song(tmp_path / "song")


def test_a_kill_before_any_file_lands_loses_no_finished_stage(yue, tmp_path, monkeypatch):
    """The folder is copied before each rename, which is what a kill at that moment would leave."""
    moments, rename = [], os.replace

    def copy_then_rename(source, target):
        moments.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed{len(moments)}"))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        assert run_command("sing", *SHORT, "-o", tmp_path / "out") == 0
    finished = [len(SongResult.load(folder / "song").stages) for folder in moments[1:]]
    assert finished == sorted(finished) and set(finished) == {0, 1, 2, 3}
    whole = SongResult.load(tmp_path / "out" / "song")
    for folder in moments:
        assert run_command("sing", *SHORT, "-o", folder, "--resume") == 0
        assert_equal_to_80_db(whole.audio.samples, SongResult.load(folder / "song").audio.samples)


@pytest.mark.parametrize(("format", "name"), [("flac", "audio.shaped.flac"), ("wav", "audio.wav")])
def test_shaped_audio_is_written_beside_the_song_and_replaces_nothing(tmp_path, capsys, format, name):
    folder = tmp_path / "song"

    def shaped(loudness):
        flags = ["--force-seconds", 0.48, "--format", format, "--sample-rate", 44_100, "--loudness", loudness]
        assert run_command("sing", *SHORT, *flags, "-o", tmp_path, "--resume", "--json") == 0
        assert json.loads(capsys.readouterr().out)["songs"][0]["audio"] == str(folder / name)
        samples, rate = meters.read(content := (folder / name).read_bytes())
        assert rate == 44_100 and meters.lufs(samples, rate) == pytest.approx(loudness, abs=0.2)
        return content

    first = shaped(-20)
    assert shaped(-20) == first and not list(folder.glob("*.kept-*"))
    shaped(-30)
    assert (folder / f"{name}.kept-1").read_bytes() == first
    assert SongResult.load(folder).audio.sample_rate == 48_000


def test_takes_differ_and_windows_files_read_as_clean_ones(yue, tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeff[Verse]\r\nrain on the road".encode())
    (tmp_path / "tune.abc").write_bytes(b"\xef\xbb\xbfX:1\r\nK:G\r\n")
    files = ["--lyrics", tmp_path / "words.txt", "--abc", tmp_path / "tune.abc"]
    settings = ["--force-seconds", 0.4, "--seed", 7, "--count", 2, "--stop-after", "semantic"]
    assert run_command("sing", "--style", "folk", *files, *settings, "-o", tmp_path) == 0
    first, second = (SongResult.load(tmp_path / f"song-{take}").codes for take in (1, 2))
    assert first.tolist() != second.tolist()
    np.testing.assert_array_equal(second, yue.generate_semantic(short_song(cot="full", abc="X:1\nK:G\n", seed=8)).codes)


@pytest.mark.parametrize(
    ("arguments", "damaged", "message"),
    [
        (SHORT, None, "Add --resume"),
        (["--resume", "--seed", 3], None, "different seed"),
        (["--resume", "--steps", 3], None, "different steps"),
        (["--resume"], "score.abc", "edited score"),
        (["--resume"], "latent.npy", "has changed"),
        (["--resume", "--id", "other"], None, "no song to resume"),
        (["--style", "folk", "--lyrics", "wrods.txt"], None, "Cannot read wrods.txt"),
        (["--style", "folk"], None, "needs lyrics"),
        ([*SHORT, "--semantic-sampling", "hot"], None, "temperature=0.8"),
        (["--resume", "--format", "wma"], None, "one of wav"),
        (["--resume", "--format", "opus", "--sample-rate", 44_100], None, "cannot hold"),
        (["--resume", "--loudness", 14], None, "-60 to 0"),
    ],
)
def test_mistakes_are_named_and_change_nothing(upstream, capsys, arguments, damaged, message):
    if damaged:
        (upstream / damaged).write_text("edited")
    before = {path: path.read_bytes() for path in upstream.iterdir()}
    assert run_command("sing", *arguments, "-o", upstream.parent) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in upstream.iterdir()} == before


def test_saving_replaces_a_song_but_not_other_files(yue, upstream, tmp_path):
    plan = yue.plan(short_song())
    plan.save(upstream)
    assert SongResult.load(upstream).stages == ("plan",)
    assert not (upstream / "score.abc").exists()
    (tmp_path / "request.json").write_text("{}")
    with pytest.raises(JaxAudioError, match="would be replaced"):
        plan.save(tmp_path)


def test_one_run_holds_a_folder_at_a_time(yue, tmp_path, monkeypatch, capsys):
    """The second run starts while the first is loading, when the folder is still empty."""
    codes = []

    def load_while_another_starts():
        monkeypatch.setattr(yue, "load", lambda: yue)
        codes.append(run_command("sing", *SHORT, "--lyrics", "other", "-o", tmp_path / "new/../out"))

    monkeypatch.setattr(yue, "load", load_while_another_starts)
    assert run_command("sing", *SHORT, "-o", tmp_path / "out") == 0
    assert codes == [2]
    assert "Another run is writing" in capsys.readouterr().err
    assert SongResult.load(tmp_path / "out/song").request.lyrics == "la"


@pytest.mark.parametrize("name", ["progress.json", "plan_manifest.json"])
def test_a_files_name_does_not_make_a_folder_a_song(upstream, tmp_path, name):
    for file in (name, "audio.flac"):
        (tmp_path / file).write_text('{"version": 1}')
    with pytest.raises(JaxAudioError, match="would be replaced"):
        SongResult.load(upstream).save(tmp_path)
    assert (tmp_path / name).read_text() == (tmp_path / "audio.flac").read_text() == '{"version": 1}'


def test_resuming_replaces_neither_an_edited_file_nor_an_input(upstream, capsys):
    used, same = read(upstream / "config.json")["generation"], []
    for stage in ("abc", "semantic"):
        same += [f"--{stage}-sampling", ",".join(f"{name}={value}" for name, value in used[stage].items())]
    (upstream / "latent.npy").unlink()
    assert run_command("sing", upstream / "request.json", *same, "-o", upstream, "--resume") == 2
    assert "which is an input" in capsys.readouterr().err
    (upstream / "audio.flac").write_text("mastered")
    assert run_command("sing", "-o", upstream, "--resume") == 2
    assert "has been edited" in capsys.readouterr().err
    assert (upstream / "audio.flac").read_text() == "mastered"


def test_an_unfinished_song_without_digests_can_redo_a_stage(tmp_path):
    assert run_command("sing", *SHORT, "-o", tmp_path, "--stop-after", "latents") == 0
    progress = read(tmp_path / "song/progress.json")
    del progress["files"]
    (tmp_path / "song/progress.json").write_text(json.dumps(progress))
    (tmp_path / "song/semantic.npy").unlink()
    assert run_command("sing", "-o", tmp_path, "--resume") == 0
    assert SongResult.load(tmp_path / "song").audio


def test_a_saved_song_is_continued_even_after_an_interruption(tmp_path, capsys):
    assert run_command("sing", *SHORT, "-o", tmp_path, "--stop-after", "semantic") == 0
    first, more = SongResult.load(tmp_path / "song"), ["--continue-from", tmp_path / "song", "--keep-seconds", 0.12]
    assert run_command("sing", *more, "-o", tmp_path) == 2
    assert "is not empty" in capsys.readouterr().err
    assert run_command("sing", *more[:-1], 9, "-o", tmp_path / "new") == 2
    assert "--keep-seconds must be a number from 0 to 0.2" in capsys.readouterr().err
    takes = ["-o", tmp_path / "new", "--count", 2, "--force-seconds", 0.4]
    assert run_command("sing", *more, *takes, "--stop-after", "plan") == 0
    assert run_command("sing", "-o", tmp_path / "new", "--resume") == 0
    same, other = (SongResult.load(tmp_path / "new" / f"song-{take}") for take in (1, 2))
    assert same.abc == other.abc == first.abc and len(other.latents) == 10 and other.audio
    assert same.codes[:5].tolist() == first.codes.tolist() != other.codes[:5].tolist()
    assert other.codes[:3].tolist() == other.given_codes.tolist() == first.codes[:3].tolist()
