"""The device, test values, two ways to compile, and the assertions."""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bi_compile.passes.audit.findings import audit
from bi_compile.passes.inductor import driver
from bi_compile.passes.pipeline import prepare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
DIFFERENCE = '[[["input",[0]],["input",[1]],["sub",[0,1]]],2,""]'  # an activation of two products


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def dtypes(*chosen):
    return pytest.mark.parametrize("dtype", chosen or FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))


def mixed(*shape, dtype=torch.float32, device=DEVICE):
    """Values whose magnitudes differ, so that a change of order shows in the last bit."""
    return (torch.randn(shape) * 2 ** torch.empty(shape).uniform_(-3, 1)).to(device, dtype)


def compiled(fn, **arguments):
    return torch.compile(fn, backend="batch_invariant", **{"fullgraph": True} | arguments)


def node_by_node(module, inputs):
    """A backend of the rules and the audit alone, which spares Inductor's compile time."""

    def is_clean(graph):
        assert audit(graph, ()) == []

    prepare(module)
    return driver.rewrite_only(module, inputs, is_clean)


def rewritten(fn, **arguments):
    return torch.compile(fn, backend=node_by_node, **{"fullgraph": True} | arguments)


def changed(a, b):
    """How many elements differ in their bits. All NaNs count as one value."""
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return int((((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())).sum())


def assert_same_bits(got, want, what=""):
    for index, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        assert changed(a, b) == 0, f"{what} (result {index}): {changed(a, b)} of {a.numel()} elements differ"


def doubled(tree):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def assert_close_to(got, exact, roundings=2, what=""):
    """Within so many roundings of the float64 result, in norm, and with its infinities and NaNs."""
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite].double(), exact[~finite], equal_nan=True, msg=f"{what}: special values")
    error, size = (got.double() - exact)[finite].norm(), exact[finite].norm()
    assert error <= roundings * torch.finfo(got.dtype).eps * size, f"{what}: error {error / size:.2e}"


def assert_accurate(got, fn, *inputs, what=""):
    """`got` has the shapes and types of `fn(*inputs)`, and at most a few times its error against float64."""
    for ours, eager, exact in zip(*map(tree_leaves, (got, fn(*inputs), fn(*doubled(inputs)))), strict=True):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), what
        if not ours.is_floating_point():
            assert torch.equal(ours, eager), what
            continue
        finite = exact.isfinite()
        eager_error = ((eager.double() - exact)[finite].norm() / exact[finite].norm()).nan_to_num(0)
        slack = 1 if ours.itemsize == 2 else 12
        assert_close_to(ours, exact.double(), slack + 3 * eager_error / torch.finfo(ours.dtype).eps, what)


def interpreted(function):
    """Triton's interpreter has no PTX and no libdevice."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def run(x, *others):
        result = function(torch.from_numpy(x.handle.data), *others)
        dtype = tl.float32 if result.is_floating_point() else tl.int64
        return tl.tensor(TensorHandle(result.numpy(), dtype), tl.block_type(dtype, x.type.shape))

    return run


def python(program, folder, *arguments):
    """The words that a program prints in a process of its own."""
    run = subprocess.run([sys.executable, "-c", program, *arguments], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


# For what the passes after the audit do on a GPU alone.
compiled_on_gpu = compiled if DEVICE == "cuda" else rewritten
