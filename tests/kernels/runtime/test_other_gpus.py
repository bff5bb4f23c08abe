"""What cannot be run here is compiled ahead of time, and each tile is checked at its first use."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from support import assert_close_to, assert_same_bits, dtypes, mixed, slow

pytest.importorskip("triton")
from bi_compile.kernels.attention.schedule import choose_schedule, heights
from bi_compile.kernels.matmul import first_use as matmul_check
from bi_compile.kernels.matmul import gpu as products
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.schedule import Tile
from bi_compile.kernels.runtime import chip as chips
from bi_compile.kernels.runtime import first_use
from bi_compile.kernels.runtime.chip import HOPPER, Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch

EVERYTHING = [
    slow(f"{capability} {family}")
    for capability in (80, 86, 89, 90, 100, 120)
    for family in ("each_kernel", "products", "quantized_products", "attentions", "others", "portable")
    if (capability, family) != (90, "each_kernel")
]


@pytest.mark.parametrize("arguments", ["90 each_kernel", "100 largest_product", "86 widest_heads", *EVERYTHING])
def test_every_kernel_compiles_and_fits_the_chip(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *arguments.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout
    for line in run.stdout.splitlines():
        needed, limit, grid = map(int, line.split()[-3:])
        assert needed <= limit and grid <= 65_535, line


def needing(bytes_for_each_stage, grid=(1,), tensor_memory=0):
    def warmup(num_stages, **_):
        needs = types.SimpleNamespace(shared=bytes_for_each_stage * num_stages, tmem_size=tensor_memory)
        return types.SimpleNamespace(metadata=needs)

    return Launch(types.SimpleNamespace(warmup=warmup), grid, (), {"num_stages": 4})


def test_a_plan_gives_up_stages_and_then_its_place():
    chip, too_large = Chip((8, 0), 1, 100), [needing(101), needing(1, (1, 65_536)), needing(1, tensor_memory=513)]
    plans = [[needing(1), each] for each in too_large]
    chosen = first_to_fit([*plans, [needing(25), needing(34), needing(100)]], chip)
    assert [each.compiled.metadata.shared for each in chosen] == [100, 68, 100]
    with pytest.raises(RuntimeError, match="no schedule"):
        first_to_fit(plans, chip)


def test_attention_keeps_its_instruction_and_its_grid():
    assert heights(Chip((8, 6), 84, 101_376), 64) == [64, 32, 16]
    assert heights(Chip((10, 0), 148, 232_448), 128) == [128, 64]
    assert [choose_schedule(HOPPER, 2, 1, 1, keys).split for keys in (2**23, 2**24)] == [True, False]


def layouts(dtype, device, M=40, N=48, K=160):
    """Products that Triton builds different kernels for."""
    a, b, bias = (mixed(*shape, dtype=dtype, device=device) for shape in [(M, K), (N, K), (M, N)])
    return {
        "weights": (a, b.T, None),
        "rows": (a, b.T.contiguous(), bias[0]),
        "columns": (a.T.contiguous().T, b.T, bias[:, :1].contiguous()),
        "unaligned": (a[:, 1:], b.T[1:], bias),
        "strided": (a[:, ::2], b.T[::2], None),
        "one row": (a[:1], b.T, bias[0]),
        "one column": (a, b[:1].T, None),
        "batched": (a.view(2, -1, K), b.T.expand(2, -1, -1), None),
    }


@pytest.mark.parametrize("spoiled", [None, "rows", "columns", "unaligned"])
def test_the_check_of_a_tile_sees_a_fault_in_any_one_layout(triton_device, monkeypatch, spoiled):
    def kind(a, b, bias):
        return a.stride(-1) == 1, b.stride(-1) == 1, a.data_ptr() % 16, bias is None

    def planner(a, operands, *settings):
        ((out, b, bias),) = operands
        if spoiled and kind(a, b, bias) == kind(*cases[spoiled]):
            a, b = a.flip(-1), b.flip(-2)  # the same sum in another order
        return products.plan(out, a, b, bias, *settings)

    chip = chips.chip_of(torch.device("cuda", 0)) if triton_device == "cuda" else HOPPER
    if triton_device == "cpu":
        monkeypatch.setattr(products, "fitted", lambda launch, _: launch)
        monkeypatch.setattr(matmul_check, "SIDE", 16)
        monkeypatch.setattr(matmul_check, "DEPTH", 64)
    cases, failed = layouts(torch.float16, triton_device), []
    for name, (a, b, bias) in cases.items():
        operands = [(a.new_empty(*a.shape[:-1], b.shape[-1]), b, bias)]
        if not products.has_reference_bits(planner, a, operands, "ieee", Tile(16, 32, 64, 4, 3), chip):
            failed.append(name)
    assert failed == ([spoiled] if spoiled else [])


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("rows", [16, 1024])
def test_a_gpu_checks_the_very_kernels_that_it_then_runs(monkeypatch, tmp_path, dtype, rows):
    def spy(launch, device, stock=Launch.run):
        checked.add(launch.compile().hash)
        stock(launch, device)

    cases, checked = layouts(dtype, "cuda", rows, 2048, 256), set()
    a, b, _ = cases["weights"]

    def results():
        return [matmul(*each, dtype, False) for each in cases.values()], sibling_matmul(
            a, [b, b[:, :72]], [], False, False
        )

    want = results()
    for got, (left, right, bias) in zip(want[0], cases.values(), strict=True):
        assert_close_to(got, left.double() @ right.double() + (0 if bias is None else bias), 8)
    monkeypatch.setattr(Launch, "run", spy)
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_folder", lambda _: tmp_path)
    monkeypatch.setattr(products, "_by_hand", lambda *_, **__: None)
    for launcher in (products._one, products._siblings):
        monkeypatch.setattr(launcher, "known", {})
    assert_same_bits(results(), want)
    assert all(first_use._verdicts.values())
    plans = [plan.launches for launcher in (products._one, products._siblings) for plan in launcher.known.values()]
    assert {step.kernel.hash for plan in plans for step in plan} <= checked


@pytest.mark.gpu
def test_a_product_of_no_terms_needs_no_check(monkeypatch):
    monkeypatch.setattr(products._one, "known", {})
    bias = mixed(40)
    assert_same_bits(matmul(mixed(30, 0), mixed(0, 40), bias, torch.float32, False), bias.expand(30, 40))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 512])
def test_a_chip_with_little_shared_memory_gives_the_same_bits(monkeypatch, dim):
    from bi_compile.kernels.attention import gpu as attention
    from bi_compile.kernels.runtime import launcher

    q, mask = mixed(2, 4, 600, dim, dtype=torch.bfloat16) / 4, mixed(1, 1, 600, 600, dtype=torch.bfloat16)

    def results():
        out = torch.ops.bi_compile.attention(q, q, q, mask, None, False, None)
        return out, matmul(q.view(-1, 1024), q.view(-1, 1024).T, None, q.dtype, False)

    want, small = results(), chips.chip_of(q.device)._replace(shared_memory=101_376)
    monkeypatch.setattr(launcher, "chip_of", lambda _: small)
    for each in (attention._forward, products._one):
        monkeypatch.setattr(each, "known", {})
    assert_same_bits(results(), want)


@pytest.mark.gpu
def test_a_convolution_may_have_more_groups_than_a_grid_has_rows():
    x, weight = mixed(2, 140_000, 5).round(), mixed(140_000, 2, 3).round()
    run = torch.compile(lambda x: torch.conv1d(x, weight, groups=70_000), backend="batch_invariant")
    want = torch.einsum("bgclt,goct->bgol", x.view(2, -1, 2, 5).unfold(3, 3, 1), weight.view(-1, 2, 2, 3))
    assert_same_bits(run(x), want.flatten(1, 2) + 0.0)
