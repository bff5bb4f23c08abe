"""`wrap` takes the pipelines of diffusers and of transformers."""

import copy
import inspect
import json
import pickle

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, changed, mixed, python, slow
from tiny_models import TEXT, TEXTS, build, graphs, said, tokenizer, wrap

from bi_compile import is_batch_invariant_mode_enabled, unwrap

diffusers = pytest.importorskip("diffusers")
from tiny_pipelines import flux, pixart, ready, stable_diffusion, unet  # noqa: E402

PROMPTS = ["5 9 33", "7 8 100 200 41 17 3", "44"]
OPTIONAL = {"use_resolution_binning": False, "clean_caption": False, "guidance_rescale": 0.7, "max_sequence_length": 16}


def generators(*seeds):
    return [torch.Generator(DEVICE).manual_seed(seed) for seed in seeds]


def images(pipe, rows=(0, 1, 2), **settings):
    usual = {name: value for name, value in OPTIONAL.items() if name in inspect.signature(pipe.__call__).parameters}
    usual |= {"generator": generators(*rows), "height": 16, "width": 16, "num_inference_steps": 3, "output_type": "pt"}
    return pipe(prompt=[PROMPTS[row] for row in rows], **usual | settings).images


def alone_and_batched(pipe):
    return torch.cat([images(pipe, [row]) for row in range(3)]), images(pipe)


def assert_invariant(pipe):
    with said() as messages:
        alone, batched = alone_and_batched(pipe)
    assert_same_bits(alone, batched)
    assert messages == [] and batched.isfinite().all()


def is_covered(pipe):
    """In the code between the models."""
    seen = []
    images(pipe, [0], callback_on_step_end=lambda *_: seen.append(is_batch_invariant_mode_enabled()) or {})
    return seen == [True] * 3


@pytest.fixture
def pipe():
    return wrap(stable_diffusion(), compile=False)


@pytest.mark.parametrize("make", [stable_diffusion, pixart, flux])
def test_an_image_is_the_same_alone_and_in_a_batch(make):
    stock = alone_and_batched(pipe := make())
    assert changed(*stock) > 0
    assert_invariant(wrap(pipe, compile=False))
    torch.testing.assert_close(images(pipe), stock[1], atol=0.02, rtol=0)
    assert_same_bits(images(unwrap(pipe)), stock[1])


@pytest.mark.parametrize("make", [slow(stable_diffusion), slow(pixart), slow(flux)])
def test_compiled_components_give_the_same_image(make):
    want, before = images(pipe := wrap(make(), compile=False)), graphs()
    assert_same_bits(images(wrap(pipe, compile=True)), want)
    assert graphs() > before


@pytest.mark.parametrize("kind, settings", [("UniPCMultistep", {}), ("DDPM", {"thresholding": True}), ("LCM", {})])
def test_another_scheduler_is_covered(pipe, kind, settings):
    pipe.scheduler = getattr(diffusers, f"{kind}Scheduler").from_config(pipe.scheduler.config, **settings)
    assert_invariant(pipe)


def test_draws_that_follow_the_batch_are_said():
    for generator, count in ((None, 1), (*generators(1), 1), (generators(1) * 3, 1), (generators(1, 1, 2), 0)):
        with said("one generator for each image") as messages:
            images(wrap(stable_diffusion(), compile=False), generator=generator)
        assert len(messages) == count


def test_a_draw_that_images_share_is_said():
    pipe = diffusers.FluxImg2ImgPipeline.from_pipe(wrap(flux(), compile=False))
    for rows, count in ((3, 0), (1, 1)):
        with said() as messages:
            images(pipe, image=torch.rand(rows, 3, 16, 16))
        assert ["share a draw" in each for each in messages] == [True] * count


@pytest.mark.parametrize("again", [
    copy.copy,
    copy.deepcopy,
    diffusers.StableDiffusionPipeline.from_pipe,
    lambda pipe: type(pipe)(**pipe.components, requires_safety_checker=False),
], ids=["copy", "deepcopy", "from_pipe", "components"])  # fmt: skip
def test_a_pipeline_that_is_made_from_a_wrapped_one_is_wrapped(pipe, again):
    twin = again(pipe)
    assert is_covered(twin)
    assert_same_bits(images(twin), images(pipe))
    assert not is_covered(again(unwrap(pipe)))


