"""Writing manifests, and reading their rows."""

import functools
import io

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.models.registry import open_model
from tests.support import PACKS

FIELDS = dict.fromkeys(["id", "text", "voice", "speed", "seed", "split"], False)
model_named = functools.cache(lambda name: open_model(name if name == "starter" else PACKS / name / "tiny"))


def rows_of(location, columns=None, keep=None, voices=None, model="starter", seed=0, **settings):
    manifest = Manifest(location, columns, keep)
    facts = describe_model(model_named(model), fingerprint=False)
    maker = RowMaker(facts, manifest.folder, Shaping(), seed, settings, voices and VoicePool(voices))
    return [maker.row(entry) for entry in manifest.read(maker.columns)]


def prints(rows):
    return [(row.id, row.fingerprint) for row in rows]


def parquet(table, **how):
    file = io.BytesIO()
    pq.write_table(pa.table(table), file, **how)
    return file.getvalue()


def put(folder, name, content):
    with fsspec.open(f"{folder}/{name}", "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return f"{folder}/{name}"
