"""What `wrap` compiles, and when."""

import copy
import gc
import warnings

import pytest
import torch
import transformers
from repeated_models import Block, Stack, eager_twin, generate, gradients, stack
from support import DEVICE, assert_same_bits, mixed, slow
from tiny_models import TEXT, build, graphs, llama, padded, prompt, rotary_graphs
from torch import nn
from torch._dynamo.utils import counters

from bi_compile import InvarianceWarning, unwrap, wrap
from bi_compile.kernels.runtime.waits import waiting
from bi_compile.wrapping import budget, steps
from bi_compile.wrapping.blocks import repeated_blocks

pytestmark = pytest.mark.usefixtures("no_graphs_yet")


@pytest.mark.parametrize("compile", [False, True])
def test_no_tensor_waits_for_the_garbage_collector(compile):
    """Each layer's input would take memory until then, and no launch would meet the addresses of the call before."""
    model, ids = wrap(llama(), compile=compile), prompt(9)[None]
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "eos_token_id": 3, "repetition_penalty": 1.2}

    @torch.no_grad()
    def calls():
        model(ids, use_cache=False)
        if not compile:
            model.generate(ids, **settings, return_dict_in_generate=True, output_scores=True)

    calls()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        calls()
        gc.collect()
        assert not [each.shape for each in gc.garbage if type(each) is torch.Tensor and each.ndim > 1]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_the_switch_to_graphs_does_not_show_in_the_middle_of_generate(with_our_pointwise, due):
    model, seen = wrap(llama(num_hidden_layers=2)), []
    want = generate(model, 5, 9)

    def switch(_, scores):
        seen.append(graphs())
        due.extend([True] * (len(seen) == 2))
        return scores

    assert_same_bits(generate(model, 5, 9, logits_processor=[switch]), want)
    assert seen == [0, 0, 1, 1]


def test_eager_time_pays_for_a_graph_and_waiting_for_kernels_does_not(only_dynamo, monkeypatch, tmp_path):
    def work(*_):
        with waiting("Building"):
            now[0] += 1000
        now[0] += 10

    def calls_until_a_graph():
        torch.compiler.reset()
        counters.clear()
        model = wrap(stack())
        model.blocks[0].register_forward_hook(work)
        return next(count for count in range(99) if (model(mixed(3, 8)), graphs())[1])

    now = [0.0]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    cost = budget.SECONDS_FOR_A_GRAPH + budget.SECONDS_FOR_A_LAYER
    monkeypatch.setattr(budget, "SAVED_SHARES", {DEVICE: cost / 95})
    assert [calls_until_a_graph(), calls_until_a_graph()] == [10, 3]  # the second time, the code is on the disk


@pytest.mark.parametrize("first", [(7, 30, 12), (9,)])
@pytest.mark.parametrize("cache", ["dynamic", slow("static")])
def test_the_first_graphs_serve_every_depth_batch_and_length(with_our_pointwise, first, cache):
    model, deeper = llama(num_hidden_layers=2), llama(num_hidden_layers=5)
    for each, lengths in [(model, first), (model, (1,)), (model, (1, 1)), (model, (6, 6)), (deeper, (40, 3, 5))]:
        want = generate(eager_twin(each), *lengths)
        assert_same_bits(generate(wrap(each, compile=True), *lengths, cache_implementation=cache), want)
        build("bert", auto=transformers.AutoModel, **TEXT)
    assert graphs() == (1 if DEVICE == "cuda" else 2)


def test_a_second_model_uses_the_graphs_of_the_first_at_once(only_dynamo, monkeypatch):
    wrap(stack(), compile=True)(mixed(3, 8))
    ran_eagerly, end = [], steps.Step.end
    monkeypatch.setattr(steps.Step, "end", lambda step: (ran_eagerly.append(len(step.ran_eagerly)), end(step)))
    model = wrap(stack(5))
    model(mixed(1, 8))
    model(mixed(2, 3, 8))
    assert (ran_eagerly, graphs()) == ([0, 5], 1)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_training_compiles_one_block_and_the_loss(with_our_pointwise, checkpointing):
    model, inputs = llama(num_hidden_layers=3).train(), padded([prompt(9), prompt(4)], "right")
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})

    def loss():
        return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss

    want = gradients(wrap(model, compile=False), loss)
    assert_same_bits(gradients(wrap(model, compile=True), loss), want)
    assert 2 <= graphs() <= 2 + bool(checkpointing)  # a reentrant checkpoint may first run without gradients


def test_the_graph_of_a_loss_knows_its_vocabulary_and_takes_any_batch(monkeypatch):
    def note(module, *_):
        values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
        if "cross_entropy" in module.code:
            seen.extend([str(size).isdigit() for size in x.shape] for x in values if getattr(x, "ndim", 0) == 3)
        return module

    seen, model = [], wrap(llama(num_hidden_layers=2), compile=True)
    monkeypatch.setattr("bi_compile.backend.compile_graph", note)
    for lengths in ((9, 4), (5, 3, 2), (7,)):
        inputs = padded([*map(prompt, lengths)], "right")
        model(**inputs, labels=inputs["input_ids"], use_cache=False)
    assert seen == [[False, False, True]]


