"""Weights as wild as trained ones. CosyVoice3's published flow has attention logits of over a million."""

import jax
import numpy as np

import jaxaudio
from jaxaudio.models.cosyvoice3.networks import DiT
from jaxaudio.nn.transformer import Transformer

GAIN = 1000
OUTLIERS = np.array([1, 6, 11])


def _scale(layer, rows=...):
    for variable in (layer.weight, getattr(layer, "bias", None)):
        if variable is not None:
            variable[...] = variable[...].at[rows].multiply(GAIN)


def _large_logits(stack, block):
    if isinstance(stack, DiT):
        layers, rows = (block.query, block.key), ...
    elif block.query_norm is not None:
        layers, rows = (block.query_norm, block.key_norm), ...
    else:
        heads = stack.heads  # the values come after the queries and the keys, in a layer of their own or in the same
        layers, rows = list(block.qkv)[:2], slice((heads.queries + heads.key_values) * heads.width)
    for layer in layers:
        _scale(layer, rows)


def _large_channels(stack, block):
    _scale(getattr(block.down, "linear", block.down), OUTLIERS)


VARIANTS = {"logits": _large_logits, "channels": _large_channels}


def hostile_networks(pack, variant):
    """The first block of each transformer gets logits of a million, or a few outputs a thousand times the rest."""
    networks = jaxaudio.load_networks(pack)
    for stack in jax.tree.leaves(networks, is_leaf=lambda node: isinstance(node, Transformer | DiT)):
        if isinstance(stack, Transformer | DiT):
            VARIANTS[variant](stack, stack.blocks[0])
    return networks
