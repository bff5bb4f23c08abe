"""The code in the README and the docs runs, their links lead somewhere, and what they say of the package holds."""

import logging
import re
import tomllib
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, mixed
from tiny_models import llama, padded, prompt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import bi_compile
from bi_compile import declarations
from bi_compile.options import CHOICES, MODES

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCKS = {
    f"{path.stem} {number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", text))
}


@pytest.fixture
def mesh():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


def test_the_first_example_prints_what_it_says(capsys):
    with torch.enable_grad():
        exec(BLOCKS["README 0"], {})
    assert capsys.readouterr().out.split() == re.findall(r"# (\w+)", BLOCKS["README 0"]) == ["False", "True"]


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in ("README 0", "design 0")])
def test_a_snippet_runs(name, request, monkeypatch, only_dynamo):
    monkeypatch.setattr(declarations, "declared", set())
    monkeypatch.setattr(logging.root, "handlers", [])
    request.addfinalizer(lambda: logging.getLogger("bi_compile").setLevel(logging.NOTSET))
    model, batch = llama(), padded([prompt(5), prompt(3), prompt(4)])
    model.generation_config.max_new_tokens = 1
    given = {"torch": torch, "Tensor": torch.Tensor, "bi_compile": bi_compile, "warnings": warnings}
    given |= {"model": model, "batch": batch, "name": "", "logits": mixed(3, 50), "seeds": [1, 2, 3], "lengths": 4}
    given |= {"t": 0.7, "k": 5, "p": 0.9, "m": 0.1, "x": batch["input_ids"], "mask": batch["attention_mask"]}
    given |= {"fn": lambda x, attention_mask=None: x + 1, "fully_shard": fully_shard}
    given |= {"AutoModelForCausalLM": types.SimpleNamespace(from_pretrained=lambda _: model)}
    if name.startswith("training"):
        given |= {"mesh": request.getfixturevalue("mesh"), "parallelize_module": parallelize_module}
        given |= {"DistributedDataParallel": torch.nn.parallel.DistributedDataParallel}
    exec(BLOCKS[name], given)


def test_the_rule_that_is_shown_is_a_real_one():
    assert BLOCKS["design 0"] in (ROOT / "passes/rules/products.py").read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(path, ""))
            anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
            assert not heading or heading in anchors, f"{page.name}: {target}#{heading}"


def test_every_path_that_is_mentioned_exists():
    folders = "bi_compile|passes|kernels|tests|examples|benchmarks|docs"
    paths = {path.rstrip(".") for text in PAGES.values() for path in re.findall(rf"\b(?:{folders})/[\w./]*", text)}
    assert {"passes/pipeline.py", "passes/audit/", "examples/grpo.py"} <= paths
    assert {path for path in paths if not (ROOT / path).exists()} == set()


def test_the_interface_page_names_all_that_is_public():
    from typer.main import get_command

    from bi_compile.command.app import app

    parameters = get_command(app).commands["check"].params
    flags = [flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")]
    names = *bi_compile.__all__, *bi_compile.testing.__all__, *MODES, *CHOICES, *flags
    assert [name for name in names if not re.search(f'[`".]{name}\\b', PAGES[ROOT / "docs/interface.md"])] == []


def test_a_wheel_would_hold_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [ROOT / top for top in ("bi_compile", "passes", "kernels")]
    found = {*tops, *(path.parent for top in tops for path in top.rglob("*.py"))}
    names = {".".join(folder.resolve().relative_to(ROOT).parts).removeprefix("bi_compile.") for folder in found}
    assert names == {name.removeprefix("bi_compile.") for name in listed}
