"""The real `datasets` library loads the files layout."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxaudio.batch import run_batch
from jaxaudio.batch.output.metadata import Metadata
from tests.batch.jobs import records_in, write_manifest
from tests.batch.stand_in import Speller, text_in


def text_of(id):
    """One with "bad" in its id is flagged, as its samples are all alike."""
    return "aaa" if "bad" in id else f"Say {id}, née."


def make(out, ids, shard=None, kept=lambda line: {}, **how):
    rows = [{"id": id, "text": text_of(id), **kept(line)} for line, id in enumerate(ids, 1)]
    return run_batch(write_manifest(out.parent, rows), out, Speller(), shard=shard, keep=list(kept(1)), **how)


@pytest.fixture
def load(out, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports each load to the hub
    if not datasets.config.TORCHCODEC_AVAILABLE:  # it is imported even for a path, and needs FFmpeg's libraries
        monkeypatch.setitem(sys.modules, "torchcodec.encoders", SimpleNamespace(AudioEncoder=None))

    def load(**how):
        how = how or {"data_dir": str(out)}
        splits = datasets.load_dataset("audiofolder", cache_dir=str(tmp_path / "cache"), **how)
        rows = {
            name: split.cast_column("audio", datasets.Audio(decode=False)).to_list() for name, split in splits.items()
        }
        for row in (row for split in rows.values() for row in split):
            assert text_in(Path(row["audio"]["path"]).read_bytes()) == row["text"] == text_of(row["id"])
        return rows

    return load


@pytest.mark.peers
def test_shards_make_one_data_set_with_kept_columns_and_no_rejected_row(out, load):
    ids = ["007", "in/side/b", "bad", "c"]

    def kept(line):
        return {"number": line, "score": float(line), "tags": ["x"] * (line - 1), "old_file_name": "gone.mp3"}

    for index in (1, 0):
        make(out, ids, (index, 2), kept, retries=1)
    rows = load()["train"]
    assert [(row["id"], row["number"], len(row["tags"])) for row in rows] == [
        ("007", 1, 0),
        (ids[1], 2, 1),
        ("c", 4, 3),
    ]
    assert type(rows[0]["score"]) is float and rows[0]["old_file_name_"] == "gone.mp3"
    assert (out / "bad.wav").exists() and records_in(out, "results-0-of-2.jsonl")[1]["status"] == "rejected"


@pytest.mark.peers
def test_folders_named_as_splits_become_splits_with_their_text(out, load):
    make(out, ["train/a", "en/dev-clean/x/b", "train/c"])
    assert {name: [row["id"] for row in rows] for name, rows in load().items()} == {
        "train": ["train/a", "train/c"],
        "validation": ["en/dev-clean/x/b"],
    }


@pytest.mark.peers
def test_ids_that_look_like_splits_load_as_one_when_asked(out, load):
    make(out, ["test_1", "b", "train/c"])
    assert sorted(row["id"] for row in load(data_files=f"{out}/**")["train"]) == ["b", "test_1", "train/c"]


@pytest.mark.peers
def test_a_column_that_is_empty_for_10_mb_still_loads(out, load):
    make(out, [*map(str, range(120)), "bad"], kept=lambda n: {"long": "x" * 100_000, "rare": 5 if n > 120 else None})
    rows = {row["id"]: row for row in load()["train"]}
    assert len(rows) == 121 and "silent" in rows["bad"]["flags"] and rows["bad"]["rare"] == 5


def test_a_shard_that_ends_while_another_writes_the_metadata_is_in_it(out, monkeypatch):
    put, others = Metadata._put, [(1, 2)]

    def put_late(*arguments):
        if others:
            make(out, "ab", others.pop())
        put(*arguments)

    monkeypatch.setattr(Metadata, "_put", put_late)
    make(out, "ab", (0, 2))
    assert [entry["id"] for entry in records_in(out, "metadata.jsonl")] == ["a", "b"]


def test_a_rejected_row_is_made_again_only_under_other_rules(out):
    ids, takes = ["a", "bad"], []
    for retries in (0, 1, 1, 2):
        make(out, ids, retries=retries)
        takes.append(records_in(out)[1]["revision"])
    assert takes == [1, 2, 2, 3] and not list(out.glob("*kept*"))
    assert [entry["id"] for entry in records_in(out, "metadata.jsonl")] == ["a"]


@pytest.mark.peers
def test_a_split_that_has_lost_its_rows_is_named_and_the_others_load(out, load, caplog):
    make(out, ["train/a", "test/b"])
    make(out, ["train/a", "train/b"])
    assert "test/ has no rows now" in caplog.text
    assert len(load(data_dir=str(out), split={"train": "train"})["train"]) == 2


@pytest.mark.parametrize("kind", ["own", "csv", "edited", "input"])
def test_the_users_metadata_stays(out, kind, caplog):
    path = out / ("metadata.csv" if kind == "csv" else "metadata.jsonl")
    if kind in ("own", "csv"):
        out.mkdir()
        path.write_text(json.dumps({"file_name": "a.wav"}))
    else:
        make(out, "a")
    if kind == "edited":
        path.write_bytes(path.read_bytes().replace(b"Say", b"Sey"))
    before = path.read_bytes()
    if kind == "input":
        run_batch(path, out, Speller(), columns="voice=,text=id")
    else:
        make(out, "ab")
    assert path.read_bytes() == before and list(out.glob("metadata.*")) == [path] and "is yours" in caplog.text
