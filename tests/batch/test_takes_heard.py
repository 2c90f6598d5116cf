"""The starter's takes, heard by one Whisper model and judged by another."""

import os

import pytest
import soundfile

from jaxaudio import Audio
from jaxaudio.asr import error_rate, whisper
from jaxaudio.batch import run_batch
from tests.batch.jobs import records_in, write_manifest
from tests.support import SENTENCES

pytestmark = pytest.mark.peers
COUNT = int(os.environ.get("JAXAUDIO_BATCH_ROWS", 4))
TEMPERATURE = float(os.environ.get("JAXAUDIO_TEMPERATURE", 4))


def test_retries_halve_the_word_error(starter, tmp_path):
    texts = [SENTENCES[number % len(SENTENCES)] for number in range(COUNT)]
    manifest = write_manifest(tmp_path, [{"text": text} for text in texts])
    judge, verdicts = whisper("openai/whisper-base", "en"), {}

    def transcript(folder, record):
        """Rejected rows count too, or leaving out the hard ones would pass for an improvement."""
        if record["seed"] not in verdicts:
            if record["status"] == "ok":
                audio = Audio(*soundfile.read(folder / record["path"], dtype="float32"))
            else:
                audio = starter.generate(record["text"], seed=record["seed"], temperature=TEMPERATURE)
            verdicts[record["seed"]] = judge(audio)
            print(record["line"], record["status"], record["flags"], verdicts[record["seed"]])
        return verdicts[record["seed"]]

    def judged(folder, **how):
        summary = run_batch(manifest, folder, starter, settings={"temperature": TEMPERATURE}, **how)
        records = records_in(folder)
        rate = error_rate(texts, [transcript(folder, record) for record in records])
        passed = [record for record in records if record["status"] == "ok"]
        of_passed = error_rate([record["text"] for record in passed], [verdicts[record["seed"]] for record in passed])
        print(f"{how}: {rate:.1%} of all rows, {of_passed:.1%} of those that passed.", *summary.quality_lines())
        return rate

    before = judged(tmp_path / "once")
    assert before > 0.1
    assert judged(tmp_path / "again", listen="openai/whisper-tiny", retries=3) <= before / 2


def test_ordinary_speech_has_no_flag(starter, tmp_path):
    rows = [
        {"text": "Hi."},
        {"text": "# Prices\n\nIt costs **$4.50**, or 3 for $12."},
        {"text": 'Wait. <break time="9s"/> Now go.', "split": "sentences"},
        {"text": SENTENCES[0], "speed": 0.3},
        {"text": SENTENCES[1], "speed": 3.5},
        {"text": SENTENCES[2], "force_seconds": 0.5},
    ]
    summary = run_batch(write_manifest(tmp_path, rows), tmp_path / "out", starter)
    assert (summary.made, summary.flags) == (len(rows), {})
