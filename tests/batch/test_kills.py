"""Jobs that are killed again and again, and whose output the real packages then read."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxaudio.batch import run_batch
from tests.batch import kills
from tests.batch.stand_in import Speller

pytestmark = pytest.mark.soak
ROWS = 2000


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    if not datasets.config.TORCHCODEC_AVAILABLE:  # it is imported though unused, and needs FFmpeg's libraries
        monkeypatch.setitem(sys.modules, "torchcodec.encoders", SimpleNamespace(AudioEncoder=None))

    def load(*arguments, **how):
        [data] = datasets.load_dataset(*arguments, cache_dir=tmp_path / "cache", **how).values()
        [audio] = [name for name, feature in data.features.items() if isinstance(feature, datasets.Audio)]
        for row in data.cast_column(audio, datasets.Audio(decode=False)):  # decoding needs torchcodec
            yield row.get("json", row) | {"audio": row[audio]["bytes"] or Path(row[audio]["path"]).read_bytes()}

    return load


@pytest.mark.parametrize("layout", ["files", "parquet", "webdataset"])
def test_five_kills_leave_every_row_once(layout, load, tmp_path, out):
    rows = kills.numbered_rows(ROWS)
    manifest = kills.write_table(tmp_path / "rows.parquet", rows)
    how = {"layout": layout} | ({} if layout == "files" else {"rows_per_file": 150})
    found = []
    for done in (100, 450, 777, 1200, 1650):
        kills.kill_at(kills.start_job(manifest, out, limit=done + 100 - len(found), **how), done)
        if layout == "files":
            found = list(out.rglob("*.wav"))
        else:
            found = kills.rows_in(out, layout)  # each shard that can be seen is whole
            assert len(found) % 150 == 0 and done - 4 * 150 < len(found) < ROWS
    kills.finish(kills.start_job(manifest, out, **how))

    kills.assert_data_set(out, layout, rows)
    assert not list(out.glob("*.partial"))
    kills.assert_same_rows(load(str(out)), rows)
    if layout == "parquet":
        kills.assert_same_rows(load("parquet", data_files=f"{out}/*.parquet"), rows)
    if layout == "webdataset":
        kills.assert_same_rows(load("webdataset", data_files=f"{out}/*.tar"), rows)
        webdataset = pytest.importorskip("webdataset")
        samples = webdataset.WebDataset(list(map(str, out.glob("*.tar"))), shardshuffle=False).decode(only=["json"])
        kills.assert_same_rows((sample["json"] | {"audio": sample["wav"]} for sample in samples), rows)


def test_datasets_reads_the_shards_though_results_files_outnumber_them(load, tmp_path, out):
    rows = kills.numbered_rows(2)
    out.mkdir()
    manifest = kills.write_table(out / "rows.parquet", rows)
    for shard in (None, "0/2", "1/2"):
        run_batch(manifest, out, Speller(), layout="parquet", shard=shard, **kills.ARGUMENTS)
    kills.assert_same_rows(load(str(out)), rows)


def test_datasets_reads_tar_shards_whose_first_rows_have_no_flags(load, tmp_path, out):
    rows = kills.numbered_rows(7)
    for some in (rows[:6], [*rows[:6], rows[6] | {"sentence": "aaa"}]):  # its samples are all alike, which is silence
        manifest = kills.write_table(tmp_path / "rows.parquet", some)
        run_batch(manifest, out, Speller(), layout="webdataset", **kills.ARGUMENTS)
    assert [bool(row["flags"]) for row in load(str(out))] == [False] * 6 + [True]
