"""The models and libraries of Hugging Face that are not one graph, and so need the eager executor."""

import copy
import types

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, changed, mixed, slow
from tiny_models import TEXT, TEXTS, build, llama, padded, prompt, said, tokenizer, wrap
from torch._dynamo.utils import counters

from bi_compile import is_batch_invariant_mode_enabled, set_batch_invariant_mode
from bi_compile.wrapping.forms import MOST_SIZES

pytestmark = pytest.mark.usefixtures("with_our_pointwise")
either_way = pytest.mark.parametrize("compile", [slow(True), False])


def assert_wrap_makes_them_agree(model, both, compile):
    """`both` gives one sample's result alone and in a batch. Its values stay those of stock PyTorch."""
    stock = both()
    assert changed(*stock) > 0
    with said() as messages:
        wrap(model, compile=compile)
        ours = both()
    assert not messages
    assert_same_bits(*ours)
    torch.testing.assert_close(ours[0], stock[0], atol=1e-4, rtol=1e-4)


def generated(model, inputs, **settings):
    """The scores of each step, for the first row."""
    asking = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_scores": True}
    return torch.stack(model.generate(**inputs, **asking, **settings).scores, 1)[0]


def alone_and_batched(model, **settings):
    prompts = [prompt(7), prompt(30), prompt(2)]
    return lambda: [generated(model, padded(each), **settings) for each in (prompts[:1], prompts)]


@either_way
def test_dbrx(compile):
    attention = {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}
    experts = {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 3}
    sizes = {"d_model": 64, "n_heads": 4, "n_layers": 1, "vocab_size": 500, "pad_token_id": 0}
    model = build("dbrx", **sizes, attn_config=attention, ffn_config=experts)
    assert_wrap_makes_them_agree(model, alone_and_batched(model), compile)


@either_way
def test_longformer_with_other_global_tokens_in_each_row(compile):
    model = build("longformer", auto=transformers.AutoModel, **TEXT, attention_window=8)
    prompts = [prompt(13), prompt(50), prompt(5)]

    def run(prompts):
        inputs = padded(prompts, "right")
        counts = torch.tensor([2, 5, 0], device=DEVICE)[: len(prompts), None]
        is_global = torch.arange(inputs["input_ids"].shape[1], device=DEVICE) < counts
        return model(**inputs, global_attention_mask=is_global.long()).last_hidden_state[0, :13]

    assert_wrap_makes_them_agree(model, lambda: [run(prompts[:1]), run(prompts)], compile)


