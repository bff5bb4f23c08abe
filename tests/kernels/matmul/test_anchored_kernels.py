"""Each output of an anchored product has the bits of the plain product of its terms from the first nonzero one on."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_close_to, assert_same_bits, changed, dtypes, mixed

from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul, grouped_matmul, ragged_matmul
from bi_compile.kernels.matmul.segments import SEGMENT

GPU = torch.cuda.is_available()
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def plain(a, b, bias=None):
    return matmul(a, b, bias, a.dtype, False)


def anchored(a, b, bias=None):
    return anchored_matmul(a, b, bias, a.dtype, False)


@pytest.fixture
def on_triton(triton_device, monkeypatch):
    """Without a GPU, the operators launch their Triton kernels in the interpreter, whose dot adds in groups of 16."""
    if GPU:
        return
    import numpy as np
    from triton.runtime import interpreter

    from bi_compile.kernels.matmul import anchored_gpu, gpu, routed_gpu
    from bi_compile.kernels.runtime.chip import Chip

    def grouped_dot(self, a, b, total, *_):
        result = total.data.copy()
        with np.errstate(all="ignore"):
            terms = a.data.astype(np.float64)[:, :, None] * b.data.astype(np.float64)
            for k in range(0, terms.shape[1], 16):
                result = (result + terms[:, k : k + 16].sum(1)).astype(result.dtype)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    def run(plan, tensors, *settings):
        for launch in plan(Chip((9, 0), 1, 232_448), *tensors, *settings):
            launch.run(tensors[0].device)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", grouped_dot)
    for module in ("op", "anchored_op", "routed_op"):
        monkeypatch.setattr(f"bi_compile.kernels.matmul.{module}.on_gpu", lambda _: True)
    launchers = (gpu, "_one"), (anchored_gpu, "realign"), (anchored_gpu, "in_one_launch"), (routed_gpu, "_launcher")
    for module, name in launchers:
        monkeypatch.setattr(module, name, functools.partial(run, getattr(module, name).plan))
        monkeypatch.setattr(module, "first_to_fit", lambda plans, _: next(iter(plans)))


def by_definition(a, b, bias):
    """One plain product for each anchor. The copies have one layout, so that a GPU builds few kernels."""
    terms = (a != 0)[..., :, :, None] & (b != 0)[..., None, :, :]
    anchors, out = terms.byte().argmax(-2), plain(a, b, bias)
    for k in anchors.unique().tolist():
        shifted = F.pad(a[..., k:], (0, k)).contiguous(), F.pad(b[..., k:, :], (0, 0, 0, k)).contiguous()
        out = torch.where(anchors == k, plain(*shifted, bias), out)
    return out


def cancelling(a, b):
    """The second half of K takes back the first, and leaves roundings that even a 16-bit result shows."""
    return torch.cat([a, a], -1), torch.cat([b, -b], -2)


def with_zeros(pattern, a, b):
    a, b = a.clone(), b.clone()
    match pattern:
        case "on the left":
            a[0, :, :37], a[1, :, :70], a[1, :3] = 0, -0.0, 0
        case "on the right":
            b[0, :37], b[1, :5, 2], b[1, :, -1] = 0, 0, 0
        case "in both":  # rows and columns start at once, but their first term is later, or there is none
            a[..., 1:63], b[..., 0, :], b[..., 63:66, ::2] = 0, 0, 0
            a[0, 0, ::2], b[0, 1::2, 1] = 0, 0
        case "in a triangle":
            a = a.triu(29)
        case "anywhere":
            a, b = a.relu(), b.relu()
    return cancelling(a, b)


PATTERNS = ["on the left", "on the right", "in both", "in a triangle", "anywhere"]


@dtypes(*[torch.bfloat16] * GPU, torch.float16, torch.float32)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_groups_are_counted_from_each_outputs_first_term(on_triton, pattern, dtype):
    M, N = (70, 136) if GPU else (5, 6)
    a, b = with_zeros(pattern, mixed(2, M, 88, dtype=dtype), mixed(2, 88, N, dtype=dtype))
    bias = mixed(2, M, N, dtype=dtype) * 1e-6
    want = by_definition(a, b, bias)
    assert_same_bits(anchored(a, b, bias), want)
    assert_same_bits(anchored(a.mT.contiguous().mT, b.mT.contiguous().mT, bias), want, "transposed")
    assert changed(plain(a, b, bias), want) > 0


SHORT_PATTERNS = {
    "nowhere": lambda a, b: (a, b),
    "around a band": lambda a, b: (a.triu(3).tril(40), b),
    "in the last words": lambda a, b: (a.triu(a.shape[2] - 15), b),
    "on the right": lambda a, b: (a, b.tril(-37)),
    "anywhere": lambda a, b: (a.relu(), b.relu()),
}


@pytest.mark.parametrize("depth", [56, 120])
@pytest.mark.parametrize("pattern", SHORT_PATTERNS)
@pytest.mark.parametrize("factor", [1, 3e38, torch.inf, torch.nan])
def test_a_short_product_in_one_launch_has_the_bits_of_two(on_triton, depth, pattern, factor):
    """Up to 16 rows take two. The factor meets zeros before the anchors, and after a row's last term."""
    M, N = (70, 136) if GPU else (17, 3)
    a, b = cancelling(mixed(2, M, depth // 2), mixed(2, depth // 2, N))
    a, b = SHORT_PATTERNS[pattern](a, b)
    b[0, 1, 0], b[0, -1, 1], a[1, 2, 1], bias = factor, factor, factor, mixed(N) * 1e-6
    want = torch.cat([anchored(rows, b, bias) for rows in a.split(16, 1)], 1)
    assert_same_bits(anchored(a, b, bias), want)
    assert (changed(plain(a, b, bias), want) > 0) == (pattern != "nowhere")


def test_a_program_that_has_several_tiles_finds_the_one_with_zeros(on_triton):
    M, N = (2112, 2112) if GPU else (65, 200)
    a, b = cancelling(mixed(M, 40, dtype=torch.float16), mixed(40, N, dtype=torch.float16))
    a[-1, :3], b[:5, 70], b[:7, -1] = 0, 0, 0
    bias = mixed(N, dtype=a.dtype) * 1e-6
    want = by_definition(a, b, bias)
    assert_same_bits(anchored(a, b, bias), want)
    assert changed(plain(a, b, bias), want) > 0


def test_padding_is_skipped_however_long_and_whatever_the_other_factor_holds(on_triton):
    a, b = cancelling(mixed(3, 50), mixed(50, 5))
    want = plain(a, b)
    for pads in (1, 31, 33, 2301):
        assert_same_bits(anchored(F.pad(a, (pads, 3)), F.pad(b, (0, 0, pads, 3), value=7)), want, pads)
        assert_same_bits(anchored(F.pad(a, (pads, 3), value=7), F.pad(b, (0, 0, pads, 3))), want, pads)


def test_an_output_meets_an_infinity_before_its_anchor_alone_as_in_a_batch(on_triton):
    a, b = mixed(3, 40).triu(1), mixed(40, 5)
    b[0, 2] = torch.inf
    assert anchored(a, b).isnan().sum(0).tolist() == [0, 0, 3, 0, 0]
    assert_same_bits(anchored(a[2:], b), anchored(a, b)[2:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, tf32", [(torch.bfloat16, False), (torch.float32, True), (torch.float64, False)], ids=str
)
def test_a_cuda_graph_finds_the_anchors_of_each_replay(dtype, tf32):
    a, b = cancelling(mixed(48, 200, dtype=dtype), mixed(200, 80, dtype=dtype))
    left, right, wide = F.pad(a, (48, 0)), F.pad(b, (0, 0, 48, 0)), torch.promote_types(dtype, torch.float32)
    want, graph = matmul(a, b, None, wide, tf32), torch.cuda.CUDAGraph()
    anchored_matmul(left, right, None, wide, tf32)
    with torch.cuda.graph(graph):
        out = anchored_matmul(left, right, None, wide, tf32)
    for pads in (0, 5, 37):
        left.copy_(F.pad(a, (pads, 48 - pads)))
        right.copy_(F.pad(b, (0, 0, pads, 48 - pads), value=1))
        graph.replay()
        assert_same_bits(out, want, pads)


@pytest.fixture(params=["C++", "Triton"])
def short_segments(request, monkeypatch):
    """The device. A segment has 64 terms. No other test has these shapes, for which a GPU keeps its launches."""
    for itemsize in (2, 4):
        monkeypatch.setitem(SEGMENT, itemsize, 64)
    if request.param == "Triton":
        request.getfixturevalue("on_triton")
    return "cuda" if GPU and request.param == "Triton" else "cpu"


@dtypes(torch.float16, torch.float32)
def test_segments_are_added_in_float64_and_then_the_bias(short_segments, dtype):
    a, b, bias = (mixed(*shape, dtype=dtype, device=short_segments) for shape in [(5, 104), (104, 40), (40,)])
    (a, b), bias = cancelling(a, b), bias * 1e-6
    chains = [matmul(*each, None, torch.float32, False) for each in zip(a.split(64, 1), b.split(64), strict=True)]
    want = (sum(each.double() for each in chains).float() + bias).to(dtype)
    assert_same_bits(plain(a, b, bias), want)
    assert_same_bits(plain(F.pad(a, (0, 80)), F.pad(b, (0, 0, 0, 80)), bias), want, "zeros after K")
    assert_same_bits(sibling_matmul(a, [b, b], [bias, bias], False, False), [want, want])
    short = a[:, :48], b[:48]
    assert_same_bits(plain(F.pad(short[0], (0, 160)), b, bias), plain(*short, bias), "zeros after one segment")


@dtypes(torch.float16, torch.float32)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_segments_are_counted_from_each_outputs_first_term(short_segments, pattern, dtype, request):
    M, N = (3, 4) if "on_triton" in request.fixturenames and not GPU else (70, 40)
    a, b, bias = (mixed(*shape, dtype=dtype, device=short_segments) for shape in [(2, M, 104), (2, 104, N), (M, N)])
    (a, b), bias = with_zeros(pattern, a, b), bias * 1e-6
    want = by_definition(a, b, bias)
    assert_same_bits(anchored(a, b, bias), want)
    assert changed(plain(a, b, bias), want) > 0


@pytest.mark.parametrize("width", [8, 96], ids=["small", "large"])
def test_experts_have_the_segments_of_the_plain_product(short_segments, width):
    a, b = mixed(5, 208, device=short_segments).triu(1), mixed(2, 208, width, device=short_segments)
    ids, ends = (torch.tensor(each, device=a.device) for each in ([0, 0, 1, -1, 1], [2, 5]))
    want = torch.cat([plain(a[:2], b[0]), plain(a[2:], b[1])])
    assert_same_bits([grouped_matmul(a, b, ends, False), gather_matmul(a, b, ids, False)], [want, want])
    parts = [plain(a[:, start:end], b[0, start:end]) for start, end in ((0, 80), (80, 200))]
    assert_same_bits(list(ragged_matmul(a, b[0], ends * 40, False)), parts)


@each_device
def test_a_long_product_is_accurate_and_ignores_padding(device):
    x = torch.randn(1, 2**22, device=device)
    want = anchored(x, x.T)
    assert_close_to(want, x.double() @ x.double().T, 16)
    assert_same_bits(anchored(F.pad(x, (37, 11)), F.pad(x, (37, 11), value=3).T), want)


@each_device
@dtypes(torch.bfloat16, torch.float32)
def test_a_sum_of_ones_goes_past_the_last_integer_of_float32(device, dtype):
    ones = torch.ones(1, 1, dtype=dtype, device=device).expand(1, 2**25)
    assert plain(ones, ones.T).item() == 2**25
