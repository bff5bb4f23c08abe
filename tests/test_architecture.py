"""The rules of the source tree: which way imports point, and who may use PyTorch's private names."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOOR = "bi_compile.kernels.runtime.private"
TREES = {
    ".".join(("bi_compile", *path.with_suffix("").parts[top == "bi_compile" :])).removesuffix(".__init__"): ast.parse(
        (ROOT / path).read_text(encoding="utf-8")
    )
    for top in ("bi_compile", "passes", "kernels")
    for path in (each.relative_to(ROOT) for each in (ROOT / top).rglob("*.py"))
}
# Those of Python's named tuples and frames, of Gluon, of the Hugging Face libraries, and of those that quantize.
NOT_PYTORCHS = {
    "_attn_implementation",
    "_extract_generation_mode_kwargs",
    "_pad_token_tensor",
    "_prepare_generation_config",
    "_reinterpret",
    "_replace",
    "_active_collector",
    "_make",
    "_fields",
    "_asdict",
    "_getframe",
    "_slotnames",
    "_from_config",
    "_get_logits_processor",
    "_apply_gate",
    "_choose_quant_func_and_quantize_tensor",
    "_convert_weight_packed_for_cpu_inverse",
}


def imported(tree):
    """Full names, from inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def reached(module):
    """The modules of ours that it imports, directly or not."""
    found, pending = set(), [module]
    while pending:
        names = {name if name in TREES else name.rpartition(".")[0] for name in imported(TREES[pending.pop()])}
        pending += (new := (names & TREES.keys()) - found)
        found |= new
    return found


@pytest.mark.parametrize("part, allowed, forbidden", [
    ("kernels", ["kernels"], [f"{DOOR}.inductor"]),
    ("kernels.runtime", ["kernels.runtime"], []),
    ("passes", ["kernels", "passes"], []),
    ("passes.rules", ["kernels", "passes.rules", "passes.registry", "passes.nodes"], [f"{DOOR}.inductor"]),
    ("passes.audit", ["kernels", "passes"], ["bi_compile.passes.rules"]),
    ("passes.numerics", ["kernels", "passes"], ["bi_compile.passes.optimize"]),
])  # fmt: skip
def test_imports_point_one_way(part, allowed, forbidden):
    found = {name for module in TREES if within(module, f"bi_compile.{part}") for name in reached(module)}
    assert found
    assert {name for name in found if not within(name, *(f"bi_compile.{each}" for each in allowed))} == set()
    assert {name for name in found if within(name, *forbidden)} == set()


def private_uses(tree, ours):
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    for name in imported(tree):
        if within(name, "unittest") or (within(name, "torch") and any(map(is_private, name.split(".")))):
            yield name
    for node in ast.walk(tree):
        is_foreign = isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours | NOT_PYTORCHS
        if is_foreign and not re.match(r"(aten|torch\.ops)\.", ast.unparse(node)):  # aten._softmax is an operator
            yield ast.unparse(node)


def test_only_one_folder_uses_private_names_of_pytorch():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    members = [member for each in classes for member in each.body]
    ours = {getattr(each, "name", None) or getattr(getattr(each, "target", None), "id", None) for each in members}
    uses = {module: [*private_uses(tree, ours)] for module, tree in TREES.items()}
    assert {module: names for module, names in uses.items() if names and not within(module, DOOR)} == {}
    assert {"torch._ops.OpOverload", "operator._schema"} <= {*uses[f"{DOOR}.core"]}
    assert not any("unittest" in name for names in uses.values() for name in names)
