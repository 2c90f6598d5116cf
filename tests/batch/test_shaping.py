import pytest

from jaxaudio import JaxAudioWarning
from jaxaudio.batch.output import index
from jaxaudio.batch.workers import local
from tests.audio.meters import lufs, read
from tests.batch.jobs import TINY_FLAGS, records_in, short_rows, write_manifest
from tests.support import run_command


def test_a_row_is_made_again_when_its_shaping_changes(run, out):
    rows = short_rows(2, seconds=0.48)
    assert run(rows).made == 2
    assert run(rows, sample_rate=16_000).made == 2
    assert [run(rows, sample_rate=16_000, loudness=-20, shard=(index, 2)).made for index in (0, 1)] == [1, 1]
    assert run(rows, sample_rate=16_000, loudness=-20.0).skipped == 2
    samples, rate = read((out / "r0.wav").read_bytes())
    assert (rate, len(samples)) == (16_000, 7680) and lufs(samples, rate) == pytest.approx(-20, abs=0.2)
    assert run(rows).made == 2
    assert not list(out.glob("*.kept-*"))


def test_a_lexicon_counts_by_its_entries_and_is_never_replaced(run, out, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_HELD_TOGETHER", 2)
    rows = short_rows(3)
    run([row | {"text": "Come on."} for row in rows])
    expected = read((out / "r0.wav").read_bytes())[0]
    (tmp_path / "words.csv").write_text("Go,Come\n")
    assert run(rows, lexicon=tmp_path / "words.csv").made == 3
    assert read((out / "r0.wav").read_bytes())[0] == pytest.approx(expected, abs=1e-4)
    assert run(rows, lexicon=(tmp_path / "words.csv").rename(out / "r3.wav")).skipped == 3
    assert "lexicon" in run(short_rows(4), lexicon=out / "r3.wav").errors[0]
    assert run(rows, lexicon={"Go": "Hold"}).made == 3
    assert "no field 'lexicon'" in run([rows[0] | {"lexicon": "words.csv"}]).errors[0]


def test_a_row_that_misses_the_loudness_says_so(run, out):
    with pytest.warns(JaxAudioWarning, match="Line 1: The audio reached"):
        assert run(short_rows(1), format="ulaw", loudness=0).warned == 1
    [record] = records_in(out)
    assert (record["path"], record["bytes"]) == ("r0.ulaw", 1280) and "LUFS, not 0" in record["warning"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [(["--loudness", 16], "-60 to 0"), (["--format", "opus", "--sample-rate", 44_100], "cannot hold")],
)
def test_bad_shaping_stops_the_job_before_it_starts(tmp_path, out, capsys, monkeypatch, flags, says):
    monkeypatch.delattr(local, "start_workers")
    assert run_command("batch", write_manifest(tmp_path, short_rows(1)), "-o", out, *TINY_FLAGS, *flags) == 2
    assert says in capsys.readouterr().err and not out.exists()
