"""The Qwen2 and Qwen3 layer, under its published tensor names."""

from dataclasses import dataclass

from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.transformer import Block, Heads, swiglu
from jaxaudio.weights.loading import Weights

LAYER_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


@dataclass(frozen=True)
class QwenShape:
    width: int
    hidden: int
    heads: Heads
    eps: float
    qkv_bias: bool = False  # Qwen2
    head_norms: bool = False  # Qwen3


def qwen_block(
    layer: Weights, shape: QwenShape, storage: str, packed: bool = True, parts: tuple[str, ...] = LAYER_PARTS
) -> Block:
    attention_norm, attention, mlp_norm, mlp = (layer[part] for part in parts)
    heads = shape.heads
    query_width, key_width = heads.queries * heads.width, heads.key_values * heads.width

    def projections(layers: list[tuple[Weights, int]], bias: bool = False) -> list[Linear]:
        groups = [layers] if packed else [[one] for one in layers]
        return [Linear.packed(group, shape.width, storage, bias) for group in groups]

    def head_norm(name: str) -> RMSNorm | None:
        return RMSNorm(attention[name], heads.width, shape.eps) if shape.head_norms else None

    qkv = [(attention["q_proj"], query_width), (attention["k_proj"], key_width), (attention["v_proj"], key_width)]
    return Block(
        RMSNorm(attention_norm, shape.width, shape.eps),
        projections(qkv, shape.qkv_bias),
        Linear.load(attention["o_proj"], query_width, shape.width, storage),
        RMSNorm(mlp_norm, shape.width, shape.eps),
        projections([(mlp["gate_proj"], shape.hidden), (mlp["up_proj"], shape.hidden)]),
        Linear.load(mlp["down_proj"], shape.hidden, shape.width, storage),
        swiglu,
        head_norm("q_norm"),
        head_norm("k_norm"),
    )
