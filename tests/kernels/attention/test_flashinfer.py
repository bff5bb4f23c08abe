"""The FlashInfer engine: against stand-in modules anywhere, and against the real one on a GPU."""

import logging

import flashinfer_stand_in as stand_in
import pytest
import torch
from support import DEVICE, assert_close_to, assert_same_bits, compiled, mixed
from tiny_models import llama, padded, prompt, wrap
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa

from bi_compile.kernels.attention import flashinfer_engine as engine
from bi_compile.kernels.attention import flashinfer_op as flashinfer_attention

FLASHINFER = {"attention": "flashinfer"}


def heads(batch, queries, keys, size=64, dtype=torch.bfloat16):
    return [mixed(batch, *shape, size, dtype=dtype) for shape in ((4, queries), (2, keys), (2, keys))]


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
    before = stand_in.Wrapper.runs
    run(*inputs)
    assert stand_in.Wrapper.runs == before + 5


def test_old_plans_are_let_go(install_flashinfer):
    install_flashinfer(stand_in.module())
    for queries in range(1, 2 * engine.IDLE_PLANS):
        flashinfer_attention.flashinfer_attention(*heads(1, queries, 3), None, [], False, None)
    assert 0 < len(engine._plans) <= engine.IDLE_PLANS


@pytest.mark.parametrize(("kind", "reason"), [({"dtype": torch.float32}, "float32"), ({"size": 80}, "sizes are 80")])
def test_other_heads_go_to_our_kernel_and_the_log_says_so(install_flashinfer, caplog, kind, reason):
    install_flashinfer(stand_in.module(wrapper=None))
    inputs = heads(2, 5, 5, **kind)
    with caplog.at_level(logging.INFO, "bi_compile"):
        assert_same_bits(compiled(attend, options=FLASHINFER)(*inputs), compiled(attend)(*inputs))
    assert reason in caplog.text


def test_a_cpu_goes_to_our_kernel():
    assert flashinfer_attention.obstacle(*(x.cpu() for x in heads(1, 1, 1)[:2])) == "it is on the cpu"


def test_what_flashinfer_would_get_wrong_is_refused():
    small, huge = (torch.empty(batch, 32, 2**15, 128, device="meta") for batch in (1, 33))
    with pytest.raises(RuntimeError, match="positive scale"):
        engine.attention_into(small, small, small, small, [], False, 0.0)
    with pytest.raises(RuntimeError, match="32-bit"):
        engine._run(None, huge, huge, huge[:, :8], huge[:, :8], [])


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


class Renamed(stand_in.Wrapper):
    def plan(self, *, query_indptr, **_): ...


class KeepsItsOwnTable(stand_in.Wrapper):
    def plan(self, **arguments):
        super().plan(**arguments)
        self.table = {name: vars(self).get(name) for name in engine._TABLE}

    def run(self, **arguments):
        vars(self).update(self.table)
        super().run(**arguments)


class FollowsTheBatch(stand_in.Wrapper):
    def run(self, **arguments):
        super().run(**arguments)
        arguments["out"].view(torch.int16)[-1, 0, 0] ^= len(self.rows) % 2


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (None, "could not be imported"),
        (stand_in.module("0.6.18.post1"), "0.6.18.post1 is not supported"),
        (stand_in.module("0.8.0"), "0.8.0 is not supported"),
        (stand_in.module(wrapper=Renamed), "failed its self-check.*TypeError.*query_indptr"),
        (stand_in.module(wrapper=KeepsItsOwnTable), "failed its self-check.*its results are wrong"),
        (stand_in.module(wrapper=FollowsTheBatch), "failed its self-check.*its bits follow"),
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
    (q, k, v), mask = heads(3, 150, 400, size=128), scattered_mask(3, 150, 400)
    run, graph = compiled(every_spelling, options=FLASHINFER), torch.cuda.CUDAGraph()
    run(q, k, v, mask)
    with torch.cuda.graph(graph):
        results = run(q, k, v, mask)
    mask.copy_(scattered_mask(3, 150, 400).roll(1, 0))
    graph.replay()
    assert_same_bits(results, run(q, k, v, mask))
    for got, want in zip(results, every_spelling(q.double(), k.double(), v.double(), mask), strict=True):
        assert_close_to(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])  # a static cache decodes under CUDA graphs
def test_a_llama_on_real_kernels_has_the_same_logprobs_alone_and_padded(cache):
    pytest.importorskip("flashinfer")
    model, prompts = llama(torch.bfloat16, head_dim=128), [prompt(300), prompt(140), prompt(5)]

    def logprobs(prompts, row):
        recording = {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": cache}
        result = model.generate(**padded(prompts), max_new_tokens=8, do_sample=False, **recording)
        return torch.stack(result.logits, 1)[row].cpu().log_softmax(-1)

    counters.clear()
    wrap(model, options=FLASHINFER)
    assert_same_bits(logprobs(prompts, 1), logprobs(prompts[1:2], 0))
    assert engine._captured if cache == "static" else engine._plans
    assert counters["inductor"]["cudagraph_skips"] == 0
