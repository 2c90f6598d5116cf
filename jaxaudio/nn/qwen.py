"""The Qwen2 and Qwen3 layer, under its published tensor names."""

from jaxaudio.nn.block import Block, swiglu
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.sizes import QwenShape
from jaxaudio.weights.loading import Weights

LAYER_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def qwen_block(layer: Weights, shape: QwenShape, parts: tuple[str, ...] = LAYER_PARTS) -> Block:
    attention_norm, attention, mlp_norm, mlp = (layer[part] for part in parts)
    heads = shape.heads
    query_width, key_width = heads.queries * heads.width, heads.key_values * heads.width
    projections = {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}

    def head_norm(name: str) -> RMSNorm | None:
        return RMSNorm(attention[name], heads.width, shape.eps) if shape.head_norms else None

    return Block(
        RMSNorm(attention_norm, shape.width, shape.eps),
        [Linear(attention[name], shape.width, outputs, shape.qkv_bias) for name, outputs in projections.items()],
        Linear(attention["o_proj"], query_width, shape.width),
        RMSNorm(mlp_norm, shape.width, shape.eps),
        [Linear(mlp[name], shape.width, shape.hidden) for name in ("gate_proj", "up_proj")],
        Linear(mlp["down_proj"], shape.hidden, shape.width),
        swiglu,
        head_norm("q_norm"),
        head_norm("k_norm"),
    )
