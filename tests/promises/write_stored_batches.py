"""How tests/stored/batch_089a3b6 was written. Never write it again with later code.

Copy this file into a checkout of that release, and run there: python write_stored_batches.py NEW_FOLDER
A killed job is a copy of its output, taken just before one of its writes.
"""

import itertools
import json
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import fsspec
from jaxaudio.batch.folder import OutputFolder
from jaxaudio.batch.shards.spool import Spool
from jaxaudio.batch.storage import BucketStore, LocalStore

from jaxaudio.batch import run_batch
from tests.batch.stand_in import Speller

ROWS = [{"id": f"r{n}", "sentence": f"Row {n}.", "number": n, "speaker": f"s{n % 2}"} for n in range(4)]
ROWS[3]["id"] = "train/r.3"


def run(folder, rows, layout, output=None, **how):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    how |= {"layout": layout, "columns": "text=sentence", "keep": "number,speaker"}
    how |= {} if layout == "files" else {"rows_per_file": 2}
    run_batch(folder / "rows.jsonl", output or folder / "out", Speller(), **how)


def run_until(owner, method, calls, folder, rows, layout, output=None, counts=lambda *arguments: True):
    """Leave `folder` as a kill would, once `method` has been called `calls` times."""
    original, numbers, lock = getattr(owner, method), itertools.count(), threading.Lock()
    copy = folder.with_name("copy")

    def watched(*arguments, **options):
        with lock:
            if counts(*arguments) and next(numbers) == calls:
                shutil.copytree(folder, copy)
                if output:
                    fsspec.filesystem("memory").get(f"{output}/", f"{copy}/out/", recursive=True)
            return original(*arguments, **options)

    with mock.patch.object(owner, method, watched):
        run(folder, rows, layout, output)
    shutil.rmtree(folder)
    copy.rename(folder)


def main(root):
    for layout in ("files", "parquet", "webdataset"):
        run(root / f"finished_{layout}", ROWS, layout)
    run_until(OutputFolder, "_move", 2, root / "killed_files", ROWS, "files")
    with mock.patch.object(Spool, "upload", Spool.put_shard):
        for layout in ("parquet", "webdataset"):
            run_until(Spool, "put", 3, root / f"killed_{layout}", ROWS, layout)
    bucket, is_audio = "memory://bucket/out", lambda store, name, *_: name.endswith(".wav")
    run_until(BucketStore, "put", 2, root / "bucket_journal", ROWS, "files", bucket, is_audio)

    run(root / "held_shard", ROWS, "parquet")
    run(root / "held_shard", [ROWS[0] | {"sentence": "FAIL"}, *ROWS[1:]], "parquet")
    shutil.copyfile(root / "finished_files" / "rows.jsonl", root / "held_shard" / "rows.jsonl")

    run(root / "two_versions", ROWS, "parquet")
    changed, is_shard = [ROWS[0] | {"sentence": "New."}, *ROWS[1:]], lambda store, name: name.startswith("part")
    run_until(LocalStore, "delete", 0, root / "two_versions", changed, "parquet", counts=is_shard)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
