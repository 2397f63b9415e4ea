"""Functions that hand a parameter's gradient to its shards by a shorter way than autograd's.

Each takes the usual way if the parameter has a hook, or the gradient is wanted by another call.
"""

from typing import Any

import torch
from torch.nn import functional

from shardlib.torch._backward import begin_pass, take_gradient
from shardlib.torch._tensor import Sharded, StandIn
from shardlib.torch._values import Values
from shardlib.torch._weights import Weights


def _is_accumulated(context: Any) -> bool | None:
    """Of a function's first input. It is None if `torch.autograd.grad` wants that gradient."""
    try:
        return bool(torch._C._will_engine_execute_node(context.next_functions[0][0]))
    except RuntimeError:
        return None


def only_accumulates(context: Any, weights: Weights) -> bool:
    """Whether nothing but `take_gradient` would see the gradient of a function's first input."""
    parameter = weights.parameter()
    if parameter is None or parameter._backward_hooks or torch.is_grad_enabled():
        return False
    return bool(_is_accumulated(context))


class InComputeDtype(torch.autograd.Function):
    """`parameter.to(dtype)`, with no conversion in either direction."""

    @staticmethod
    def forward(context: Any, parameter: Sharded, weights: Weights) -> Sharded:
        context.weights = weights
        return StandIn.of(parameter, weights.compute_dtype)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        if not only_accumulates(context, context.weights):
            return gradient.to(context.weights.dtype), None
        take_gradient(context.weights, (gradient,))
        return None, None


class LookUp(torch.autograd.Function):
    """`F.embedding`, whose gradient is only its rows, and not a whole table of mostly zeros."""

    @staticmethod
    def forward(
        context: Any, parameter: Sharded, weights: Weights, ids: torch.Tensor, padding: int
    ) -> torch.Tensor:
        context.weights, context.padding = weights, padding
        context.save_for_backward(ids)
        return functional.embedding(ids, StandIn.of(parameter, weights.compute_dtype))

    @staticmethod
    def backward(context: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weights, (ids,) = context.weights, context.saved_tensors
        is_sparse = only_accumulates(context, weights)
        gradient = torch.ops.aten.embedding_backward(
            rows.reshape(-1, weights.cut.shape[1]),
            ids.reshape(-1),
            weights.cut.shape[0],
            context.padding,
            False,
            is_sparse,
        )
        if not is_sparse:
            return gradient.to(weights.dtype), None, None, None
        take_gradient(weights, (gradient,))
        return None, None, None, None


class Project(torch.autograd.Function):
    """`F.linear` of a matrix, whose weight's gradient needs no memory of its own and no copy."""

    @staticmethod
    def forward(
        context: Any,
        weight: Sharded,
        bias: Sharded | None,
        inputs: torch.Tensor,
        is_transposed: bool,
    ) -> torch.Tensor:
        context.weights, context.is_transposed = weight.sharded_values, is_transposed
        context.save_for_backward(inputs, weight)  # so that an edit before backward is noticed
        # After `weight.data = ...`, PyTorch's backward has the old values if it saved a view.
        context.link = None if is_transposed else weight.sharded_values.link()
        # The bias is copied, since it may lie in another unit.
        added = None if bias is None else _whole(bias.sharded_values, inputs.dtype).clone()
        matrix = _whole(context.weights, inputs.dtype)
        return functional.linear(inputs, matrix.t() if is_transposed else matrix, added)

    @staticmethod
    def backward(context: Any, outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Autograd converts what is returned to each parameter's dtype."""
        weights, (inputs, _) = context.weights, context.saved_tensors
        weight, of_weight, of_inputs = weights.parameter(), None, None
        if context.needs_input_grad[2]:
            values = weights if context.link is None else context.link.values
            if torch.is_grad_enabled() and values is weights:
                matrix = InComputeDtype.apply(weight, weights)
            else:
                matrix = _whole(values, outputs.dtype)
            of_inputs = outputs.mm(matrix.t() if context.is_transposed else matrix)
        left, right = (inputs.t(), outputs) if context.is_transposed else (outputs.t(), inputs)
        if only_accumulates(context, weights):
            if weight.requires_grad:
                begin_pass(weights.job)
                weights.add_product(left, right)
        elif _is_accumulated(context) is not False:
            of_weight = left.mm(right)
        return of_weight, outputs.sum(0) if context.needs_input_grad[1] else None, of_inputs, None


def _whole(values: Values, dtype: torch.dtype) -> torch.Tensor:
    values.job.settle([values])
    return values.read(dtype).view(values.cut.shape)


def can_take_shortcuts() -> bool:
    """Whether no transform is on that these functions would need rules for."""
    return not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )
