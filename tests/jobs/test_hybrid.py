import re

import pytest
from recurrent_models import lasting
from tiny_models import tokenizer


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_a_request_is_equal_alone_and_in_a_left_padded_batch(kind, output_of, tmp_path):
    lasting(kind).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    stock, ours = map(int, re.findall(r"(\d) of 3", output_of("hybrid.py", tmp_path)))
    assert ours == 0 < stock
