"""Every build of the C++ kernels has the stored hashes. Each is run in a process of its own, by `main` below.

For aarch64, the kernels are cross-compiled and run under QEMU, while PyTorch stays on this machine. Debian's packages
for that are g++-aarch64-linux-gnu and qemu-user. Those for Clang are clang and libomp-dev.
"""

import ctypes
import functools
import json
import mmap
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from golden.portable_programs import PROGRAMS
from golden.programs import KERNELS, values
from golden.test_golden_bits import digest

from bi_compile import fingerprint, set_batch_invariant_mode
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.matmul.segments import SEGMENT
from bi_compile.kernels.pointwise.functions import FUNCTIONS
from bi_compile.kernels.reduce.cpu_op import squared_distances
from bi_compile.kernels.reduce.rows_op import add_rows
from bi_compile.kernels.runtime import build, cpp
from bi_compile.kernels.selection.op import top_k

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 machine")]

HERE = Path(__file__).parent
CROSS_COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
CROSS_CLANG = "clang++ --target=aarch64-linux-gnu -fopenmp=libgomp"  # which ignores the pragmas, and has one thread
WIDTHS = ["DEFAULT", "AVX2", "AVX512"]
NARROW = "float32", "bfloat16", "float16"
ITEM_SIZES = {code: dtype.itemsize for dtype, code in cpp.DTYPES.items()}


