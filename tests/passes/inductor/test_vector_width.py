"""Cached code meets a processor with other vectors, as when an image is built on one machine and run on another."""

import pytest
import torch
from support import assert_same_bits, compiled, mixed
from torch._inductor import config, cpu_vec_isa

from bi_compile import set_batch_invariant_mode


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs two widths")
def test_a_graph_is_not_loaded_for_another_width(monkeypatch):
    def function(x):
        return (x * 3).sum(1)

    x = mixed(5, 100, device="cpu")
    with set_batch_invariant_mode():
        want = function(x)
    with config.patch(fx_graph_cache=True):
        assert_same_bits(compiled(function)(x), want)
        torch.compiler.reset()
        torch._inductor.utils.clear_caches()
        narrower = "avx2" if cpu_vec_isa.pick_vec_isa().bit_width() == 512 else "default"
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", narrower)
        assert_same_bits(compiled(function)(x), want)
