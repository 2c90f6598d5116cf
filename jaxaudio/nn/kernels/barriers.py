"""Barriers for a block's threads, and for all the blocks of a launch. The second kind takes about a microsecond."""

from typing import Any

import jax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

_ARRIVE = """{
.reg .pred leads; .reg .u32 thread;
mov.u32 thread, %tid.x; setp.eq.u32 leads, thread, 0;
bar.sync 0;
@leads red.release.gpu.add.u32 [$0], 1;
}"""
# If some blocks could not start, the rest would wait for ever. After about ten seconds they fail instead.
_WAIT = """{
.reg .pred stop; .reg .u32 thread, seen, tries;
mov.u32 thread, %tid.x; setp.ne.u32 stop, thread, 0; mov.u32 tries, 0;
@stop bra DONE;
AGAIN:
ld.acquire.gpu.u32 seen, [$0]; setp.ge.u32 stop, seen, $1;
@stop bra DONE;
add.u32 tries, tries, 1; setp.lt.u32 stop, tries, 30000000;
@stop bra AGAIN;
trap;
DONE:
bar.sync 0;
}"""


def collective_assembly(result: Any, operands: list[Any], code: str, constraints: str) -> Any:
    """PTX that a warp's threads must reach together. Unless it is `convergent`, LLVM may copy it into branches."""
    flags: Any = {"convergent": True} if jax.__version_info__ >= (0, 11, 2) else {}
    return llvm.inline_asm(result, operands, code, constraints, has_side_effects=True, **flags)


def _assembly(code: str, operands: list[Any], constraints: str) -> None:
    collective_assembly(ir.Type.parse("!llvm.void"), operands, code, f"{constraints}~{{memory}}")


def wait_for_threads() -> None:
    plgpu.inline_mgpu()(lambda _: _assembly("bar.sync 0;", [], ""))()


class GridBarrier:
    """Every block must be on the device at once. `count` [1] starts at zero, and may be passed on between launches."""

    def __init__(self, count: Any, blocks: int) -> None:
        self._count, self._blocks = count, blocks
        # Other blocks may have arrived already, but not all, since this one has not.
        self._goal = jax.lax.div(count[0], blocks) * blocks

    def arrive(self) -> None:
        self._goal += self._blocks

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def arrive(_: Any, count: Any) -> None:
            _assembly(_ARRIVE, [utils.memref_ptr(count)], "l,")

        arrive(self._count)

    def wait(self) -> None:
        """Afterwards, this block sees what each block wrote before it arrived."""

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT(())))
        def wait(_: Any, count: Any, goal: Any) -> None:
            _assembly(_WAIT, [utils.memref_ptr(count), goal.registers.item()], "l,r,")

        wait(self._count, self._goal)
