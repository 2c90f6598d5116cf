"""The flow estimator as an ONNX graph of one fixed length, written from its published tensors."""

import itertools
from collections.abc import Collection

import numpy as np

from jaxaudio.npu.contract import BRANCHES, OUTPUT, input_shapes, output_shapes
from jaxaudio.npu.graph import Graph, Value
from jaxaudio.weights.tensors import TensorFile

PREFIX = "decoder.estimator."


class _Writer:
    def __init__(self, tensors: TensorFile, frames: int, wide_blocks: Collection[int]) -> None:
        self.wide_blocks = wide_blocks
        self.tensors = tensors
        self.frames = frames
        self.mel_channels, self.width = tensors.shapes[f"{PREFIX}proj_out.weight"]
        self.graph = Graph(input_shapes(frames, self.mel_channels), output_shapes(frames, self.mel_channels))
        angles = np.repeat(self.read("rotary_embed.inv_freq"), 2)[:, None] * np.arange(frames, dtype=np.float32)
        self.head_width = len(angles)
        self.cos, self.sin = (self.graph.constant(table(angles)[None, :, None]) for table in (np.cos, np.sin))

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self.tensors.read(PREFIX + name), np.float32)

    def layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.read(f"{name}.weight"), self.read(f"{name}.bias")

    def linear(self, x: Value, name: str) -> Value:
        return self.graph.linear(x, *self.layer(name))

    def modulations(self, time: Value, name: str, *parts: str) -> list[Value]:
        """The layer's output cut into `parts`, each [2, width, 1, 1]. A scale has its 1 added already."""
        weights, biases = (np.split(tensor, len(parts)) for tensor in self.layer(name))
        return [
            self.graph.linear(time, weight, bias + (part == "scale"))
            for weight, bias, part in zip(weights, biases, parts, strict=True)
        ]

    def modulated(self, h: Value, scale: Value, shift: Value) -> Value:
        g = self.graph
        return g.op("Add", g.op("Mul", g.layer_norm(h, self.width, 1e-6), scale), shift)

    def embedded(self) -> Value:
        g = self.graph
        weight, bias = self.layer("input_embed.proj")
        # The speaker's share is the same on every frame, so it is projected once and added.
        by_frame, by_speaker = np.split(weight, [3 * self.mel_channels], axis=1)
        mels = [g.reshape(name, BRANCHES, self.mel_channels, 1, self.frames) for name in ("x", "cond", "mu")]
        speaker = g.linear(g.reshape("spks", BRANCHES, self.mel_channels, 1, 1), by_speaker, bias)
        position = h = g.op("Add", g.linear(g.op("Concat", *mels, axis=1), by_frame), speaker)
        for name in ("conv1", "conv2"):
            position = g.mish(g.causal_conv(position, *self.layer(f"input_embed.conv_pos_embed.{name}.0")))
        return g.op("Add", h, position)

    def rotated(self, h: Value, name: str) -> Value:
        """A projection with its first head turned: upstream rotates no other."""
        g = self.graph
        weights, biases = (np.split(tensor, [self.head_width]) for tensor in self.layer(name))
        head, others = (g.linear(h, weight, bias) for weight, bias in zip(weights, biases, strict=True))
        quarter_turn = np.kron(np.eye(self.head_width // 2), [[0, -1], [1, 0]])
        # The table comes before the matrix: the compiler folds the other order, and wrongly.
        head = g.op("Add", g.op("Mul", head, self.cos), g.linear(g.op("Mul", head, self.sin), quarter_turn))
        return g.op("Concat", head, others, axis=1)

    def attention(self, h: Value, name: str, key_mask: tuple[Value, Value], is_wide: bool) -> Value:
        g, (mask, key_bias) = self.graph, key_mask
        keys = g.centred(self.rotated(h, f"{name}.to_k"), mask)
        projected = self.rotated(h, f"{name}.to_q"), keys, self.linear(h, f"{name}.to_v")
        q, k, v = (g.reshape(x, BRANCHES, -1, self.head_width, self.frames) for x in projected)
        mixed = g.attention(q, k, v, key_bias, self.head_width, is_wide)
        return self.linear(g.reshape(mixed, BRANCHES, -1, 1, self.frames), f"{name}.to_out.0")

    def block(self, h: Value, index: int, time: Value, key_mask: tuple[Value, Value]) -> Value:
        g, name = self.graph, f"transformer_blocks.{index}"
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self.modulations(
            time, f"{name}.attn_norm.linear", *("shift", "scale", "gate") * 2
        )
        mixed = self.attention(self.modulated(h, scale, shift), f"{name}.attn", key_mask, index in self.wide_blocks)
        h = g.op("Add", h, g.op("Mul", mixed, gate))
        inner = g.gelu_tanh(self.linear(self.modulated(h, ff_scale, ff_shift), f"{name}.ff.ff.0.0"))
        return g.op("Add", h, g.op("Mul", self.linear(inner, f"{name}.ff.ff.2"), ff_gate))

    def written(self) -> Graph:
        g = self.graph
        time = g.reshape("t", BRANCHES, -1, 1, 1)
        for index in (0, 2):
            time = g.silu(self.linear(time, f"time_embed.time_mlp.{index}"))
        key_mask = g.key_mask(g.reshape("mask", BRANCHES, 1, 1, self.frames))
        h = self.embedded()
        for index in itertools.count():
            if f"{PREFIX}transformer_blocks.{index}.attn.to_q.weight" not in self.tensors.shapes:
                break
            h = self.block(h, index, time, key_mask)
        h = self.modulated(h, *self.modulations(time, "norm_out.linear", "scale", "shift"))
        g.reshape(self.linear(h, "proj_out"), BRANCHES, self.mel_channels, self.frames, name=OUTPUT)
        return g


def estimator_graph(tensors: TensorFile, frames: int, wide_blocks: Collection[int]) -> Graph:
    """`tensors` are those of `flow.pt`. The attention logits of `wide_blocks` may pass the range of float16."""
    return _Writer(tensors, frames, wide_blocks).written()
