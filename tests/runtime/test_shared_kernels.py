"""Programs of one group compile their common kernels once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jaxaudio.runtime import program
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.shared_kernels import SharedKernels
from tests.runtime.support import programs_for

_VERSION = b"\x10\x03"


def _entry(name, shared_bytes):
    """As XLA encodes a kernel with a binary of 128 bytes. `shared_bytes` is a varint of two."""
    kernel = b"\x20" + shared_bytes + b"\x2a\x80\x01" + bytes(128)
    return b"\x0a\x8c\x01" + b"\x0a\x01" + name + b"\x12\x86\x01" + kernel


def test_a_group_waits_for_its_first_program_and_gets_the_kernels_that_cannot_use_tma():
    kernels, asked = SharedKernels(), threading.Event()
    plain, tiled = _entry(b"a", b"\x88\x00"), _entry(b"b", b"\x80\x10")  # 8 and 2,048 bytes

    def found(group):
        asked.set()
        with kernels.options(group) as options:
            file = Path(*options.values())
            return file.exists() and file.read_bytes()

    with ThreadPoolExecutor(2) as pool:
        with kernels.options("decode") as options:
            later = pool.submit(found, "decode")
            assert asked.wait(60) and pool.submit(found, "prefill").result(60) is False
            Path(*options.values()).write_bytes(tiled + plain + _VERSION)
        assert later.result(60) == plain + _VERSION
    with kernels.options("damaged") as options:
        Path(*options.values()).write_bytes(plain[:4])
    assert found("damaged") is False


def test_a_program_compiles_alone_if_xla_refuses_the_file(monkeypatch):
    def compile_lowered(lowered, options):
        if "xla_gpu_kernel_cache_file" in options:
            refused.append(options)
            raise jax.errors.JaxRuntimeError("INTERNAL: cannot parse it")
        return lowered.compile(), True

    monkeypatch.setattr(program, "compile_lowered", compile_lowered)
    doubled, refused = programs_for(Backend.of(jax.devices("cpu")[0], "gpu")).add("doubled", lambda x: 2 * x), []
    doubled.task(x := np.ones(1, np.float32)).in_group("any")()
    assert len(refused) == 1 and doubled(x) == 2
