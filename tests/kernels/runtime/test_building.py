"""Triton's builds, for a GPU that is not there."""

from pathlib import Path

import pytest
from support import python

PROGRAM = """
import threading, torch, triton
from ahead_of_time import AbsentGpu
from bi_compile.kernels.runtime.chip import HOPPER
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.waits import seconds_waited
from bi_compile.kernels.scan.gpu import plan_scan

stubs, builders, x = [], [], torch.empty(1, 8, 8)
triton.runtime.driver.set_active(gpu := AbsentGpu(90))
gpu.launcher_cls = lambda source, _: stubs.append(source.hash())
triton.knobs.compilation.listener = lambda **_: builders.append(threading.current_thread() is threading.main_thread())

def build(*kinds):
    before = seconds_waited()
    launches = first_to_fit([[plan_scan(x, x, kind, HOPPER)[0] for kind in kinds]], HOPPER)
    has_stubs = all(stubs.count(each.compiled.src.hash()) == 1 for each in launches)
    print(f"{builders},{seconds_waited() > before},{has_stubs},{threading.active_count()}".replace(" ", ""))
    builders.clear()

build("cumsum")
build("cumprod", "cumsum", "logcumsumexp", "cumprod")
build("cumsum", "cumprod")
try:
    (launch,) = plan_scan(x, x, "cumsum", HOPPER)
    first_to_fit([[launch._replace(arguments=(number, *launch.arguments[1:])) for number in (2, 2.0)]], HOPPER)
except triton.CompilationError:
    print("raised")
"""


def test_a_plans_kernels_are_built_once_on_threads_that_end_with_the_wait(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    alone, together, again, faulty = python(PROGRAM, Path(__file__).parent)
    assert (alone, together) == ("[True],True,True,1", "[False,False],True,True,1")
    assert (again, faulty) == ("[],False,True,1", "raised")


VARIANTS = """
import torch, triton
from ahead_of_time import HOPPER, AbsentGpu, attention, matmul
from bi_compile.kernels.runtime import building, launch

triton.runtime.driver.set_active(AbsentGpu(90))
launch.collected.set([])
variants = set()
building._on_miss = lambda build: variants.add(build.key)

def count(plans):
    variants.clear()
    for plan in plans:
        for each in plan:
            each.compile()
    print(len(variants))

def angles(batch, length):
    out, frequencies, positions = torch.empty(batch, 64, length), torch.empty(64, 1), torch.empty(batch, 1, length)
    return matmul._one.plan(HOPPER, out, frequencies.expand(batch, -1, -1), positions, None, False)

def decode(batch, length):
    out, k, mask = (torch.empty(batch, *shape).bfloat16() for shape in [(1, 8, 64), (4, length, 64), (1, 1, length)])
    summary = torch.empty(batch, 1, 1, 4, dtype=torch.int32)
    return attention._forward.plan(HOPPER, out, None, out.transpose(1, 2), k, k, mask, summary, None, False, 1.0, 0)

count(angles(batch, length) for batch in (1, 16) for length in (1, 9, 64, 700))
count(decode(batch, length) for batch in (40, 64) for length in (2, 15, 16, 256, 257, 512))
"""


def test_a_new_length_builds_no_kernel_for_rotary_angles_or_for_decode(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert python(VARIANTS, Path(__file__).parent) == ["1", "1"]


PIPELINES = """
import torch, triton
from ahead_of_time import HOPPER, AbsentGpu, attention, paged
from bi_compile.kernels.attention.schedule import Schedule

triton.runtime.driver.set_active(AbsentGpu(90))
out, k = torch.empty(2, 1, 8, 64).bfloat16(), torch.empty(2, 4, 512, 64).bfloat16()
call = attention.Call(out.transpose(1, 2), k, k, None, torch.empty(2, 1, 1, 4).int(), None, False, 1.0, 0)
for launch in (*attention.plan(out, None, call, Schedule(16, 4, 2, False), HOPPER), paged(HOPPER, 64, 4096)[1][-1]):
    print(launch.kernel.__name__, "cp.async" in launch.compile().asm["ptx"])
"""


def test_attention_fetches_its_keys_ahead_with_the_installed_triton(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert python(PIPELINES, Path(__file__).parent) == ["attend", "True", "attend_pages", "True"]
