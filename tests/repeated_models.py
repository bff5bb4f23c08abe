"""Models of repeated blocks, and ways to call them, for the tests of what `wrap` compiles."""

import copy

import torch
from support import DEVICE
from tiny_models import padded, prompt
from torch import nn

from bi_compile import wrap


def eager_twin(model):
    return wrap(copy.deepcopy(model), compile=False)


def generate(model, *lengths, **arguments):
    torch.manual_seed(0)
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    return model.generate(**padded([*map(prompt, lengths)]), **settings | arguments).logits


class Block(nn.Module):
    def __init__(self, then=lambda self, x: x, width=8):
        super().__init__()
        self.layer, self.then = nn.Linear(width, width, device=DEVICE), then

    def forward(self, x):
        return self.then(self, self.layer(x).tanh())


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def stack(depth=3, *arguments):
    return Stack(Block(*arguments) for _ in range(depth))


def gradients(model, run, **arguments):
    with torch.enable_grad():
        model.zero_grad()
        result = run()
        result.backward(result.detach(), **arguments)
    return result, [each.grad for each in model.parameters()]
