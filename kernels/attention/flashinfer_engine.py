"""All contact with FlashInfer, whose names move between releases. It is imported only on request."""

import contextlib
import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.attention.flashinfer_op import EngineError, page_table
from bi_compile.kernels.attention.op import attention
from bi_compile.kernels.runtime.caches import fault_of

OLDEST, FIRST_UNKNOWN = (0, 7, 8), (0, 8)
IDLE_PLANS = 32
# A plan does not depend on these, but there is no argument by which a run could be given others.
_TABLE = ("_paged_kv_indptr_buf", "_paged_kv_indices_buf", "_custom_mask_buf", "_mask_indptr_buf")


class Heads(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    of_queries: int
    of_keys: int
    size: int


class Shape(NamedTuple):
    """What a plan depends on. With no split of the keys, their number is not part of it."""

    heads: Heads
    batch: int
    queries: int
    causal: bool
    scale: float | None


_lock = threading.Lock()
_plans: dict[Shape, Any] = {}  # the least recently used first
_captured: dict[Shape, Any] = {}  # CUDA graphs read their buffers for good


@functools.cache
def package() -> Any:
    remedy = f"pip install 'flashinfer-python>={_dotted(OLDEST)},<{_dotted(FIRST_UNKNOWN)}'"
    try:
        import flashinfer
    except Exception as error:
        raise EngineError(f"FlashInfer could not be imported ({error}). Run {remedy}.") from None
    version = str(getattr(flashinfer, "__version__", "of no version"))
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < FIRST_UNKNOWN:
        raise EngineError(f"FlashInfer {version} is not supported. Run {remedy}.")
    _require_private(flashinfer.jit.env.FLASHINFER_JIT_DIR, flashinfer.jit.env.FLASHINFER_GEN_SRC_DIR)
    return flashinfer


def _require_private(*caches: Path) -> None:
    """FlashInfer fixes its folders on import, and keeps each kernel in a subfolder."""
    for cache in caches:
        if fault := fault_of(cache) or next(filter(None, map(fault_of, filter(Path.is_dir, cache.iterdir()))), None):
            raise EngineError(
                f"FlashInfer keeps compiled code in {cache}, but {fault}. "
                "Set FLASHINFER_WORKSPACE_BASE to a folder of your own."
            )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def attention_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: list[Tensor], causal: bool, scale: float | None
) -> None:
    if scale is not None and scale <= 0:  # it masks a score before it scales it
        raise EngineError(f"FlashInfer takes only a positive scale, not {scale}.")
    heads = Heads(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3])
    shape = Shape(heads, len(q), q.shape[2], causal and len(table) == 2, scale)
    capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    with _lock:
        plan = _plans.pop(shape, None) or _captured.get(shape)
        if plan is None and capturing:
            raise EngineError(
                "FlashInfer cannot plan inside a CUDA graph. Call the model once before the capture, "
                f"with fewer than {IDLE_PLANS // 2} other shapes in between."
            )
        if plan is None:
            # On this thread, a warm-up for CUDA graphs would put the plan's lasting buffers into their pool.
            with ThreadPoolExecutor(1) as elsewhere:
                plan = elsewhere.submit(_checked_plan, shape).result()
        (_captured if capturing else _plans)[shape] = plan
        _run(plan, out, q, k, v, table)


def _checked_plan(shape: Shape) -> Any:
    package()
    device = shape.heads.device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        try:
            _self_check(shape.heads)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            raise EngineError(f"FlashInfer {package().__version__} failed its self-check. {failure}") from None
        if len(_plans) >= IDLE_PLANS:
            for old in list(_plans)[: IDLE_PLANS // 2]:
                _wait_for(old.heads.device)  # a kernel may still be reading the plan
                del _plans[old]
        plan = _plan(shape)
        _wait_for(device)
        return plan


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _plan(shape: Shape) -> Any:
    heads, rows = shape.heads, torch.arange(shape.batch + 1, dtype=torch.int32)
    layout = {
        "qo_indptr": rows * shape.queries,
        "paged_kv_indptr": rows * shape.queries,
        "paged_kv_indices": rows.new_zeros(shape.batch * shape.queries),
        "paged_kv_last_page_len": rows.new_ones(shape.batch),
    }
    wrapper = package().BatchPrefillWithPagedKVCacheWrapper(
        float_workspace_buffer=torch.empty(16, dtype=torch.uint8, device=heads.device),
        kv_layout="HND",
        backend="fa2",
        # Its query tile follows the longest query that these allow, and is the largest one past 64.
        use_cuda_graph=True,
        max_total_num_rows=shape.batch * shape.queries + 64,
        **{f"{name}_buf": values.to(heads.device, copy=True) for name, values in layout.items()},
    )
    arguments = layout | {
        "num_qo_heads": heads.of_queries,
        "num_kv_heads": heads.of_keys,
        "head_dim_qk": heads.size,
        "page_size": 1,
        "causal": shape.causal,
        "sm_scale": shape.scale,
        "q_data_type": heads.dtype,
        "disable_split_kv": True,
    }
    needs = wrapper.workspace_size(**arguments)
    floats, integers = (torch.empty(max(need, 16), dtype=torch.uint8, device=heads.device) for need in needs)
    wrapper.reset_workspace_buffer(float_workspace_buffer=floats, int_workspace_buffer=integers)
    wrapper.plan(**arguments)
    return wrapper


def _run(plan: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: list[Tensor]) -> None:
    batch, heads, keys, size = k.shape
    if max(batch * heads * keys, q.numel() // 2, *(part.numel() for part in table)) >= 2**31:
        raise EngineError("FlashInfer's 32-bit tables cannot hold this many keys or queries, or this large a mask.")
    pages = (batch * heads * keys - (heads - 1) * keys, heads, 1, size), (size, keys * size, size, 1)
    vars(plan).update(zip(_TABLE, (part.contiguous() for part in table), strict=False))
    try:
        plan.run(
            q=_dense(q.transpose(1, 2)).flatten(0, 1),
            paged_kv_cache=(_dense(k).as_strided(*pages), _dense(v).as_strided(*pages)),
            out=out.flatten(0, 1),
            enable_pdl=False,
        )
    finally:
        vars(plan).update(dict.fromkeys(_TABLE))


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def _self_check(heads: Heads) -> None:
    """The way we use a plan is not documented, so it is tried on each kind of heads."""

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        out = q.new_empty(q.transpose(1, 2).shape)
        plan = _plan(Shape(heads, len(q), q.shape[2], causal, None))
        _run(plan, out, q, k, v, page_table(q, k, mask, causal))
        return out.cpu()

    generator, length, pads = torch.Generator().manual_seed(0), 200, 37
    q, k, v = (
        torch.randn(2, count, length, heads.size, generator=generator).to(heads.device, heads.dtype)
        for count in (heads.of_queries, heads.of_keys, heads.of_keys)
    )
    mask = torch.ones(2, 1, length, length, dtype=torch.bool, device=heads.device).tril()
    mask[1, ..., :pads] = False
    padded = run(q, k, v, mask)
    alone = run(q[1:, :, pads:], k[1:, :, pads:], v[1:, :, pads:], causal=True)
    decoded = run(q[:, :, -9:-8], k, v, mask[:, :, -9:-8])
    if not torch.allclose(padded, attention(q, k, v, mask, None, False, None).cpu(), rtol=0.03, atol=0.03):
        raise ArithmeticError("its results are wrong.")
    if not torch.equal(alone[0], padded[1, pads:]) or not torch.equal(decoded, padded[:, -9:-8]):
        raise ArithmeticError("its bits follow the batch, the padding or the phase.")
