"""Sweeps PyTorch's operator database through the rules and the audit: `python tests/operator_database.py [NAME ...]`.

Each float operator must be right on its sample inputs, or be refused by name. `operator_refusals.txt` lists those.
NAME.backward stands for an operator's gradients.
"""

import copy
import random
import sys
import warnings
from pathlib import Path

import torch
from support import DEVICE
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bi_compile.passes.audit.findings import audit
from bi_compile.passes.inductor import driver

SAMPLES = 8  # of each operator, chosen with a fixed seed
OPERATORS = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes(DEVICE)}
OPERATORS |= {f"{name}.backward": op for name, op in OPERATORS.items() if op.supports_autograd}
REFUSALS = set(Path(__file__).with_name("operator_refusals.txt").read_text().split())


def is_listed(name):
    """The gradient of a refused operator is refused too."""
    return name in REFUSALS or name.removesuffix(".backward") in REFUSALS


def trace(op, sample, decompositions, backward):
    """The sample's graph, and its inputs."""
    leaves, shape = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def call(*tensors):
        supply = iter(tensors)
        args, kwargs = tree_unflatten([next(supply) if torch.is_tensor(leaf) else leaf for leaf in leaves], shape)
        return op(*args, **kwargs)

    @torch.enable_grad()
    def gradients(*tensors):
        results = [x for x in tree_leaves(call(*tensors)) if torch.is_tensor(x) and x.requires_grad]
        upstream = [torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype) for x in results]
        return torch.autograd.grad(results, [x for x in tensors if x.requires_grad], upstream, allow_unused=True)

    inputs = [leaf.detach().requires_grad_(leaf.requires_grad) for leaf in leaves if torch.is_tensor(leaf)]
    with enable_python_dispatcher():
        if backward:
            graph = make_fx(gradients, tracing_mode="fake")(*inputs)
        traced = torch.func.functionalize(graph if backward else call)
        graph = make_fx(traced, decompositions, tracing_mode="fake")(*(x.detach() for x in inputs))
    return graph, inputs, gradients if backward else call


def comparable(name, result):
    """Indices of equal values may differ from eager's, and uninitialized memory has no value."""
    leaves = tree_leaves(result)
    if "empty" in name:
        return [leaf.shape for leaf in leaves]
    return leaves[:1] if name in ("sort", "topk", "kthvalue", "median", "nanmedian") else leaves


def verdict(name):
    """ "right", "refused", "random" or "untraceable" (by stock PyTorch too). Raises if a result is wrong."""
    op, verdicts, backward = OPERATORS[name], set(), name.endswith(".backward")
    torch.manual_seed(0)
    samples = list(op.sample_inputs(DEVICE, torch.float32, requires_grad=backward))
    stock = select_decomp_table()
    for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
        try:
            with driver.intercepting():
                graph, inputs, eager = trace(op, sample, driver.decompositions(), backward)
        except Exception:
            try:
                trace(op, sample, stock, backward)
            except Exception:
                continue
            raise
        if findings := audit(graph, ()):
            verdicts.add("random" if all(finding.random for finding in findings) else "refused")
            continue
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got, want = (comparable(name, run(*copy.deepcopy(inputs))) for run in (graph, eager))
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4, equal_nan=True)
        verdicts.add("right")
    return next((each for each in ("refused", "random", "right") if each in verdicts), "untraceable")


def main():
    warnings.simplefilter("ignore")
    found = {}
    for name in sys.argv[1:] or OPERATORS:
        try:
            result = verdict(name)
            result = "REFUSED, and not listed" if result == "refused" and not is_listed(name) else result
        except Exception as error:
            result = "WRONG"
            print(name, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
        found.setdefault(result, []).append(name)
    for result, names in found.items():
        print(f"{result}: {len(names)}", *([] if result == "right" else names))
    return "WRONG" in found or "REFUSED, and not listed" in found


if __name__ == "__main__":
    sys.exit(main())
