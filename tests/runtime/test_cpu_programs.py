"""What the CPU's compiler makes of a decode step."""

import re

import jax
import numpy as np
import pytest

from jaxaudio.nn.rope import Rotation, rope_frequencies
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.runtime import backend, compiler_options
from tests.runtime.support import programs_for
from tests.support import assert_equal_to_80_db

needs_jax_0_12 = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12), reason="the CPU compiler of JAX 0.12"
)


@pytest.mark.parametrize(("storage", "outputs"), [("int8", 12), ("bf16", 6), ("f16", 5)])
def test_one_row_read_in_bands_equals_the_plain_loop_and_keeps_its_nan(monkeypatch, storage, outputs):
    def product(fast_loops):
        monkeypatch.setattr(backend.Backend, "fast_loops", fast_loops)
        return programs_for(layer=layer).add("step", StoredLinear.__call__, "layer")

    x, *weight = np.random.default_rng(0).standard_normal((1 + outputs, 1, 64), np.float32)
    layer = StoredLinear(np.concatenate(weight), None, storage)
    plain, banded = product(False)(x), product(True)
    assert_equal_to_80_db(plain, banded(x))
    x[0, 3] = np.nan
    assert np.isnan(banded(x)).all()


@needs_jax_0_12
@pytest.mark.parametrize(
    ("is_overlapped", "processor", "is_split"),
    [(True, ("EPYC", 2), False), (True, ("Xeon", 2), True), (True, ("EPYC", 8), True), (False, ("EPYC", 2), True)],
)
def test_an_overlapped_step_keeps_to_one_of_two_fast_cores(monkeypatch, is_overlapped, processor, is_split):
    if compiler_options.host_cpu()[1] < 2:
        pytest.skip("XLA splits nothing on one core")
    monkeypatch.setattr(compiler_options, "host_cpu", lambda: processor)
    monkeypatch.setattr(backend, "cpu_features", lambda: {"avx2", "clzero" if processor[0] == "EPYC" else "amx_tile"})
    programs = programs_for(layer=StoredLinear(np.ones((4096, 1024), np.float32), None, "int8"))
    program = programs.add("step", StoredLinear.__call__, "layer", is_overlapped=is_overlapped)
    text = program.compile(np.ones((1, 1024), np.float32)).compiled.as_text()
    assert bool(re.search(r'outer_dimension_partitions":\["\d', text)) == is_split


@needs_jax_0_12
def test_rotary_angles_are_worked_out_once_for_all_layers():
    def layers(positions, heads):
        rotation = Rotation.at(positions, rope_frequencies(1e4, 64), adjacent=True)
        return [rotation(x) for x in heads]

    heads = [np.ones((1, 16, count, 64), np.float32) for count in (2, 4, 8)]
    text = programs_for().add("layers", layers).compile(np.arange(16)[None], heads).compiled.as_text()
    assert text.count(" cosine(") == 1