@pytest.mark.slow
def test_a_pickle_is_wrapped_in_another_process(pipe, tmp_path):
    (tmp_path / "pipe").write_bytes(pickle.dumps(pipe))
    program = """import pickle, sys, bi_compile
print("diffusers" in sys.modules or "transformers" in sys.modules)
say = lambda *_: print(bi_compile.is_batch_invariant_mode_enabled()) or {}
pickle.load(open("pipe", "rb"))("5", num_inference_steps=1, callback_on_step_end=say)"""
    assert python(program, tmp_path) == ["False", "True"]


def test_a_saved_pipeline_is_stock(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "StableDiffusionPipeline"
    assert not is_covered(diffusers.DiffusionPipeline.from_pretrained(tmp_path).to(DEVICE))


def test_a_new_component_and_an_adapter_are_wrapped_at_the_next_call(pipe):
    peft = pytest.importorskip("peft")
    pipe.unet = torch.compile(model := unet().to(DEVICE).eval())
    assert_invariant(pipe)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False))
    assert_invariant(pipe.to(torch.bfloat16))
    seen, layer = [], model.mid_block.attentions[0].transformer_blocks[0].attn1.to_q
    layer.register_forward_hook(lambda *_: seen.append(is_batch_invariant_mode_enabled()))
    layer(mixed(2, 32, dtype=torch.bfloat16))
    assert seen == [True]


def test_the_safety_checker_needs_no_warning(pipe):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 12, "patch_size": 4})
    pipe.safety_checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config).to(DEVICE).eval()
    pipe.safety_checker.concept_embeds.normal_()
    pipe.feature_extractor = transformers.CLIPImageProcessor(size={"shortest_edge": 12}, crop_size=12)
    assert_invariant(pipe)


def test_offloading_keeps_the_bits(pipe):
    want = images(pipe)
    pipe.enable_model_cpu_offload(device=DEVICE)
    assert_same_bits([images(pipe), images(pipe)], [want, want])


def test_an_autoencoder_decodes_in_the_mode(pipe):
    seen, decode = [], pipe.vae._decode
    pipe.vae._decode = lambda z: seen.append(is_batch_invariant_mode_enabled()) or decode(z)
    pipe.vae.decode(mixed(1, 4, 8, 8))
    assert seen == [True]


def test_a_foreign_attention_backend_is_refused_and_a_cache_over_the_batch_is_said():
    pipe = wrap(flux(), compile=False)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    with said("mean over the batch") as messages:
        images(pipe)
    assert len(messages) == 1
    pipe.transformer.transformer_blocks[1].attn.processor._attention_backend = "sage"  # which is not installed
    for call in (lambda: images(pipe), lambda: wrap(pipe.transformer)):
        with pytest.raises(ValueError, match="attention backend 'sage'"):
            call()


def test_prompts_that_are_padded_to_the_longest_are_said():
    model = build("qwen2", **TEXT, num_key_value_heads=2)
    absent = dict.fromkeys(("scheduler", "vae", "transformer"))
    pipe = wrap(ready(diffusers.QwenImagePipeline, text_encoder=model, tokenizer=tokenizer(), **absent), compile=False)
    pipe.prompt_template_encode_start_idx = 0
    given = {"prompt": None, "prompt_embeds": mixed(2, 4, 8)}
    masks = [torch.arange(4) < torch.tensor([[2], [longest]]) for longest in (3, 4)]
    calls = [{"prompt": PROMPTS[:1]}, {"prompt": PROMPTS}, *(given | {"prompt_embeds_mask": each} for each in masks)]
    for call, count in zip(calls, (0, 1, 0, 1), strict=True):
        with said("pad its prompts") as messages:
            copy.copy(pipe).encode_prompt(**call)
        assert len(messages) == count


def test_a_pipeline_of_transformers_is_covered_also_when_it_streams():
    model = build("bert", auto=transformers.AutoModel, **TEXT)
    pipe = transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer(), device=DEVICE)

    def both():
        results = (pipe((text for text in texts), batch_size=3, return_tensors=True) for texts in (TEXTS[:1], TEXTS))
        return [next(iter(each))[0, :4] for each in results]

    stock = both()
    assert changed(*stock) > 0
    wrap(pipe, compile=False)
    assert_same_bits(*both())
    unwrap(pipe)
    assert_same_bits(both(), stock)
