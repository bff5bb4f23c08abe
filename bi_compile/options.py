"""Checks the `mode` and `options` of torch.compile, which reach a backend unchecked."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

from bi_compile.passes.inductor import settings
from bi_compile.passes.rules.engines import ENGINES

_TUNED = {"max_autotune": True, "coordinate_descent_tuning": True}
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"triton.cudagraphs": True},
    "max-autotune": {**_TUNED, "triton.cudagraphs": True},
    "max-autotune-no-cudagraphs": _TUNED,
}
CHOICES: dict[str, tuple[Any, ...]] = {"uncovered": ("error", "warn"), "attention": ENGINES, "portable": (False, True)}
_ENGINE_VARIABLE = "BI_COMPILE_ATTENTION"


@dataclasses.dataclass(frozen=True)
class Options:
    inductor: dict[str, Any]
    uncovered: str = "error"
    attention: str = ENGINES[0]
    portable: bool = False

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        if (mode or "default") not in MODES:
            raise ValueError(f"batch_invariant has no mode {mode!r}. Its modes are {_listed(MODES)}.")
        ours, inductor = {}, dict(MODES[mode or "default"])
        for name, value in (options or {}).items():
            if name not in CHOICES:
                inductor[_inductor_setting(str(name).replace("-", "_"), value)] = value
            elif value in CHOICES[name] and type(value) is type(CHOICES[name][0]):
                ours[name] = value
            else:
                raise ValueError(f"The option {name!r} cannot be {value!r}. Its values are {_listed(CHOICES[name])}.")
        if ours.setdefault("attention", os.environ.get(_ENGINE_VARIABLE) or ENGINES[0]) not in ENGINES:
            raise ValueError(f"{_ENGINE_VARIABLE} cannot be {ours['attention']!r}. Its values are {_listed(ENGINES)}.")
        if ours.get("portable") and ours["attention"] != ENGINES[0]:
            raise ValueError(
                "The FlashInfer engine has no portable form, since it runs only on a GPU. Leave out the option "
                f"'attention', and unset {_ENGINE_VARIABLE}."
            )
        return cls(inductor, **ours)

    def spelled_out(self) -> dict[str, Any]:
        """As `options` alone, without a mode."""
        return self.inductor | {name: getattr(self, name) for name in CHOICES}


def _inductor_setting(name: str, value: Any) -> str:
    if not settings.exists(name):
        known = [*CHOICES, *filter(settings.exists, settings.FREE)]
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))
        raise ValueError(f"batch_invariant has no option {name!r}.{hint}")
    if name in settings.PINNED and not settings.is_free(name):
        if value != settings.PINNED[name]:
            raise ValueError(f"The option {name!r} must stay {settings.PINNED[name]!r}: the guarantee rests on it.")
    elif not settings.is_free(name):
        raise ValueError(f"The Inductor option {name!r} is not known to keep results batch-invariant. Leave it out.")
    elif not settings.accepts(name, value):
        raise ValueError(f"The option {name!r} cannot be {value!r}, which has the wrong type.")
    return name


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))