@pytest.mark.filterwarnings("ignore:A random operator")
def test_by_default_gradients_and_draws_are_never_compiled(only_dynamo, due):
    model, drawing, x = wrap(stack()), wrap(stack(2, lambda _, x: x * torch.rand_like(x))), mixed(3, 8)
    drawing(x)
    due.append(True)
    drawing(x)
    gradients(model, lambda: model(x))
    gradients(model.requires_grad_(False), lambda: model(x.clone().requires_grad_()))
    assert graphs() == 0
    with torch.enable_grad():
        model(x)
    assert graphs() == 1


def test_a_compiled_block_can_be_differentiated_again():
    model, x = wrap(stack(2), compile=True), mixed(3, 8).requires_grad_()
    with torch.enable_grad():
        result = model(x)
    first, second = (torch.autograd.grad(result, x, x, retain_graph=True) for _ in range(2))
    assert_same_bits(second, first)
    assert graphs() == 1


def test_a_block_sees_that_its_arguments_share_memory_and_their_attributes(only_dynamo):
    class Writing(Block):
        def forward(self, x, y):
            return x.add_(1) + y * getattr(y, "scale", 1)

    model, x = wrap(Stack([Writing(), Writing()]), compile=True), torch.zeros(2, 8, device=DEVICE)
    assert model.blocks[0](x.clone(), x.clone()).unique().item() == 1
    (view := torch.ones(2, 8, device=DEVICE)[:]).scale = 3
    assert model.blocks[0](x.clone(), view).unique().item() == 4
    assert (model.blocks[0](x, x[:]).unique().item(), graphs()) == (2, 2)


def test_a_layer_that_is_not_causal_computes_the_same_before_the_first_graph(with_our_pointwise, due):
    model, inputs = wrap(llama()), padded([prompt(6)])
    model.model.layers[0].self_attn.is_causal = False
    want = model(**inputs).logits
    due.append(True)
    assert_same_bits(model(**inputs).logits, want)
    assert graphs() == 1


@pytest.mark.parametrize("compile", [None, True])
def test_code_that_asks_whether_it_is_compiled_never_changes_its_executor(with_our_pointwise, due, compile):
    model, x = stack(2, lambda _, x: x * 2 if torch.compiler.is_compiling() else x), mixed(3, 8)
    other = wrap(copy.deepcopy(model))
    first, want = wrap(model, compile=compile)(x), other(x)
    due.append(True)
    assert_same_bits([model(x), other(x)], [first, want])
    assert graphs() == bool(compile)


def test_numpy_is_named_at_the_first_call_and_never_traced(with_our_pointwise, due):
    model, x = wrap(stack(2, lambda _, x: torch.from_numpy(x.cpu().numpy().cumsum(0)).to(DEVICE))), mixed(3, 8)
    with pytest.warns(InvarianceWarning, match="Tensor.numpy"):
        want = model(x)
    due.append(True)
    assert_same_bits(model(x), want)
    assert graphs() == 0


def test_a_compiler_that_fails_leaves_the_model_eager_with_one_warning(monkeypatch, due):
    monkeypatch.setattr("bi_compile.backend.compile_graph", lambda *_: 1 / 0)
    model, x = wrap(stack()), mixed(3, 8)
    want = model(x)
    due.append(True)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        assert_same_bits([model(x), model(x)], [want, want])
    assert len(caught) == 1


@pytest.mark.parametrize(("then", "cause"), [
    (lambda self, x: x * len(self.label), "label"),
    (lambda self, x: x * [1, 2, 3, 4, 5, 6, 7, 8][self.layer_idx], "layer_idx"),
])  # fmt: skip
def test_blocks_that_each_need_a_graph_go_back_to_eager_with_the_cause(with_our_pointwise, then, cause):
    model, x = stack(8, then), mixed(3, 8)
    for number, block in enumerate(model.blocks):
        block.label, block.layer_idx = "a" * (number + 1), number
    want = eager_twin(model)(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_bits([wrap(model, compile=True)(x), model(x)], [want, want])
    assert [cause in str(each.message) for each in caught if each.category is RuntimeWarning] == [True]
    assert graphs() <= steps.MOST_GRAPHS + 1


def test_a_block_that_reads_another_layer_of_the_cache_gets_that_layer(with_our_pointwise):
    class Sharing(Block):
        def forward(self, x, cache):
            cache.update(*[self.layer(x)[:, None]] * 2, self.layer_idx)
            return x + cache.layers[0].keys[:, 0]

    class Model(Stack):
        def forward(self, x):
            cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=3))
            for block in self.blocks:
                x = block(x, cache)
            return x, [layer.keys for layer in cache.layers], type(cache.layers) is list

    model, x = Model(Sharing() for _ in range(3)), mixed(2, 5, 8)
    for number, block in enumerate(model.blocks):
        block.layer_idx = number
    want, got = eager_twin(model)(x), wrap(model, compile=True)(x)
    assert_same_bits(got[:2], want[:2])
    assert got[2] and graphs() > 1


