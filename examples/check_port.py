"""Find the fault in a NumPy port of the starter's transformer, by comparing it with jaxaudio layer by layer.

The fault is a common one: the rotary embedding pairs channel j with j + width / 2, as Llama does, where this model
pairs 2j with 2j + 1. `python examples/check_port.py` names the layer, and then shows that the repaired port agrees.
"""

import numpy as np
from flax import nnx

import jaxaudio

Pairs = tuple[slice, slice]  # the first channel of each pair, and the second


def layer_norm(x: np.ndarray, norm: nnx.Module) -> np.ndarray:
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return standard * np.asarray(norm.weight[...]) + np.asarray(norm.bias[...])


def linear(x: np.ndarray, layer: nnx.Module) -> np.ndarray:
    return x @ np.asarray(layer.weight[...]).T


def gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def rotated(x: np.ndarray, base: float, pairs: Pairs) -> np.ndarray:
    time, _, width = x.shape
    angles = np.arange(time)[:, None, None] * base ** (-np.arange(0, width, 2) / width)
    turned, result = (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * np.exp(1j * angles), np.empty_like(x)
    result[..., pairs[0]], result[..., pairs[1]] = turned.real, turned.imag
    return result


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.where(np.tri(len(q)), np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v).reshape(len(q), -1)


def port(backbone: nnx.Module, x: np.ndarray, pairs: Pairs) -> dict[str, np.ndarray]:
    """The transformer on one sequence `x` [time, width]. It returns its values under the names of `capture`."""
    values, heads = {}, backbone.heads
    for index, block in enumerate(backbone.blocks):
        packed = linear(layer_norm(x, block.attention_norm), block.qkv[0]).reshape(len(x), -1, heads.width)
        q, k, v = np.split(packed, [heads.queries, heads.queries + heads.key_values], axis=1)
        q, k = rotated(q, heads.rope_base, pairs), rotated(k, heads.rope_base, pairs)
        shared = (np.repeat(half, heads.queries // heads.key_values, axis=1) for half in (k, v))
        attention = linear(attend(q, *shared), block.out)
        mlp = linear(gelu(linear(layer_norm(x + attention, block.mlp_norm), block.up[0])), block.down)
        inside = {"input": x, "q": q, "k": k, "v": v, "attention": attention, "mlp": mlp}
        values |= {f"lm.{index}.{name}": value for name, value in inside.items()}
        x = values[f"lm.{index}"] = x + attention + mlp
    return values


lm = jaxaudio.load_networks("starter").lm
x = np.asarray(lm.embed_text(np.arange(100, 124)))
with jaxaudio.capture(lm, "lm.*") as reference:
    lm.backbone(x[None], lm.backbone.blank_cache(1, len(x)), np.zeros(1, np.int32))

half = lm.backbone.heads.width // 2
faulty = jaxaudio.compare(port(lm.backbone, x, (slice(half), slice(half, None))), reference)
print(faulty)
repaired = jaxaudio.compare(port(lm.backbone, x, (slice(0, None, 2), slice(1, None, 2))), reference)
print(f"Repaired: the worst layer reaches {min(repaired.snr_db.values()):.0f} dB.")
