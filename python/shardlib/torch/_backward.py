"""Takes each parameter's gradient from autograd, and ends the pass when `backward()` does."""

import weakref
from functools import partial
from typing import Any

import torch

from shardlib.errors import UsageError
from shardlib.torch._drift import drift_watch_of
from shardlib.torch._job import Job, is_in_backward
from shardlib.torch._model import ShardedModel
from shardlib.torch._tensor import Sharded
from shardlib.torch._weights import Weights


class _Pass:
    """One call of `backward()`, from its first gradient on. It may reach several models."""

    def __init__(self, job: Job) -> None:
        job.meet("backward()")
        self._job = job
        self._is_over = self._has_failed = False
        self._hooks: list[Any] = []
        job.check_backward = self._check
        self._await_end()

    def _await_end(self, *_gradients: Any) -> None:
        if self._is_over:
            return

        def end() -> None:
            dropped.detach()
            self._end_of_graph()

        # After an exception, autograd drops the callback without calling it.
        dropped = weakref.finalize(end, setattr, self, "_has_failed", True)
        torch.autograd.Variable._execution_engine.queue_callback(end)

    def _end_of_graph(self) -> None:
        if self._is_over:
            return
        if (outer := torch._C._current_autograd_node()) is not None:
            # This was the inner graph of a reentrant checkpoint, so the pass goes on.
            following = [node for node, _ in outer.next_functions if node is not None]
            self._hooks += [node.register_prehook(self._await_end) for node in following]
            if following:
                return
        drift_watch_of(self._job).after_backward()
        for parameter in self._finish("the end of backward()"):
            for hook in (parameter._post_accumulate_grad_hooks or {}).values():
                hook(parameter)

    def _check(self) -> None:
        if self._has_failed or not is_in_backward():
            self._has_failed = True
            self._finish("the next line after a backward() that failed")

    def _finish(self, doing: str) -> list[Sharded]:
        self._job.meet(doing)
        self._is_over, self._job.check_backward = True, None
        while self._hooks:
            self._hooks.pop().remove()
        with torch.inference_mode(False), torch.no_grad():
            return [
                parameter
                for model in self._job.servers()
                if isinstance(model, ShardedModel) and model.is_in_pass
                for parameter in model.end_pass(self._has_failed)
            ]


def begin_pass(job: Job) -> None:
    job.settle()
    if job.check_backward is None:
        _Pass(job)


def take_gradient(weights: Weights, gradients: tuple[torch.Tensor | None]) -> tuple[None]:
    (gradient,), parameter = gradients, weights.parameter()
    if gradient is not None and parameter is not None and parameter.requires_grad:
        if gradient.requires_grad and torch.is_grad_enabled():
            raise UsageError(
                "sharded gradients cannot have a graph. In place of backward(create_graph=True), "
                "use torch.autograd.grad(..., create_graph=True)."
            )
        begin_pass(weights.job)
        weights.add_gradient(gradient.detach())
    return (None,)


def divert_gradient(parameter: torch.Tensor, weights: Weights) -> Any:
    """Returns the node that would accumulate it. The diversion lasts as long as that is kept."""
    if not parameter.is_floating_point() and not parameter.is_complex():
        return None
    is_trained = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = parameter.requires_grad_().view_as(parameter).grad_fn.next_functions[0][0]
    parameter.requires_grad_(is_trained)
    node.register_prehook(partial(take_gradient, weights))
    return node
