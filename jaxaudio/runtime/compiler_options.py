"""XLA's options for a program, chosen by what tracing found in it."""

from typing import Any

from jaxaudio.nn.target import MOST_TRITON_ROWS, Target
from jaxaudio.runtime.devices import host_cpu

# With these, XLA's own fused loop reads narrow weights as stored. They slow matrix-matrix products badly.
_CPU_MATVEC_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_disable_hlo_passes": "tree_reduction_rewriter"}
# Several sums in one loop are vectorised only if they may be reordered. NaN, infinity and functions stay exact.
_CPU_REORDERING_OPTIONS = {"xla_cpu_enable_fast_math": True} | {
    f"xla_cpu_fast_math_honor_{what}": True for what in ("nans", "infs", "division", "functions")
}
# A loop that is split between threads waits for them behind the work of any other stage.
_CPU_ONE_THREAD_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner"}
# The ODE stages' products are large. Given them unmerged, cuBLAS adds the bias and the activation at no cost.
_GPU_ODE_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
# XLA's autotuner times every candidate under one lock for the process, which would take most of a cold start.
_GPU_TUNED_OPTIONS = {"xla_gpu_autotune_level": 1, "xla_gpu_blas_max_algorithms": 4}
_GPU_UNTUNED_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# Programs that call cuDNN choose among the libraries' algorithms, since its first for a convolution may be very slow.
_GPU_CUDNN_OPTIONS = _GPU_UNTUNED_OPTIONS | _GPU_TUNED_OPTIONS


def _without_search(rows: int) -> dict[str, Any]:
    """On Hopper, for 16-bit weights: as fast as what XLA's search finds, which compiles about 20 tiles a product.

    Up to 64 rows that is one Triton tile, with the weights' rows along its first axis. Beyond, it is cuBLAS.
    """
    if rows > MOST_TRITON_ROWS:
        return _GPU_UNTUNED_OPTIONS
    width = max(8, 1 << (rows - 1).bit_length())
    depth, stages = (128, 3) if rows <= 16 else (64, 4)
    tile = f"block_m: 64 block_n: {width} block_k: {depth} num_stages: {stages} num_warps: 4 num_ctas: 1"
    return _GPU_UNTUNED_OPTIONS | {"xla_gpu_enable_triton_gemm": True, "xla_gpu_override_gemm_autotuner": tile}


def times_kernels(options: dict[str, Any], platform: str) -> bool:
    """Whether compiling needs the device itself."""
    return platform == "gpu" and options.get("xla_gpu_autotune_level") != 0


def compiler_options(target: Target, is_tuned: bool, is_overlapped: bool) -> dict[str, Any]:
    if target.platform == "gpu":
        if is_tuned and target.product_rows:
            is_known = target.matrix_kernels and not target.storages - {"bf16", "f16"}
            return _without_search(target.product_rows) if is_known else {}  # a shorter search chooses worse
        untuned = _GPU_CUDNN_OPTIONS if target.has_convolution or target.has_flash_attention else _GPU_UNTUNED_OPTIONS
        tuning = _GPU_TUNED_OPTIONS if is_tuned else untuned
        return (_GPU_ODE_OPTIONS if target.has_large_products else {}) | tuning
    if target.has_narrow_matmul or not target.has_fused_matvec:
        return {}
    if not target.fast_loops:
        return _CPU_MATVEC_OPTIONS
    leaves_a_core = is_overlapped and host_cpu()[1] <= 2
    return _CPU_MATVEC_OPTIONS | _CPU_REORDERING_OPTIONS | (_CPU_ONE_THREAD_OPTIONS if leaves_a_core else {})
