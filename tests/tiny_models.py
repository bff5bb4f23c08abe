"""Hugging Face models of one layer, with random weights, and what they are warned about."""

import contextlib
import re
import warnings

import tokenizers
import torch
import transformers
from support import DEVICE
from torch._dynamo.utils import counters

import bi_compile
from bi_compile import InvarianceWarning
from bi_compile.kernels.runtime.private.dynamo import count_graphs
from bi_compile.wrapping import regions
from bi_compile.wrapping.regions import Region

SIZES = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2}
WINDOWED = GROUPED | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
TEXTS = [" ".join(str(3 + word * 37 % 400) for word in range(length)) for length in (4, 70, 21)]


def wrap(model, compile=True, **arguments):
    """A test is too short for the default to compile anything."""
    return bi_compile.wrap(model, compile=compile, **arguments)


def build(kind, dtype=torch.float32, auto=transformers.AutoModelForCausalLM, **config):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **config), dtype=dtype).to(DEVICE).eval()


def llama(dtype=torch.float32, **changes):
    return build("llama", dtype, **TEXT | {"num_key_value_heads": 2} | changes)


def prompt(length):
    return torch.randint(3, 500, (length,), device=DEVICE)


def padded(prompts, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def run_uncompiled(monkeypatch):
    """For tests of what `wrap` does around a graph, which Dynamo takes seconds to trace."""
    monkeypatch.setattr(Region, "compile_and_run", lambda _, __, function, args, kwargs: function(*args, **kwargs))
    keep_the_cache(monkeypatch)


def keep_the_cache(monkeypatch):
    """On a GPU a block gets a stand-in for it, whose code needs a running trace."""
    monkeypatch.setattr("bi_compile.wrapping.hugging_face.preallocated.suits", lambda *_: False)


@contextlib.contextmanager
def said(pattern=""):
    """The warnings that match, as a user sees them: under Python's default filter, and not pytest's."""

    def show(message, category, *_):
        if category is InvarianceWarning and re.search(pattern, str(message)):
            messages.append(str(message))

    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = show
        yield messages


def tokenizer():
    """Its words are the token numbers."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(500)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", model_max_length=512)


def rotary_graphs():
    """On a GPU, the rotary embedding of a wrapped model's plain call is a graph."""
    found = (each for by_options in regions._regions.values() for each in by_options.values())
    return sum(count_graphs(each.code) for each in found if each.name.endswith("RotaryEmbedding"))


def graphs():
    """All the others."""
    return counters["stats"]["unique_graphs"] - rotary_graphs()
