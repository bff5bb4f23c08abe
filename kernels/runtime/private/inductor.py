"""The private names of Inductor and AOTAutograd."""

from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import count_calls, counters
from torch._functorch import partitioners
from torch._inductor import (
    async_compile,
    config,
    cpu_vec_isa,
    ir,
    loop_body,
    lowering,
    scheduler,
    select_algorithm,
    sizevars,
)
from torch._inductor import compile_fx as graph_compiler
from torch._inductor.codegen import common, cpp, simd, triton, wrapper
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import joint_graph
from torch._inductor.kernel.flex.flex_attention import flex_attention_template
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.runtime import hints
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.utils import convert_shape_to_symint
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing


def printed(printer: Any, expression: Any) -> str:
    return printer._print(expression)


def vector_type(dtype: Any) -> str:
    """In the C++ kernel that is being written."""
    return V.kernel._get_vec_type(dtype)


def static_inputs() -> list[int]:
    """The places of a module's own tensors among the inputs of the graph that is being compiled."""
    return graph_compiler.get_static_input_idxs(0)


def launcher_of(kernel: Any) -> Any:
    """What the `run` of a generated kernel ends in, once it is tuned. It takes addresses for tensors."""
    (launcher,) = kernel.launchers
    return getattr(kernel, "_cached_launcher", None) or launcher
