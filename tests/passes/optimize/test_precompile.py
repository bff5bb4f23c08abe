"""Kernels are built while Inductor works, and not at the first call."""

import pytest
import torch
from support import compiled, mixed

from bi_compile.kernels.attention.op import attention
from bi_compile.kernels.matmul.op import matmul

triton = pytest.importorskip("triton")


def test_precompilation_finds_the_launches_and_runs_none(monkeypatch, tmp_path):
    from bi_compile.kernels.matmul.schedule import reference_tile
    from bi_compile.kernels.runtime import chip, first_use
    from bi_compile.kernels.runtime.precompile import launches_of

    monkeypatch.setattr(chip, "_chip", lambda _: chip.HOPPER)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(first_use, "_folder", lambda _: tmp_path)
    monkeypatch.setattr(first_use, "_verdicts", {})
    x = torch.empty(1, 8, 200, 64, device="meta")
    assert [each.options["TAKES"] for each in launches_of(attention, (x, x, x, None, None, True, None))] == [
        "simple",
        "rest",
    ]
    reference, own = launches_of(matmul, (x[0, 0], x[0, 0].T, None, x.dtype, False))
    assert reference_tile(4).options().items() <= reference.options.items()
    assert own.arguments[0].shape == (200, 200)
    assert not first_use._verdicts  # naming a check's reference does not pass the check


@pytest.mark.gpu
def test_the_first_call_compiles_none_of_our_kernels(monkeypatch):
    import threading

    def layer(x, weight):
        heads = (x @ weight).view(3, 171, 5, 48).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    threads = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: threads.append(threading.current_thread()))
    with torch.compiler.config.patch(force_disable_caches=True):
        compiled(layer)(mixed(3, 171, 136, dtype=torch.float16), mixed(136, 240, dtype=torch.float16))
    assert threads
    assert threading.current_thread() not in threads
