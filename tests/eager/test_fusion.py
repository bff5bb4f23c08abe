"""A fused kernel has the bits of its steps, on any layout, and a new shape builds nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, dtypes, mixed
from tiny_models import llama, padded, prompt

from bi_compile import set_batch_invariant_mode as mode
from bi_compile.eager import fusion
from bi_compile.kernels.pointwise import call

ROW_OPERATORS = {
    "softmax": lambda x, dims: x.softmax(dims[0]),
    "log_softmax": lambda x, dims: x.log_softmax(dims[0]),
    "sum": lambda x, dims: x.sum(dims),
    "mean": lambda x, dims: x.mean(dims, keepdim=True),
    "var": lambda x, dims: torch.var_mean(x, dims),
    "norm": lambda x, dims: torch.linalg.vector_norm(x, 2, dims),
    "layer_norm": lambda x, dims: F.layer_norm(x, x.shape[-len(dims) :], x[(0,) * (3 - len(dims))]),
}


@pytest.fixture
def launches(monkeypatch):
    found, run = [], call.run
    monkeypatch.setattr(call, "run", lambda *arguments: found.append(arguments[0]) or run(*arguments))
    return found


@pytest.mark.parametrize("name", ROW_OPERATORS)
@dtypes(torch.bfloat16, torch.float32)
def test_a_row_operator_is_one_launch_with_the_bits_of_its_steps(name, dtype, launches, monkeypatch):
    wide = mixed(5, 3, 9001, dtype=dtype)
    wide[0, 0, :3], wide[1, 1, 5], wide[2, 2, 7], wide[3, 0] = torch.inf, torch.nan, -torch.inf, 1e-41
    calls = [(wide[..., :length].contiguous(), [2]) for length in (1, 77, 128, 4096, 9001)]
    calls += [(wide[..., :40], [0]), (wide[..., :40].transpose(0, 2), [2]), (wide[..., :40].contiguous(), [1, 2])]
    with mode():
        fused = [ROW_OPERATORS[name](*each) for each in calls]
        assert len(launches) == len(calls)
        monkeypatch.setattr(fusion, "LONGEST_ROW", 0)
        assert_same_bits(fused, [ROW_OPERATORS[name](*each) for each in calls])
        assert not any(form.dims for form in launches[len(calls) :])


def test_dimensions_that_lie_apart_are_one_row():
    x = mixed(6, 5, 40)
    with mode():
        assert_same_bits(x.sum([0, 2]), x.transpose(0, 1).flatten(1).sum(1))


def test_a_result_lies_in_memory_as_eagers_does():
    x = mixed(2, 3, 4, 5)
    images = x.contiguous(memory_format=torch.channels_last)
    for a, b in [
        (images, x),
        (x, images),
        (x[0, 0, 0], images),
        (x.mT, x.mT),
        (x[..., ::2], x[0, :, :1, :1]),
        (x[:0], x[0]),
    ]:
        with mode():
            got = a / b
        assert got.stride() == (a / b).stride()
        assert_same_bits(got, a / b)


def test_the_variance_of_values_far_from_zero_is_accurate():
    x = torch.randn(8, 5000, device=DEVICE) + 1e6
    with mode():
        got = x.var(1), x.var(1, correction=0)
    torch.testing.assert_close(
        got, (x.double().var(1).float(), x.double().var(1, correction=0).float()), rtol=3e-7, atol=0
    )


def test_bad_operands_get_eagers_errors():
    x = mixed(3, 4)
    for bad, words in [
        (lambda: x / x[:2], "must match the size"),
        (lambda: x[0].div_(x), "doesn't match the broadcast shape"),
        (lambda: x.long().exp_(), "can't be cast"),
        (lambda: F.layer_norm(x, [3]), "shape"),
        (lambda: x.sum(2), "out of range"),
    ]:
        with mode(), pytest.raises((RuntimeError, IndexError), match=words):
            bad()


OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "Adam": {"weight_decay": 0.1, "maximize": True, "betas": (0.0, 0.99)},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_an_optimizer_steps_as_it_does_outside(name, form):
    if (name, form, DEVICE) == ("Adagrad", "fused", "cuda"):
        pytest.skip("PyTorch has no such kernel")
    gradients, start = mixed(3, 50, 7), torch.nn.Parameter(mixed(50, 7))

    def trained(**others):
        weight = copy.deepcopy(start)
        optimizer = getattr(torch.optim, name)([weight], lr=0.01, **OPTIMIZERS[name], **others)
        for gradient in gradients:
            weight.grad = gradient.clone()
            torch.nn.utils.clip_grad_norm_([weight], 1.0, **others if form == "foreach" else {})
            optimizer.step()
        return weight

    with mode():
        got = trained(**{form: True})
    torch.testing.assert_close(got - start, trained() - start, rtol=1e-4, atol=1e-6)


@torch.enable_grad()
def test_a_gradient_scaler_skips_a_fused_step_after_an_overflow():
    weight = torch.nn.Parameter(mixed(9))
    optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(DEVICE)
    for factor in (torch.inf, 1.0):
        before = weight.detach().clone()
        with mode():
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert torch.equal(weight, before) == (factor > 1)
    assert weight.grad.tolist() == [1.0] * 9


@pytest.mark.gpu
def test_a_new_shape_builds_nothing():
    from bi_compile.kernels.pointwise import gpu

    def kernels_after(rows):
        x = mixed(rows, 768, dtype=torch.bfloat16)
        with mode():
            F.layer_norm(F.gelu(x) / x[0], [768]).softmax(-1) / rows
        return gpu._kernel.cache_info().currsize

    assert kernels_after(2) == kernels_after(17) == kernels_after(1000) == kernels_after(4096)


@pytest.mark.gpu
def test_a_captured_model_follows_its_tokens_and_its_mask():
    model, graph = llama(torch.bfloat16), torch.cuda.CUDAGraph()
    inputs, others = padded([prompt(40), prompt(9)]), padded([prompt(21), prompt(40)])
    for each in (inputs, others):  # transformers would look at a mask of two dimensions on the host
        each["attention_mask"] = each["attention_mask"].bool()[:, None, None].expand(-1, 1, 40, -1).tril()
    with mode():
        model(**inputs, use_cache=False)
        with torch.cuda.graph(graph):
            logits = model(**inputs, use_cache=False).logits
        for name in inputs:
            inputs[name].copy_(others[name])
        graph.replay()
        assert_same_bits(logits, model(**others, use_cache=False).logits)
