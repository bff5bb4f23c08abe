"""Recurrent layers, step by step. PyTorch would pick a fused kernel by the device, the sizes and the grad mode."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from bi_compile.kernels.runtime.checks import alike, require
from bi_compile.passes.registry import intercepts

aten = torch.ops.aten
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]  # from the input's gates, the state's, and the state


def _lstm(given: Tensor, recurrent: Tensor, state: list[Tensor]) -> list[Tensor]:
    enter, forget, candidate, leave = (given + recurrent).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recurrent: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, keep, _ = (given + recurrent).sigmoid().chunk(3, -1)
    candidate = (given.chunk(3, -1)[2] + reset * recurrent.chunk(3, -1)[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _unrolled(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Each layer and direction has two weights, then two biases if any, then an LSTM's projection if any."""
    initial, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + bidirectional
    require(all(each.ndim == 3 for each in (x, *initial)), "an input and states of 3 dimensions")
    require(all(each.shape[0] == layers * directions for each in initial), "a state for each layer and direction")
    require(all(each.is_floating_point() == x.is_floating_point() for each in initial), "floats for all or for none")
    if x.is_cuda and not torch.is_autocast_enabled():  # the CPU's kernel promotes
        alike(x, *initial)
    x, count, finals = x.transpose(0, 1) if batch_first else x, len(weights) // (layers * directions), []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train) if layer else x, []
        for backward, place in enumerate(range(layer * directions, (layer + 1) * directions)):
            own, state, steps = weights[place * count : (place + 1) * count], [each[place] for each in initial], []
            input_bias, state_bias = own[2:4] if has_biases else (None, None)
            for given in linear(x, own[0], input_bias).unbind()[:: -1 if backward else 1]:
                state = cell(given, linear(state[0], own[1], state_bias), state)
                if count % 2:
                    state[0] = linear(state[0], own[-1])
                steps.append(state[0])
            outputs.append(torch.stack(steps[:: -1 if backward else 1]))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


intercepts(aten.lstm.input)(functools.partial(_unrolled, _lstm))
intercepts(aten.gru.input)(functools.partial(_unrolled, _gru))
intercepts(aten.rnn_tanh.input)(functools.partial(_unrolled, lambda given, recurrent, _: [(given + recurrent).tanh()]))
intercepts(aten.rnn_relu.input)(functools.partial(_unrolled, lambda given, recurrent, _: [(given + recurrent).relu()]))
