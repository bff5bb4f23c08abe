"""The CPU's attention over more keys than one segment holds."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close_to, assert_same_bits, dtypes, mixed

from bi_compile.kernels.attention.op import attention

KEYS = 900


def attend(q, k, v, mask=None):
    return attention(q, k, v, mask, None, False, None).transpose(1, 2)


def test_a_dominant_key_does_not_swallow_the_others():
    q, k, v = torch.zeros(1, 2, 2, 16), torch.randn(1, 2, 32768, 16) * 0.3, torch.randn(1, 2, 32768, 16) + 3
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 4, 17, 0.1
    assert_close_to(attend(q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double()), 8)


@dtypes(torch.float32, torch.bfloat16, torch.float64)
@pytest.mark.parametrize("hidden", [1.0, torch.nan], ids=["finite", "NaN"])
def test_segments_are_counted_from_each_querys_first_key(dtype, hidden):
    q, k, v = (mixed(1, 1, length, 24, dtype=dtype, device="cpu") for length in (40, KEYS, KEYS))
    starts = [3, 4, 5, 100, 386, 387, 388, 515, 516, 771, 899, *torch.randint(3, 600, (28,)).tolist(), KEYS]
    ends = [KEYS - row % 3 * 40 if start < 600 else KEYS for row, start in enumerate(starts)]
    keys = torch.arange(KEYS)
    mask = torch.stack([(keys >= start) & (keys < end) for start, end in zip(starts, ends, strict=True)])
    mask[:, 700], v[:, :, 700] = False, hidden
    together = attend(q, k, v, mask[None, None])
    v[:, :, 700] = 0
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        alone = attend(q[:, :, [row]], k[:, :, start:end], v[:, :, start:end], mask[None, None, [row], start:end])
        assert_same_bits(together[:, :, [row]], alone, f"keys {start} to {end}")
