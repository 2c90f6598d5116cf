"""What the batch tests share."""

import json
import subprocess
import sys
import time
import wave

from tests.support import PACKS, ROOT

TINY = PACKS / "pocket_tts" / "tiny"
FEW_RUNGS = "batch=1,2 capacity=128 prefill=24 codec_frames=4"
TINY_FLAGS = ["--model", TINY, "--weights", "f32", "--rungs", FEW_RUNGS, "--batch-size", 1]


def short_rows(count, seconds=0.16):
    return [{"id": f"r{number}", "text": "Go on.", "force_seconds": seconds} for number in range(count)]


def write_manifest(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records_in(folder, name="results.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def seeds_in(folder):
    return {record["id"]: record["seed"] for record in records_in(folder)}


def stamps_in(folder):
    """These change whenever a file is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.wav")}


def whole_seconds(path):
    with wave.open(str(path)) as file:
        assert file.getnframes() and len(file.readframes(file.getnframes())) == 2 * file.getnframes()
        return file.getnframes() / file.getframerate()


def assert_complete(folder, rows):
    records = records_in(folder)
    assert [(record["id"], record["status"]) for record in records] == [(row["id"], "ok") for row in rows]
    assert all(whole_seconds(folder / record["path"]) == record["seconds"] for record in records)
    paths = [record["path"] for record in records]
    assert [entry["file_name"] for entry in records_in(folder, "metadata.jsonl")] == paths
    assert {path.name for path in folder.iterdir()} == {"results.jsonl", "metadata.jsonl", *paths}


def start_command(*arguments, **how):
    command = [sys.executable, "-m", "jaxaudio", "batch", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, **how)


def wait_for_files(process, folder, count):
    while len(list(folder.glob("*.wav"))) < count:
        assert process.poll() is None, "the job ended too soon"
        time.sleep(0.02)


def run_suite(selection, environment, **arguments):
    """Run some of test_output.py in a new process, with more arguments for each job."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "tests/batch/test_output.py", "-k", selection]
    variables = environment | {"JAXAUDIO_JOB_ARGUMENTS": json.dumps(arguments)}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-5000:]
