"""Which rows an output hands to the workers, and when. The tests play the workers' part."""

import itertools

import pytest

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.columns import Entry
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.output import output as output_module
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.output.layout import OutputSettings
from jaxaudio.batch.output.output import Output
from jaxaudio.batch.quality import TakeRules
from jaxaudio.models.speech_job import Segments
from tests.batch.kills import ARGUMENTS, numbered_rows
from tests.batch.stand_in import Speller, text_in

ROWS = numbered_rows(5)
pytestmark = pytest.mark.parametrize("layout", ["files", "parquet"])


def maker_for(folder):
    return RowMaker(describe_model(Speller()), str(folder), Shaping("wav"), 0, {})


def listen(job, hear, max_wer=None, steps=100):
    """Add --listen to the job's last manifest. Returns the summary, the windows, and the ids to make again."""
    manifest, maker = Manifest(job.scratch / "rows.jsonl", *ARGUMENTS.values()), maker_for(job.scratch)
    entries, windows, to_make = manifest.read(maker.columns), [], []
    with Output(OutputSettings(job.address, job.layout), TakeRules("whisper", max_wer), manifest.kept_types) as output:
        for window in itertools.islice(filter(None, output.pending(entries, maker)), steps):
            windows.append([text_in(row.audio) for row in window if row.audio])
            to_make += [row.id for row in window if not row.audio]
            output.record([(row, hear(row)) for row in window if row.audio])
    return output.summary, windows, to_make


def hear_well(row):
    return Outcome(row.line, transcript=text_in(row.audio), word_error_rate=0.0, words=4)


def mishear_first(row):
    return hear_well(row)._replace(word_error_rate=0.5 * (row.line == 1))


def test_the_first_window_comes_before_the_manifest_ends(job):
    entries = (Entry(line, {"id": f"r{line}", "text": "Hi."}) for line in itertools.count(1))
    with Output(OutputSettings(job.address, job.layout), TakeRules()) as output:
        first, second = itertools.islice(filter(None, output.pending(entries, maker_for(job.scratch))), 2)
    assert (len(first), len(second), next(entries).line) == (512, 1024, 1537)
    assert "results.jsonl" not in job.names()


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_finished_rows_are_transcribed_once_from_their_stored_audio(job, monkeypatch):
    job.run(ROWS)
    columns = job.rows()[0].keys()
    monkeypatch.setattr(output_module, "_WINDOW_BYTES", 200)
    _, [first], _ = listen(job, mishear_first, steps=1)  # and is stopped
    summary, windows, to_make = listen(job, mishear_first)
    assert len(first) == 2 and sorted(itertools.chain(first, *windows)) == [row["sentence"] for row in ROWS]
    assert (to_make, summary.made, summary.skipped, summary.word_error_rate) == ([], 0, 5, 2 / 20)
    assert job.run(ROWS).made == 0 and listen(job, mishear_first)[1] == []
    assert [record["transcript"] for record in job.records()] == [row["sentence"] for row in ROWS]
    job.assert_holds(ROWS)
    assert [row["id"] for row in job.rows() if "misheard" in row["flags"]] == ["r0"] and job.rows()[0].keys() == columns


def test_a_finished_row_whose_transcript_fails_the_limit_is_made_again(job):
    job.run(ROWS)
    summary, _, to_make = listen(job, mishear_first, max_wer=0.2)
    assert (to_make, summary.skipped) == (["r0"], 4)


def test_a_row_that_cannot_be_transcribed_keeps_its_audio(job):
    job.run(ROWS)
    summary, *_ = listen(job, lambda row: Outcome(1, "Broken.") if row.line == 1 else hear_well(row))
    assert (summary.skipped, summary.errors) == (4, ["Line 1: Broken."])
    job.assert_holds(ROWS)
    assert listen(job, hear_well)[1] == [[ROWS[0]["sentence"]]]


@pytest.fixture
def scripted(monkeypatch):
    """The speller's takes say which words they hold, as a real model's do."""
    prepare = Speller.prepare

    def with_script(model, request, stream=False):
        job = prepare(model, request, stream)
        job.segments = Segments([request.text], 1, script=model.script(request))
        return job

    monkeypatch.setattr(Speller, "prepare", with_script)


def test_adding_listen_to_a_job_transcribes_its_rows_and_makes_only_the_misheard_again(job, scripted):
    def recogniser(audio):
        text = bytes((audio.samples * 512).round().astype("uint8")).decode()
        heard.append(text)
        return "Wrong." if heard.count(text) == 1 and text == ROWS[0]["sentence"] else text

    heard = []
    job.arguments["settings"] = {"force_seconds": 1}  # or each row is flagged as too short
    job.run(ROWS)
    summary = job.run(ROWS, listen=recogniser, max_wer=0.2)
    assert (summary.made, summary.skipped, summary.word_error_rate, len(heard)) == (1, 4, 0, 6)
    assert [record["transcript"] for record in job.records()] == [row["sentence"] for row in ROWS]
    job.assert_holds(ROWS)


def test_a_new_folder_that_is_listened_to_has_the_transcripts_in_its_shards(job, scripted):
    job.run(ROWS[:1], listen=lambda audio: "Row 0 sagt nichts.")
    [row] = job.records() if job.layout == "files" else job.rows()
    assert (row["transcript"], row["word_error_rate"]) == ("Row 0 sagt nichts.", 0.25)
