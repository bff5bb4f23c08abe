"""Gives the rules the operands that eager PyTorch rejects: `python tests/bad_operands.py [OPERATOR ...]`.

They are the calls that the case table makes, with each tensor spoiled in turn, and without arguments also the
`error_inputs` of PyTorch's operator database. A rule must raise where eager does, and nowhere else.
"""

import collections
import contextlib
import functools
import re
import sys
import warnings

import torch
from cases import CASES, RARE_CALLS, WITHOUT_BACKWARD
from support import DEVICE, mixed
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from bi_compile.passes.inductor import driver
from bi_compile.passes.registry import INTERCEPTS, REWRITES, present

RULES = {op: rule for op, rule in present(REWRITES | INTERCEPTS).items() if op.namespace in ("aten", "prims")}
CALLS = 3  # of each operator, that differ in their operands' ranks
FAULTS = ("ACCEPTED", "REJECTED, though eager accepts it")
DTYPES = (torch.float64, torch.bfloat16, torch.long, torch.bool)
# Some of ATen's kernels for these check each parameter's dtype and others do not, and sizes choose among them.
LAX = ("convolution", "convolution_backward", "lstm", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
# Stock torch.compile promotes their operands, where eager asks for certain dtypes.
PROMOTING = ("native_layer_norm", "ldexp")
# Autograd or a module gives these their shapes, and ATen crashes on some others. A GPU asserts on a bad index.
TRUSTING = re.compile(r".*backward(_data)?|lstm|gru|rnn_.*")
RESHAPINGS = {
    "longer": lambda x: torch.cat([x, x[:1]]) if x.ndim else x.repeat(2),
    "wider": lambda x: torch.cat([x, x[..., :1]], -1) if x.ndim > 1 else x,
    "one row": lambda x: x[:1] if x.ndim else x,
    "one column": lambda x: x[..., :1] if x.ndim > 1 else x,
    "higher rank": lambda x: x[None],
    "lower rank": lambda x: x[0] if x.ndim and len(x) else x,
    "negative": lambda x: torch.full_like(x, -1) if x.dtype in (torch.int32, torch.long) else x,
    "too large": lambda x: x + 1000 if x.dtype in (torch.int32, torch.long) else x,
}


class Executing(TorchDispatchMode):
    """Runs a table of decompositions at once, as tracing does. The operators that it meets are noted in `calls`."""

    def __init__(self, table):
        super().__init__()
        self.table, self.calls = table, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs := kwargs or {}))
        with self:
            if operator in self.table:
                result = self.table[operator](*args, **kwargs)
            else:
                result = operator.decompose(*args, **kwargs) if _is_foreign(operator) else NotImplemented
        return operator(*args, **kwargs) if result is NotImplemented else result


def _is_foreign(operator):
    return operator.namespace == "aten" and operator not in RULES


@functools.cache
def decompositions():
    return driver.decompositions() | present(INTERCEPTS)


@functools.cache
def valid_calls():
    """By operator. Composite ones are seen whole in inference mode, and those of gradients outside it."""
    torch.manual_seed(0)
    x, w, found = mixed(3, 6, 40).requires_grad_(), mixed(40, 40).requires_grad_(), collections.defaultdict(dict)
    with Executing({}) as seen, warnings.catch_warnings(action="ignore"):
        for name, case in (CASES | RARE_CALLS).items():
            with torch.inference_mode():
                case(x.detach(), w.detach())
            with torch.enable_grad():
                if name in CASES and name not in WITHOUT_BACKWARD:
                    (case(x, w).sum() + x.sum()).backward()
    for operator, *call in seen.calls:
        ranks = str([(leaf.ndim, leaf.dtype) for leaf in tree_flatten(call)[0] if torch.is_tensor(leaf)])
        if operator in RULES and len(found[operator]) < CALLS:
            found[operator].setdefault(ranks, tree_map_only(torch.Tensor, lambda x: x.detach(), call))
    return {operator: list(calls.values()) for operator, calls in found.items()}


def error_of(operator, call, table=None, fake=None):
    """What the call raises, if anything. `fake` makes a fake tensor's device from the real one."""
    with torch.inference_mode(), FakeTensorMode() if fake else contextlib.nullcontext():
        args, kwargs = tree_map_only(torch.Tensor, functools.partial(_copy, fake), call)
        try:
            with Executing(table) if table else contextlib.nullcontext(), warnings.catch_warnings(action="ignore"):
                operator(*args, **kwargs)
        except Exception as error:
            return error
    return None


