import json

import torch
from support import DEVICE

from bi_compile import fingerprint


def test_the_fingerprint_follows_what_the_bits_follow(monkeypatch):
    before = fingerprint()
    assert json.loads(json.dumps(before)) == before == fingerprint(DEVICE)
    assert (before["torch"], before["engine"], before["tf32"]) == (torch.__version__, "triton", False)
    assert fingerprint(attention="flashinfer")["engine"] == "flashinfer"
    monkeypatch.setenv("BI_COMPILE_ATTENTION", "flashinfer")
    precision, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    after, torch.backends.cuda.matmul.fp32_precision = fingerprint(), precision
    assert (after["engine"], after["tf32"]) == ("flashinfer", DEVICE == "cuda")
