import pytest
import torch
from quantized_cases import FORMATS, IN_8_BITS, case, rows_in_8_bits
from support import DEVICE, assert_close_to, assert_same_bits, changed, dtypes, mixed

from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.quantized.op import Layer, Rows, dequantize, quantized_matmul

formats = pytest.mark.parametrize("name", FORMATS)
floats = dtypes(torch.bfloat16, torch.float16, torch.float32)
# They cross each number of rows at which the kernel or the tile changes.
HEIGHTS = [1, 8, 9, 16, 17, 33, 65, 128, 129, 512, 600] if DEVICE == "cuda" else [1, 7, 40]


def depth(name):
    """Of no whole number of steps, where the format allows that."""
    return 640 if "tiled" in name else 672


# Hopper reads whole parts in another way, which has to end a line inside a step too.
depths = pytest.mark.parametrize("K", [672, pytest.param(1408, marks=pytest.mark.gpu)])


def product(x, weight, form, bias=None, scales=None, routes=None, route="", dtype=None):
    return quantized_matmul(x, scales, routes, route, [*weight, bias], *form, dtype or x.dtype, False, False)[0]


@formats
@floats
def test_dequantize_rounds_each_value_once(name, dtype):
    weight, form, values = case(name, 136, depth(name), device=DEVICE)
    assert changed(dequantize(weight, *form, dtype) + 0, values.float().to(dtype) + 0) == 0


@pytest.mark.gpu
@formats
def test_lines_of_whole_parts_have_the_bits_of_the_decoded_copy(name):
    (weight, form, _), x = case(name, 136, 1408, device=DEVICE), mixed(HEIGHTS[-1], 1408, dtype=torch.float16)
    whole = product(x, weight, form)
    for M in (1, 9, 17, 129):
        assert_same_bits(product(x[-M:], weight, form), whole[-M:], f"{M} rows")


@formats
@floats
def test_a_row_has_its_bits_beside_any_others(name, dtype):
    weight, form, values = case(name, 136, depth(name), device=DEVICE)
    x, bias = mixed(HEIGHTS[-1], depth(name), dtype=dtype), mixed(136, dtype=dtype)
    whole = product(x, weight, form, bias)
    assert_close_to(whole, x.double() @ values.T + bias, 1 if dtype.itemsize == 2 else 8)
    for M in HEIGHTS[:-1]:
        assert_same_bits(product(x[-M:], weight, form, bias), whole[-M:], f"{M} rows")


@pytest.mark.parametrize("name", ["mxfp4", "int4", "int8, zero points", "fp8, blocks"])
def test_where_one_step_rounds_it_is_the_product_with_the_dequantized_weight(name):
    weight, form, _ = case(name, 136, depth(name), device=DEVICE)
    x = mixed(5, depth(name), dtype=torch.bfloat16)
    assert_same_bits(product(x, weight, form), matmul(x, dequantize(weight, *form, x.dtype).T, None, x.dtype, False))


@pytest.mark.parametrize("name", IN_8_BITS)
@dtypes(torch.bfloat16, torch.float32)
@depths
def test_a_quantized_row_has_its_bits_beside_any_others(name, dtype, K):
    weight, form, values = case(name, 264, K, device=DEVICE)
    (x, scales, rows), bias = rows_in_8_bits(name, HEIGHTS[-1], K, DEVICE), mixed(264, dtype=dtype)
    whole, exact = product(x, weight, form, bias, scales, dtype=dtype), rows @ values.T + bias
    is_coarse = DEVICE == "cuda" and name != "int8"  # Hopper's fp8 tensor cores keep 14 bits of a sum
    assert (whole - exact).norm() <= max(
        4 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2**-8, 2**-11 * is_coarse
    ) * exact.norm()
    for M in HEIGHTS[:-1]:
        assert_same_bits(product(x[-M:], weight, form, bias, scales[-M:], dtype=dtype), whole[-M:], f"{M} rows")


def test_scales_whose_product_overflows_give_a_row_the_same_infinities_in_any_batch():
    (weight, form, _), (x, scales, _) = (
        case("fp8, blocks", 264, 640, device=DEVICE),
        rows_in_8_bits("fp8, blocks", 600, 640, DEVICE),
    )
    weight.scales[:, -1], scales[:, -1] = 1e30, 1e30
    whole = product(x, weight, form, None, scales, dtype=torch.bfloat16)
    assert whole.isinf().any()
    for M in (1, 16, 65):
        assert_same_bits(
            product(x[-M:], weight, form, None, scales[-M:], dtype=torch.bfloat16), whole[-M:], f"{M} rows"
        )