def test_the_hooks_of_blocks_stay_out_of_their_graph(with_our_pointwise):
    model, seen, x = wrap(stack(6), compile=True), {}, mixed(3, 8)
    want = model(x)
    for number, block in enumerate(model.blocks):
        block.register_forward_hook(lambda _, __, result, number=number: seen.update({number: result}))
    assert_same_bits([model(x), seen[5], model.blocks[5](seen[4])], [want] * 3)
    assert (len(seen), graphs()) == (6, 1)
    assert "forward" not in vars(copy.deepcopy(model).blocks[0])
    model.blocks[5].__class__ = type("Idle", (Block,), {"forward": lambda _, x: x})
    assert_same_bits(model(x), seen[4])
    assert not any("forward" in vars(block) for block in unwrap(model).blocks)


def test_recorded_outputs_come_from_one_graph(with_our_pointwise):
    model = llama(num_hidden_layers=3, attn_implementation="eager")
    inputs = padded([prompt(9), prompt(4)]) | {"output_hidden_states": True, "output_attentions": True}
    want, got = eager_twin(model)(**inputs), wrap(model, compile=True)(**inputs)
    assert_same_bits([got.hidden_states, got.attentions], [want.hidden_states, want.attentions])
    assert (len(got.attentions), graphs()) == (3, 1)


def test_an_encoder_decoder_shares_its_graphs_between_layers(with_our_pointwise):
    sizes = {
        f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in [("layers", 3), ("ffn_dim", 8)]
    }
    model = build("bart", auto=transformers.AutoModelForSeq2SeqLM, **sizes, d_model=32, vocab_size=500, pad_token_id=0)
    want = generate(eager_twin(model), 5, 9, eos_token_id=None)
    assert_same_bits(generate(wrap(model, compile=True), 5, 9, eos_token_id=None), want)
    assert graphs() == 2  # the decoder's first step is eager


@pytest.mark.parametrize(("model", "count"), [
    (lambda: stack(4), 4),
    (lambda: nn.Sequential(Block(), Block()), 2),
    (lambda: Stack([Block(width=4), Block(width=8)]), 2),
    (lambda: Stack([stack(2), stack(3)]), 5),
    (lambda: Stack(nn.ModuleList([Block(), Block(width=4)]) for _ in range(3)), 6),
    (lambda: Stack(nn.Linear(4, 4) for _ in range(3)), 0),
    (lambda: nn.Sequential(stack(2), *(nn.Linear(4, 4) for _ in range(3))), 0),
])  # fmt: skip
def test_blocks_are_repeated_and_most_of_the_model(model, count):
    assert len(repeated_blocks(model())) == count


@pytest.mark.gpu
def test_the_rotary_embedding_is_one_graph_for_plain_calls_and_none_for_generate():
    model = wrap(llama(), compile=True)
    twin, batches = eager_twin(model), [padded([*map(prompt, lengths)]) for lengths in ((9,), (5, 12, 3), (2, 2))]
    generate(model, 4, 7)
    assert rotary_graphs() == 0
    for batch in batches * 9:
        for each in (model, twin):
            each.model.rotary_emb.inv_freq.mul_(0.9)
        assert_same_bits(model(**batch, use_cache=False).logits, twin(**batch, use_cache=False).logits)
    assert rotary_graphs() == 1


@pytest.mark.parametrize(("queries", "offset"), [(7, 0), (1, 6), (3, 2)])
@pytest.mark.parametrize("rows", [1, 3])
def test_our_plain_causal_mask_is_that_of_transformers(rows, queries, offset):
    from transformers.masking_utils import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function

    from bi_compile.wrapping.hugging_face import registries

    real = torch.rand(rows, 7, device=DEVICE) > 0.3
    given = {"batch_size": rows, "q_length": queries, "kv_length": 7, "q_offset": offset, "kv_offset": 0}
    given |= {"mask_function": causal_mask_function, "attention_mask": real, "allow_is_causal_skip": False}
    given |= {"device": real.device}
    got = registries._causal_mask(**given)
    assert registries._is_plainly_causal(sdpa_mask, (), given)
    assert torch.equal(got, sdpa_mask(**given)) and got.is_contiguous()
    others = {"kv_length": 9, "kv_offset": 1, "q_offset": torch.tensor(offset), "allow_is_causal_skip": True}
    others |= {"mask_function": sliding_window_causal_mask_function(2), "attention_mask": None}
    assert not any(registries._is_plainly_causal(sdpa_mask, (), given | {name: x}) for name, x in others.items())


def test_a_padded_batch_gets_our_plain_causal_mask(only_dynamo, monkeypatch):
    from bi_compile.wrapping.hugging_face import registries

    made, make = [], registries._causal_mask
    monkeypatch.setattr(registries, "_causal_mask", lambda **given: made.append(make(**given)) or made[-1])
    wrap(llama(num_hidden_layers=2), compile=True)(**padded([prompt(9), prompt(4)]))
    assert [each.shape for each in made] == [(2, 1, 9, 9)]
