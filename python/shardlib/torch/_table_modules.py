"""Turns the `F.embedding` and `F.embedding_bag` of a table's module into lookups."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardlib.errors import UsageError
from shardlib.torch._backward import begin_pass
from shardlib.torch._checks import names_of
from shardlib.torch._modules import weights_of
from shardlib.torch._override import Override
from shardlib.torch._shortcuts import only_accumulates
from shardlib.torch._table import Table
from shardlib.torch._table_store import Bags
from shardlib.torch._tensor import Sharded

_KINDS = (nn.Embedding, nn.EmbeddingBag)


def tables_of(model: nn.Module, tables: Iterable[nn.Module]) -> dict[nn.Parameter, bool]:
    """Checks the option. Returns each table's weight, and whether its gradient is sparse."""
    given = [*tables] if isinstance(tables, Iterable) else [tables]
    names_of(model, given, "tables")
    found = {}
    for name, module in model.named_modules():
        if module in given:
            _check_table(f"'{name}'" if name else "the model", module)
            found[module.weight] = bool(module.sparse)
    return found


def folder_of(given: str | os.PathLike[str] | None, device: torch.device) -> bytes | None:
    """Checks the option `table_folder`."""
    if given is None:
        return None
    if device.type != "cpu":
        raise UsageError("only tables on a CPU can live in files. Leave table_folder out.")
    if not isinstance(given, str | os.PathLike) or not (path := os.fsencode(given)) or 0 in path:
        raise UsageError(f"table_folder is {given!r}. Give the path of a folder.")
    return path


def _check_table(name: str, module: nn.Module) -> None:
    if not isinstance(module, _KINDS):
        raise UsageError(
            f"{name} is a {type(module).__name__}, and a table is an nn.Embedding or an "
            "nn.EmbeddingBag. List those in tables=[...]."
        )
    weight = module._parameters.get("weight")
    if weight is None:
        fault = "computes its weight from other parameters"
    elif module.scale_grad_by_freq:
        fault = "has scale_grad_by_freq"
    elif weight.dim() != 2 or weight.numel() == 0:
        fault = f"has the shape {tuple(weight.shape)}"
    elif weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        fault = f"is {weight.dtype}"
    else:
        return
    raise UsageError(f"{name} {fault}, so it cannot be a table. Take it out of tables=[...].")