@pytest.mark.parametrize("name, in_8_bits", [("nf4, nested", False), ("int4, tiled", False), ("fp8, blocks", True)])
def test_siblings_have_the_bits_of_single_layers(name, in_8_bits):
    K, dtype = depth(name), torch.bfloat16
    x, scales, _ = rows_in_8_bits(name, 3, K, DEVICE) if in_8_bits else (mixed(3, K, dtype=dtype), None, None)
    layers = [(*case(name, N, K, device=DEVICE)[:2], mixed(N, dtype=dtype)) for N in (256, 72, 144)]
    tensors = [x for weight, _, bias in layers for x in (*weight, bias)]
    together = quantized_matmul(x, scales, None, "", tensors, *layers[0][1], dtype, False, True)
    assert_same_bits(together, [product(x, *layer, scales, dtype=dtype) for layer in layers])


@pytest.mark.parametrize("name, in_8_bits", [("mxfp4", False), ("fp8, blocks", False), ("fp8, blocks", True)])
@pytest.mark.parametrize("ends", [[2, 2, 3, 5], [70, 70, 71, 200]])
@depths
def test_an_expert_has_the_bits_of_a_layer_on_either_route(name, in_8_bits, ends, K):
    M, dtype, (stack, form, _) = ends[-1] + 2, torch.bfloat16, case(name, 4, 136, K, device=DEVICE)
    x, scales, _ = rows_in_8_bits(name, M, K, DEVICE) if in_8_bits else (mixed(M, K, dtype=dtype), None, None)
    each = torch.stack([product(x, stack.matrix(i), form, None, scales, dtype=dtype) for i in range(4)])
    ends, rows = torch.tensor(ends, device=DEVICE), torch.arange(M, device=DEVICE)
    choices = torch.bucketize(rows, ends, right=True)
    want = each[choices % 4, rows]
    for routes, route, outside in (ends.int(), "grouped", 0), (choices, "gather", torch.nan):
        want[-2:] = outside
        assert_same_bits(product(x, stack, form, None, scales, routes, route, dtype), want, route)
    first = x[:1], stack, form, None, scales if scales is None else scales[:1], choices[:1] + 3, "gather", dtype
    assert_same_bits(product(*first), each[3, :1], "one row")


@pytest.mark.parametrize("name", ["nf4, nested", "int4, tiled", "int8, zero points"])
@pytest.mark.parametrize("K", [3200, pytest.param(3328, marks=pytest.mark.gpu)])
def test_the_halves_of_a_long_row_are_summed_apart(name, K):
    """Neither is a whole number of steps, and the second may be shorter."""
    (weight, form, _), dtype = case(name, 72, K, device=DEVICE), torch.bfloat16
    x, bias = mixed(HEIGHTS[-1], K, dtype=dtype), mixed(72, dtype=dtype)
    decoded = product(torch.eye(K, dtype=dtype, device=DEVICE), weight, form)
    first = matmul(x[:, :1664], decoded[:1664], bias, torch.float32, False)
    want = (first + matmul(x[:, 1664:], decoded[1664:], None, torch.float32, False)).to(dtype)
    for M in HEIGHTS:
        assert_same_bits(product(x[-M:], weight, form, bias), want[-M:], f"{M} rows")


