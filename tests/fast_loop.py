"""What the tests of the fast loop share."""

import transformers
from support import assert_same_bits
from tiny_models import WINDOWED, padded, prompt

KEPT = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True, "pad_token_id": 0}
SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 0.9}
OFTEN = list(range(3, 60))  # stop tokens
SINKS = WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
CAPPED = WINDOWED | {"attn_implementation": "eager", "attn_logit_softcapping": 0.05}


def batch(*lengths):
    return padded([prompt(length) for length in lengths])


def assert_same_outputs(got, want):
    assert type(got) is type(want) and list(got) == list(want)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_same_bits([got.logits or (), got.scores or ()], [want.logits or (), want.scores or ()])


def assert_as_plain(model, steps, inputs, **settings):
    settings = inputs | KEPT | {"max_new_tokens": 8} | settings
    steps.clear()
    got = model.generate(**settings)
    assert steps
    assert_same_outputs(got, model.generate(**settings, disable_compile=True))
    bare = settings | {"return_dict_in_generate": False, "output_logits": False, "output_scores": False}
    assert model.generate(**bare).tolist() == got.sequences.tolist()
    return got


class Columns(transformers.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


class Noting(transformers.StoppingCriteria):
    def __init__(self, stops):
        self.stops, self.calls = stops, []

    def __call__(self, input_ids, scores, **_):
        self.calls.append((input_ids.tolist(), input_ids.device, scores))
        return self.stops(input_ids)
