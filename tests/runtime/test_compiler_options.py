"""Which decode steps get XLA's slow search for their matrix products."""

from dataclasses import replace

import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compiler_options import compiler_options
from tests.support import PACKS


@pytest.mark.parametrize(
    ("weights", "rows", "is_hopper", "searches", "uses_triton"),
    [
        ("bf16", 24, True, False, True),
        ("bf16", 96, True, False, False),
        ("int8", 24, True, True, True),
        ("bf16", 24, False, True, True),
    ],
)
def test_only_hoppers_16_bit_products_skip_the_search(weights, rows, is_hopper, searches, uses_triton):
    model = open_model(PACKS / "pocket_tts" / "tiny", device=Backend.of(None, "gpu"), weights=weights)
    task, target = next(model.recipe.decoder.tasks(rows, 64)), model.backend.target()
    task.program.trace(target, task.arguments, task.static)
    options = compiler_options(replace(target, matrix_kernels=is_hopper), True, False)
    assert (not options, options.get("xla_gpu_enable_triton_gemm", True)) == (searches, uses_triton)
    assert ("block_n: 32 " in options.get("xla_gpu_override_gemm_autotuner", "")) == (uses_triton and not searches)
