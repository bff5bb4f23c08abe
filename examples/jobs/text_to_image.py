"""Images that do not depend on the batch. Needs `pip install diffusers`. Takes a pipeline, a size and a step count."""

import sys

import torch
from diffusers import DiffusionPipeline

import bi_compile

PROMPTS = ["a cat", "a red boat on a quiet lake", "a map of the moon"]
name = sys.argv[1] if len(sys.argv) > 1 else "stable-diffusion-v1-5/stable-diffusion-v1-5"
size, steps = map(int, sys.argv[2:] or (512, 20))
pipe = DiffusionPipeline.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
pipe.set_progress_bar_config(disable=True)


def images(rows: list[int]) -> torch.Tensor:
    prompts, generators = [PROMPTS[row] for row in rows], [torch.Generator().manual_seed(row) for row in rows]
    settings = {"height": size, "width": size, "num_inference_steps": steps, "output_type": "pt"}
    return pipe(prompts, generator=generators, **settings).images


def changed() -> int:
    return sum(not torch.equal(images([row])[0], image) for row, image in enumerate(images([0, 1, 2])))


print(f"stock:   {changed()} of {len(PROMPTS)} images change in a batch")
bi_compile.wrap(pipe)
print(f"wrapped: {changed()} of {len(PROMPTS)} images change in a batch")
