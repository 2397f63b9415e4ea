"""Operations that touch only some rows of a table, or would else make all of it on each rank.

Each returns NotImplemented for any other operands.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardlib.torch._operands import Call
from shardlib.torch._table import Table
from shardlib.torch._table_gradient import (
    TableGradient,
    as_rows,
    first_row,
    is_asked_by_sparse_rule,
    sparse_rows,
)
from shardlib.torch._tensor import all_of, wrap
from shardlib.torch._values import Values

aten = torch.ops.aten


def _is_own_rows(tensor: Any) -> bool:
    """Whether an optimizer has made it from `ShardedRows.coalesce`."""
    return type(tensor) is torch.Tensor and tensor.is_sparse and is_asked_by_sparse_rule()


def _add(call: Call) -> Any:
    target, other = call.args
    values, gradient, alpha = all_of(target), all_of(other), call.get("alpha")
    if values is None:
        return NotImplemented
    if (
        isinstance(values, Table)
        and isinstance(gradient, TableGradient)
        and (gradient.cut is values.cut)
    ):
        gradient.add_to(values.edit(f"plus {alpha} times {gradient.name}"), alpha)
    elif _is_own_rows(other):
        rows = other._indices()[0] - first_row(values)
        as_rows(values, values.local).index_add_(0, rows, other._values(), alpha=alpha)
    else:
        return NotImplemented
    return target


def _mask(call: Call) -> Any:
    values, mask = all_of(call.args[0]), call.args[1]
    if values is None or not _is_own_rows(mask):
        return NotImplemented
    rows = mask._indices()[0]
    kept = as_rows(values, values.local).index_select(0, rows - first_row(values))
    return sparse_rows(rows, kept, mask.shape)


def _negate(call: Call) -> Any:
    gradient = all_of(call.args[0])
    if not isinstance(gradient, TableGradient) or not is_asked_by_sparse_rule():
        return NotImplemented
    return gradient.negated().wrapped()


def _scale(call: Call) -> Any:
    gradient, number = all_of(call.args[0]), call.args[1]
    if not isinstance(gradient, TableGradient) or not isinstance(number, int | float):
        return NotImplemented
    call.operation(gradient.edit_stored(f"{call.operation} {number}"), number)
    return call.args[0]


def _fill(call: Call) -> Any:
    """`nn.Embedding` zeroes its padding row so, and `zero_grad` a gradient that it keeps."""
    view, *numbers = call.args
    values, how = view.sharded_values, f"{call.operation} {numbers}"
    if isinstance(gradient := all_of(view), TableGradient) and not numbers:
        gradient.zero(how)
    elif isinstance(values, Table) and view.is_contiguous() and view.dtype == values.dtype:
        start, count = view.storage_offset(), view.numel()
        local = values.edit(f"{how} on {count} from {start}", view.is_entire)
        start -= values.cut.own.start
        call.operation(local[max(start, 0) : max(start + count, 0)], *numbers)
    else:
        return NotImplemented
    return view


def _draw(call: Call) -> Any:
    tensor, *rest = call.args
    if not isinstance(table := all_of(tensor), Table):
        return NotImplemented
    call.job.meet(f"a random edit of {table.name}")
    like = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    table.fill(
        lambda start, stop: call.operation(like.new_empty(stop - start), *rest, **call.kwargs)
    )
    return tensor


def _first_state(call: Call) -> Any:
    """Adagrad makes its sums before any step."""
    tensor, value = call.args
    if not isinstance(table := all_of(tensor), Table) or not is_asked_by_sparse_rule():
        return NotImplemented
    size = table.cut.own.stop - table.cut.own.start
    local = torch.full((size,), value, dtype=tensor.dtype, device=tensor.device)
    return wrap(Values(call.job, f"the state of {table.name}", table.cut, local))


ON_TABLES: dict[Any, Callable[[Call], Any]] = {
    aten.add_.Tensor: _add,
    aten.sparse_mask.default: _mask,
    aten.neg.default: _negate,
    aten.mul_.Tensor: _scale,
    aten.div_.Tensor: _scale,
    aten.zero_.default: _fill,
    aten.fill_.Scalar: _fill,
    aten.normal_.default: _draw,
    aten.uniform_.default: _draw,
    aten.full_like.default: _first_state,
}
