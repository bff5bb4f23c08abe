"""Compares the executors over PyTorch's operator database: `python tests/executors.py [FLAG] [PART/PARTS] [NAME]`.

An operator's results and gradients must have the same bits in the mode as under the backend, in float32 and bfloat16.
With --eager nothing is compiled: the mode must agree with stock PyTorch's values, and its in-place and `out=` forms
with its own bits. With --portable, the portable mode on a GPU must have the bits of the mode on the CPU, or refuse.
"""

import contextlib
import copy
import random
import sys
import warnings

import torch
from operator_database import OPERATORS, comparable, is_listed
from support import DEVICE, changed, compiled
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from bi_compile import InvarianceWarning, UncoveredOpError, set_batch_invariant_mode
from bi_compile.errors import forget_warnings

NAMES = [name for name in OPERATORS if not name.endswith(".backward") and not name.startswith(("sparse.", "jiterator"))]
# Refused in the mode. A graph cannot be made of these, so that they are not among its refusals.
UNTRACEABLE = {"nn.functional.ctc_loss", "linalg.lstsq", "linalg.lstsq.grad_oriented", "linalg.norm"}
UNTRACEABLE |= {"nn.functional.linear_cross_entropy.chunked_none", "torch.ops.aten._efficient_attention_forward"}
UNTRACEABLE |= {"torch.ops.aten._flash_attention_forward"}
# torch.compile is wrong on their samples with stock Inductor too. It bounds a selection by the size before
# broadcasting, copies an unaligned input without the memory around it, or expects other shapes than eager gives.
MISCOMPILED = {"masked_select", "as_strided.partial_views", "unique", "unique_consecutive"}
MISCOMPILED |= {"index_fill"} if DEVICE == "cuda" else set()  # its gradient calls `unique`
# Their samples or their results have another form on each device, or they refuse in words of their own.
OF_ONE_DEVICE = {"native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"}
OF_ONE_DEVICE |= {"_softmax_backward_data", "as_strided.partial_views", "renorm"}
# Attention and others are called through this, which Dynamo cannot trace. Calls that draw are left out anyway.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def samples_of(op, dtype, count):
    """Their values have mixed magnitudes already, and lie in the operator's domain."""
    if dtype not in op.supported_dtypes(DEVICE):
        return []
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
    found = list(op.sample_inputs(DEVICE, dtype, requires_grad=has_gradient))
    found = sorted(random.Random(0).sample(found, min(3 * count, len(found))), key=lambda each: -size_of(each))
    return [((each.input, *each.args), each.kwargs) for each in found[:count]]


def size_of(sample):
    return sum(x.numel() for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x))


def fresh(tree):
    return tree_map_only(torch.Tensor, lambda x: copy.deepcopy(x.detach()).requires_grad_(x.requires_grad), tree)


@torch.enable_grad()
def with_gradients(run, arguments, backward=True):
    arguments = fresh(arguments)
    results = tree_leaves(run(arguments))
    ends = [x for x in results if torch.is_tensor(x) and x.requires_grad and backward]
    starts = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    draw = torch.Generator().manual_seed(0)
    with set_batch_invariant_mode(False):
        upstream = [torch.randn(x.shape, generator=draw).to(x.device, x.dtype) for x in ends]
    gradients = torch.autograd.grad(ends, starts, upstream, allow_unused=True, materialize_grads=True) if ends else ()
    return results, gradients


def differs(name, got, want):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if torch.is_tensor(a) and "empty" not in name:
            a, b = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (a.detach(), b.detach()))
            if changed(a, b) if a.is_floating_point() else not torch.equal(a, b):
                return True
    return False


