"""OpenMP ends the threads that a smaller team leaves idle, and starting them again takes longer than a small kernel."""

import sys

import pytest
from support import python

PROGRAM = """
import os, torch, bi_compile
torch.set_num_threads(8)
x, rows = torch.randn(3, 2**16), torch.zeros(4, dtype=torch.long)
weight, points = x.view(-1, 256)[:96], x.view(-1, 256)[:28]
calls = (
    lambda: torch.nn.functional.linear(weight[:1], weight), lambda: x.log_softmax(1), lambda: x.topk(5),
    lambda: torch.cdist(points, points), lambda: x[:, :2**15].index_add(0, rows, x.view(-1, 2**15)[:4]),
)
for call in calls:
    with bi_compile.set_batch_invariant_mode():
        call()
    torch.ones(2**20).sum()
    before = set(os.listdir("/proc/self/task"))
    with bi_compile.set_batch_invariant_mode():
        call()
    torch.ones(2**20).sum()
    print(len(set(os.listdir("/proc/self/task")) - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kernel_with_little_work_keeps_the_threads(tmp_path):
    assert python(PROGRAM, tmp_path) == ["0"] * 5
