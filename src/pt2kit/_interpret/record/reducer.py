"""Turns a batch into the named tensors that a store keeps of it."""

import datetime
import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

import torch
from msgspec import Struct, structs

from pt2kit._data.datasets.rows import Batching, Rows, SettingError, call_user, column_named
from pt2kit._errors import Error, InputError, did_you_mean, listing
from pt2kit._interpret.record import pooling
from pt2kit._interpret.record.axes import (
    ALONE_REMARK,
    MIXED_REMARK,
    BatchAxis,
    Found,
    TokenAxis,
    Tokens,
)
from pt2kit._interpret.record.batch_capture import BatchCapturer, Traced
from pt2kit._interpret.record.folder import Entry
from pt2kit._interpret.record.settings import Settings
from pt2kit._ir.select.addresses import Address
from pt2kit._ir.select.selection import Target
from pt2kit._notices import notify
from pt2kit._runtime.masks import Mask, masks_among
from pt2kit._runtime.tensors import short_name, spec_of, torch_constant

_UNSAVABLE = (torch.complex32, torch.complex128)


class Layout(Struct, frozen=True):
    """One address's batch axis, and its other axes as they count once that one is first.

    `masks` names the mask of each token axis. Those in `doubtful` may belong to other tokens.
    """

    batch: int | None
    pooled: tuple[int, ...] = ()
    masks: dict[int, str] = {}
    doubtful: tuple[str, ...] = ()
    remark: str = ""


class Reduced(Struct):
    """`values` have one item for each row, or one for the batch. `counted` are for statistics."""

    values: dict[str, Any]
    counted: dict[str, torch.Tensor]
    entries: dict[str, Entry]


