"""What the Rockchip ladder, and the commands that build and check it, need of CosyVoice3."""

import functools
import hashlib
import importlib.util
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import MEL_BINS
from jaxaudio.models.cosyvoice3.dit import time_modulations
from jaxaudio.models.cosyvoice3.flow import ESTIMATOR, Flow
from jaxaudio.models.cosyvoice3.model import CosyVoice3
from jaxaudio.models.cosyvoice3.solver import XlaEstimator
from jaxaudio.npu import settings
from jaxaudio.npu.board import Board
from jaxaudio.npu.contract import MAX_FRAMES
from jaxaudio.npu.ladder import EngineLadder
from jaxaudio.npu.probe import Estimator
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.weights.loading import Tensor, Weights, survey
from jaxaudio.weights.tensors import Shape


class EstimatorTensors:
    """The estimator's published tensors in float32, with the values that the model itself loads."""

    def __init__(self, model: CosyVoice3) -> None:
        self._is_synthetic = model.is_synthetic
        self._weights = model.flow_weights()
        self._requests: dict[str, tuple[Shape, float, float]] = {}

        def note(placeholders: Weights, name: str, shape: Shape, mean: float, std: float) -> Tensor:
            if name.startswith(ESTIMATOR):
                self._requests[name] = shape, mean, std
            return placeholders.take(name, *shape)

        # A synthetic tensor's values depend on how the network asks for it.
        survey(lambda placeholders: Flow(Weights(functools.partial(note, placeholders)), model.config.flow, "f32"))
        self.shapes = {name: shape for name, (shape, _, _) in self._requests.items()}

    def read(self, name: str) -> np.ndarray:
        shape, mean, std = self._requests[name]
        return np.ascontiguousarray(self._weights.take(name, *shape, mean=mean, std=std), np.float32)

    def sha256(self) -> str:
        """The same for a checkpoint and its conversion. Manifests store it, so it must not change."""
        digest = hashlib.sha256()
        for name, (shape, mean, std) in sorted(self._requests.items()):
            digest.update(f"{name}{list(shape)}".encode())
            # Drawn values may differ in their last bit between the machine that builds and the board.
            digest.update(f"{mean:.6g} {std:.6g}".encode() if self._is_synthetic else self.read(name).data)
        return digest.hexdigest()


def open_ladder(model: CosyVoice3) -> EngineLadder:
    options = model.options
    assert options.rknn is not None
    board = Board(settings.core_mask(options.rknn_core_mask))
    return EngineLadder(options.rknn, MEL_BINS, lambda: EstimatorTensors(model).sha256(), board, options.rknn_budget)


def estimator_of(model: CosyVoice3) -> Estimator:
    """Reads the flow alone, and only once it is needed: `model` need not be loaded."""
    tensors = EstimatorTensors(model)

    def graph(frames: int) -> Any:
        if importlib.util.find_spec("onnx") is None:
            raise JaxAudioError("Building engines needs the onnx package. Install jaxaudio's `rknn` extra.")
        from jaxaudio.models.cosyvoice3.npu_graph import estimator_graph

        return estimator_graph(tensors, frames)

    @functools.cache
    def in_jax() -> XlaEstimator:
        weights, config = model.flow_weights(), model.config.flow
        every_length = Ladder(range(1, MAX_FRAMES + 1))  # so that XLA is never timed on padding
        return XlaEstimator(
            model.programs,
            Flow(weights, config, "f32"),
            every_length,
            lambda time: time_modulations(weights[ESTIMATOR], config, [time])[0],
        )

    return Estimator(model.name, MEL_BINS, tensors.sha256, graph, lambda *inputs: in_jax().step(*inputs))
