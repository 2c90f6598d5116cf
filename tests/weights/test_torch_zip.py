import io
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.weights.tensors import open_tensors
from jaxaudio.weights.torch_zip import TorchFile
from tests.support import PACKS
from tests.weights.torch_files import dictionary_code, tensor_code, write_archive

SAMPLE = PACKS / "cosyvoice3" / "pt_sample"
MEMORY_CAP = 32 << 20


def archive(code, storages=None, **more):
    write_archive(target := io.BytesIO(), code, {"0": bytes(16)} if storages is None else storages, **more)
    return target.getvalue()


def read_all(content):
    file = TorchFile(content)
    return [np.array(file.read(name)) for name in file.shapes]


def one_tensor(*layout, **more):
    return dictionary_code({"a": tensor_code("0", *layout, **more)}) + b"."


@pytest.fixture
def memory_cap():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MEMORY_CAP


def test_a_file_from_pytorch_has_its_values():
    file = open_tensors(SAMPLE / "sample.pt")
    with np.load(SAMPLE / "expected.npz") as expected:
        assert file.shapes == {name: expected[name].shape for name in expected}
        for name in expected:
            value = file.read(name)
            assert value.dtype.name in (expected[name].dtype.name, "bfloat16")
            np.testing.assert_array_equal(value.astype(expected[name].dtype), expected[name])


def test_nothing_in_a_file_is_called(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for protocol in (2, 4):
        with pytest.raises(JaxAudioError, match=r"asks for _?io\.open"):
            TorchFile(archive(pickle.dumps({"a": Trap()}, protocol)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a zip file"),
        (archive(b"]."), "no dictionary"),
        (archive(one_tensor(4, [5], [1])), "outside its storage"),
        (archive(one_tensor(4, [2], [1], offset=3)), "outside its storage"),
        (archive(one_tensor(4, [2], [-1], offset=3)), "impossible size"),
        (archive(one_tensor(4, [1 << 30, 1 << 30], [0, 0])), "outside its storage"),
        (archive(one_tensor(1 << 30, [1 << 30], [1])), "shorter than its tensor"),
        (archive(one_tensor(4, [4], [1]), {}), "data/0"),
        (archive(one_tensor(4, [4], [1]), compression=zipfile.ZIP_DEFLATED), "compressed"),
        (archive(b"Nr\xff\xff\xff\x7f."), "no dictionary"),  # a memo index that makes Python allocate 16 GB
        (archive(b"\x8e" + (1 << 40).to_bytes(8, "little")), "expected"),  # a terabyte of bytes
        (archive(b"})q\x00" + b"h\x00\x86q\x00" * 200 + b"Ns."), "not a string"),  # a key that takes for ever to hash
        (archive(b"})" + b"\x85" * 50_000 + b"Ns."), "not a string"),  # one whose hash overflows the stack
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gives_a_clear_error(memory_cap, content, message):
    with pytest.raises(JaxAudioError, match=message):
        read_all(content)


def mutated(content, choose):
    content = bytearray(content)
    for _ in range(choose.randint(1, 4)):
        place, size = choose.randrange(len(content)), choose.choice([1, 1, 2, 8])
        elsewhere = content[choose.randrange(len(content)) :][:size]
        new = choose.choice([choose.randbytes(size), b"\xff" * size, bytes(size), elsewhere, b""])
        content[place : place + choose.choice([size, size, 0])] = new
    return bytes(content)


def test_a_mutated_file_is_read_or_refused(memory_cap):
    whole, choose, refused = (SAMPLE / "sample.pt").read_bytes(), random.Random(0), 0
    with zipfile.ZipFile(io.BytesIO(whole)) as source:
        entries = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    storages = {name.removeprefix("data/"): value for name, value in entries.items() if name.startswith("data/")}
    for _ in range(200):
        # The second has a valid checksum, so that the damage reaches the pickle's reader.
        for content in (mutated(whole, choose), archive(mutated(entries["data.pkl"], choose), storages)):
            try:
                read_all(content)
            except JaxAudioError:
                refused += 1
    assert 200 < refused < 400
