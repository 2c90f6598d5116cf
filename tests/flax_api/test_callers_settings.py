"""The plain networks follow their caller's precision, export, keep a cache, and name a wrong argument."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxaudio import JaxAudioError
from jaxaudio.nn.storage import precision
from jaxaudio.nn.target import Target, tracing_for
from tests.flax_api.calls import EVERY_CALL, integers, normal, quickly_compiled
from tests.support import assert_equal_to_80_db


def every_call(*in_default_tests):
    return [pytest.param(name, marks=[pytest.mark.soak] * (name not in in_default_tests)) for name in EVERY_CALL]


@pytest.fixture
def prepared(loaded):
    def prepare(name):
        model, nets = loaded(EVERY_CALL[name][0])
        return nets, EVERY_CALL[name][1](model)

    return prepare


def products(call, nets):
    """The precision and the first operand's type of each product in the lowered program."""
    lines = jax.jit(lambda *arguments: call.run(*arguments)).lower(nets, *call.arguments).as_text().splitlines()
    lines = [line for line in lines if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    return {("HIGHEST" in line, re.search(r": \(tensor<[\dx]*(\w+)>", line)[1]) for line in lines}


@pytest.mark.parametrize("name", every_call("pocket_codec"))
def test_products_follow_the_callers_precision_and_the_params_type(name, prepared):
    nets, call = prepared(name)
    assert products(call, nets) == {(True, "f32")}
    with jax.default_matmul_precision("bfloat16"):
        assert products(call, nets) == {(False, "f32")}
    graph, params, buffers = nnx.split(nets, nnx.Param, ...)
    narrow = nnx.merge(graph, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params), buffers)
    assert {(False, "bf16")} <= products(call, narrow) <= {(False, "bf16"), (False, "f32")}


def test_a_loaded_models_products_do_not():
    with jax.default_matmul_precision("bfloat16"), tracing_for(Target("gpu")):
        assert precision(jnp.float32) == jax.lax.Precision.HIGHEST


@pytest.mark.parametrize("name", every_call("pocket_codec"))
def test_one_export_serves_every_batch_size(name, prepared):
    nets, call = prepared(name)
    leaves, structure = jax.tree.flatten(nets)
    function = jax.jit(lambda leaves, *arguments: call.run(structure.unflatten(leaves), *arguments))
    shapes = jax.export.symbolic_args_specs(call.arguments, "batch, ...")
    exported = jax.export.export(function)(leaves, *shapes)
    output = quickly_compiled(exported.call)(leaves, *(argument[[1, 0, 1]] for argument in call.arguments))
    expected = quickly_compiled(call.run)(nets, *call.arguments)
    for row, index in zip(np.asarray(output), [1, 0, 1], strict=True):
        assert_equal_to_80_db(np.asarray(expected)[index, call.real[index]], row[call.real[index]])


def changed(arguments, index, change):
    return *arguments[:index], change(arguments[index]), *arguments[index + 1 :]


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_wrong_shape_is_named(name, prepared):
    nets, call = prepared(name)
    for index in range({"pocket_lm": 4, "pocket_codec": 1, "yue_flow": 3}.get(name, len(call.arguments))):
        with pytest.raises(JaxAudioError, match=r"must have the shape \[batch.*\], not \["):
            jax.eval_shape(call.run, nets, *changed(call.arguments, index, lambda array: array[:, None]))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("pocket_lm", 1, 10**6, r"tokens must be from 0 to \d+, but tokens\[0, 0\] is 1000000"),
        ("pocket_lm", 1, -1, "tokens must be from 0"),
        ("pocket_lm", 3, 8, r"lengths must be from 0 to \[7, 9\]"),
        ("cosy_lm", 0, ~(10**6), "ids must be from -"),
        ("cosy_flow", 2, 6561, "tokens must be from 0 to 6560"),
        ("yue_lm", 0, 10**6, "ids must be from 0"),
        ("yue_codec", 1, 4, "lengths must be from 0 to 3"),
    ],
)
def test_a_value_out_of_range_is_refused(name, index, value, message, prepared):
    nets, call = prepared(name)
    call.arguments[index].flat[0] = value
    with pytest.raises(JaxAudioError, match=message):
        call.run(nets, *call.arguments)


def test_under_jit_it_gives_nan_in_its_row_and_padding_is_never_read(prepared):
    nets, call = prepared("pocket_lm")
    run, tokens = quickly_compiled(call.run), call.arguments[1]
    expected = run(nets, *call.arguments)
    tokens[0, 0], tokens[1, -1] = 10**6, -100
    output = run(nets, *call.arguments)
    assert np.isnan(output[0]).all()
    np.testing.assert_array_equal(output[1], expected[1])


@pytest.mark.soak
def test_pockets_voice_may_be_read_by_the_weights_in_training(loaded):
    model, nets = loaded("pocket_tts")
    rows, tokens, latents = normal(1, 6, len(nets.lm.norm.weight[...])), integers(5, 500)[None], normal(1, 3, 32)
    latents, voice = latents[..., : nets.codec.latent_width], model.cloner.voice_from_rows(rows[0, :4])

    def total(lm, voice, positions):
        hidden, _ = lm(voice, tokens, latents, np.array([[positions, 5]]))
        return (hidden * normal(*hidden.shape)).sum(), hidden

    (gradients, by_row), hidden = quickly_compiled(lambda lm: jax.grad(total, (0, 1), has_aux=True)(lm, rows, 4))(
        nets.lm
    )
    assert_equal_to_80_db(quickly_compiled(lambda lm: total(lm, voice.cache[None], voice.length)[1])(nets.lm), hidden)
    assert gradients.voice_opening[...].any()
    assert np.asarray(by_row[0]).any(axis=1).tolist() == [True] * 4 + [False] * 2


def test_pockets_cached_steps_equal_the_whole_pass(prepared):
    nets, call = prepared("pocket_lm")
    voice, tokens, latents, lengths, _ = call.arguments

    def stepped(lm):
        cache, starts = lm.prefill(voice, tokens, lengths, 2)
        _, _, cache = lm.step(jnp.tile(lm.first_latent[...], (2, 1)), cache, starts)
        past_the_end = lm.step(latents[:, 0], cache, starts + 99)[0]
        return lm.step(latents[:, 0], cache, starts + 1)[0], lm(voice, tokens, latents, lengths)[0][:, 1], past_the_end

    cached, whole, past_the_end = quickly_compiled(stepped)(nets.lm)
    assert_equal_to_80_db(whole, cached)
    assert np.isnan(past_the_end).all()


@pytest.mark.soak
@pytest.mark.parametrize("name", ["cosy_lm", "yue_lm"])
def test_cached_ids_equal_the_whole_pass(name, prepared):
    nets, call = prepared(name)
    ids, lengths = call.arguments

    def stepped(nets):
        lm, stack = (nets.lm, nets.lm) if name == "cosy_lm" else (nets, nets.tokens)
        _, cache = lm.step(ids[:, :-1], stack.transformer.blank_cache(2, ids.shape[1]), np.zeros(2, np.int32))
        whole = jax.tree.leaves(nets.lm(ids, lengths))[0]
        return lm.step(ids[[0, 1], lengths - 1, None], cache, lengths - 1)[0][:, 0], whole[[0, 1], lengths - 1]

    assert_equal_to_80_db(*quickly_compiled(stepped)(nets))
