"""Text-to-image pipelines of diffusers, with random weights. Their words are the token numbers."""

import diffusers
import tokenizers
import transformers
from support import DEVICE
from tiny_models import tokenizer as words

TEXT = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def tokenizer():
    made = words()
    made.model_max_length = 16
    made.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A 2", special_tokens=[("2", 2)])
    return made


def clip():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT, **sizes))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(**TEXT, **sizes))


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=[8, 16], norm_num_groups=4, shift_factor=0.1)


def ready(kind, **components):
    pipe = kind(**components).to(DEVICE)
    for each in components.values():
        getattr(each, "eval", dict)()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[16, 32],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
    )


def stable_diffusion():
    scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)
    parts = {"unet": unet(), "vae": vae(), "text_encoder": clip(), "tokenizer": tokenizer(), "scheduler": scheduler}
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return ready(diffusers.StableDiffusionPipeline, **parts, **absent)


def pixart():
    sizes = {"sample_size": 8, "num_layers": 2, "caption_channels": 32, "cross_attention_dim": 32}
    transformer = diffusers.PixArtTransformer2DModel(**HEADS, **sizes)
    scheduler = diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++")
    parts = {"vae": vae(), "text_encoder": t5(), "tokenizer": tokenizer(), "scheduler": scheduler}
    return ready(diffusers.PixArtSigmaPipeline, transformer=transformer, **parts)


def flux():
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": [4, 4, 8]}
    transformer = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_layers=2, num_single_layers=2)
    texts = {"text_encoder": clip(), "tokenizer": tokenizer(), "text_encoder_2": t5(), "tokenizer_2": tokenizer()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return ready(diffusers.FluxPipeline, transformer=transformer, vae=vae(), scheduler=scheduler, **texts)
