"""Running the stand-in's jobs as processes, killing them, and checking what they leave."""

import functools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tests.batch.stand_in import text_in
from tests.support import ROOT

ARGUMENTS = {"columns": {"text": "sentence"}, "keep": "number,speaker"}


def numbered_rows(count):
    """The ids have dots, slashes and other letters than English ones."""
    ids = ("r{}", "v1.2/take.{}", "__é%2E{}")
    return [
        {"id": ids[n % 3].format(n), "sentence": f"Row {n} sagt „hallo“.", "number": n, "speaker": f"s{n % 7}"}
        for n in range(count)
    ]


def write_table(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@functools.cache
def _bytecode_folder():
    """Where packages are installed without bytecode, compiling them is most of each start."""
    return tempfile.TemporaryDirectory()


def start_job(manifest, output, env=None, **arguments):
    """`arguments` are `run_batch`'s, `Speller`'s, and `patience` (seconds for a bucket)."""
    job = {"manifest": str(manifest), "output": str(output), "pause": 0.01, **ARGUMENTS, **arguments}
    command = [sys.executable, "-m", "tests.batch.stand_in", json.dumps(job)]
    env = {**(env or os.environ), "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": _bytecode_folder().name}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)


def wait_for_rows(process, count):
    """Until so many of its rows are done, those of earlier runs included."""
    assert any(int(line) >= count for line in process.stdout), "the job ended too soon"


def kill_at(process, count):
    with process:
        try:
            wait_for_rows(process, count)
        finally:
            process.kill()
    assert process.returncode == -9


def finish(process):
    process.communicate(timeout=300)
    assert process.returncode == 0


def _in_tar(path):
    with tarfile.open(path) as archive:
        members = [(member.name, archive.extractfile(member).read()) for member in archive]
    for (name, audio), (_, text), (_, facts) in zip(members[::3], members[1::3], members[2::3], strict=True):
        row = json.loads(facts)
        assert (unquote(name.partition(".")[0]), text.decode()) == (row["id"], row["text"])
        yield row | {"audio": audio}


def rows_in(folder, layout):
    """What a reader finds, with `audio` as bytes, and `path` the file that has the row."""
    if layout == "files":
        rows = [
            row | {"path": (path.parent / row["file_name"]).relative_to(folder).as_posix()}
            for path in folder.rglob("metadata.jsonl")
            for row in map(json.loads, path.read_text().strip().splitlines())
        ]
        assert {folder / row["path"] for row in rows} == set(folder.rglob("*.wav"))
        return [row | {"audio": (folder / row["path"]).read_bytes()} for row in rows]
    if layout == "webdataset":
        return [row | {"path": path.name} for path in folder.glob("*.tar") for row in _in_tar(path)]
    return [
        row | {"path": path.name, "audio": row["audio"]["bytes"]}
        for path in folder.glob("part-*.parquet")
        for row in pq.read_table(path).to_pylist()
    ]


def assert_same_rows(found, rows):
    """Every id once, with its own text, audio and kept values."""
    have = [(row["id"], row["text"], text_in(row["audio"]), row["number"], row["speaker"]) for row in found]
    want = [(row["id"], row["sentence"], row["sentence"], row["number"], row["speaker"]) for row in rows]
    assert sorted(have) == sorted(want)


def assert_data_set(folder, layout, rows):
    """For a folder on a disk, or a copy of one in a bucket, whose last job had no shard."""
    found = rows_in(folder, layout)
    assert_same_rows(found, rows)
    paths = {row["id"]: row["path"] for row in found}
    records = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    made = [(r["id"], r["text"], r["number"], r["path"]) for r in records if r["status"] == "ok"]
    assert made == [(row["id"], row["sentence"], row["number"], paths[row["id"]]) for row in rows]
