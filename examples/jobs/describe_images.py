"""Answers about images of different sizes that do not depend on the batch. Needs `pip install pillow torchvision`."""

import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import bi_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device)
processor = AutoProcessor.from_pretrained(name, padding_side="left", size={"longest_edge": 512})


def request(size: tuple[int, int], question: str) -> list[dict]:
    image = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB")
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


def logits(requests: list[list[dict]]) -> torch.Tensor:
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template(requests, processor_kwargs={"padding": True}, **settings).to(device)
    steps = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    return torch.stack(model.generate(**batch, **steps, output_logits=True, return_dict_in_generate=True).logits, 1)


def changed() -> int:
    return sum(not torch.equal(logits([each])[0], row) for each, row in zip(REQUESTS, logits(REQUESTS), strict=True))


REQUESTS = [request((300, 200), "What is this?"), request((90, 260), "Describe the shapes and colours that you see.")]
print(f"stock:   the logits of {changed()} of {len(REQUESTS)} answers change in a batch")
bi_compile.wrap(model)
print(f"wrapped: the logits of {changed()} of {len(REQUESTS)} answers change in a batch")