def _copy(fake, x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=fake(x)) if fake else x


def verdict(operator, call, fake=None):
    """With `fake`, PyTorch's fake tensors stand in for eager, and nothing is run."""
    place = fake or (lambda x: x.device)
    eager, traced = error_of(operator, call, fake=fake), error_of(operator, call, decompositions(), place)
    if eager and traced:
        return "rejected"
    if error_of(operator, call, fake=place):
        return "rejected by Dynamo's fake tensors alone" if eager else "valid, but PyTorch cannot trace it"
    ours = traced or (None if fake else error_of(operator, call, decompositions()))
    if not ours and re.search("not implemented for 'BFloat16'|descriptor for the LSTM", str(eager)):
        return "valid, though ATen has no kernel for the type"
    if ours and not eager and ((operator._opname in LAX and "dtype" in str(ours)) or (fake and _unchecked(operator))):
        return "rejected, where ATen does not always check"
    if eager and not ours and operator._opname in PROMOTING and re.search("type|not implemented", str(eager)):
        return "valid, as under stock torch.compile"
    if bool(ours) == bool(eager):
        return "rejected when run" if ours else "valid"
    if operator not in RULES or _declines(operator, call):
        return "left to PyTorch, which differs from eager"
    return f"{FAULTS[1]}: {str(ours)[:100]}" if ours else f"{FAULTS[0]}: {str(eager)[:100]}"


def _unchecked(operator):
    """Fake tensors let many operators mix devices, and eager only these."""
    return operator._opname not in ("index_put", "mul", "pow", "remainder")


def _declines(operator, call):
    with contextlib.suppress(Exception):
        return RULES[operator](*call[0], **call[1]) is NotImplemented


def spoiled(operator):
    """The name and the verdict of each change."""
    trusting = TRUSTING.fullmatch(operator._opname)
    for number, call in enumerate(valid_calls()[operator]):
        leaves, shape = tree_flatten(call)
        for dtype in () if "backward" in operator._opname else DTYPES:
            every = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in leaves]
            yield f"{operator} (call {number}, all {dtype})", verdict(operator, tree_unflatten(every, shape))
        for place, x in [(place, x) for place, x in enumerate(leaves) if torch.is_tensor(x)]:
            changes = {dtype: x.to(dtype) for dtype in DTYPES} | {"on the CPU": x.cpu().detach()}
            changes |= {how: change(x) for how, change in RESHAPINGS.items() if DEVICE == "cpu" and not trusting}
            for how, bad in changes.items():
                fake = functools.partial(_on_a_gpu_unless, bad) if how == "on the CPU" and x.is_cpu else None
                if bad is not x:
                    changed = tree_unflatten([*leaves[:place], bad, *leaves[place + 1 :]], shape)
                    yield f"{operator} (call {number}, argument {place} {how})", verdict(operator, changed, fake)


def _on_a_gpu_unless(other, x):
    return "cpu" if x is other else "cuda"


def error_inputs():
    """The name and the verdict of each of the database's, where it is one of our operators that fails, on the CPU."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        for number, each in enumerate(op.error_inputs("cpu") if op.error_inputs_func else ()):
            sample = each.sample_input
            with torch.inference_mode(), Executing({}) as seen, contextlib.suppress(Exception):
                op(sample.input, *sample.args, **sample.kwargs)
                continue
            if seen.calls and (last := seen.calls[-1])[0] in RULES and error_of(last[0], last[1:]):
                yield f"{op.full_name} (error input {number})", verdict(last[0], last[1:])


def main():
    sweeps = {"spoiled": [spoiled(op) for op in valid_calls() if op._opname in sys.argv[1:] or not sys.argv[1:]]}
    sweeps["error inputs"] = [] if sys.argv[1:] else [error_inputs()]
    counts = collections.Counter()
    for sweep, parts in sweeps.items():
        for name, result in (each for part in parts for each in part):
            counts[sweep, result.partition(":")[0]] += 1
            if result not in ("rejected", "rejected when run", "valid"):
                print(name, " ".join(result.split()), flush=True)
    for (sweep, result), count in sorted(counts.items()):
        print(f"{sweep}: {count} {result}")
    return any(result in FAULTS for _, result in counts)


if __name__ == "__main__":
    sys.exit(main())
