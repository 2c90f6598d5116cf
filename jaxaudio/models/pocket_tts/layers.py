"""The transformer layer that the language model and Mimi share, under its published names."""

from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.transformer import Block, Heads, gelu
from jaxaudio.weights.loading import Weights

NORM_EPS = 1e-5


def pocket_block(layer: Weights, width: int, hidden: int, heads: Heads, storage: str, scaled: bool = False) -> Block:
    """With `scaled`, each branch has a learnt scale, which is folded into its last matrix."""

    def branch_end(weights: Weights, inputs: int, scale: str) -> Linear:
        weight = weights.take("weight", width, inputs)
        if scaled:
            weight = weight * layer[scale].take("scale", width, mean=0.3)[:, None]
        return Linear(weight, None, storage)

    attention = layer["self_attn"]
    return Block(
        LayerNorm(layer["norm1"], width, NORM_EPS),
        [Linear.load(attention["in_proj"], width, (heads.queries + 2 * heads.key_values) * heads.width, storage)],
        branch_end(attention["out_proj"], heads.queries * heads.width, "layer_scale_1"),
        LayerNorm(layer["norm2"], width, NORM_EPS),
        [Linear.load(layer["linear1"], width, hidden, storage)],
        branch_end(layer["linear2"], hidden, "layer_scale_2"),
        gelu,
    )
