"""Without its lowering, one of these operators would still give the right bits, from a slow call of its own."""

from support import python

PROGRAM = """
import bi_compile.passes.pipeline, torch
from torch._inductor.lowering import lowerings
names = "exact_sum", "round_to_dtype", "realize", "no_constant_fold", "fence"
print(*(getattr(torch.ops.bi_compile, name).default in lowerings for name in names))
"""


def test_the_pipeline_alone_registers_our_lowerings(tmp_path):
    assert python(PROGRAM, tmp_path) == ["True"] * 5
