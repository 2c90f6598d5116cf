"""One output of the stand-in's jobs, in any layout and store, and what a reader finds in it."""

import itertools
import json
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import fsspec

from jaxaudio.batch import run_batch
from jaxaudio.batch.bucket import BucketStore
from jaxaudio.batch.store import LocalStore
from tests.batch import kills
from tests.batch.jobs import write_manifest
from tests.batch.stand_in import Speller


class Job:
    """`arguments` go to `run_batch` in every run."""

    def __init__(self, layout, address, scratch, **arguments):
        self.layout, self.address, self.scratch = layout, str(address), scratch
        self.arguments = {"model": Speller(), "layout": layout, **kills.ARGUMENTS, **arguments}
        self._files, self._root = fsspec.url_to_fs(self.address, skip_instance_cache=True, use_listings_cache=False)
        self._copies, self._downloads = itertools.count(), {}

    def run(self, rows, rows_per_file=4, **how):
        """`rows` may also be a manifest."""
        manifest = write_manifest(self.scratch, rows) if isinstance(rows, list) else rows
        how = self.arguments | how
        return run_batch(
            manifest, self.address, rows_per_file=None if how["layout"] == "files" else rows_per_file, **how
        )

    def names(self):
        return sorted(path[len(self._root) + 1 :] for path in self._files.find(self._root))

    def read(self, name):
        return self._files.cat_file(f"{self._root}/{name}")

    def write(self, name, content):
        if "://" not in self.address:
            self._files.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)
        self._files.pipe_file(f"{self._root}/{name}", content)

    def delete(self, name):
        self._files.rm_file(f"{self._root}/{name}")

    def objects(self):
        """Without the files that workers are still writing."""
        objects = {}
        for path, facts in self._files.find(self._root, detail=True).items():
            if ".partial/" not in (name := path[len(self._root) + 1 :]):
                known = self._downloads.get(facts.get("ETag"))  # only S3 gives one, and only its reads are slow
                objects[name] = self.read(name) if known is None else known
                self._downloads[facts.get("ETag", "")] = objects[name]
        return objects

    def restore(self, objects):
        present = self.objects()
        for name in present.keys() - objects.keys():
            self.delete(name)
        for name, content in objects.items() - present.items():
            self.write(name, content)

    def records(self, name="results.jsonl"):
        return [json.loads(line) for line in self.read(name).splitlines()]

    def copy(self):
        """A folder on the disk with the same objects."""
        folder = self.scratch / f"copy{next(self._copies)}"
        for name, content in self.objects().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def rows(self):
        return kills.rows_in(self.copy(), self.layout)

    def assert_holds(self, rows):
        """Each id once with its own text and audio, a record that names its place, and nothing of a run left over."""
        kills.assert_data_set(self.copy(), self.layout, rows)
        assert not [name for name in self.names() if name.endswith(".lock") or "journal" in name or "partial" in name]


@contextmanager
def before_each_change(hook, take_turns=True):
    """Call `hook(method, name)` before each call that changes a store."""
    lock = threading.RLock() if take_turns else nullcontext()

    def watched(kind, method):
        change = getattr(kind, method)

        def call(store, name, *arguments, **options):
            with lock:
                hook(method, name)
                return change(store, name, *arguments, **options)

        return call

    disk = {method: watched(LocalStore, method) for method in ("put", "append", "move", "delete")}
    bucket = {method: watched(BucketStore, method) for method in ("put", "move", "delete")}
    with mock.patch.multiple(LocalStore, **disk), mock.patch.multiple(BucketStore, **bucket):
        yield


def changed(rows, changes):
    return [row | changes.get(place, {}) for place, row in enumerate(rows)]