class Reducer:
    """Learns the layout of every address from a first batch, which must be one that runs."""

    def __init__(
        self, batching: Batching, settings: Settings, targets: tuple[Target, ...], rows: Rows
    ) -> None:
        """Learn from one trial batch how all later ones are to be reduced.

        That is each activation's batch and token axes, the mask, and whether gradients mix the
        rows, in which case each row needs a backward pass of its own.
        """
        self._batching = batching
        self._settings = settings
        self._tracer = tracer = BatchCapturer(batching, settings)
        self._pool = None if callable(settings.pool) else settings.pool
        self._dtype = torch_constant(settings.dtype) if settings.dtype else None
        rows = batching.filled(rows, 2)
        traced = tracer.trace(rows)
        if settings.grad_of and not traced.gradients:
            raise SettingError(
                "no gradient flowed from the loss to the selection",
                "If the model uses no_grad, add --through-no-grad (through_no_grad=True).",
            )
        self._names = (set(traced.activations), set(traced.gradients))
        target_of = _targets_by_address(targets, traced.activations)
        batch_axis = BatchAxis(batching)
        batches = {
            address: batch_axis.of(target_of[address], tensor, len(rows.samples))
            for address, tensor in traced.activations.items()
        }
        self._axes = {address: next(iter(own.axes), None) for address, own in batches.items()}
        # The program may mix the rows, and so may the user's loss, which only a run can show.
        may_mix = batch_axis.may_mix_outputs and batching.fixed != 1
        self._mixes = bool(settings.grad_of) and (may_mix or tracer.mixes_rows(rows, self._axes))
        columns = batching.columns(rows)
        self._is_text = {name: isinstance(_column(columns, name), list) for name in settings.keep}
        self._masks = self._find_masks(columns)
        self.mask = next(iter(self._masks), None)
        self._depends_on_data = batch_axis.reaches
        tokens = Tokens(batching, rows, self._masks)
        self._layouts = {
            address: self._layout(address, target_of[address], tensor, batches[address], tokens)
            for address, tensor in traced.activations.items()
        }
        self._mixed = [address for address, own in batches.items() if own.remark == MIXED_REMARK]
        if self._mixed:
            notify(
                f"in {listing(self._mixed, 3)}, a row depends on the others of its batch; check "
                "that the inputs' first axis is the batch"
            )
        if alone := [address for address, own in batches.items() if own.remark == ALONE_REMARK]:
            notify(
                f"each row runs alone, but in the model a row of {listing(alone, 3)} depends on "
                "the others of its batch"
            )
        self._ambiguous = traced.ambiguous
        weights = [address for address in traced.gradients if address.startswith("weight:")]
        self._per_sample = weights if settings.per_sample else []
        if settings.per_sample and not weights:
            raise SettingError(
                "--per-sample found no weight with a gradient",
                "Select some, as in 'weight:head.*'.",
            )

    def _find_masks(self, columns: dict[str, object]) -> dict[str, Mask]:
        """The mask that the user named, and then those of the data."""
        settings, program = self._settings, self._batching.program
        if settings.mask == "" or not (self._pool or (settings.stats and not settings.pool)):
            return {}
        ranks = {port.name: len(port.spec.shape) for port in program.inputs}
        masks = {
            name: mask
            for name, mask in masks_among(program, columns).items()
            # An image's mask has no one axis of tokens.
            if ranks.get(name, 2) == 2 or all(ranks[own] <= 3 for own in mask.covers)
        }
        if name := settings.mask:
            masks = {name: masks.get(name, Mask(name, "keeps"))} | masks
        for name, mask in masks.items():
            pooling.real_tokens(mask, _column(columns, name))
        return masks

    def _layout(
        self, address: str, target: Target, tensor: torch.Tensor, rows: Found, tokens: Tokens
    ) -> Layout:
        """Which axes of one activation are the batch, are pooled, and are masked.

        Axes that the user gave come before those that the graph shows. The pooled and masked axes
        are numbered as they will be once the batch axis has been moved to the front.
        """
        batch = self._axes[address]
        pool = pooling.parse_pool(self._pool) if self._pool else None
        if batch is None:
            if pool and self._depends_on_data(target) and tokens.reshaped(target, tensor):
                raise _unpoolable(address, tensor, "its rows have no axis of their own")
            return Layout(None, remark="no batch axis, so not pooled" if pool else "no batch axis")
        given = pooling.checked_axes(self._settings.token_axes, address, tensor, batch)
        along: dict[int, TokenAxis] = {}
        remarks = [rows.remark]
        if not given and (self._masks or (pool and not pool.axes)):
            along = tokens.of(address, target, tensor, batch)
        masks = {axis: own.mask for axis, own in along.items() if own.mask}
        if self.mask:
            masks |= dict.fromkeys(given, self.mask)
        doubtful = {own.mask for own in along.values() if own.mask and own.is_doubtful}
        axes: set[int] = set()
        if pool:
            if not (pool.axes or given or tokens.sequences):
                raise SettingError(
                    f"the inputs show no token axis, so {pool.how!r} has nothing to pool over",
                    f"Give the axes, as in '{pool.how}:1' or '{pool.how}:2,3'.",
                )
            axes = pooling.checked_axes(pool.axes, address, tensor, batch) or given or set(along)
            reshaped = tokens.reshaped(target, tensor)
            if not axes and (reshaped or tokens.has_places(target, tensor)):
                raise _unpoolable(address, tensor, "no axis of it is the tokens of an input")
            for axis in axes & reshaped.keys() - along.keys() - given:
                if reshaped[axis].mask:
                    raise SettingError(
                        f"the mask {reshaped[axis].mask!r} doesn't fit axis {axis} of {address!r}",
                        "Pool it with a function, or count padding too with --mask '' (mask='').",
                    )
            if not axes:
                remarks.append("no token axis, so not pooled")
            elif self._masks and not (along or given):
                remarks.append("no token axis, so not masked")
        return Layout(
            batch=batch,
            pooled=tuple(sorted(axis + (axis < batch) for axis in axes)),
            masks={axis + (axis < batch): name for axis, name in masks.items()},
            doubtful=tuple(doubtful),
            remark="; ".join(filter(None, remarks)),
        )

    def require_no_filling(self, real: Rows) -> None:
        """Where rows affect each other, the copies that fill a short batch would change them."""
        if self._mixed and len(real.samples) < self._batching.least:
            raise InputError(
                f"its batch has {len(real.samples)} of the {self._batching.least} rows that the "
                f"program takes, and filling it would change {listing(self._mixed, 3)}",
                "Give whole batches, skip those addresses, or export with a dynamic batch size.",
            )

    def reduce(self, real: Rows) -> Reduced:
        """Run one batch, filled up if it is short, and give what to store for its real rows."""
        count, rows = len(real.samples), self._batching.filled(real)
        if self._mixes:
            traced = self._tracer.trace_row_by_row(rows, count, self._axes)
        else:
            traced = self._tracer.trace(rows, slice(count))
        self._check_names(traced, real)
        columns = self._batching.columns(real)
        masks = {
            name: pooling.real_tokens(mask, _column(columns, name))
            for name, mask in self._masks.items()
        }
        function = self._settings.pool if callable(self._settings.pool) else None
        batch = self._batching.as_given(real, self._tracer.device) if function else None
        result = Reduced({}, {}, {})
        for address, layout in self._layouts.items():
            if address in self._per_sample:
                continue
            pair = {"act": traced.activations[address], "grad": traced.gradients.get(address)}
            own = {
                kind: _rows_first(address, tensor, layout.batch, len(rows.samples))[:count]
                for kind, tensor in pair.items()
                if tensor is not None
            }
            if function and layout.batch is not None:
                found = call_user("pool", function, own["act"], own.get("grad"), batch)
                own = {"act": _pool_result(found, count)}
            for kind, tensor in own.items():
                self._add(result, kind, address, tensor, masks)
        for address, tensor in self._weight_gradients(real).items():
            self._add(result, "grad", address, tensor, {})
        others = {f"column/{name}": self._kept(name, columns) for name in self._settings.keep}
        if traced.losses is not None:
            others["loss"] = traced.losses[:count]
        for name, value in others.items():
            is_text = isinstance(value, list)
            result.values[name] = value if is_text else _own_copy(name, value)
            result.entries[name] = Entry("row", "json", ()) if is_text else _entry("row", value)
        return result

    def _weight_gradients(self, real: Rows) -> dict[str, torch.Tensor]:
        """A weight's gradient sums over the batch, so each row needs a pass of its own."""
        found: dict[str, list[torch.Tensor]] = {address: [] for address in self._per_sample}
        for row in range(len(real.samples)) if found else ():
            alone = self._batching.filled(self._batching.take(real, [row]))
            gradients = self._tracer.trace(alone, slice(1)).gradients
            for address, rows in found.items():
                gradient = gradients[address]
                if self._settings.per_sample == "norm":
                    wide = torch.promote_types(gradient.dtype, torch.float32)
                    gradient = torch.linalg.vector_norm(gradient, dtype=wide)
                rows.append(gradient)
        return {address: torch.stack(rows) for address, rows in found.items()}

    def _add(
        self,
        result: Reduced,
        kind: str,
        address: str,
        tensor: torch.Tensor,
        masks: dict[str, torch.Tensor],
    ) -> None:
        name, layout = f"{kind}/{address}", self._layouts[address]
        if address in self._per_sample:
            layout = Layout(batch=0)
        if padded := [own for own in layout.doubtful if not masks[own].all()]:
            raise SettingError(
                f"can't tell whether the mask {padded[0]!r} belongs to the tokens of {address!r}",
                "If it does, add --token-axis (token_axes=). If not, skip this address, or record "
                "it with --mask '' (mask='').",
            )
        real = {
            axis: masks[own] for axis, own in layout.masks.items() if own not in layout.doubtful
        }
        if layout.pooled:
            how = pooling.parse_pool(self._pool).how
            tensor = pooling.pooled(tensor, how, layout.pooled, real)
        tensor = pooling.narrowed(name, tensor, self._dtype)
        remarks = [layout.remark]
        if address in self._ambiguous:
            remarks.append("a guess among its outputs")
        per: Literal["row", "batch"] = "batch" if layout.batch is None else "row"
        result.entries[name] = _entry(per, tensor, "; ".join(filter(None, remarks)))
        if not self._settings.stats:
            result.values[name] = _own_copy(name, tensor)
            return
        tensor = tensor.abs() if tensor.is_complex() else tensor
        tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
        if real and not layout.pooled:
            tensor = tensor.masked_select(pooling.spread(real, tensor))
        result.counted[name] = tensor.detach().reshape(-1).cpu()

    def _kept(self, name: str, columns: dict[str, Any]) -> Any:
        value = _column(columns, name)
        if not self._is_text[name]:
            if isinstance(value, list) and all(own is None for own in value):
                return torch.full((len(value),), torch.nan, dtype=torch.float64)
            if isinstance(value, list):
                raise InputError(f"the column {name!r} holds numbers, but here {value[0]!r:.40}")
            return value
        cells = value if isinstance(value, list) else value.tolist()
        try:
            return json.loads(json.dumps(cells, default=_as_text))
        except (TypeError, ValueError) as error:
            raise InputError(f"can't keep the column {name!r}: {error}") from None

    def _check_names(self, traced: Traced, rows: Rows) -> None:
        activations, gradients = self._names
        if odd := (activations ^ traced.activations.keys()) | (gradients ^ traced.gradients.keys()):
            raise Error(
                f"only some batches compute {listing(sorted(odd))}: the first batch and that of "
                f"sample {rows.samples[0]} differ",
                "Select what lies outside the program's branches and loops.",
            )


