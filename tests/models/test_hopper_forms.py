"""Hopper's programs at the published sizes. Mosaic GPU changes with each JAX, and lowering needs no card."""

import jax
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
@pytest.mark.parametrize(
    ("family", "with_kernels", "without_cudnn"),
    [
        ("pocket-tts", ["decode", "codec"], []),
        ("cosyvoice3", ["prefill", "decode"], ["flow", "hift"]),
        ("yue2", ["prefill", "semantic"], ["latents", "audio"]),
    ],
)
def test_the_first_and_the_last_shape_of_each_stage_lower(family, with_kernels, without_cudnn):
    model = open_model(f"synthetic:{family}", device=Backend(None, "gpu", "compiled", True, matrix_kernels=True))
    tasks = model.compile_tasks()
    for name in with_kernels + without_cudnn:
        own = [task for task in tasks if task.program.name == name]
        for text in (task.lower().as_text() for task in {own[0], own[-1]}):
            assert "mosaic_gpu" in text
            assert name not in without_cudnn or ("stablehlo.convolution" not in text and "cudnn" not in text)
