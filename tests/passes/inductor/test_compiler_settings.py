"""What the process has set for stock Inductor or for Triton does not reach our bits."""

import types

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, changed, compiled, mixed
from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from bi_compile import fingerprint, set_batch_invariant_mode
from bi_compile.passes.inductor import math_library, settings
from bi_compile.passes.inductor.codegen import one_formula_everywhere

triton = pytest.importorskip("triton")
from triton.backends.nvidia.compiler import CUDAOptions  # noqa: E402

from bi_compile.kernels.runtime.launch import Launch  # noqa: E402
from bi_compile.kernels.runtime.math_library import BUNDLED  # noqa: E402

OTHER_NUMERICS = {
    "eager_numerics.disable_ftz": True,
    "eager_numerics.use_pytorch_libdevice": True,
    "numerics": "strict",
    "strict_pointwise": True,
    "cpp.simdlen": 1,
}


def other_numerics():
    return config.patch({name: value for name, value in OTHER_NUMERICS.items() if settings.exists(name)})


@pytest.fixture
def switched(tmp_path):
    """As a stock compilation leaves Triton where there is a CUDA toolkit."""
    (library := tmp_path / "libdevice.10.bc").write_bytes(b"another library")
    with triton.knobs.nvidia.scope():
        triton.knobs.nvidia.libdevice_path = str(library)
        yield library


def library_of(options):
    return dict(CUDAOptions(extern_libs=options.get("extern_libs")).extern_libs)["libdevice"]


def test_our_kernels_keep_tritons_own_math_library(switched):
    kernel = types.SimpleNamespace(warmup=lambda **options: library_of(options))
    assert BUNDLED.is_file()
    assert (Launch(kernel, (1,), (), {}).compile(), library_of({})) == (str(BUNDLED), str(switched))


def test_inductors_kernels_keep_it_too_or_else_the_fingerprint_tells(switched, monkeypatch):
    with other_numerics(), config.patch(settings.PINNED), one_formula_everywhere():
        meta = TritonKernel.triton_meta_common() | {"num_warps": 4, "num_stages": 1, "debug": False}
    tuner = types.SimpleNamespace(device_props=types.SimpleNamespace(type="cuda"))
    options = CachingAutotuner._create_compile_options(tuner, triton.Config({}), meta)
    assert not options.get("enable_reflect_ftz", True) and not options["enable_fp_fusion"]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    told = "libdevice" in fingerprint("cuda")["triton"]
    assert (library_of(options), told) == (
        (str(switched), True) if torch.__version__ < "2.14" else (str(BUNDLED), False)
    )


def test_every_switch_of_inductors_numerics_is_pinned():
    assert {name for name in config._config if "numerics" in name.partition(".")[0]} <= settings.PINNED.keys()
    assert math_library.foreign_math_library() is None


def test_every_way_of_reducing_that_inductor_takes_unasked_is_pinned_or_keeps_integers_whole():
    whole = {"split_reductions", "triton.persistent_reductions", "triton.tiling_prevents_reduction_fusion"}
    ways = {name for name, each in config._config.items() if "reduction" in name and each.default is True}
    ways -= {name for name in ways if name.startswith("triton.mix_order_reduction_")}
    pinned = settings.pinned_settings(None, None)
    assert {name for name in ways - whole if pinned.get(name) is not False} == set()
    assert "triton.mix_order_reduction" in ways


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_a_large_matrix_that_is_summed_both_ways_has_the_eager_bits(monkeypatch, pinned):
    """Inductor fuses the two sums of a norm's gradient only at such sizes."""

    def norm(x, weight):
        return F.rms_norm(x, [128], weight)

    @torch.enable_grad()
    def gradients(fn):
        return torch.autograd.grad(fn(*operands), operands, upstream)

    operands, upstream = [mixed(*shape).requires_grad_() for shape in [(65536, 128), (128,)]], mixed(65536, 128)
    if not pinned:
        monkeypatch.delitem(settings.PINNED, "triton.mix_order_reduction")
    with set_batch_invariant_mode():
        want = gradients(norm)
    assert any(map(changed, gradients(compiled(norm)), want)) != pinned


@pytest.mark.slow
def test_other_numerics_in_the_process_move_no_bit():
    def functions(x):
        return x.log(), x.exp(), x.erf(), (x * 1e-39).sqrt(), (x * 1e-39).rsqrt()

    x = mixed(1000).abs()
    want = compiled(functions)(x)
    torch.compiler.reset()
    with other_numerics():
        assert_same_bits(compiled(functions)(x), want)


@pytest.mark.gpu
def test_kernels_that_inductor_combines_fuse_no_multiply_into_an_add():
    def fn(x, y):
        return x * x + x, y * y + y, *torch._foreach_add(torch._foreach_mul([x, y], [x, y]), [x, y])

    x, y = mixed(1000), mixed(30, 77)
    assert changed(torch.compile(fn, options={"combo_kernels": True})(x, y)[0], fn(x, y)[0]) > 0
    with pytest.warns(UserWarning, match="_foreach"):
        got = compiled(fn, options={"combo_kernels": True, "uncovered": "warn"})(x, y)
    assert_same_bits(got, fn(x, y))