def in_the_mode(name, op, sample):
    """The results and gradients, and whether there are gradients. None if it is refused, or random."""
    for backward in (True, False):
        try:
            with set_batch_invariant_mode(), warnings.catch_warnings():
                warnings.simplefilter("error", InvarianceWarning)
                forget_warnings()
                return with_gradients(lambda each: op(*each[0], **each[1]), sample, backward), backward
        except InvarianceWarning:
            return None
        except UncoveredOpError as error:
            is_known = is_listed(name + ".backward" * backward) or name in UNTRACEABLE
            assert is_known or backward, f"{error}"
    return None


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def against_stock(name):
    op, verdict = OPERATORS[name], "refused"
    for sample in samples_of(op, torch.float32, 8):
        if (found := in_the_mode(name, op, sample)) is None:
            continue
        (results, gradients), backward = found
        assert backward or is_listed(f"{name}.backward"), "its gradient is refused"
        want = with_gradients(lambda each: op(*each[0], **each[1]), sample, backward)
        for pair in ((results, want[0]), (gradients, want[1])):
            torch.testing.assert_close(*(comparable(name, x) for x in pair), rtol=2e-4, atol=2e-4, equal_nan=True)
        with torch.no_grad():
            other_forms(name, op, sample, results)
        verdict = "same"
    return verdict


def other_forms(name, op, sample, results):
    def in_place(args, kwargs):
        return op.inplace_variant(*args, **kwargs)

    def into_out(args, kwargs):
        op(*args, **kwargs, out=(out := results[0].new_empty(0)))
        return out

    for form in (in_place, into_out) if len(results) == 1 and torch.is_tensor(results[0]) else ():
        try:
            stock = form(*fresh(sample))
        except Exception:
            continue
        if form is in_place and stock.shape != sample[0][0].shape:  # `addbmm_` resizes its operand
            continue
        with set_batch_invariant_mode():
            got = form(*fresh(sample))
        if (stock.shape, stock.dtype) == (results[0].shape, results[0].dtype):
            assert not differs(name, got, results), form.__name__


def against_the_backend(name, count=3):
    op = OPERATORS[name]
    torch.compiler.reset()
    samples = [*samples_of(op, torch.float32, count), *samples_of(op, torch.bfloat16, count - 1)]
    found = [in_the_mode(name, op, each) for each in samples]
    if not samples or None in found:
        return "refused"
    if name in MISCOMPILED:
        return "only eager"

    def each_sample(samples):
        """Autograd makes a result that is a view of an input outside the graph."""
        return tree_map_only(torch.Tensor, torch.clone, [op.op(*args, **kwargs) for args, kwargs in samples])

    backward = all(has_gradients for _, has_gradients in found)
    with set_batch_invariant_mode():
        want = with_gradients(each_sample, samples, backward)
    try:
        got = with_gradients(compiled(each_sample, dynamic=False), samples, backward)
    except (torch._dynamo.exc.TorchDynamoException, UncoveredOpError):
        return "only eager"
    assert not differs(name, got[0], want[0]), "the results differ"
    assert not differs(name, got[1], want[1]), "the gradients differ"
    return "same"


def against_the_cpu(name):
    def on_cpu(x):
        if torch.is_tensor(x):
            return x.detach().cpu().to_dense().requires_grad_(x.requires_grad)
        return "cpu" if str(x).startswith("cuda") else x

    op, verdict = OPERATORS[name], "refused"
    for dtype in op.supported_dtypes("cpu") & {torch.float32, torch.bfloat16, torch.float16}:
        for sample in samples_of(op, dtype, 0 if name in OF_ONE_DEVICE else 6):
            if (want := in_the_mode(name, op, tree_map(on_cpu, sample))) is not None:
                with contextlib.suppress(UncoveredOpError), set_batch_invariant_mode(portable=True):
                    got = tree_map(on_cpu, with_gradients(lambda each: op(*each[0], **each[1]), sample, want[1]))
                    assert not differs(name, got[0], tree_map(on_cpu, want[0][0])), f"the results differ in {dtype}"
                    assert not differs(name, got[1], want[0][1]), f"the gradients differ in {dtype}"
                    verdict = "same"
    return verdict


def main(arguments):
    warnings.simplefilter("ignore")
    checks = {"--eager": against_stock, "--portable": against_the_cpu}
    check = next((checks[each] for each in arguments if each in checks), against_the_backend)
    part, parts = map(int, next((each for each in arguments if "/" in each), "0/1").split("/"))
    found = {}
    for name in ([each for each in arguments if each in NAMES] or NAMES)[part::parts]:
        try:
            result = check(name)
        except Exception as error:
            result = "DIFFERENT"
            print(name, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
        found.setdefault(result, []).append(name)
    for result, names in found.items():
        print(f"{result}: {len(names)}", *([] if result == "same" else names))
    return "DIFFERENT" in found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
