"""Operations that work element by element, run on each rank's own elements.

Edits in place always are. A new tensor is sharded only within an optimizer's step, because
elsewhere it may go on to meet a rank's own data.
"""

import functools
from itertools import cycle
from typing import Any

import torch

from shardlib.torch._operands import Call, tensors_in
from shardlib.torch._tensor import Sharded, wrap
from shardlib.torch._values import Values

_FILLING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_DRAWING = {"normal_", "uniform_", "bernoulli_", "random_", "exponential_", "log_normal_"}
# PyTorch does not tag these as pointwise.
_UNTAGGED = {"clone", "_to_copy", "copy", "fill", "zero", "masked_fill"}
_UNTAGGED |= {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")}
_UNTAGGED |= {f"_fused_{rule}" for rule in ("adam", "adamw", "sgd", "adagrad")}
_SCALING = (torch.ops.aten.mul_.Tensor, torch.ops.aten._foreach_mul_.Tensor)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def overwrites(operation: Any) -> bool:
    return operation.overloadpacket.__name__ in _FILLING | _DRAWING


@functools.cache
def is_elementwise(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    if operation.namespace != "aten" or torch.Tag.nondeterministic_seeded in operation.tags:
        return False
    if not all("Tensor" in str(result.type) for result in operation._schema.returns):
        return False  # `equal` has the tag too
    plain_name = name.removeprefix("_foreach_").removesuffix("_")
    if torch.Tag.pointwise in operation.tags or plain_name in _UNTAGGED:
        return True
    # In-place and list forms often lack the tag. `max` has a pointwise form, and a list's is not.
    forms = getattr(torch.ops.aten, plain_name, None)
    if forms is None or plain_name in (name, "max", "min"):
        return False
    return any(torch.Tag.pointwise in getattr(forms, form).tags for form in forms.overloads())


def checksum(tensor: torch.Tensor) -> str:
    """It differs if any bit does, or if elements have changed places."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    bits = flat.view(_INTEGERS[min(flat.itemsize, 4)])
    return str([int(run.cumsum(0, dtype=torch.int64).sum()) for run in bits.split(1 << 20)])


def run_on_shards(call: Call) -> Any:
    """Returns NotImplemented if the call needs whole tensors."""
    job = call.job
    stays_here = call.get("device") in (None, job.device)
    if not ((call.signature.written or job.is_stepping) and stays_here):
        return NotImplemented
    rows = _rows_of(call)
    leads = [_lead_of(call, row) for row in rows]
    if not all(leads):
        return _row_by_row(call, rows) if len(rows) > 1 else NotImplemented
    if call.operation in _SCALING and _is_plain_number(factor := call.args[1]):
        how = f"scaled by {_describe(factor)}"
        for lead in filter(None, leads):
            lead.scale(factor, how)
        return call.returned(None)

    localised = [_localised(call, row, lead) for row, lead in zip(rows, leads, strict=True) if lead]
    result = call.run_named(_joined(call, [local for local, _ in localised]))
    if call.signature.written:
        return call.returned(result)
    hows = [how for _, how in localised]
    if isinstance(result, torch.Tensor):
        return _sharded_like(leads[0], hows[0], result)
    return [*map(_sharded_like, cycle(leads), cycle(hows), result)]


def _is_listed(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and len(argument) > 0


def _is_plain_number(argument: Any) -> bool:
    return type(argument) is torch.Tensor and argument.dim() == 0


def _rows_of(call: Call) -> list[dict[str, Any]]:
    """An operation on lists is one on single tensors for each position."""
    named = call.named
    if isinstance(named.get("scalars"), torch.Tensor):
        named["scalars"] = named["scalars"].split(1)
    count = max((len(each) for each in named.values() if _is_listed(each)), default=1)
    return [
        {name: each[row] if _is_listed(each) else each for name, each in named.items()}
        for row in range(count)
    ]


def _joined(call: Call, rows: list[dict[str, Any]]) -> dict[str, Any]:
    joined = {
        name: [row[name] for row in rows] if _is_listed(given) else rows[0][name]
        for name, given in call.named.items()
    }
    if isinstance(joined.get("scalars"), torch.Tensor):
        joined["scalars"] = torch.cat([row["scalars"] for row in rows])
    return joined


def _row_by_row(call: Call, rows: list[dict[str, Any]]) -> Any:
    """So that only the rows that need it are made whole, and one at a time."""
    results = [call.run_named(_joined(call, [row])) for row in rows]
    return None if results[0] is None else [result[0] for result in results]


def _operands(row: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors, without the numbers and counts that fused operations take as tensors."""
    return {
        name: each
        for name, each in row.items()
        if isinstance(each, torch.Tensor) and name not in ("scalars", "state_steps")
    }


def _is_cut_like(tensor: torch.Tensor, lead: Values) -> bool:
    if not isinstance(tensor, Sharded) or not tensor.is_entire:
        return False
    cut = tensor.sharded_values.cut
    return cut is lead.cut or cut == lead.cut


def _lead_of(call: Call, row: dict[str, Any]) -> Values | None:
    """The values whose cut the result has, if it can be sharded."""
    operands = _operands(row)
    written = [each for name, each in operands.items() if name in call.signature.written]
    candidates = written or tensors_in(operands.values(), Sharded)
    if not candidates or not isinstance(candidates[0], Sharded):
        return None
    lead = candidates[0].sharded_values
    shape = lead.cut.shape
    fits = (
        all(_is_cut_like(each, lead) for each in written or candidates[:1])
        and (len(shape) > 0 or (written and "out" not in operands))
        and all(each.layout == torch.strided for each in operands.values())
        and all(_broadcasts_to(each.shape, shape) for each in operands.values())
    )
    return lead if fits else None


def _broadcasts_to(own: torch.Size, shape: torch.Size) -> bool:
    return own == shape or (
        len(own) <= len(shape)
        and all(a in (1, b) for a, b in zip(reversed(own), reversed(shape), strict=False))
    )


def _describe(argument: Any) -> str:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    return checksum(argument) if argument.dim() > 0 else repr(argument.item())


def _localised(call: Call, row: dict[str, Any], lead: Values) -> tuple[dict[str, Any], str]:
    """Returns this rank's arguments, and words that differ if the ranks' operands do."""
    local, operands = dict(row), _operands(row)
    written = [name for name in operands if name in call.signature.written]
    words = [str(call.operation)]
    for name, each in row.items():
        if name in written:
            continue
        if name in operands and _is_cut_like(each, lead):
            values = each.sharded_values
            local[name] = values.local if written else values.local.to(each.dtype)
            words.append(str(values.edits))
            continue
        plain = each.unrounded() if isinstance(each, Sharded) else each
        local[name] = lead.cut.part_of(plain) if name in operands and plain.dim() > 0 else plain
        words.append(_describe(plain))
    how = " ".join(words)
    for name in written:
        local[name] = row[name].sharded_values.edit(how, overwrites(call.operation))
    return local, how


def _sharded_like(lead: Values | None, how: str, local: torch.Tensor) -> Sharded:
    assert lead is not None
    values = Values(lead.job, "an optimizer's state", lead.cut, local)
    values.edit(how)
    return wrap(values)
