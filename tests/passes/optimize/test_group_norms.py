"""A GPU's large group norms go to one operator, which has the bits of the sums that it replaces."""

import types

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed
from torch._inductor.utils import run_and_get_code

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.reduce.groups_op import group_means
from bi_compile.passes.optimize import group_norms


@dtypes(torch.float32, torch.float16)
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_kernels_have_the_bits_of_the_exact_sums(monkeypatch, triton_device, dtype, channels_last):
    from bi_compile.kernels.reduce import groups_gpu, triton_steps
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    if triton_device == "cpu":  # the interpreter has no math library
        rounded = types.SimpleNamespace(
            float2ll_rn=lambda x: (x.to(triton_steps.tl.float64) + 2.0**52 * 1.5 - 2.0**52 * 1.5).to(
                triton_steps.tl.int64
            )
        )
        monkeypatch.setattr(triton_steps, "libdevice", rounded)
    x = mixed(2, 12, 7, 3001 if triton_device == "cuda" else 75, device=triton_device).clamp(-1e4, 1e4)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3], x[0, 4] = x[0, 0].abs() + 9, -x[0, 1].abs() - 9, -0.0, x[0, 3] * 1e-42, 3.3
    x[1, 0, 0, 0], x[1, 1, 6, -1], x[1, 2, 3, 40], x[1, 3, 1, 1] = torch.inf, -torch.inf, -torch.nan, 3e38
    x[1, 4, 0, 0], x[1, 4, 5, 70], x[1, 5], x[1, 5, 0, 0] = torch.inf, -torch.inf, -3e38, 3e38
    x = x.flatten(1, 2).to(dtype)
    x, out = x.mT.contiguous().mT if channels_last else x, x.new_empty(3, 2, 12, 1, 1, dtype=torch.float32)
    for launch in groups_gpu.plan(out, x, chip_of(x.device) if x.is_cuda else HOPPER._replace(processors=1)):
        launch.run(x.device)
    assert_same_bits(out.cpu(), group_means(x.cpu(), 12))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dynamic", "trains"), [(torch.bfloat16, False, False), (torch.float32, True, True)])
def test_a_block_has_the_bits_of_the_eager_executor(dtype, dynamic, trains):
    def block(x, weight, scale):
        hidden = F.conv2d(F.silu(F.group_norm(x, 8, scale)), weight, padding=1) + x
        return F.group_norm(torch.cat([hidden, x], 1), 16) + hidden.repeat(1, 2, 1, 1)

    def results(run):
        with torch.set_grad_enabled(trains):
            out = run(*inputs)
            return out, torch.autograd.grad(out, inputs[0], out) if trains else ()

    inputs = [mixed(*shape, dtype=dtype) for shape in [(3, 80, 33, 41), (80, 80, 3, 3), (80,)]]
    inputs[0].requires_grad_(trains)
    got, code = run_and_get_code(results, compiled(block, dynamic=dynamic))
    with set_batch_invariant_mode():
        assert_same_bits(got, results(block))
    assert code[0].count("= torch.ops.bi_compile.group_means.default(") == 2


def written_in_place(x, weight, rows):
    hidden = x * x.flip(0) + x.flip(1) * x.flip(2) + x.flip(3)
    wide = hidden.float()
    hidden[:, rows] = 0
    return wide * 3, hidden * 2, F.group_norm(wide, 4)


def read_as_bytes(x, weight, _):
    hidden = x * 2
    return F.conv2d(hidden, weight), F.group_norm(hidden, 4), hidden.view(torch.uint8) + 1


@pytest.mark.parametrize("function", [written_in_place, read_as_bytes])
def test_a_stored_copy_does_not_stand_in_for_a_tensor_with_other_uses(monkeypatch, function):
    monkeypatch.setattr(group_norms, "DEVICE", DEVICE)
    x, weight = mixed(2, 16, 64, 64, dtype=torch.bfloat16), mixed(4, 16, 1, 1, dtype=torch.bfloat16)
    got, (code,) = run_and_get_code(compiled(function), x, weight, rows := torch.tensor([1, 5], device=DEVICE))
    with set_batch_invariant_mode():
        assert_same_bits(got, function(x, weight, rows))
    assert "group_means" in code
