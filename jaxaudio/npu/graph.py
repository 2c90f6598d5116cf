"""Writing ONNX in the forms that Rockchip's compiler keeps on the NPU and computes correctly.

Activations are [batch, channels, 1, time] and products are 1 × 1 convolutions, as on the NPU itself. Given any other
form, the compiler gets there through ten times as many rewrites.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17  # the first with LayerNormalization; the compiler stops at 19
IR_VERSION = 8
_HIDDEN = -1e4  # must be finite in float16: with -1e9 the build succeeds and every output is NaN
_SHRINK = 32  # of both queries and keys, after which float16 holds logits of 67 million

Value = str  # the name of a node's output, an input or a constant
Operand = Value | np.ndarray | float
Shapes = Mapping[str, tuple[int, ...]]


def _declared(shapes: Shapes) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]


class Graph:
    """A float32 graph with static shapes. Its inputs are the `Value`s of the same names."""

    def __init__(self, inputs: Shapes, outputs: Shapes) -> None:
        self._model = helper.make_model(
            helper.make_graph([], "jaxaudio", _declared(inputs), _declared(outputs)),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
        self._graph = self._model.graph

    def constant(self, array: np.ndarray | float) -> Value:
        name = f"constant_{len(self._graph.initializer)}"
        array = np.asarray(array)
        stored = np.asarray(array, np.int64 if array.dtype.kind == "i" else np.float32)
        self._graph.initializer.append(numpy_helper.from_array(stored, name))
        return name

    def op(self, kind: str, *operands: Operand, name: Value | None = None, **attributes: Any) -> Value:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        name = name or f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name=name, **attributes))
        return name

    def save(self, path: Path) -> None:
        onnx.save(self._model, path)

    def reshape(self, x: Value, *shape: int, name: Value | None = None) -> Value:
        return self.op("Reshape", x, np.array(shape), name=name)

    def linear(self, x: Value, weight: np.ndarray, *bias: np.ndarray) -> Value:
        """`weight` is [out, in]."""
        return self.op("Conv", x, weight[:, :, None, None], *bias, kernel_shape=[1, 1])

    def causal_conv(self, x: Value, weight: np.ndarray, bias: np.ndarray) -> Value:
        """`weight` is [channels, channels / groups, taps]."""
        channels, group_width, taps = weight.shape
        options = {"kernel_shape": [1, taps], "pads": [0, taps - 1, 0, 0], "group": channels // group_width}
        return self.op("Conv", x, weight[:, :, None], bias, name=None, **options)

    def layer_norm(self, x: Value, width: int, epsilon: float) -> Value:
        """The native operation: spelled out, the squares overflow float16."""
        x = self.op("Transpose", x, perm=[0, 2, 3, 1])
        x = self.op("LayerNormalization", x, np.ones(width), np.zeros(width), axis=-1, epsilon=epsilon)
        return self.op("Transpose", x, perm=[0, 3, 1, 2])

    def silu(self, x: Value) -> Value:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def mish(self, x: Value) -> Value:
        """Spelled out, it fuses on the NPU; ONNX's own Mish goes to the CPU."""
        return self.op("Mul", x, self.op("Tanh", self.op("Softplus", x)))

    def gelu_tanh(self, x: Value) -> Value:
        inner = self.op("Add", x, self.op("Mul", self.op("Pow", x, 3.0), 0.044715))
        gate = self.op("Add", self.op("Tanh", self.op("Mul", inner, math.sqrt(2 / math.pi))), 1.0)
        return self.op("Mul", self.op("Mul", x, 0.5), gate)

    def key_mask(self, mask: Value) -> tuple[Value, Value]:
        """`mask`, 1 on real frames and 0 on padding, and what to add to the logits. A Where would go to the CPU."""
        return mask, self.op("Mul", self.op("Sub", 1.0, mask), _HIDDEN)

    def centred(self, keys: Value, mask: Value) -> Value:
        """Less the first key, which softmax does not notice, and zero on padding.

        The logits of padding then equal the first frame's. So a constant hides them, however large the others are.
        """
        first = self.op("Slice", keys, np.array([0]), np.array([1]), np.array([3]))
        return self.op("Mul", self.op("Sub", keys, first), mask)

    def attention(self, q: Value, k: Value, v: Value, key_bias: Value, head_width: int, is_wide: bool) -> Value:
        """[batch, heads, width, time] each. It fuses into one NPU operation, unless it `is_wide`.

        Then the logits may pass the range of float16. They are computed shrunk, and restored once their peak is 0.
        """
        scale = head_width**-0.5
        if is_wide:
            q, k = self.op("Mul", q, scale / _SHRINK), self.op("Mul", k, 1 / _SHRINK)
        q, v = (self.op("Transpose", x, perm=[0, 1, 3, 2]) for x in (q, v))
        logits = self.op("MatMul", q, k)
        if is_wide:
            logits = self.op("Sub", logits, self.op("ReduceMax", logits, axes=[3]))
            logits, scale = self.op("Clip", logits, _HIDDEN / _SHRINK**2, 0.0), float(_SHRINK**2)
        logits = self.op("Add", self.op("Mul", logits, scale), key_bias)
        return self.op("Transpose", self.op("MatMul", self.op("Softmax", logits, axis=-1), v), perm=[0, 1, 3, 2])
