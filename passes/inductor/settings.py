"""The Inductor settings on which the guarantee rests, and those that a user may change."""

from typing import Any

import torch

from bi_compile.kernels.runtime.caches import has_private_headers
from bi_compile.kernels.runtime.private.tables import SETTINGS

PINNED: dict[str, Any] = {
    # One rounding for each operator: no fused multiply-adds, no approximate division, no fast math.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": False,
    "use_fast_math": False,
    "triton.codegen_upcast_to_fp32": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    # For a large matrix that is reduced both ways, it adds the columns' integers in float32.
    "triton.mix_order_reduction": False,
    # These rewrite or fold arithmetic where shapes are known, and so not where they are symbolic.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    "freezing": False,
    "permute_fusion": False,
    # With padded strides, torch 2.11 can read a buffer in another layout than the one in which it writes it.
    "comprehensive_padding": False,
    # The CPU's pointwise code is generated, vectorized, and never left to eager kernels.
    "cpp.enable_tiling_heuristics": False,
    "cpp.simdlen": None,
    "cpu_backend": "cpp",
    "cuda_backend": "triton",
    "fallback_by_default": False,
    "selective_decompose": False,
    # Our passes run, and nothing changes the graph after the audit but them.
    "use_joint_graph_passes": True,
    "use_post_grad_passes": True,
    "post_grad_custom_pre_pass": None,
    "cpp_wrapper": False,
    "aten_distributed_optimizations.insert_overlap_deps": False,  # it moves nodes out of the last pass's sight
    # FlexAttention's template must round its result before any use.
    "epilogue_fusion": False,
    "prologue_fusion": False,
    # With it, a kernel waits only for the node before it, which may be just one of a launch's several results.
    "triton.enable_pdl": False,
}
# Not every release has these.
_NEWER = {
    # They pick other formulas too.
    "eager_numerics.use_pytorch_libdevice": False,
    "numerics": "default",
    "strict_pointwise": False,
    "strict_reduction": False,
    "triton.nested_reduction": False,
    # A record starts a kernel with plain addresses, and gives it no memory for descriptors.
    "triton.use_tensor_descriptor": False,
    "triton.enable_host_side_tma": False,
}

# These change the schedule, the caches or the logs. A name that ends in a dot or an underscore is a prefix.
# The fusions of a template are accepted, as programs for stock Inductor often pass them, but stay pinned.
FREE = (
    "triton.cudagraphs", "triton.cudagraph_", "graph_partition", "max_autotune", "max_autotune_pointwise",
    "coordinate_descent_tuning", "coordinate_descent_check_all_directions", "triton.autotune_pointwise",
    "combo_kernels", "benchmark_combo_kernel", "epilogue_fusion", "prologue_fusion", "aggressive_fusion",
    "max_fusion_size", "split_reductions", "triton.multi_kernel", "triton.persistent_reductions", "cpp.threads",
    "cpp.dynamic_threads", "memory_planning", "fallback_random", "size_asserts", "nan_asserts", "compile_threads",
    "fx_graph_cache", "force_disable_caches", "debug", "trace.", "triton.unique_kernel_names",
)  # fmt: skip


def exists(name: str) -> bool:
    return name in SETTINGS


PINNED |= {name: value for name, value in _NEWER.items() if exists(name)}


def is_free(name: str) -> bool:
    return any(name.startswith(free) if free[-1] in "._" else name == free for free in FREE)


def are_overridden(region_options: object) -> bool:
    """From torch 2.16 on, a nested compile region may bring settings of its own."""
    patches = (getattr(region_options, f"{part}inductor_config_patches", None) or {} for part in ("", "bw_"))
    return any(PINNED.get(name, value) != value for each in patches for name, value in each.items())


def pinned_settings(joint_pass: object, last_pass: object) -> dict[str, Any]:
    ours = {"joint_custom_post_pass": joint_pass, "post_grad_custom_post_pass": last_pass}
    ours |= {} if has_private_headers() else {"cpp_cache_precompile_headers": False}
    if missing := [name for name in PINNED | ours if not exists(name)]:
        raise RuntimeError(f"bi_compile needs Inductor's {', '.join(missing)}, which torch {torch.__version__} lacks.")
    return PINNED | ours


def accepts(name: str, value: Any) -> bool:
    default = SETTINGS[name].default
    return isinstance(value, type(default)) if isinstance(default, bool | int | str) else True