@pytest.mark.gpu
@pytest.mark.parametrize("name, in_8_bits", [("nf4, nested", False), ("int4, tiled", False), ("fp8, blocks", True)])
def test_the_quickest_schedule_passes_its_check(name, in_8_bits, monkeypatch):
    """One that fails would only be slow."""
    from bi_compile.kernels.quantized import gpu
    from bi_compile.kernels.runtime import first_use

    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(gpu._fused, "known", {})
    (weight, form, _), dtype = case(name, 1024, 3072, device=DEVICE), torch.bfloat16
    x, scales, _ = rows_in_8_bits(name, 16, 3072, DEVICE) if in_8_bits else (mixed(16, 3072, dtype=dtype), None, None)
    product(x, weight, form, None, scales, dtype=dtype)
    assert all(first_use._verdicts.values())
    if torch.cuda.get_device_capability() == (9, 0):
        ((*_, stream),) = first_use._verdicts
        assert stream.alternates if in_8_bits else stream.in_blocks


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nf4, nested", "int8"])
def test_the_largest_decode_step_makes_no_copy_of_the_weight(name):
    from bi_compile.wrapping.generation.served import LIMITS

    (weight, form, values), dtype = case(name, 4096, 4096, device=DEVICE), torch.bfloat16
    x = mixed(LIMITS["cuda"].rows, 4096, dtype=dtype)
    product(x, weight, form)  # whose first use is checked against a copy
    torch.cuda.reset_peak_memory_stats()
    product(x, weight, form)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < values.numel()


def test_a_float32_product_of_several_segments_has_those_of_matmul():
    weight, form, _ = case("fp4", 8, 2**14 + 64, device=DEVICE)
    x = mixed(2, 2**14 + 64)
    assert_same_bits(product(x, weight, form), matmul(x, dequantize(weight, *form, x.dtype).T, None, x.dtype, False))


def test_rows_and_weights_may_lie_anywhere():
    weight, form, _ = case("int4, zero points", 24, 256, device=DEVICE)
    x = mixed(3, 256, dtype=torch.float16)
    apart = [torch.cat([each, each], -1)[..., : each.shape[-1]] for each in weight[:3]]
    moved = torch.cat([x[:, :1], x], 1)[:, 1:], x.T.contiguous().T
    for own, rows in (weight, moved[0]), (weight, moved[1]), (type(weight)(*apart), x):
        assert_same_bits(product(rows, own, form), product(x, weight, form))
    assert product(x[:0], weight, form).shape == (0, 24)


@pytest.mark.parametrize("expected, change", [
    ("one of the codes", lambda w, f: (w, f._replace(code="nf3"))),
    ("groups of a multiple of 32", lambda w, f: (w, f._replace(group=16))),
    ("scales to have shape", lambda w, f: (w._replace(scales=w.scales[:, 1:]), f)),
    ("no zero points", lambda w, f: (w._replace(zeros=w.scales.char()), f)),
    ("outer to have shape", lambda w, f: (w._replace(outer=w.outer[:0]), f)),
    ("offset beside", lambda w, f: (w._replace(offset=None), f)),
    ("rows of 64 terms", lambda w, f: (w._replace(codes=w.codes[:, :32], scales=w.scales[:, :1]), f)),
])  # fmt: skip
def test_a_weight_that_does_not_fit_its_format_is_refused(expected, change):
    with pytest.raises(RuntimeError, match=expected):
        product(mixed(2, 128), *change(*case("nf4, nested", 8, 128, device=DEVICE)[:2]))


def test_rows_of_no_terms_are_refused():
    weight, form, _ = case("int4", 8, 128, device=DEVICE)
    with pytest.raises(RuntimeError, match="at least one term"):
        product(mixed(2, 0), weight._replace(codes=weight.codes[:, :0], scales=weight.scales[:, :0]), form)


@formats
def test_the_triton_kernels_decode_as_the_cpu_does(name, triton_device, monkeypatch):
    from bi_compile.kernels.quantized import launches, schedule

    (weight, form, _), K, dtype = case(name, 24, 384), 384, torch.float16
    monkeypatch.setattr("bi_compile.kernels.quantized.op.LEAST_HALVED", K if "4" in name else 999)
    want = product(torch.eye(K, dtype=dtype), weight, form).T
    weight = type(weight)(*(x if x is None else x.to(triton_device) for x in weight)).in_bytes(form.code)
    decoded, x = want.new_empty(24, K, device=triton_device), torch.eye(K, dtype=dtype, device=triton_device)[100::21]
    out = x.new_empty(len(x), 24)
    launches.decoding(decoded, weight, form, in_steps=True).run(x.device)
    tile = schedule.tiles(len(x), 2)[0]
    launches.on_a_tile((out, Layer(weight, None)), Rows(x, None, None, ""), form, False, tile).run(x.device)
    assert_same_bits([decoded.cpu() + 0, out.cpu()], [want.contiguous(), want.T[100::21]])
