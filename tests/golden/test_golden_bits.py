"""Stored hashes of results, for each version of the arithmetic. To change one is to change users' bits.

`pytest tests/golden -m "" --record` adds the hashes that this machine lacks. It never replaces one: a change of bits
needs a new `ARITHMETIC`, which has a folder of its own.
"""

import functools
import hashlib
import json
import platform
import re
from pathlib import Path

import filelock
import pytest
import torch
from golden import programs
from golden.portable_programs import PROGRAMS
from golden.programs import COMPILED, KERNELS, MODELS
from support import DEVICE, dtypes, slow
from torch.utils._pytree import tree_leaves

from bi_compile import fingerprint, set_batch_invariant_mode


def digest(results):
    """The sign and payload of a NaN are not promised."""
    found = hashlib.sha256()
    for x in tree_leaves(results):
        x = x.detach().cpu()
        found.update(f"{x.dtype}{[*x.shape]}".encode())
        found.update(torch.where(x == x, x, 7).flatten().view(torch.uint8).numpy())
        found.update((x == x).flatten().numpy())
    return found.hexdigest()[:12]


def machine(device, *libraries):
    """What the hashes follow. Our kernels have the same bits on every CPU, and `torch.special` does not.

    The models call none of those functions, so one file holds them to the same bits for every width of vectors.
    """
    facts = fingerprint(device)
    words = ["cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())]
    processor = platform.machine() if "transformers" in libraries else facts["device"]
    words += [processor, facts["libc"]] if libraries and device == "cpu" else []
    words += [f"{name} {facts[name].partition('+')[0]}" for name in libraries if facts[name]]
    return re.sub(r"[^\w.]+", "-", " ".join(words))


def compare(program, dtype, device, name, where, record, is_whole=True):
    path = Path(__file__).parent / str(fingerprint()["arithmetic"]) / f"{where}.json"
    assert record or path.parent.exists(), "This version of the arithmetic has no hashes. Run with --record."
    if not (record or path.exists()):
        pytest.skip(f"no hashes for {where}")
    name = f"{name}, {str(dtype).removeprefix('torch.')}"
    found = {part: digest(results) for part, results in program(dtype, device).items()}
    if record:
        path.parent.mkdir(exist_ok=True)
        with filelock.SoftFileLock(path.with_suffix(".lock")):
            stored = json.loads(path.read_text()) if path.exists() else {}
            stored[name] = found | stored.get(name, {})
            path.write_text(json.dumps(stored, indent=0, sort_keys=True) + "\n")
    stored = json.loads(path.read_text()).get(name, {})
    assert found == (stored if is_whole else {part: stored.get(part) for part in found})


@dtypes()
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels(name, device, dtype, pytestconfig):
    compare(KERNELS[name], dtype, device, name, machine(device), pytestconfig.getoption("record"))


@dtypes(torch.float32, *map(slow, (torch.bfloat16, torch.float16, torch.float64)))
@pytest.mark.parametrize("name", [name if name in ("pointwise", "llama") else slow(name) for name in COMPILED])
def test_compiled_programs(name, dtype, pytestconfig):
    where = machine(DEVICE, "torch", "triton", *["transformers"] * (name in MODELS))
    compare(COMPILED[name], dtype, DEVICE, name, where, pytestconfig.getoption("record"))


@pytest.mark.gpu
@dtypes(torch.float32, torch.bfloat16, torch.float16)
@pytest.mark.parametrize("name", ["product kernels", "attention kernels"])
def test_portable_kernels_have_the_hashes_of_the_cpu(name, dtype, monkeypatch):
    monkeypatch.setattr(programs, "attention_backward", torch.ops.bi_compile.portable_attention_backward)
    compare(set_batch_invariant_mode(portable=True)(KERNELS[name]), dtype, "cuda", name, "cpu", record=False)


@dtypes(torch.float32, torch.bfloat16, slow(torch.float16))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_portable_models(name, device, dtype, pytestconfig):
    compare(PROGRAMS[name], dtype, device, name, "portable", pytestconfig.getoption("record"))


@pytest.mark.slow
@dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("name", PROGRAMS)
def test_portable_models_when_compiled(name, dtype):
    program = functools.partial(PROGRAMS[name], compile=True)
    compare(program, dtype, DEVICE, name, "portable", record=False, is_whole=False)