@either_way
def test_qwen2_vl_with_images(compile):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text = TEXT | {"num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "patch_size": 4}
    marks = {"image_token_id": 499, "video_token_id": 498, "vision_start_token_id": 497}
    auto = transformers.AutoModelForImageTextToText
    model = build("qwen2_vl", auto=auto, text_config=text, vision_config=vision, **marks)
    grids = torch.tensor([[1, 4, 2], [1, 6, 8]], device=DEVICE)
    images = [mixed(size, 3 * 2 * 4 * 4) for size in grids.prod(1).tolist()]
    places = [torch.tensor([497] + [499] * (len(image) // 4), device=DEVICE) for image in images]
    prompts = [torch.cat([each, prompt(5) % 400 + 3]) for each in places]

    def run(rows):
        inputs = padded(prompts[:rows]) | {"pixel_values": torch.cat(images[:rows]), "image_grid_thw": grids[:rows]}
        return generated(model, inputs, mm_token_type_ids=(inputs["input_ids"] == 499).int())

    assert_wrap_makes_them_agree(model, lambda: [run(1), run(2)], compile)


def with_adapters():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config, "a")
    model.add_adapter("b", copy.deepcopy(config))
    return model.eval()


@pytest.mark.parametrize("compile", [True, False])
def test_each_row_may_have_its_own_adapter(compile):
    model, prompts = with_adapters(), [prompt(7), prompt(30), prompt(2), prompt(9)]

    def run(*names):
        inputs = padded(prompts[: len(names)]) | {"adapter_names": [*names]}
        return torch.cat([generated(model, inputs), model(**inputs).logits[0, -7:]])

    counters.clear()
    assert_wrap_makes_them_agree(model, lambda: [run("b"), run("b", "a", "__base__", "b")], compile)
    assert changed(run("a", "b"), run("b", "a")) > 0
    assert counters["stats"]["unique_graphs"] == 0


@either_way
@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_weights_that_are_offloaded(tmp_path, compile, is_wrapped_first):
    accelerate = pytest.importorskip("accelerate")
    whole, inputs = llama(num_hidden_layers=2), padded([prompt(7), prompt(30)])
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], 0 if DEVICE == "cuda" else "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    if is_wrapped_first:
        model = accelerate.dispatch_model(wrap(copy.deepcopy(whole), compile=compile), places, offload_dir=tmp_path)
    else:
        whole.save_pretrained(tmp_path)
        model = wrap(type(whole).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path), compile=compile)

    def results(model):
        return generated(model, inputs), model(**inputs).logits, model.lm_head(whole.lm_head.weight)

    with said() as messages:
        got = results(model)
    assert model.lm_head.weight.is_meta and not messages
    assert changed(got[0], results(whole)[0]) > 0
    assert_same_bits(got, results(wrap(whole, compile=False)))


@pytest.fixture
def saved_bert(tmp_path):
    build("bert", auto=transformers.AutoModelForMaskedLM, **TEXT).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


@either_way
def test_pooling_that_leaves_out_the_prompt(saved_bert, compile):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(saved_bert)
    model.set_pooling_include_prompt(False)

    def both():
        return [model.encode(texts, prompt="7 8 ", convert_to_tensor=True)[0] for texts in (TEXTS[:1], TEXTS)]

    assert_wrap_makes_them_agree(model, both, compile)


@either_way
def test_splade_does_not_compile_a_graph_for_each_length(saved_bert, compile):
    model = pytest.importorskip("sentence_transformers").SparseEncoder(saved_bert)

    def encoded(*others):
        return model.encode([TEXTS[0], *others], convert_to_sparse_tensor=False)[0]

    counters.clear()
    assert_wrap_makes_them_agree(model, lambda: [encoded(TEXTS[0]), encoded(*TEXTS)], compile)
    with said() as messages:
        want = model.encode(TEXTS[:1] * 2)[0].to_dense()
    assert not messages
    for length in range(5, 25):
        assert_same_bits(encoded("9 " * length), want)
    assert compile <= counters["stats"]["unique_graphs"] <= MOST_SIZES * compile


@either_way
def test_a_logits_processor_has_our_bits(compile):
    model, mixing = llama(), mixed(500, 500)

    def processor(_, scores):
        return (scores.softmax(1) @ mixing).erf() + scores.std(1, keepdim=True)

    assert_wrap_makes_them_agree(model, alone_and_batched(model, logits_processor=[processor]), compile)


class ChunkedHead(torch.autograd.Function):
    """Each token's log-sum-exp, without keeping the logits."""

    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return torch.cat([(rows @ weight.T).logsumexp(1) for rows in hidden.split(16)])

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return (hidden @ weight.T).softmax(1) * gradient[:, None] @ weight, None


def with_a_fused_head(model):
    """As TRL's trainers do: a method of the instance runs the decoder, and a Function reads the head's weight."""

    def forward(self, **inputs):
        hidden = self.model(**inputs, use_cache=False).last_hidden_state[inputs["attention_mask"] != 0]
        return ChunkedHead.apply(hidden, self.lm_head.weight)

    model.forward = types.MethodType(forward, model)
    return model


@either_way
@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_fused_head_and_its_gradients(compile, is_wrapped_first):
    stock, prompts = with_a_fused_head(llama()), [prompt(7), prompt(30), prompt(2)]
    model = llama()
    model.load_state_dict(stock.state_dict())
    if is_wrapped_first:
        with_a_fused_head(wrap(model, compile=compile))
    else:
        wrap(with_a_fused_head(model), compile=compile)

    def run(model, prompts):
        inputs = padded(prompts)
        with torch.enable_grad():
            embedded = model.model.embed_tokens.weight[inputs.pop("input_ids")]
            scores = model(inputs_embeds=embedded, **inputs)[:7]
            return torch.cat([scores[:, None], torch.autograd.grad(scores.sum(), embedded)[0][0, -7:]], 1)

    assert changed(run(stock, prompts[:1]), run(stock, prompts)) > 0
    with said() as messages:
        assert_same_bits(run(model, prompts[:1]), got := run(model, prompts))
    with set_batch_invariant_mode():
        assert_same_bits(got, run(stock, prompts[:1]))
    assert not messages


ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "longrope": {
        "rope_type": "longrope",
        "factor": 2.0,
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 16,
        "long_factor": [2.0] * 16,
    },
}


