"""Stored hashes of the kernels' results. To change one is to change users' bits: raise ARITHMETIC with it."""

import hashlib
import json
import math

import pytest
import torch
from support import DEVICE

from bi_compile import fingerprint
from bi_compile.kernels.attention.op import attention, attention_backward, attention_for_training
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.kernels.scan.op import scan

HASHES = {
    (4, "cpu"): {
        "attention gradients": "a60ebe4ba863",
        "matmul": "caa48c7ace27",
        "attention": "fcf469971fb8",
        "convolution": "28339cdf11c0",
        "sum": "3b5482943eb3",
        "scan": "28adb2ae2f4f",
    },
    (4, "cuda"): {
        "attention gradients": "94f2e91bea41",
        "matmul": "64fe1adf6979",
        "attention": "d8bcc90922f4",
        "convolution": "70738f6bb371",
        "sum": "3b5482943eb3",
        "scan": "28adb2ae2f4f",
    },
}


def values(*shape, dtype, device):
    """From integers alone, so that they are the same everywhere."""
    places = torch.arange(math.prod(shape)).view(shape)
    return ((places * places * 7919 % 1000003 - 500001) / (2 ** (17 + places % 5))).to(device, dtype)


def results(dtype, device):
    def make(*shape):
        return values(*shape, dtype=dtype, device=device)

    mask = torch.ones(40, 700, dtype=torch.bool, device=device).tril(660).triu(9)[None, None]
    heads = make(1, 4, 40, 64) / 8, make(1, 2, 700, 64), make(1, 700, 2, 64).transpose(1, 2)
    window = [1, 9, 9], [1] * 3, [0, 1, 1], [1] * 3, [1] * 3
    forward = *heads, mask, None, False, None, None, 0.0
    upstream = make(1, 4, 40, 64), attention_for_training(*forward)[1].mT, make(1, 4, 40).float()
    return {
        "attention gradients": torch.cat(attention_backward(*forward, *upstream, False), 1),
        "matmul": matmul(make(33, 700), make(50, 700).T, make(50), dtype, False),
        "attention": attention(*heads, mask, None, False, None),
        "convolution": convolution(make(2, 1, 9, 9, 24), make(8, 1, 3, 3, 24), None, *window, False),
        "sum": exact_sum(make(9, 3000).float(), [1], True, "any"),
        "scan": scan(make(3, 500), 1, "cumsum"),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_arithmetic_is_the_one_that_the_fingerprint_names(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the hashes are Hopper's")
    digests = {}
    for dtype in (torch.bfloat16, torch.float32):
        for name, result in results(dtype, device).items():
            digests.setdefault(name, hashlib.sha256()).update(result.contiguous().view(torch.uint8).cpu().numpy())
    found = {name: digest.hexdigest()[:12] for name, digest in digests.items()}
    assert found == HASHES[fingerprint()["arithmetic"], device], json.dumps(found)


def test_the_fingerprint_follows_what_the_bits_follow(monkeypatch):
    before = fingerprint()
    assert json.loads(json.dumps(before)) == before == fingerprint(DEVICE)
    assert (before["torch"], before["engine"], before["tf32"]) == (torch.__version__, "triton", False)
    assert fingerprint(attention="flashinfer")["engine"] == "flashinfer"
    monkeypatch.setenv("BI_COMPILE_ATTENTION", "flashinfer")
    precision, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    after, torch.backends.cuda.matmul.fp32_precision = fingerprint(), precision
    assert (after["engine"], after["tf32"]) == ("flashinfer", DEVICE == "cuda")
