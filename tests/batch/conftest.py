import functools
import json
import os
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxaudio.batch import run_batch
from jaxaudio.batch.output import writer
from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY, write_manifest
from tests.batch.manifests import put
from tests.batch.minio import s3, s3_address, server  # noqa: F401
from tests.batch.outputs import Job
from tests.batch.stand_in import SpellerName


@pytest.fixture(scope="session")
def tiny():
    return open_model(TINY, weights="f32", rungs=FEW_RUNGS).load()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def save(tmp_path):
    return functools.partial(put, tmp_path)


@pytest.fixture
def bucket():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def run(tiny, tmp_path, out):
    return lambda rows, **how: run_batch(write_manifest(tmp_path, rows), out, tiny, **how)


@pytest.fixture
def store():
    return "disk"


@pytest.fixture
def arguments():
    """More arguments for each `run_batch` of `job`. `run_suite` gives some, and the model is then loaded by name."""
    given = json.loads(os.environ.get("JAXAUDIO_JOB_ARGUMENTS", "null"))
    return {} if given is None else {"model": SpellerName(), **given}


@pytest.fixture
def job(layout, store, arguments, tmp_path, out, request, monkeypatch):
    monkeypatch.setattr(writer, "GATHER_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    address = request.getfixturevalue("s3_address") if store == "s3" else f"memory://bucket{os.getpid()}/out"
    yield Job(layout, out if store == "disk" else address, tmp_path, **arguments)
    MemoryFileSystem.store.clear()