def _unpoolable(address: str, tensor: torch.Tensor, reason: str) -> SettingError:
    return SettingError(
        f"can't pool {address!r}, {spec_of(tensor)}: {reason}",
        "Skip this address, or pool it with a function. With a batch axis, you can give the axes "
        "too, as in 'mean:1'.",
    )


def _targets_by_address(targets: tuple[Target, ...], addresses: Iterable[str]) -> dict[str, Target]:
    """A loop's later passes, and the parts of a quantised weight, have addresses of their own."""
    exact = {target.address: target for target in targets}
    repeated = {_uncounted(target.address): target for target in targets}
    found = {}
    for address in addresses:
        stem = address
        while stem not in exact and _uncounted(stem) not in repeated and "." in stem:
            stem = stem.rpartition(".")[0]
        found[address] = exact.get(stem) or repeated[_uncounted(stem)]
    return found


def _uncounted(address: str) -> Address:
    return structs.replace(Address.parse(address), call=0)


def _column(columns: dict[str, object], name: str) -> Any:
    own = column_named(name, columns)
    if own is None:
        raise InputError(
            f"the data has no column {name!r}",
            f"{did_you_mean(name, columns)}It has {listing(columns)}.",
        )
    return columns[own]


def _as_text(value: object) -> str:
    """JSON has no times, and its numbers would round a decimal."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    raise TypeError(f"it holds {type(value).__name__}")


def _rows_first(address: str, tensor: torch.Tensor, axis: int | None, count: int) -> torch.Tensor:
    if axis is None:
        return tensor[None]
    if tensor.shape[axis] != count:
        raise Error(f"{address!r} is {spec_of(tensor)}, without {count} rows on axis {axis}")
    return tensor.movedim(axis, 0)


def _pool_result(found: object, count: int) -> torch.Tensor:
    if not isinstance(found, torch.Tensor) or found.shape[:1] != (count,):
        raise InputError(
            f"pool must return a tensor with the batch's {count} rows, but gave {spec_of(found)}",
            "Keep axis 0.",
        )
    return found.detach()


def _own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A view would keep the whole activation alive, or change with the caller's buffer."""
    if tensor.dtype in _UNSAVABLE:
        raise Error(f"safetensors can't hold {name!r}, {spec_of(tensor)}", "Pool it to floats.")
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _entry(per: Literal["row", "batch"], tensor: torch.Tensor, remark: str = "") -> Entry:
    return Entry(per, short_name(tensor.dtype), tuple(tensor.shape[1:]), remark)