def divert_lookups(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that look a table up, which any that is tied to one does."""
    modules = [
        module
        for module in model.modules()
        if isinstance(module, _KINDS)
        and isinstance(weights_of(module._parameters.get("weight")), Table)
    ]
    for module in modules:
        Override(module, "forward", _forward)
    return modules


def _forward(_module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Lookups():
        return forward(*args, **kwargs)


class _Lookups(torch.overrides.TorchFunctionMode):
    """It works below `forward`, so that a subclass may have its own."""

    def __torch_function__(self, function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function in _LOOKUPS and _is_plain_lookup(*args, **options):
            args[1].sharded_values.job.settle()
            return _LOOKUPS[function](*args, **options).to(args[1].dtype)
        return function(*args, **options)


def _is_plain_lookup(ids: Any, weight: Any, **options: Any) -> bool:
    """Any other is right too, but gathers the table."""
    if not isinstance(weight, Sharded) or not isinstance(table := weight.sharded_values, Table):
        return False
    is_converted = getattr(weight.grad_fn, "weights", None) is table  # by InComputeDtype
    return bool(
        weight.is_entire
        and (weight is table.parameter() or is_converted or not weight.requires_grad)
        and not getattr(ids, "is_nested", False)
        and options["max_norm"] is None
        and not options["scale_grad_by_freq"]
    )


class _SumRows(torch.autograd.Function):
    """The gradient goes to the rows of `trained`, which are `bags` but for any padding."""

    @staticmethod
    def forward(
        context: Any, _parameter: Sharded | None, table: Table, bags: Bags, trained: Bags
    ) -> torch.Tensor:
        context.table, context.bags = table, trained
        return table.sum_rows(bags)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table, bags = context.table, context.bags
        if not only_accumulates(context, table):
            return _whole_gradient(table, bags, gradient), None, None, None
        if table.parameter().requires_grad:
            begin_pass(table.job)
            table.return_gradient(bags, gradient)
        return None, None, None, None


def _whole_gradient(table: Table, bags: Bags, gradient: torch.Tensor) -> torch.Tensor:
    """This rank's own, for `torch.autograd.grad` and for hooks on the weight."""
    rows = gradient.repeat_interleave(bags.offsets.diff(), 0, output_size=len(bags.ids))
    if bags.weights is not None:
        rows = rows * bags.weights[:, None]
    return torch.ops.aten.embedding_backward(
        rows, bags.ids, table.cut.shape[0], -1, False, table.gradient.is_sparse
    ).to(table.dtype)


def _sum_rows(weight: Sharded, bags: Bags, padding: int | None = None) -> torch.Tensor:
    table = weight.sharded_values
    assert isinstance(table, Table)
    parameter = table.parameter() if weight.requires_grad else None
    return _SumRows.apply(parameter, table, bags, bags.without(padding))


def _indices(table: Table, tensor: Any, what: str) -> torch.Tensor:
    """A copy, since backward reads it again."""
    kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
    if kind not in (torch.int64, torch.int32):
        table.refuse(f"has {what} of {kind}. Give a tensor of torch.int64 or torch.int32.")
    return tensor.to(
        table.job.device, torch.int64, copy=True, memory_format=torch.contiguous_format
    )


def _row_number(weight: Sharded, index: int | None) -> int | None:
    return index + len(weight) if index is not None and index < 0 else index


def _embedding(ids: Any, weight: Any, *, padding_idx: int | None, **_: Any) -> torch.Tensor:
    bags = Bags.one_each(_indices(weight.sharded_values, ids, "ids").view(-1))
    rows = _sum_rows(weight, bags, _row_number(weight, padding_idx))
    return rows.view(*ids.shape, weight.shape[1])


def _bags_of(table: Table, ids: torch.Tensor, given: Any, has_end: bool) -> Bags:
    if ids.dim() == 2 and given is None:
        return Bags(ids.view(-1), torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1])
    if ids.dim() != 1 or given is None or (offsets := _indices(table, given, "offsets")).dim() != 1:
        table.refuse(
            f"has ids of the shape {tuple(ids.shape)}. Give them two dimensions and no offsets, "
            "or one dimension and offsets of one dimension."
        )
    if not has_end:
        offsets = functional.pad(offsets, (0, 1), value=len(ids) if len(offsets) else 0)
    end = -1
    if len(offsets) > 0:  # The host reads only this one number.
        is_sound = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all()
        end = int(offsets[-1].where(is_sound, -1))
    if not 0 <= end <= len(ids):
        table.refuse(
            f"has bad offsets. Start at 0, never fall, and do not pass its {len(ids)} ids."
        )
    return Bags(ids[:end], offsets)


def _embedding_bag(
    given: Any,
    weight: Any,
    *,
    offsets: Any,
    mode: str,
    per_sample_weights: torch.Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **_: Any,
) -> torch.Tensor:
    table, factors = weight.sharded_values, per_sample_weights
    ids = _indices(table, given, "ids")
    whole = _bags_of(table, ids, offsets, include_last_offset)
    if mode not in ("sum", "mean", "max"):
        table.refuse(f"has the mode {mode!r}. Use 'sum', 'mean' or 'max'.")
    if factors is not None and (mode != "sum" or factors.shape != ids.shape):
        table.refuse("has per_sample_weights. Give them the shape of the ids, and use mode='sum'.")
    ids, padding = whole.ids, _row_number(weight, padding_idx)
    bags = whole.without(padding)
    if factors is not None:
        factors = factors.reshape(-1)[: len(ids)].float()
        factors = factors if bags.ids is ids else factors[ids != padding]

    if mode == "max" or (factors is not None and factors.requires_grad):
        # These need each row by itself, so the owners cannot pool.
        rows = _sum_rows(weight, Bags.one_each(bags.ids))
        return functional.embedding_bag(
            torch.arange(len(rows), device=rows.device),
            rows,
            bags.offsets,
            mode=mode,
            per_sample_weights=factors,
            include_last_offset=True,
        )
    if factors is not None:
        bags = Bags(bags.ids, bags.offsets, factors.to(ids.device, copy=True).contiguous())
    sums = _sum_rows(weight, bags)
    if mode == "sum":
        return sums
    return sums / bags.offsets.diff().clamp_(min=1)[:, None]


_LOOKUPS: dict[Any, Any] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
}
