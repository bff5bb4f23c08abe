"""Recurrent layers, step by step. PyTorch would pick a fused kernel by the device, the sizes and the grad mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from bi_compile.kernels.runtime.checks import alike, require
from bi_compile.passes.registry import intercepts

aten = torch.ops.aten
States = Tensor | Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]  # from the input's gates, the state's, and the state


def _lstm(given: Tensor, recurrent: Tensor, state: list[Tensor]) -> list[Tensor]:
    enter, forget, candidate, leave = (given + recurrent).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recurrent: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, keep, _ = (given + recurrent).sigmoid().chunk(3, -1)
    candidate = (given.chunk(3, -1)[2] + reset * recurrent.chunk(3, -1)[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _padded(cell: Cell, x: Tensor, initial: States, *settings: Any) -> tuple[Tensor, ...]:
    *settings_of_layers, batch_first = settings
    require(x.ndim == 3, "an input of 3 dimensions")
    x = x.transpose(0, 1) if batch_first else x
    x, *finals = _unrolled(cell, Tensor.unbind, torch.stack, x, initial, *settings_of_layers)
    return x.transpose(0, 1) if batch_first else x, *finals


def _packed(cell: Cell, x: Tensor, batch_sizes: Tensor, initial: States, *settings: Any) -> tuple[Tensor, ...]:
    """Each step has as many rows as there are sequences that long. The longest come first."""
    require(x.ndim == 2 and batch_sizes.ndim == 1, "an input of 2 dimensions, and batch sizes of 1")
    sizes = batch_sizes.tolist()
    return _unrolled(cell, lambda x: x.split(sizes), torch.cat, x, initial, *settings)


def _unrolled(
    cell: Cell,
    into_steps: Callable[[Tensor], Sequence[Tensor]],
    joined: Callable[[list[Tensor]], Tensor],
    x: Tensor,
    initial: States,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Each layer and direction has two weights, then two biases if any, then an LSTM's projection if any."""
    initial, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + bidirectional
    require(all(each.ndim == 3 for each in initial), "states of 3 dimensions")
    require(all(each.shape[0] == layers * directions for each in initial), "a state for each layer and direction")
    require(all(each.is_floating_point() == x.is_floating_point() for each in initial), "floats for all or for none")
    if x.is_cuda and not torch.is_autocast_enabled():  # the CPU's kernel promotes
        alike(x, *initial)
    count, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train) if layer else x, []
        for backward, place in enumerate(range(layer * directions, (layer + 1) * directions)):
            own, state, steps = weights[place * count : (place + 1) * count], [each[place] for each in initial], []
            input_bias, state_bias = own[2:4] if has_biases else (None, None)
            for given in into_steps(linear(x, own[0], input_bias))[:: -1 if backward else 1]:
                rows, before = given.shape[0], state
                if some_rest := x.ndim == 2 and rows < state[0].shape[0]:  # they have ended, or not yet begun
                    state = [each[:rows] for each in state]
                state = cell(given, linear(state[0], own[1], state_bias), state)
                if count % 2:
                    state[0] = linear(state[0], own[-1])
                steps.append(state[0])
                if some_rest:
                    state = [torch.cat([new, old[rows:]]) for new, old in zip(state, before, strict=True)]
            outputs.append(joined(steps[:: -1 if backward else 1]))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


for _layer, _cell in (
    (aten.lstm, _lstm),
    (aten.gru, _gru),
    (aten.rnn_tanh, lambda given, recurrent, _: [(given + recurrent).tanh()]),
    (aten.rnn_relu, lambda given, recurrent, _: [(given + recurrent).relu()]),
):
    intercepts(_layer.input)(functools.partial(_padded, _cell))
    intercepts(_layer.data)(functools.partial(_packed, _cell))