def with_a_limit_of_32(kind):
    longest = 32 if kind == "dynamic" else 64
    return llama(max_position_embeddings=longest, rope_parameters=ROPES[kind] | {"rope_theta": 1e4})


@either_way
@pytest.mark.parametrize("kind", ROPES)
def test_a_rope_that_follows_the_length_runs_up_to_its_threshold(kind, compile):
    model, tokens = with_a_limit_of_32(kind), prompt(33)[None]
    stock = copy.deepcopy(model)
    with set_batch_invariant_mode():
        short, longest, too_long = (stock(tokens[:, :length]).logits[:, :9] for length in (9, 32, 33))
    assert changed(longest, short) == 0 < changed(too_long, short)
    assert_wrap_makes_them_agree(model, alone_and_batched(model), compile)
    for call in (lambda: model(tokens), lambda: generated(copy.deepcopy(model), {"input_ids": tokens[:, :31]})):
        with pytest.raises(ValueError, match=f"{kind}.*more than 32 tokens, and this one has 33"):
            call()
    assert_same_bits(model(tokens[:, :32]).logits[:, :9], short)


def test_the_threshold_outlasts_a_device_hook():
    hooks = pytest.importorskip("accelerate.hooks")
    model = with_a_limit_of_32("dynamic")
    rotary = hooks.add_hook_to_module(model.model.rotary_emb, hooks.AlignDevicesHook(DEVICE))
    wrap(model, compile=False)
    for _ in range(2):
        with pytest.raises(ValueError, match="more than 32 tokens"):
            model(prompt(33)[None])
        hooks.remove_hook_from_module(rotary)


@either_way
def test_a_models_own_check_of_its_arguments_arrives_as_itself(compile):
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        wrap(llama(), compile=compile)()


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_training_without_compiling(checkpointing):
    def results(model):
        with torch.enable_grad():
            output = model(tokens, labels=tokens, use_cache=False)
            output.loss.backward()
        return output.logits, *(each.grad for each in model.parameters())

    model, tokens = llama().train(), torch.stack([prompt(20), prompt(20)])
    stock, reference = results(copy.deepcopy(model)), copy.deepcopy(model)
    with set_batch_invariant_mode():
        want = results(reference)
    assert changed(stock[1], want[1]) > 0
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
    counters.clear()
    assert_same_bits(results(wrap(model, compile=False)), want)
    assert not counters["frames"] and not counters["stats"]


@pytest.mark.parametrize("prepare", [lambda model: model, slow(wrap)], ids=["plain", "wrapped"])
def test_a_trainer_runs_under_the_mode(tmp_path, request, prepare):
    shared = pytest.importorskip("accelerate.state").AcceleratorState
    request.addfinalizer(lambda: shared._reset_state(reset_partial_state=True))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(3, 500, (8, 12))]
    start, threads = llama(), torch.get_num_threads()

    def trained(model):
        sizes = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=1e-2, **sizes, **quiet)
        with torch.enable_grad():
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    with said("invariant") as messages, set_batch_invariant_mode():
        ours = trained(prepare(copy.deepcopy(start)))
        assert is_batch_invariant_mode_enabled()
        torch.set_num_threads(threads + 1)
        try:
            assert_same_bits(trained(copy.deepcopy(start)), ours)
        finally:
            torch.set_num_threads(threads)
    stock, before = trained(copy.deepcopy(start)), torch.nn.utils.parameters_to_vector(start.parameters())
    assert not messages and changed(ours, stock) > 0
    assert (ours - stock).norm() < 0.01 * (before - stock).norm()


@pytest.mark.parametrize("own", ["maker", "function", "part of a function"])
def test_other_code_that_makes_a_mask_is_audited(monkeypatch, own):
    masking, seen = transformers.masking_utils, []
    causal, stock = masking.causal_mask_function, masking.sdpa_mask

    def watched(function):
        return lambda *args, **kwargs: seen.append(is_batch_invariant_mode_enabled()) or function(*args, **kwargs)

    if own == "maker":
        monkeypatch.setitem(type(masking.ALL_MASK_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", watched(stock))
    else:
        function = watched(causal) if own == "function" else masking.and_masks(causal, watched(causal))
        monkeypatch.setattr(masking, "causal_mask_function", function)
    wrap(llama(), compile=False)(**padded([prompt(3), prompt(5)]))
    assert seen and all(seen)
