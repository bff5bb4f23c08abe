"""One or two matrix products of one input, with the activation that follows them."""

from torch import Tensor

from bi_compile.kernels.matmul.op import check_products, multiply_siblings
from bi_compile.kernels.pointwise.activation import Activation
from bi_compile.kernels.runtime.checks import require
from bi_compile.kernels.runtime.library import define, on_gpu

LEAST_OUTPUTS = 10 * 2**20  # of the products, for one kernel to gain. A program's last activation overlaps nothing


def _check(a: Tensor, matrices: list[Tensor], biases: list[Tensor], activation: str) -> None:
    check_products(a, matrices, biases)
    require(len(matrices) <= 2 and matrices[0].shape == matrices[-1].shape, "one matrix, or two of one shape")
    require(a.dtype.itemsize == 2, "a dtype of 16 bits")
    require(Activation.from_text(activation).program.arity == len(matrices), "an operand for each matrix")


def _empty(a: Tensor, matrices: list[Tensor], *_: object) -> Tensor:
    return a.new_empty(a.shape[0], matrices[0].shape[1])


@define("(Tensor a, Tensor[] matrices, Tensor[] biases, str activation) -> Tensor", _empty, _check)
def activated_matmul(
    a: Tensor, matrices: list[Tensor], biases: list[Tensor], activation: str, *, portable: bool = False
) -> Tensor:
    """The bits of `sibling_matmul`, and then of an `Activation` of its results, such as `silu(gate) * up`."""
    function, each_bias = Activation.from_text(activation), [*biases, None, None][: len(matrices)]
    if on_gpu(a) and not portable and len(a) * matrices[0].shape[1] * len(matrices) >= LEAST_OUTPUTS:
        from bi_compile.kernels.matmul import activated_gpu

        if activated_gpu.suits(a, matrices, each_bias, function):
            activated_gpu.launcher((out := _empty(a, matrices), a, *matrices, *each_bias), function)
            return out
    products = multiply_siblings(a, matrices, biases, False, False, portable)
    return products[0] if a.is_meta else function(*products)  # a program's kernel is not built ahead
