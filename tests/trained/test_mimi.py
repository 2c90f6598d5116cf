"""Pocket TTS's codec against `transformers`, on the trained Mimi that it descends from. Only the quantiser differs."""

import re
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from jaxaudio.models.pocket_tts.codec import MimiDecoder, VoiceEncoder
from jaxaudio.models.pocket_tts.config import MimiConfig, QuantizerConfig, SEANetConfig, WindowConfig
from jaxaudio.nn.freeze import Storage
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.support import SENTENCES

pytestmark = pytest.mark.peers

MODEL, REVISION = "kyutai/mimi", "89091b3e466eb6a9d11e537bf26b144f194978f7"
SEANET = SEANetConfig(512, 1, 64, 1, (8, 6, 5, 4), 7, 3, 3, 2, "constant", 2)
CONFIG = MimiConfig(
    24000, 1, 12.5, SEANET, WindowConfig(512, 512, (512,), 8, 8, 0.01, 250, 2048), QuantizerConfig(256, 512)
)
FRAMES, CALLS = 144, 9  # attention's window is 125 frames
# From our names to those of `transformers`.
RENAMES = {
    r"^mimi\.": "",
    r"\.model\.": ".layers.",
    r"\.transformer\.": ".",
    r"convtr(\.convtr)?|conv\.conv": "conv",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "out_proj": "o_proj",
    "linear": "mlp.fc",
    "layer_scale_1": "self_attn_layer_scale",
    "layer_scale_2": "mlp_layer_scale",
    "^quantizer": "quantizer.semantic_residual_vector_quantizer",
}


def neighbours_paired(weight):
    """`transformers` rotates a head's first half with its second, and Pocket TTS each channel with the next."""
    return weight.reshape(CONFIG.transformer.num_heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


class Reference(NamedTuple):
    tensors: dict
    speech: np.ndarray
    encoded: np.ndarray
    quantised: np.ndarray
    decoded: np.ndarray

    def read(self, tensor):
        name = tensor.name
        if name == "flow_lm.speaker_proj_weight":  # no part of Mimi
            return np.zeros(tensor.shape, np.float32)
        for ours, theirs in RENAMES.items():
            name = re.sub(ours, theirs, name)
        if "in_proj" not in name:
            return self.tensors[name]
        queries, keys, values = (self.tensors[name.replace("in_proj", f"{part}_proj")] for part in "qkv")
        return np.concatenate([neighbours_paired(queries), neighbours_paired(keys), values])

    def network(self, define, frozen):
        return Storage("f32", self.read).freeze(define(Weights.abstract())) if frozen else define(Weights(self.read))


@pytest.fixture(scope="module")
def reference(starter):
    import torch
    from transformers import MimiModel

    folder = snapshot_download(MODEL, revision=REVISION, allow_patterns=["config.json", "model.safetensors"])
    model = MimiModel.from_pretrained(folder, dtype=torch.float32)
    for module in model.modules():
        if hasattr(module, "activation_fn"):
            module.activation_fn = torch.nn.GELU("tanh")  # as in Pocket TTS
    quantiser, inputs = model.quantizer.semantic_residual_vector_quantizer, []
    for projection in (quantiser.input_proj, quantiser.output_proj):
        projection.register_forward_pre_hook(lambda _, given: inputs.append(given[0].numpy().swapaxes(1, 2)))
    speech = np.resize(starter.generate(SENTENCES[0], seed=0).samples, (1, FRAMES * CONFIG.frame_samples))
    with torch.no_grad():
        decoded = model(torch.tensor(speech[None]), num_quantizers=1).audio_values[0].numpy()
    return Reference(load_file(f"{folder}/model.safetensors"), speech, *inputs, decoded)


def in_calls(function, network, inputs, calls):
    """`function` takes (network, piece, state, frames done) to (output, state)."""
    pieces, done = np.split(inputs, calls, axis=1), np.zeros(1, np.int32)
    shapes = jax.eval_shape(function, network, pieces[0], None, done)[1]
    state, run, outputs = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes), jax.jit(function), []
    for index, piece in enumerate(pieces):
        output, state = run(network, piece, state, done + index * FRAMES // calls)
        outputs.append(output)
    return np.concatenate(outputs, axis=1)


FORMS = pytest.mark.parametrize(
    ("frozen", "calls"), [(True, CALLS), (False, 1)], ids=["frozen-streamed", "plain-whole"]
)


@FORMS
def test_the_encoder(reference, starter, frozen, calls):
    def latents(encoder, *arguments):
        (encoded, _), state = encoder(*arguments)
        return encoded, state

    encoder = reference.network(lambda weights: VoiceEncoder(weights, replace(starter.config, mimi=CONFIG)), frozen)
    print(snr := snr_db(reference.encoded, in_calls(latents, encoder, reference.speech, calls)), "dB")
    assert snr >= 100


@FORMS
def test_the_decoder(reference, frozen, calls):
    decoder = reference.network(lambda weights: MimiDecoder(weights, CONFIG), frozen)
    print(snr := snr_db(reference.decoded, in_calls(MimiDecoder.continued, decoder, reference.quantised, calls)), "dB")
    assert snr >= 100
