"""Recurrent layers as scans, and packed sequences as ordinary operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pt2kit._torch import live_graph, subgraphs, tracing

_State = list[torch.Tensor]


def _lstm_cell(x: torch.Tensor, h: torch.Tensor, state: _State) -> _State:
    enter, forget, new, leave = (x + h).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru_cell(x: torch.Tensor, h: torch.Tensor, state: _State) -> _State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [new + (x_keep + h_keep).sigmoid() * (state[0] - new)]


# Each takes the projected input, the projected hidden state, and the state itself.
CELLS: dict[str, Callable[..., _State]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda x, h, _: [(x + h).tanh()],
    "rnn_relu": lambda x, h, _: [(x + h).relu()],
}


def recurrent(
    cell: Callable[..., _State],
    x: torch.Tensor,
    first: torch.Tensor | _State,
    weights: _State,
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool = False,
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """torch.lstm and its kin, with a scan for each layer and direction.

    A sequence keeps its state at a step where `mask` is false, so padding changes nothing.
    """
    first = [first] if isinstance(first, torch.Tensor) else first
    directions = 2 if is_bidirectional else 1
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if is_batch_first else x
    last = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own: list[Any] = list(weights[index * count : (index + 1) * count])
            if not has_biases:
                own[2:2] = [None, None]
            state = [part[index] for part in first]
            rows = [x] if mask is None else [x, mask[..., None]]
            if direction:
                rows = [each.flip(0) for each in rows]
            output, state = _scanned(cell, rows, state, own)
            outputs.append(output.flip(0) if direction else output)
            last.append(state)
        x = torch.cat(outputs, -1)
        if dropout and is_training and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    states = (torch.stack(parts) for parts in zip(*last, strict=True))
    return (x.transpose(0, 1) if is_batch_first else x, *states)


def _scanned(
    cell: Callable[..., _State], rows: _State, state: _State, weights: _State
) -> tuple[torch.Tensor, _State]:
    """`rows` are the input, and perhaps its mask.

    `weights` are those of input and state, their biases, and perhaps a projection.
    """
    linear, size = torch.nn.functional.linear, len(state)
    shared = [weights[1], *weights[4:], *([] if weights[3] is None else [weights[3]])]

    def step(*given: torch.Tensor) -> _State:
        old, row, own = given[:size], given[size : size + len(rows)], given[size + len(rows) :]
        bias = None if weights[3] is None else own[-1]
        new = cell(row[0], linear(old[0], own[0], bias), old)
        if weights[4:]:
            new[0] = linear(new[0], own[1])
        if row[1:]:
            new = [torch.where(row[1], *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0].clone()]

    rows = [linear(rows[0], weights[0], weights[2]), *rows[1:]]
    *last, output = subgraphs.scan(step, list(map(subgraphs.fresh, state)), rows, shared)
    return output, last


def packed(x: torch.Tensor, lengths: torch.Tensor, is_batch_first: bool) -> _State:
    """The rows that aren't padding, step by step, and how many sequences each step has."""
    x = x.transpose(0, 1) if is_batch_first else x
    is_sorted = (lengths == lengths.sort(descending=True).values).all()
    fits = (lengths.min() > 0) & (lengths.max() <= x.shape[0])
    message = "Guard failed: the lengths of packed sequences must be sorted, and fit the input"
    live_graph.require(is_sorted & fits, message)
    steps = torch.arange(_count(lengths.max()))
    mask = steps[:, None] < lengths
    return [x[steps][mask.to(x.device)], mask.sum(1)]


def padded(
    rows: torch.Tensor, batch_sizes: torch.Tensor, is_batch_first: bool, value: float, length: int
) -> _State:
    """The reverse of `packed`, filled with `value` up to `length` steps."""
    more = batch_sizes.new_zeros(length - batch_sizes.shape[0])
    x, mask = _unpacked(rows, torch.cat([batch_sizes, more]), _count(batch_sizes[0]))
    x = x.masked_fill(~mask[(..., *[None] * (rows.dim() - 1))], value)
    return [x.transpose(0, 1) if is_batch_first else x, mask.sum(0).cpu()]


def over_packed(
    cell: Callable[..., _State], rows: torch.Tensor, batch_sizes: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, ...]:
    """`recurrent`, for packed sequences. `rest` begins with the first state."""
    first = rest[0] if isinstance(rest[0], torch.Tensor) else rest[0][0]
    x, mask = _unpacked(rows, batch_sizes, first.shape[1])
    output, *states = partial(recurrent, mask=mask)(cell, x, *rest)
    return (output[mask], *states)


def _unpacked(rows: torch.Tensor, batch_sizes: torch.Tensor, sequences: int) -> _State:
    """The rows by step and sequence, with the first row for padding, and where they are real."""
    sizes = batch_sizes.to(rows.device)[:, None]
    columns = torch.arange(sequences, device=rows.device)
    mask = columns < sizes
    return [rows[(sizes.cumsum(0) - sizes + columns) * mask], mask]


def _count(tensor: torch.Tensor) -> int:
    number: int = torch.sym_int(tensor.item())
    tracing.assume(number >= 1)
    return number
