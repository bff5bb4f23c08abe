"""Our elementary functions. `sweep.py` tries all 2^32 inputs."""

import os
import subprocess
import sys

import pytest
from sweep import LIMITS, differing_between_devices, largest_error


@pytest.mark.parametrize("name", LIMITS)
def test_a_function_is_within_its_limit_and_has_eagers_special_values(name):
    assert largest_error(name, 16411) <= LIMITS[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", LIMITS)
def test_a_gpu_has_the_bits_of_a_cpu(name):
    assert differing_between_devices(name) == 0


DIGEST = """
import hashlib, torch, bi_compile
F = torch.nn.functional

def fn(x):
    h = F.layer_norm(F.gelu(x @ x.T / 4096).sin() + (x[:, :67] * 1e5).cos(), (67,))[None, None]
    out = F.scaled_dot_product_attention(h, h, h, is_causal=True).log_softmax(-1)
    return out.tanh() + out.abs() ** 0.37 + out.atan() + out.double().exp().float()

x = (torch.arange(67 * 333).view(67, 333) * 7919 % 1009 - 500) / 64
for run in (bi_compile.set_batch_invariant_mode()(fn), torch.compile(fn, backend="batch_invariant")):
    print(hashlib.sha256(run(x).numpy().tobytes()).hexdigest())
"""


@pytest.mark.slow
def test_cpus_of_any_vector_width_agree_in_both_executors():
    digests = []
    for width in ({}, {"ATEN_CPU_CAPABILITY": "avx2"}, {"ATEN_CPU_CAPABILITY": "default"}):
        digests += subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | width).split()
    assert (len(digests), len(set(digests))) == (6, 1)
