"""What a flow estimator's engine takes and returns. The order and the names are those of audio.cpp's engines."""

import numpy as np

from jaxaudio.runtime.ladder import padded

Shape = tuple[int, ...]
Tensors = list[tuple[str, Shape]]  # an engine's inputs or outputs, by position
BRANCHES = 2  # the guidance pair: conditioned, then unconditioned
TIME_WIDTH = 256
FRAME_MULTIPLE = 8  # at other lengths the compiler leaves reshapes on the CPU
MAX_FRAMES = 8160  # an axis holds 8,191, and the convolutions add 30
OUTPUT = "estimator_out"


def input_shapes(frames: int, mel_channels: int, raw_time: bool = False) -> dict[str, Shape]:
    """Our engines take the timestep's sinusoid; audio.cpp's take the timestep itself."""
    mel = (BRANCHES, mel_channels, frames)
    time = (BRANCHES,) if raw_time else (BRANCHES, TIME_WIDTH)
    return {"x": mel, "mask": (BRANCHES, 1, frames), "mu": mel, "t": time, "spks": mel[:2], "cond": mel}


def output_shapes(frames: int, mel_channels: int) -> dict[str, Shape]:
    return {OUTPUT: (BRANCHES, mel_channels, frames)}


def sinusoid(t: float) -> np.ndarray:
    """[TIME_WIDTH]. Made on the host, since a float16 timestep times 1000 is off by up to a quarter radian."""
    half = TIME_WIDTH // 2
    angles = 1000 * t * 10000 ** (-np.arange(half) / (half - 1))
    return np.concatenate([np.sin(angles), np.cos(angles)])


def engine_inputs(
    x: np.ndarray,
    mu: np.ndarray,
    cond: np.ndarray,
    spks: np.ndarray,
    t: float,
    mask: np.ndarray,
    rung: int,
    raw_time: bool = False,
) -> list[np.ndarray]:
    """A step's arguments in the engine's order, as float32, with zeros on the right up to `rung`."""
    x, mask, mu, cond = (padded(np.asarray(array), rung, axis=2) for array in (x, mask[:, None], mu, cond))
    time = np.stack([np.asarray(t) if raw_time else sinusoid(t)] * BRANCHES)
    return [np.ascontiguousarray(array, np.float32) for array in (x, mask, mu, time, spks, cond)]


def _squeezed(shape: Shape) -> Shape:
    """The runtime may report a tensor with more axes of length 1 than its graph had."""
    return tuple(size for size in shape if size != 1)


def takes_raw_time(inputs: Tensors) -> bool:
    return len(_squeezed(inputs[3][1])) < 2


def mismatch(inputs: Tensors, outputs: Tensors, frames: int, mel_channels: int) -> str | None:
    """Why an engine with these tensors is not a flow estimator of that size, if it is not."""
    if (len(inputs), len(outputs)) != (6, 1):
        return f"it has {len(inputs)} inputs and {len(outputs)} outputs, not 6 and 1"
    wanted = input_shapes(frames, mel_channels, takes_raw_time(inputs)) | output_shapes(frames, mel_channels)
    for (name, shape), (role, wanted_shape) in zip([*inputs, *outputs], wanted.items(), strict=True):
        if name in wanted and name != role:
            return f"it has {name} where {role} belongs"
        if _squeezed(shape) != _squeezed(wanted_shape):
            return (
                f"{role} is {list(shape)}, but a guidance pair of {mel_channels} channels and {frames} frames "
                f"needs {list(wanted_shape)}"
            )
    return None
