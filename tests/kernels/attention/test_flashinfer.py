"""The FlashInfer engine: against stand-in modules anywhere, and against the real one on a GPU."""

import logging

import flashinfer_stand_in as stand_in
import pytest
import torch
from support import DEVICE, assert_close_to, assert_same_bits, compiled, mixed
from tiny_models import WINDOWED, build, llama, padded, prompt, wrap
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa

from bi_compile.kernels.attention import flashinfer_engine as engine
from bi_compile.kernels.attention import flashinfer_op
from bi_compile.kernels.attention.paged_op import NO_WINDOW

FLASHINFER = {"attention": "flashinfer"}


def heads(batch, queries, keys, size=64, dtype=torch.bfloat16):
    return [mixed(batch, *shape, size, dtype=dtype) for shape in ((4, queries), (2, keys), (2, keys))]


def wide_llama():
    return llama(torch.bfloat16, head_dim=128)


def attend(q, k, v, mask=None, causal=False):
    return sdpa(q, k, v, mask, is_causal=causal, enable_gqa=True)


def every_spelling(q, k, v, mask):
    grouped = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    square = (x[:, :, : q.shape[2]] for x in (k, v))
    masked = sdpa(q, *grouped, mask, scale=0.3), attend(q, k, v, mask[:, :, -1:])
    return *masked, attend(q, k, v), attend(q, k, v, causal=True), attend(q, *square, causal=True)


def scattered_mask(batch, queries, keys):
    mask = (torch.rand(batch, 1, queries, keys) < 0.6) & (torch.rand(batch, 1, 1, keys) < 0.7)
    return mask.index_fill(0, torch.tensor(1), False).to(DEVICE)


@pytest.mark.slow
def test_every_spelling_reaches_the_engine_with_its_meaning(install_flashinfer, monkeypatch):
    install_flashinfer(stand_in.module())
    monkeypatch.setenv("BI_COMPILE_ATTENTION", "flashinfer")
    run = compiled(every_spelling, dynamic=True)
    for sizes in ((3, 5, 11), (6, 9, 30)):
        inputs = *heads(*sizes), scattered_mask(*sizes)
        for got, want in zip(run(*inputs), every_spelling(*(x.double() for x in inputs[:3]), inputs[3]), strict=True):
            assert_close_to(got, want)
    before = len(stand_in.calls)
    run(*inputs)
    assert len(stand_in.calls) == before + 5


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def flashinfer(request, monkeypatch):
    if request.param == "real":
        return pytest.importorskip("flashinfer")
    monkeypatch.setattr(engine, "_self_check", lambda _: None)
    return request.getfixturevalue("install_flashinfer")(stand_in.module())


def dense(q, k, v, mask=None, causal=False):
    return flashinfer_op.flashinfer_attention(q, k, v, mask, [], causal, None)


@pytest.mark.parametrize("sizes", [(2, 21, 600), (9, 3, 37), (40, 1, 9)])
def test_a_small_workspace_changes_no_bit(flashinfer, monkeypatch, sizes):
    (q, k, v), mask = heads(*sizes, size=128), scattered_mask(*sizes)
    square = k[:, :, : sizes[1]], v[:, :, : sizes[1]]
    calls = (q, k, v, mask), (q, k, v), (q, *square, None, True)
    want = [dense(*each) for each in calls]
    assert_close_to(want[0].transpose(1, 2), attend(q.double(), k.double(), v.double(), mask))
    monkeypatch.setattr(engine, "WORKSPACE", 0)
    assert_same_bits([dense(*each) for each in calls], want)


@pytest.mark.parametrize(("page", "workspace"), [(16, 2**28), (5, 2**16)])
def test_pages_have_the_bits_of_each_request_alone(flashinfer, monkeypatch, page, workspace):
    counts, lengths, width = [1, 70, 0, 3, 1, 40, 2], [1100, 540, 9, 3, 512, 40, 0], 1100 // page + 1
    q, k, v = heads(len(counts), width * page, width * page, size=128)
    table = torch.randperm(len(counts) * width, device=DEVICE).view(-1, width)
    pages, queries, want = [], [], []
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        k[row, :, length:] = v[row, :, length:] = torch.nan
        queries.append(q[row, :, max(length, count) - count : max(length, count)].transpose(0, 1))
        alone = dense(*(x[row : row + 1, :, :length] for x in (q, k, v)), None, True)[0]
        want.append(alone[length - count :] if length else torch.zeros_like(queries[-1]))
    for x in (k, v):
        in_order = x.transpose(1, 2).reshape(-1, page, 2, 128)
        pages.append(torch.empty_like(in_order).index_copy_(0, table.flatten(), in_order))
    starts, lengths = table.new_tensor([0, *counts]).cumsum(0), table.new_tensor(lengths)
    monkeypatch.setattr(engine, "WORKSPACE", workspace)
    got = flashinfer_op.flashinfer_paged_attention(torch.cat(queries), *pages, table, starts, lengths, NO_WINDOW, None)
    assert_same_bits(got, torch.cat(want))


@pytest.mark.parametrize("has_window", [False, True])
def test_the_fast_loop_has_the_logits_of_the_plain_one(flashinfer, monkeypatch, caplog, has_window, request):
    model = build("gemma3_text", torch.bfloat16, **WINDOWED | {"head_dim": 128}) if has_window else wide_llama()
    runs, run = [], engine._run
    monkeypatch.setattr(engine, "_run", lambda out, call: runs.append(call.key_pages.shape[1]) or run(out, call))
    inputs = padded([prompt(509), prompt(5)]) | {"return_dict_in_generate": True, "output_logits": True}
    is_stand_in = "stand-in" in request.node.name  # which reads its plan on the host, and so cannot be captured
    wrap(model, compile=False, options=FLASHINFER | ({"triton.cudagraphs": False} if is_stand_in else {}))
    with caplog.at_level(logging.INFO, "bi_compile"):
        got = model.generate(**inputs, max_new_tokens=6).logits
    assert ("expected no window" in caplog.text) == has_window == (runs[-1] == 1)
    assert_same_bits(got, model.generate(**inputs, max_new_tokens=6, disable_compile=True).logits)


