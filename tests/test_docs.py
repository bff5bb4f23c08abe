"""The operator table is generated from the rules. Run this file to write it."""

import re
from pathlib import Path

import bi_compile  # noqa: F401
from bi_compile.passes.audit.classify import name_of
from bi_compile.passes.registry import INTERCEPTS, REWRITES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def updated_page():
    families = {}
    for operator, rule in (REWRITES | INTERCEPTS).items():
        family = getattr(rule, "func", rule).__module__.rpartition(".")[2].replace("_", " ").capitalize()
        name = operator.replace("::", ".") if isinstance(operator, str) else name_of(operator)
        families.setdefault(family, set()).add(f"`{name.removeprefix('aten.')}`")
    rows = "".join(f"| {family} | {', '.join(sorted(names))} |\n" for family, names in sorted(families.items()))
    table = f"\n| Family | Operators |\n|---|---|\n{rows}\n"
    return re.sub(r"(?s)(?<=rules -->\n).*(?=<!-- end)", table, PAGE.read_text(encoding="utf-8"))


def test_the_operator_table_is_current():
    assert "`convolution`" in updated_page()
    assert PAGE.read_text(encoding="utf-8") == updated_page()


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