def unstored(dtype, device):
    """The kernels and functions that no stored hash reaches. The functions get every exponent, with NaN and inf."""
    make = functools.partial(values, dtype=torch.float32, device=device)
    ends = torch.tensor([0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([ends, (torch.arange(2**14) * 262147).int().view(torch.float32), make(2000)]).to(dtype)
    depth = SEGMENT[dtype.itemsize] + 500
    late, long = make(1, 3, depth).triu(70).to(dtype) / 64, make(1, depth, 5).to(dtype)
    found = {
        "long product": matmul(late, long, None, dtype, False),
        "long anchored product": anchored_matmul(late, long, None, dtype, False),
        "top": top_k(make(3, 999).to(dtype), 20),
        "rows": add_rows(make(7, 45).to(dtype), torch.arange(30) % 6, make(30, 45)),
        "distances": squared_distances(make(2, 9, 33), make(2, 21, 33)),
    }
    with set_batch_invariant_mode(portable=True):
        for name in (*FUNCTIONS, "sqrt", "round", "floor", "ceil", "trunc", "maximum", "minimum"):
            operands = (x, x.flip(0)) if name in ("pow", "maximum", "minimum") else (x,)
            found[name] = getattr(torch.ops.aten, name)(*operands)
    return found


COMPILED = {f"compiled {name}": functools.partial(program, compile=True) for name, program in PROGRAMS.items()}
EVERY_PROGRAM = KERNELS | PROGRAMS | COMPILED | {"unstored": unstored}
EAGER = [f"{name}, {dtype}" for name in (*KERNELS, *PROGRAMS, "unstored") for dtype in NARROW]
EAGER += [f"{name}, float64" for name in KERNELS]


def hashes(case):
    name, dtype = case.split(", ")
    with torch.no_grad():
        return {part: digest(x) for part, x in EVERY_PROGRAM[name](getattr(torch, dtype), "cpu").items()}


@functools.cache
def wanted(case):
    if case.startswith("unstored"):
        return hashes(case)
    folder = HERE / str(fingerprint()["arithmetic"])
    stored = json.loads((folder / "cpu.json").read_text()) | json.loads((folder / "portable.json").read_text())
    parts = stored[case.removeprefix("compiled ")]
    return {part: x for part, x in parts.items() if not (case.startswith("compiled") and part == "gradients")}


class Emulator:
    """runner.cpp under QEMU. A call's memory is copied into a shared file, and back afterwards."""

    ROOM = 2**30

    def __init__(self, folder):
        subprocess.run([CROSS_COMPILER, HERE / "runner.cpp", "-o", folder / "runner", "-ldl"], check=True)
        with open(folder / "memory", "w+b") as file:
            file.truncate(self.ROOM)
            self.memory = mmap.mmap(file.fileno(), self.ROOM)
            command = [QEMU, "-L", "/usr/aarch64-linux-gnu", folder / "runner", str(file.fileno()), str(self.ROOM)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
            self.process = subprocess.Popen(command, text=True, **pipes)
        self.base, self.called = self.answer(), set()

    def answer(self):
        line = self.process.stdout.readline()
        assert line, f"the runner ended with status {self.process.wait()}"
        return int(line)

    def library(self, path):
        """In place of `ctypes.CDLL`."""
        run = functools.partial(self.call, path)
        run.restype = None
        return types.SimpleNamespace(path=path, run=run)

    def put(self, content, alignment=0):
        """Its address in the runner, which is `alignment` past a multiple of 64."""
        self.memory.seek((alignment - self.memory.tell()) % 64, os.SEEK_CUR)
        address = self.base + self.memory.tell()
        self.memory.write(content)
        return address

    def call(self, path, *arguments):
        """The arguments are those that cpp.py or pointwise/cpu.py gives to `run`."""
        arguments = [bytearray(x) if isinstance(x, bytes) else getattr(x, "value", x) for x in arguments]
        table, pitch, lengths = address_table(arguments)
        addresses = memoryview(table).cast("Q")[::pitch]
        self.memory.seek(0)
        spans = merged((start, start + length) for start, length in zip(addresses, lengths, strict=True) if start)
        copies = [(start, end, self.put(ctypes.string_at(start, end - start), start)) for start, end in spans]
        for place, address in enumerate(addresses):
            addresses[place] = next((to + address - start for start, end, to in copies if start <= address <= end), 0)

        integers = [self.put(x) if isinstance(x, bytearray) else int(x) for x in arguments if not isinstance(x, float)]
        doubles = [x for x in arguments if isinstance(x, float)]
        print(*integers, *[0] * (6 - len(integers)), *(doubles or (0, 0)), path, file=self.process.stdin, flush=True)
        assert self.answer(), "the kernel ran out of memory"
        for start, end, to in copies:
            ctypes.memmove(start, self.memory[to - self.base : to - self.base + end - start], end - start)
        self.called.add(path)


def address_table(arguments):
    """The argument that holds the tensors' addresses, the words from one to the next, and each tensor's bytes."""

    def length(dtype, sizes, strides):
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return 0 if 0 in sizes else (last + 1) * ITEM_SIZES[dtype]

    if not isinstance(arguments[1], bytearray):  # Tensor in storage.h
        return arguments[0], 10, [length(x[1], x[2:6], x[6:]) for x in struct.iter_unpack("10q", arguments[0])]
    words = memoryview(arguments[0]).cast("q").tolist()  # Plan in pointwise/cpu.cpp
    count, rank = words[3:5]
    starts = range(len(words) - count * (rank + 1), len(words), rank + 1)
    sizes = words[starts[0] - rank : starts[0]]
    return arguments[1], 1, [length(words[at], sizes, words[at + 1 :][:rank]) for at in starts]


def merged(spans):
    """Tensors that overlap here must overlap in the runner."""
    found = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1][1] = max(found[-1][1], end)
        else:
            found.append([start, end])
    return found


def main(cases, flags, is_emulated):
    """Prints the hashes, PyTorch's capability, and the sources that were run under QEMU."""
    build.FLAGS += flags
    sources = {}
    with tempfile.TemporaryDirectory() as folder:
        if is_emulated:
            emulator = Emulator(Path(folder))
            build.VECTOR_FLAGS, build.ctypes = {}, types.SimpleNamespace(CDLL=emulator.library)

            def load(name, stock=build.load, **settings):
                library = stock(name, **settings)
                sources[library.path] = name
                return library

            build.load = load
        found = {case: hashes(case) for case in cases}
    emulated = [sources[path] for path in emulator.called] if is_emulated else []
    print(json.dumps({"hashes": found, "capability": torch.backends.cpu.get_cpu_capability(), "emulated": emulated}))


def run_elsewhere(cases, flags=(), is_emulated=False, **environment):
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    command = [sys.executable, __file__, json.dumps([cases, flags, is_emulated])]
    report = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    report["differing"] = [
        f"{case}: {part}"
        for case in cases
        for part in wanted(case) | report["hashes"][case]
        if report["hashes"][case].get(part) != wanted(case).get(part)
    ]
    return report


def require(compiler, *programs):
    if missing := [name for name in sorted({compiler.split()[0], *programs}) if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler.split(), "-fopenmp", "-shared", "-x", "c++", os.devnull]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            pytest.skip(f"needs OpenMP for {compiler}")


def check_width(width, cases, **environment):
    if width not in WIDTHS[: WIDTHS.index(torch.backends.cpu.get_cpu_capability()) + 1]:
        pytest.skip(f"this processor has no {width}")
    report = run_elsewhere(cases, ATEN_CPU_CAPABILITY=width.lower(), **environment)
    assert (report["capability"], report["differing"]) == (width, [])


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("width", WIDTHS)
def test_x86_has_the_stored_hashes(width, compiler):
    require(compiler)
    check_width(width, EAGER, CXX=compiler)


@pytest.mark.parametrize(("width", "compiler"), [*((width, "g++") for width in WIDTHS), ("AVX512", "clang++")])
def test_x86_has_the_stored_hashes_when_compiled(width, compiler):
    require(compiler)
    check_width(width, ["compiled llama, float32", "compiled llama, bfloat16"], CXX=compiler)


@pytest.mark.parametrize("compiler", [CROSS_COMPILER, CROSS_CLANG], ids=["g++", "clang++"])
def test_aarch64_has_the_stored_hashes(compiler):
    require(compiler, CROSS_COMPILER, QEMU)
    report = run_elsewhere(EAGER, is_emulated=True, CXX=compiler)
    assert report["differing"] == []
    assert {build.SOURCES / f"{name}.cpp" for name in report["emulated"]} == {*build.SOURCES.glob("*/*.cpp")}


def test_aarch64_has_other_hashes_if_the_compiler_may_reorder():
    require(CROSS_COMPILER, QEMU)
    report = run_elsewhere(["llama, float32"], ["-funsafe-math-optimizations"], is_emulated=True, CXX=CROSS_COMPILER)
    assert report["differing"]


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
