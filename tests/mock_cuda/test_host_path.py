"""What a GPU is asked to do, with the installed torch and Triton."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import mock_cuda
from mock_cuda import launches_of

ADDRESS = 2**44  # no size is as large


def without_addresses(launches):
    return [(name, [min(each, ADDRESS) for each in numbers]) for name, numbers in launches]


def the_kernels_of_a_products_check_are_built_ahead():
    import triton
    from support import compiled

    from bi_compile.kernels.runtime import first_use

    threads, (x, weight) = [], (torch.zeros(shape).half().cuda() for shape in [(3, 171, 136), (136, 240)])
    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda **_: threads.append(threading.get_ident())),
        mock.patch.object(first_use, "_checked", lambda case, check, *_: check() or True),
    ):
        compiled(torch.matmul)(x, weight)
    assert len(threads) >= 2  # the tile and its reference
    assert threading.get_ident() not in threads


def a_record_does_not_serve_the_same_sizes_with_other_strides():
    from support import compiled

    from bi_compile.passes.inductor.graph_records import RECORDED_CALL

    def launches(x):
        return without_addresses(launches_of(lambda: graph(x[:, :256], weight)))

    narrow, wide, weight = (torch.zeros(size).bfloat16().cuda() for size in [(40, 320), (40, 384), (256, 72)])
    graph = compiled(lambda x, weight: x @ weight, dynamic=True)
    launches(wide)
    want = launches(wide)
    assert [launches(narrow) for _ in range(RECORDED_CALL + 1)][-1] != want
    assert launches(wide) == want


def a_record_asks_for_what_the_generated_code_does():
    from tiny_models import graphs, llama, rotary_graphs

    from bi_compile import wrap
    from bi_compile.passes.inductor import graph_records

    def readers(launches):
        weights = {each.data_ptr(): name for name, each in model.named_parameters()}
        return [(name, at, weights[x]) for name, numbers in launches for at, x in enumerate(numbers) if x in weights]

    def step():
        return model(ids, attention_mask=torch.ones_like(ids), position_ids=ids, use_cache=False)

    model, ids = wrap(llama(torch.bfloat16, num_hidden_layers=2), compile=True), torch.zeros(3, 40).long().cuda()
    repeats, repeat = [], graph_records._repeat
    graph_records._repeat = lambda *given: repeats.append(1) or repeat(*given)
    calls = [launches_of(step) for _ in range(graph_records.RECORDED_CALL + 1)]
    assert (graphs(), rotary_graphs()) == (1, 1)
    assert len(repeats) == graph_records.RECORDED_CALL + 3  # the blocks' later calls, and the rotary embedding's last
    assert without_addresses(calls[-1]) == without_addresses(calls[3])
    assert readers(calls[-1]) == readers(calls[3])
    assert sum("layers" in weight for *_, weight in readers(calls[-1])) == 18


def a_head_is_normed_and_rotated_in_one_kernel():
    from support import compiled

    def attend(q, weight, cos, sin):
        q = (weight * (q.float() * (q.float().pow(2).mean(-1, True) + 1e-6).rsqrt()).to(q.dtype)).transpose(1, 2)
        return F.scaled_dot_product_attention(q * cos + torch.cat([-q[..., 32:], q[..., :32]], -1) * sin, k, k)

    shapes = (3, 8, 40, 64), (3, 40, 8, 64), (64,), (3, 1, 40, 64), (3, 1, 40, 64)
    (k, *operands), graph = (torch.zeros(shape).bfloat16().cuda() for shape in shapes), compiled(attend)
    graph(*operands)
    assert sum(name.startswith("triton_") for name, _ in launches_of(lambda: graph(*operands))) == 1


def a_record_of_a_training_graph_returns_the_same_layouts():
    from support import compiled

    from bi_compile.passes.inductor import graph_records

    def saved():
        """With where each lies: in which input or other memory, and how far in."""
        found = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: found.append(x), lambda x: x):
            found.append(graph(x, weight))
        memories = [each.untyped_storage() for each in (x, weight, *found)]
        places = [[other.data_ptr() for other in memories].index(each.data_ptr()) for each in memories]
        return places, [each.nbytes() for each in memories], [(x.shape, x.stride(), x.storage_offset()) for x in found]

    x, weight = (torch.zeros(size).bfloat16().cuda().requires_grad_() for size in [(3, 40, 64), (96, 64)])
    graph = compiled(lambda x, weight: torch.mul(*F.linear(x.sin(), weight[32:]).chunk(2, -1)), dynamic=True)
    repeats, repeat = [], graph_records._repeat
    graph_records._repeat = lambda *given: repeats.append(1) or repeat(*given)
    calls = [saved() for _ in range(graph_records.RECORDED_CALL + 1)]
    assert len(repeats) == 1 and calls[-1] == calls[0] and len(calls[0][2]) > 3


def a_record_of_a_backward_graph_asks_for_the_same_and_checks_its_saved_tensors():
    from support import compiled

    from bi_compile.passes.inductor import graph_records

    def backward(unpack=lambda x: x):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
            out = graph(x, weight)
        return without_addresses(launches_of(lambda: torch.autograd.grad(out, (x, weight), gradient)))

    def attend(x, weight):
        heads = F.linear(x.sin(), weight).unflatten(-1, (2, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads * 2, heads * 3, is_causal=True).transpose(1, 2).flatten(2)

    x, weight, gradient = (torch.zeros(size).bfloat16().cuda() for size in [(3, 40, 64), (128, 64), (3, 40, 128)])
    graph, x, weight = compiled(attend), x.requires_grad_(), weight.requires_grad_()
    repeats, repeat = [], graph_records._repeat
    graph_records._repeat = lambda *given: repeats.append(1) or repeat(*given)
    calls = [backward() for _ in range(graph_records.RECORDED_CALL + 1)]
    assert len(repeats) == 2 and calls[-1] == calls[3]
    with pytest.raises(AssertionError, match="stride"):
        backward(lambda x: x.new_empty(*x.shape, 2)[..., 0])


def a_large_backward_graph_never_keeps_its_saved_tensors():
    from support import compiled

    from bi_compile.passes.inductor import graph_recorder, graph_records

    graph, x = compiled(lambda x: x.sin().exp()), torch.zeros(2**12).cuda().requires_grad_()
    with torch.enable_grad(), mock.patch.object(graph_recorder, "MEMORY_SHARE", 2.0**-30):
        recorded, start = [], graph_records.Recorder.__init__
        with mock.patch.object(graph_records.Recorder, "__init__", lambda *a: recorded.append(a[2]) or start(*a)):
            for _ in range(graph_records.RECORDED_CALL + 1):
                torch.autograd.grad(graph(x), x, x)
    assert recorded == [False]


def a_decode_step_starts_one_kernel_late_and_then_reads_its_weights_early():
    from support import compiled
    from torch._inductor.utils import run_and_get_code

    def layers(x, *weights):
        for weight in weights:
            x = F.linear(x.sin(), weight)
        return x.cos()

    x, *weights = (torch.zeros(rows, 256).bfloat16().cuda() for rows in (2, *[256] * 8))
    _, (code,) = run_and_get_code(compiled(layers), x, *weights)
    starts_early = {name: early for early, name in re.findall(r"(?s)_pdl': (\w+).*?\ndef (\w+)", code)}
    assert [starts_early[name] for name in re.findall(r"(\w+)\.run\(", code)] == ["False", *["True"] * 8]
    assert re.findall(r"_sibling_matmul\(.*, (\w+)\)", code) == ["True"] * 8


def a_mean_loss_compiles_and_rounds_its_sums_twice():
    """With what AOTAutograd saves by itself, Triton 3.6 fails unless the loss is stored before its terms' count."""
    from support import compiled
    from transformers.loss.loss_utils import ForCausalLMLoss

    from bi_compile.passes.inductor import driver

    logits, labels = torch.zeros(4, 256, 32000).bfloat16().cuda().requires_grad_(), torch.zeros(4, 256).long().cuda()
    with torch.enable_grad(), mock.patch.object(driver, "partitioning_as_for_sums", contextlib.nullcontext):
        compiled(lambda x, y: ForCausalLMLoss(x, y, 32000))(logits, labels)
    code = [path.read_text() for path in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*nll_loss*.ptx")]
    assert any("cvt.rn.f64.s64" in each for each in code)


def work_that_reads_no_tensor_stays_on_its_gpu():
    from support import compiled

    graph = compiled(lambda x: (torch.arange(3, device=x.device) + 1.0).sum().to(x.dtype).cpu())
    graph(x := torch.zeros(8).bfloat16().cuda())
    assert launches_of(lambda: graph(x))


@pytest.mark.skipif(not mock_cuda.is_possible(), reason="needs torch for CUDA 13, and no GPU")
def test_the_calls_of_compiled_graphs(tmp_path):
    environment = mock_cuda.environment(tmp_path)
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    mock_cuda.trust_all_tiles()
    with torch.no_grad():
        a_record_asks_for_what_the_generated_code_does()
        the_kernels_of_a_products_check_are_built_ahead()
        a_record_does_not_serve_the_same_sizes_with_other_strides()
        a_head_is_normed_and_rotated_in_one_kernel()
        a_record_of_a_training_graph_returns_the_same_layouts()
        a_record_of_a_backward_graph_asks_for_the_same_and_checks_its_saved_tensors()
        a_large_backward_graph_never_keeps_its_saved_tensors()
        a_decode_step_starts_one_kernel_late_and_then_reads_its_weights_early()
        a_mean_loss_compiles_and_rounds_its_sums_twice()
        work_that_reads_no_tensor_stays_on_its_gpu()
