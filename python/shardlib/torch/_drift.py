"""Refuses a plain tensor that trains along with a sharded model, but on each rank by itself.

From one step of such a tensor to its next, it is on trial. That next step is refused if all this
has been found:

- It learns from a sharded model. One backward pass reached both, or sharded models only ran
  forward, as a frozen one does. A reference model does neither.
- Its values differ from another rank's. Under DDP, or a script's own averaging, they do not.
- It is not a sharded model's input, as a perturbation of a rank's own batch is.

Ranks compare values only where they meet anyway, so a step waits for nobody. Trials follow the
steps 1, 2, 4, 8 and so on, of those that have a use of a sharded model between them.
"""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from shardlib.errors import UsageError
from shardlib.torch._elementwise import checksum
from shardlib.torch._job import Job, script_line
from shardlib.torch._tensor import Sharded

Own = TypeVar("Own", bound=torch.Tensor | nn.Module)


@dataclass
class _History:
    steps: int = 0
    uses_at_last_step: int = -1
    may_differ: bool = False


class _Trial:
    def __init__(self, tensor: torch.Tensor, step: int) -> None:
        # Tensors have no names, so this is what other ranks know it by. Hosts' folders may differ.
        self.kind = f"{tensor.shape} {tensor.dtype} {step} {os.path.basename(script_line())}"
        # Empty until ranks have compared it.
        self.checksum = ""
        self.differs = self.saw_pass = self.shared_pass = False
        self._note_graph(tensor)  # an optimizer may step within backward
        self.hook = tensor.register_post_accumulate_grad_hook(self._note_graph)

    @property
    def has_failed(self) -> bool:
        return self.differs and (self.shared_pass or not self.saw_pass)

    def _note_graph(self, _tensor: torch.Tensor) -> None:
        self.last_graph: int = torch._C._current_graph_task_id()


_histories = WeakIdKeyDictionary()
_trials = WeakIdKeyDictionary()


def per_rank(trained: Own) -> Own:
    """Says that each rank trains its own copy of a plain tensor or module, and returns that."""
    if not isinstance(trained, torch.Tensor | nn.Module):
        raise UsageError(
            f"slt.per_rank cannot take a {type(trained).__name__}. Give a tensor or a module."
        )
    tensors = [*trained.parameters()] if isinstance(trained, nn.Module) else [trained]
    if any(isinstance(tensor, Sharded) for tensor in tensors):
        raise UsageError("all ranks share what is sharded. Give slt.per_rank only what is plain.")
    for tensor in tensors:
        _histories[tensor] = _History(may_differ=True)
        _end_trial(tensor)
    return trained


class DriftWatch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.number = job.register(self)
        # How many forward and backward passes sharded models have made.
        self._uses = 0

    def before_step(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._job.size == 1:
            return
        for tensor in (t for t in tensors if t.requires_grad and _is_plain(t)):
            history = _histories.setdefault(tensor, _History())
            if _trials and tensor in _trials and _trials[tensor].has_failed:
                raise UsageError(
                    f"optimizer.step(){script_line()} trains a tensor of shape "
                    f"{tuple(tensor.shape)} that is not sharded, and the ranks' copies have "
                    "drifted apart. Make it a part of the model before fully_shard, or call "
                    "fully_shard on its module too. If they should differ, give it to slt.per_rank."
                )
            if history.may_differ or history.uses_at_last_step == self._uses:
                continue
            history.steps, history.uses_at_last_step = history.steps + 1, self._uses
            _end_trial(tensor)
            if history.steps.bit_count() == 1:
                _trials[tensor] = _Trial(tensor, history.steps)

    def before_forward(self, arguments: Any) -> None:
        for given in pytree.tree_leaves(arguments) if _trials else ():
            if isinstance(given, torch.Tensor) and given.requires_grad and not given.is_nested:
                alike = {tensor for tensor in _trials if _is_shaped_like(given, tensor)}
                for tensor in alike.intersection(_leaves_of(given) if alike else ()):
                    per_rank(tensor)

    def after_use(self) -> None:
        self._uses += 1
        if _trials and not all(trial.checksum for trial in _trials.values()):
            self._job.ask(self, 0)

    def after_backward(self) -> None:
        """Within the outermost graph. Those of its reentrant checkpoints have higher numbers."""
        graph = torch._C._current_graph_task_id()
        for trial in _trials.values():
            trial.saw_pass = True
            trial.shared_pass |= trial.last_graph >= graph
        self.after_use()

    def serve(self, _service: int, _subject: float) -> None:
        """Each tensor looks for its values among those of its kind, on any rank that has some."""
        own: dict[str, list[str]] = {}
        for tensor, trial in [*_trials.items()]:
            if _is_plain(tensor):
                trial.checksum = trial.checksum or checksum(tensor.detach())
                own.setdefault(trial.kind, []).append(trial.checksum)
            else:  # it has been sharded since
                _end_trial(tensor)
        by_rank = [*map(json.loads, self._job.all_gather_texts(json.dumps(own)))]
        for trial in _trials.values():
            trial.differs = any(
                trial.checksum not in each[trial.kind] for each in by_rank if trial.kind in each
            )


# The first call is at a meeting.
drift_watch_of = functools.cache(DriftWatch)


def _end_trial(tensor: torch.Tensor) -> None:
    if _trials and (trial := _trials.pop(tensor, None)) is not None:
        trial.hook.remove()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Other libraries' sharded tensors are subclasses too."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_leaf
        and tensor.layout == torch.strided
        and not tensor.is_meta
    )


def _is_shaped_like(batch: torch.Tensor, tensor: torch.Tensor) -> bool:
    """What serves all samples, as a soft prompt does, is no input. A parameter mostly does."""
    if not _is_plain(tensor) or tensor.dim() == 0:
        return False
    if isinstance(tensor, nn.Parameter):
        return bool(tensor.shape == batch.shape)
    return bool(tensor.shape[:1] == batch.shape[:1])


def _leaves_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.grad_fn is None:
        yield tensor
    seen, waiting = {None}, [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch._C._functions.AccumulateGrad):
                yield node.variable
