"""The forms that only accelerators run, traced here in their 16-bit types."""

import jax
import numpy as np
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2 import decoder
from jaxaudio.models.yue2.recipe.acoustic import Attention
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.ladder import Ladder
from tests.models.yue2.support import RUNGS, TINY


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_gpu_programs_have_no_sort_or_branch(monkeypatch, weights):
    monkeypatch.setattr(decoder, "_CPU_STEPS", 16)
    model = open_model(TINY, rungs=RUNGS, weights=weights, codec_weights="f16")
    model.attention = Attention(True, None, model.lm_config.num_attention_heads)
    texts = {}

    def shapes_of(function):
        with tracing_for(Target("gpu", flash_attention=True)):
            return jax.eval_shape(lambda: function())

    monkeypatch.setattr(model.programs, "shapes_of", shapes_of)
    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn(jax.nn.dot_product_attention, texts))
    for task in model.compile_tasks(Ladder([2])):
        program = task.func.__self__
        if program.name not in ("slots", "plan"):
            with tracing_for(Target("gpu", flash_attention=True)):
                traced = program._jit(task.keywords).trace(program.weight_leaves, *task.args)
            texts[program.name] = str(traced.jaxpr)
    assert texts.pop("flash") == np.dtype("bfloat16")
    assert texts.keys() == {"prefill", "semantic", "latents", "audio"}
    assert " scan[" in texts["semantic"]
    for text in texts.values():
        assert not [name for name in (" sort[", " top_k[", " while[", " cond[") if name in text]


def without_cudnn(attention, seen):
    def plain(queries, *arguments, implementation, **options):
        seen["flash"] = queries.dtype
        return attention(queries, *arguments, **options)

    return plain
