"""Devices that need no board."""

import numpy as np

from jaxaudio.npu import contract
from jaxaudio.npu.folder import engine_name, engine_paths
from jaxaudio.npu.ladder import EngineLadder
from jaxaudio.npu.manifest import EngineRecord
from jaxaudio.npu.residency import OutOfMemory

MEL = 4
# audio.cpp's engines, as measured on an RK3588. The driver reports the last as 1039.
PUBLISHED_MIB = {110: 786, 200: 1129, 250: 1426, 400: 2615, 500: 3752, 900: 5135}
WEIGHTS_MIB = 642


class FakeEngine:
    def __init__(self, device, frames, inputs, outputs):
        self.device, self.frames = device, frames
        self.inputs, self.outputs = list(inputs.items()), list(outputs.items())

    def run(self, inputs):
        assert [array.shape for array in inputs] == [shape for _, shape in self.inputs]
        self.device.runs.append((self.frames, inputs))
        return self.device.compute(self.frames, inputs)

    def release(self):
        self.device.resident.remove(self.frames)


class FakeDevice:
    """Its engines return x + mu. Its memory holds 4,000 MiB, and it reports sizes in 32 bits."""

    def __init__(self, costs=None, raw_time=False, mel=MEL):
        self.costs, self.raw_time, self.mel = costs or {}, raw_time, mel
        self.aperture = 4000
        self.resident, self.loads, self.runs = [], [], []

    def _frames(self, path):
        return next(frames for frames, found in engine_paths(path.parent).items() if found == path)

    def require(self):
        pass

    def shapes(self, frames):
        return contract.input_shapes(frames, self.mel, self.raw_time), contract.output_shapes(frames, self.mel)

    def compute(self, frames, inputs):
        return inputs[0] + inputs[2]

    def load(self, path):
        frames = self._frames(path)
        if sum(self.costs.get(rung, 0) for rung in [*self.resident, frames]) > self.aperture:
            raise OutOfMemory("no room")
        self.resident.append(frames)
        self.loads.append(frames)
        return FakeEngine(self, frames, *self.shapes(frames))

    def memory(self, path):
        cost = self.costs.get(self._frames(path))
        return cost and (WEIGHTS_MIB << 20, (cost - WEIGHTS_MIB << 20) % 2**32)


def write_engines(folder, rungs):
    for frames in rungs:
        (folder / engine_name(frames)).write_bytes(b"engine")
    return folder


def ladder_of(folder, rungs, device=None, budget=None):
    return EngineLadder(write_engines(folder, rungs), MEL, lambda: "weights", device or FakeDevice(), budget)


def record(**changes):
    sizes = {"file_bytes": 6, "weight_bytes": 600 << 20, "internal_bytes": 20 << 20}
    rest = {"snr_db": {"exact": 60.0, "padded": 59.0}, "cpu_operations": {}, "build_seconds": 1.0, "compiler": "c"}
    return EngineRecord(**{"inputs": {}, "outputs": {}, "file_sha256": "", "graph": 2, **sizes, **rest, **changes})


def step_inputs(frames, t=0.5):
    x, mu, cond = np.random.default_rng(frames).standard_normal((3, 2, MEL, frames), np.float32)
    return x, mu, cond, np.arange(2 * MEL, dtype=np.float32).reshape(2, MEL), t, np.ones((2, frames), np.float32)