@pytest.mark.parametrize(("kind", "reason"), [({"dtype": torch.float32}, "float32"), ({"size": 80}, "sizes are 80")])
def test_other_heads_go_to_our_kernel_and_the_log_says_so(install_flashinfer, caplog, kind, reason):
    install_flashinfer(stand_in.module(run=None))
    inputs = heads(2, 5, 5, **kind)
    with caplog.at_level(logging.INFO, "bi_compile"):
        assert_same_bits(compiled(attend, options=FLASHINFER)(*inputs), compiled(attend)(*inputs))
    assert reason in caplog.text


def test_no_keys_give_zeros():
    assert not dense(*heads(1, 3, 0)).any()


def test_a_cpu_goes_to_our_kernel():
    assert flashinfer_op.obstacle(*(x.cpu() for x in heads(1, 1, 1)[:2])) == "it is on the cpu"


def test_what_flashinfer_would_get_wrong_is_refused():
    x, ids = torch.empty(33, 32, 2**15, 128, device="meta"), torch.empty(33, 2**15, device="meta")
    with pytest.raises(RuntimeError, match="positive scale"):
        engine.attention_into(x, engine.dense_call(x, x, x, [ids] * 3, False, 0.0))
    with pytest.raises(RuntimeError, match="32-bit"):
        engine.attention_into(x, engine.dense_call(x, x, x, [ids, ids, ids, x.new_empty(33, 2**27)], False, None))


def test_a_bias_and_the_backward_pass_are_refused(install_flashinfer):
    install_flashinfer(stand_in.module())
    (q, k, v), run = heads(2, 5, 5), compiled(attend, options=FLASHINFER)
    for mask in (mixed(5, 5, dtype=torch.bfloat16), mixed(4, 5, 5) > 0):
        with pytest.raises(RuntimeError, match=r"^The FlashInfer engine takes only a boolean mask"):
            run(q, k, v, mask)
    want = run(q, k, v)
    with torch.enable_grad():
        out = run(q, k.requires_grad_(), v)
        assert_same_bits(out.detach(), want)
        with pytest.raises(RuntimeError, match="has no backward pass"):
            out.sum().backward()


def renamed(*, query_indptr, **_): ...


def without_the_mask(**arguments):
    stand_in.paged_run(**arguments | {"mask_mode": 0})


def following_the_batch(**arguments):
    stand_in.paged_run(**arguments)
    arguments["o"].view(torch.int16)[-1, 0, 0] ^= len(arguments["qo_indptr"]) % 2


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (None, "could not be imported"),
        (stand_in.module("0.6.18.post1"), "0.6.18.post1 is not supported"),
        (stand_in.module("0.8.0"), "0.8.0 is not supported"),
        (stand_in.module(run=renamed), "failed its self-check.*TypeError.*query_indptr"),
        (stand_in.module(run=without_the_mask), "failed its self-check.*its results are wrong"),
        (stand_in.module(run=following_the_batch), "failed its self-check.*its bits follow"),
    ],
)
def test_a_package_that_will_not_do_gets_one_message_and_spares_the_default(install_flashinfer, module, words):
    install_flashinfer(module)
    inputs = heads(2, 5, 5)
    with pytest.raises(RuntimeError, match=f'^FlashInfer .*{words}.*\n.*"attention": "triton"'):
        compiled(attend, options=FLASHINFER)(*inputs)
    assert_close_to(compiled(attend)(*inputs), attend(*(x.double() for x in inputs)))


def test_a_wrong_engine_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("BI_COMPILE_ATTENTION", "flash")
    with pytest.raises(ValueError, match="BI_COMPILE_ATTENTION cannot be 'flash'"):
        compiled(attend)(*heads(1, 1, 1))


@pytest.mark.gpu
def test_real_kernels_in_a_cuda_graph_whose_mask_changes():
    pytest.importorskip("flashinfer")
    (q, k, v), mask = heads(3, 150, 1400, size=128), scattered_mask(3, 150, 1400)
    run, graph = compiled(every_spelling, options=FLASHINFER), torch.cuda.CUDAGraph()
    run(q, k, v, mask)
    with torch.cuda.graph(graph):
        results = run(q, k, v, mask)
    mask.copy_(scattered_mask(3, 150, 1400).roll(1, 0))
    graph.replay()
    assert_same_bits(results, run(q, k, v, mask))
    for got, want in zip(results, every_spelling(q.double(), k.double(), v.double(), mask), strict=True):
        assert_close_to(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])  # a static cache decodes under CUDA graphs
def test_a_llama_on_real_kernels_has_the_same_logprobs_alone_and_padded(cache):
    pytest.importorskip("flashinfer")
    model, prompts = wide_llama(), [prompt(700), prompt(140), prompt(5)]

    def logprobs(prompts, row):
        recording = {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": cache}
        result = model.generate(**padded(prompts), max_new_tokens=8, do_sample=False, **recording)
        return torch.stack(result.logits, 1)[row].cpu().log_softmax(-1)

    counters.clear()
    wrap(model, options=FLASHINFER)
    assert_same_bits(logprobs(prompts, 1), logprobs(prompts[1:2], 0))
    assert engine._checked
    assert counters["inductor"]["cudagraph_skips"] == 0
