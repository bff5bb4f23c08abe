import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

pytest.register_assert_rewrite("support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def triton_device(monkeypatch):
    """The GPU, or else the CPU under Triton's interpreter, whose product is made an ascending chain as the GPU's is."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    import numpy as np
    from triton.runtime import interpreter

    def ascending_dot(self, a, b, total, *_):
        result = total.data.copy()
        left, right = a.data.astype(result.dtype), b.data.astype(result.dtype)
        with np.errstate(all="ignore"):
            for k in range(left.shape[-1]):
                result += left[..., :, k, None] * right[..., None, k, :]
        return interpreter.TensorHandle(result, total.dtype.scalar)

    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x6")
    monkeypatch.setattr(type(builder), "create_dot", ascending_dot)
    monkeypatch.setattr(builder, "options", type(builder.options)(allowed_dot_input_precisions=precisions))
    return "cpu"
