"""Runs in the compiler's own environment, so it imports nothing from jaxaudio.

In the working folder it compiles graph.onnx to engine.rknn, then answers each line of standard input by running
inputs.npz through the simulator into output.npy. The simulator cannot open a saved engine, so one process does both.
"""

import ctypes
import os
import sys

import numpy as np

# These search for transposes to remove, in a time that grows faster than the depth cubed. Ours cancel anyway.
SLOW_RULES = ["reduce_tp_in_mesh_forward", "reduce_tp_in_mesh_backward"]


def _require(status: int, action: str) -> None:
    if status != 0:
        sys.exit(f"{action} returned {status}")


def main(chip: str) -> None:
    # The toolkit's native code logs to both streams, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from rknn.api import RKNN

    toolkit = RKNN(verbose=True)  # only the verbose log has the memory sizes and each operation's target
    _require(toolkit.config(target_platform=chip, disable_rules=SLOW_RULES), "config")
    _require(toolkit.load_onnx("graph.onnx"), "load_onnx")
    _require(toolkit.build(do_quantization=False), "build")
    _require(toolkit.export_rknn("engine.rknn"), "export_rknn")
    ctypes.CDLL(None).fflush(None)  # the caller reads the log next
    print("compiled", file=replies, flush=True)
    for count, _ in enumerate(sys.stdin):
        if count == 0:
            _require(toolkit.init_runtime(), "init_runtime")
        with np.load("inputs.npz") as inputs:
            np.save("output.npy", toolkit.inference(list(inputs.values()))[0])
        print("simulated", file=replies, flush=True)
    toolkit.release()


if __name__ == "__main__":
    main(sys.argv[1])
