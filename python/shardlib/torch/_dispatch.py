"""Runs PyTorch's operations on sharded tensors.

The last resort is to run one on whole tensors, which is right if its schema says what it writes.
Three kinds avoid that: views need no values, operations on single elements run on each rank's own,
and norms are sums of parts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardlib.errors import UsageError
from shardlib.torch._elementwise import checksum, is_elementwise, overwrites, run_on_shards
from shardlib.torch._operands import Call
from shardlib.torch._ranks import Reduction
from shardlib.torch._table_operations import ON_TABLES
from shardlib.torch._tensor import Sharded, all_of
from shardlib.torch._values import Values

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Handler = Callable[[Call], Any]


def _view(call: Call) -> Any:
    base, *rest = call.args
    result = call.operation(base.outline, *rest, **call.kwargs)
    return base.viewed(result) if isinstance(result, torch.Tensor) else [*map(base.viewed, result)]


def _decomposed(call: Call) -> Any:
    """Under inference mode, `reshape` and the like arrive before it is known if they are views."""
    return call.operation._op_dk(_COMPOSITE, *call.args, **call.kwargs)


def _reshaped_in_place(call: Call) -> Any:
    raise UsageError(
        f"{call.operation} cannot change the shape or the memory of "
        f"{call.sharded[0].sharded_values.name}, which is sharded. Do that before fully_shard."
    )


def _from_shape(call: Call) -> Any:
    return call.run(lambda t: torch.empty((), dtype=t.dtype, device=t.device).expand(t.shape))


def _on_whole_tensors(call: Call) -> Any:
    written = {t.sharded_values: t for t in call.written if isinstance(t, Sharded)}
    if written:
        return _edit_whole_tensors(call, written)
    sources = {(t.sharded_values, t.read_dtype) for t in call.sharded}
    # Gathering one unit may take the memory of another.
    copies = len(sources) > 1 and not _gather_together(call)
    borrowed: list[torch.Tensor] = []

    def read(tensor: Sharded) -> torch.Tensor:
        whole = tensor.over(tensor.sharded_values.read(tensor.read_dtype))
        borrowed.append(whole)
        return whole.clone() if copies else whole

    return _apart_from(borrowed, call.run(read))


def _apart_from(borrowed: list[torch.Tensor], result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        is_borrowed = any(torch._C._is_alias_of(result, tensor) for tensor in borrowed)
        return result.clone() if is_borrowed else result
    if isinstance(result, list | tuple):
        return type(result)(_apart_from(borrowed, each) for each in result)
    return result


def _gather_together(call: Call) -> bool:
    """Returns whether all operands are now at hand, as those of one unit are."""
    call.sharded[0].sharded_values.fetch(call.sharded[0].read_dtype)
    return all(t.sharded_values.is_at_hand(t.read_dtype) for t in call.sharded)


def _edit_whole_tensors(call: Call, written: dict[Values, Sharded]) -> Any:
    wholes = {
        values: torch.empty(tensor.numel(), dtype=values.dtype, device=tensor.device)
        if overwrites(call.operation) and tensor.is_entire
        else values.whole()
        for values, tensor in written.items()
    }
    result = call.run(
        lambda t: t.over(wholes[t.sharded_values]) if t.sharded_values in wholes else t.unrounded()
    )
    for values, whole in wholes.items():
        if torch.Tag.nondeterministic_seeded in call.operation.tags:  # ranks' seeds may differ
            call.job.meet(f"a random edit of {values.name}")
            call.job.broadcast(whole)
        run = values.cut.part_of(whole.view(values.cut.shape))
        values.edit(checksum(whole), overwrites=True).copy_(run)
    return result


def _first_that_applies(*handlers: Handler) -> Handler:
    def handle(call: Call) -> Any:
        for handler in handlers:
            if (result := handler(call)) is not NotImplemented:
                return result

    return handle


def _norm_of(tensor: torch.Tensor, order: float, dtype: torch.dtype | None) -> torch.Tensor:
    if (values := all_of(tensor)) is not None and dtype in (None, tensor.dtype) and order > 0:
        return values.norm(float(order))
    whole = tensor.full_tensor() if isinstance(tensor, Sharded) else tensor
    return torch.linalg.vector_norm(whole, order, dtype=dtype)


def _norm(call: Call) -> Any:
    if call.get("dim") is not None or call.get("keepdim") or call.job.is_computing:
        return NotImplemented
    return _norm_of(call.args[0], call.get("ord"), call.get("dtype"))


def _norms(call: Call) -> Any:
    return [_norm_of(tensor, call.get("ord"), call.get("dtype")) for tensor in call.args[0]]


def _unscale(call: Call) -> Any:
    """`GradScaler` must find an overflow on every rank, or on none."""
    gradients, found, inverse_scale = call.args
    if not all(isinstance(each, Sharded) and each.is_entire for each in gradients):
        return NotImplemented
    call.job.meet("GradScaler.unscale_()")
    call.operation(
        [each.sharded_values.edit("unscaled") for each in gradients], found, inverse_scale
    )
    call.job.all_reduce(found, Reduction.MAX)
    return None


def _collective(call: Call) -> Any:
    raise UsageError(
        f"{call.sharded[0].sharded_values.name} is sharded, so torch.distributed cannot take it. "
        "Remove that line, and any division by the count of ranks: all ranks have the same "
        "parameters already, and a gradient is their mean."
    )


def _check_statistics(call: Call) -> Any:
    """These operations write the running statistics, although their schemas do not say so."""
    mean = call.get("running_mean")
    is_updated = call.get("training") is not False and call.get("use_input_stats") is not False
    if isinstance(mean, Sharded) and is_updated:
        raise UsageError(
            f"{mean.sharded_values.name} holds running statistics, which each rank updates by "
            "itself. Make it a buffer, with register_buffer."
        )
    return NotImplemented


def _check_copy(call: Call) -> Any:
    target, source = call.args[:2]
    is_rounded = isinstance(target, Sharded) and target.read_dtype != target.sharded_values.dtype
    if is_rounded and type(source) is torch.Tensor and source.dtype == target.read_dtype:
        raise UsageError(
            f"this would round {target.sharded_values.name} to {source.dtype}, in which forward "
            "sees it. Compute the new values from `.data`, and write them to `.data`."
        )
    return NotImplemented


_SPECIAL: dict[Any, Handler] = {
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norms,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.copy_.default: _first_that_applies(_check_copy, run_on_shards, _on_whole_tensors),
    # A flag on a view would be lost, so these give copies.
    aten._conj.default: _on_whole_tensors,
    aten._neg_view.default: _on_whole_tensors,
    aten.detach_.default: lambda call: call.args[0],
}


@functools.cache
def _handler_for(operation: Any) -> Handler:
    general = _general_handler_for(operation)
    return _first_that_applies(ON_TABLES[operation], general) if operation in ON_TABLES else general


def _general_handler_for(operation: Any) -> Handler:
    if operation in _SPECIAL:
        return _first_that_applies(_SPECIAL[operation], _on_whole_tensors)
    if torch.Tag.inplace_view in operation.tags or operation.overloadpacket is aten.set_:
        return _reshaped_in_place
    if operation.namespace == "c10d":
        return _collective
    if operation.is_view:
        return _decomposed if operation.has_kernel_for_dispatch_key(_COMPOSITE) else _view
    name = operation.overloadpacket.__name__
    if ("batch_norm" in name or "instance_norm" in name) and "backward" not in name:
        return _first_that_applies(_check_statistics, _on_whole_tensors)
    needs_no_values = name.endswith("_like") or name.startswith("new_")
    last = _from_shape if needs_no_values else _on_whole_tensors
    return _first_that_applies(run_on_shards, last) if is_elementwise(operation) else last


def _dispatch(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(operation, args, kwargs)
    if not call.sharded:  # one row of a list, which has only plain tensors
        return operation(*args, **kwargs)
    call.job.settle(tensor.sharded_values for tensor in call.sharded)
    return _handler_for(operation)(call)


# torch.compile would else trace this package in place of the model.
Sharded.dispatch = torch._disable_dynamo(_dispatch)


def _can_take_data(tensor: torch.Tensor, new: torch.Tensor) -> Any:
    """`tensor.data = new` asks this, and then takes the other's memory without a dispatch."""
    if isinstance(tensor, Sharded):
        return True  # `Module.to` then assigns to `.data`, which is checked
    if isinstance(new, Sharded):
        raise UsageError(
            f"{new.sharded_values.name} is sharded, so it has no memory to become a plain "
            "tensor's `.data`. Assign a copy, from .clone()."
        )
    return aten._has_compatible_shallow_copy_type.default._op_dk(_COMPOSITE, tensor, new)


# Only subclasses have this key, and it comes before autograd's, which would answer by itself.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")
