"""Shards an unmodified `nn.Module` on CPUs, through module hooks, the C interface and DLPack.

Hooks acquire a unit around its forward and its backward, point its parameters at the place where it
is gathered, and move each gradient into the unit's buffer.
"""

import ctypes
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import binding
import torch
from binding import ShardlibError, call, result_of
from torch import nn
from torch.utils._pytree import tree_leaves


class Group:
    """The ranks that torchrun, mpirun or srun has started, or this process alone."""

    def __init__(self) -> None:
        self.handle = result_of("group_connect", None)
        self.rank: int = result_of("group_rank", self.handle).value
        self.size: int = result_of("group_size", self.handle).value

    def barrier(self) -> None:
        call("barrier", self.handle, None)

    def close(self) -> None:
        call("group_destroy", self.handle)


@dataclass(eq=False)
class Unit:
    index: int
    name: str
    # Each parameter, with its values while the unit is acquired and while it is not.
    parameters: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = field(default_factory=list)
    acquires: int = 0
    # The ids of its trained parameters, and of those that this backward pass has not reached.
    trained: list[int] = field(default_factory=list)
    waiting: set[int] = field(default_factory=set)
    # As of the start of its forward.
    first_node: int = 0
    writes: int = 0

    def __str__(self) -> str:
        return f"'{self.name}'" if self.name else "the root"

    def holds(self, other: "Unit") -> bool:
        return self is other or not self.name or other.name.startswith(f"{self.name}.")

    def count_writes(self) -> int:
        return sum(parameter._version for parameter, _, _ in self.parameters)


def tensors_in(output: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif is_dataclass(leaf):
            found += tensors_in(vars(leaf))
    return found


class FullySharded:
    """Collective. `units` are submodules, in the order in which their forward passes start.

    The module then computes in `dtype`. A parameter has its values only inside its own unit's
    forward and backward, and reads as NaN elsewhere. Every rank must start from the same weights,
    and run the same units, each at most once for a `backward`.
    """

    def __init__(
        self,
        world: Group,
        module: nn.Module,
        units: Iterable[nn.Module],
        dtype: torch.dtype = torch.float32,
        strategy: str = "full_shard",
    ) -> None:
        self.world = world
        names = {submodule: name for name, submodule in module.named_modules()}
        modules = [module, *units]
        self._units = [Unit(index, names[each]) for index, each in enumerate(modules)]
        # The units whose backward has begun and not ended, from the outermost in.
        self._open: list[Unit] = []
        self._ended: set[Unit] = set()
        self._is_in_backward = False
        self._module = module
        self._buffers: dict[str, torch.Tensor] = {}

        tensors = self._create(module, dtype, strategy)
        self._point_at_units(tensors)
        for unit, each in zip(self._units, modules, strict=True):
            each.register_forward_pre_hook(partial(self._before_forward, unit), prepend=True)
            each.register_forward_hook(partial(self._after_forward, unit), always_call=True)

    def backward(self, loss: torch.Tensor, weight: float = 1) -> None:
        """Collective. `loss` is a micro-batch's mean, and `weight` its count of tokens, say."""
        value = loss.detach().float()
        call("fsdp_begin_backward_pass", self.handle, weight, value.data_ptr(), None)
        self._is_in_backward = True
        try:
            loss.backward()
        finally:
            self._is_in_backward = False
        while self._open:
            self._end_backward(self._open.pop())
        self._ended.clear()
        self._take_back_buffers()
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None:
                raise ShardlibError(f"{name} was frozen or absent at first. Shard the module anew.")

    def close(self) -> None:
        """The memory goes when the module and any optimizer have gone too."""
        call("fsdp_destroy", self.handle)

    def _create(self, module: nn.Module, dtype: torch.dtype, strategy: str) -> list[torch.Tensor]:
        """Returns the tensors by id. Buffers that are not saved or not fp32 stay PyTorch's."""
        model = result_of("model_create")
        ids: dict[torch.Tensor, int] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor in ids:
                call("model_tie", model, name.encode(), ids[tensor])
            elif isinstance(tensor, nn.Parameter) or tensor.dtype == torch.float32:
                role = binding.TRAINED if tensor.requires_grad else binding.FROZEN
                options = binding.ModelAddOptions(
                    role=role if isinstance(tensor, nn.Parameter) else binding.AVERAGED_BUFFER
                )
                shape = (ctypes.c_int64 * tensor.dim())(*tensor.shape)
                added = result_of("model_add", model, name.encode(), tensor.dim(), shape, options)
                ids[tensor] = added.value
                if not isinstance(tensor, nn.Parameter):
                    self._buffers[name] = tensor
        for unit in self._units[1:]:
            result_of("model_add_unit", model, unit.name.encode())
        tensors = list(ids)

        def read(_context: None, tensor: int, first: int, count: int, values: int) -> int:
            try:
                run = tensors[tensor].detach().reshape(-1)[first : first + count]
                run = run.to("cpu", torch.float32).contiguous()
            except RuntimeError:  # ctypes would swallow it, and report success
                return 1
            ctypes.memmove(values, run.data_ptr(), run.nbytes)
            return 0

        options = binding.FsdpOptions(
            param_dtype=binding.DTYPES[dtype],
            strategy=binding.STRATEGIES[strategy],
            overwrites_gradients=True,
            initial_values=binding.InitialValues(read),
        )
        self.handle = result_of("fsdp_create", self.world.handle, model, options)
        call("model_destroy", model)
        return tensors

    def _point_at_units(self, tensors: list[torch.Tensor]) -> None:
        members: list[list[int]] = [[] for _ in self._units]
        for index in range(len(tensors)):
            members[result_of("fsdp_unit_of", self.handle, index).value].append(index)
        for unit in self._units:
            call("fsdp_acquire", self.handle, unit.index, binding.FORWARD, None)
            for index in members[unit.index]:
                tensor = tensors[index]
                whole = tensor.data = binding.borrow("fsdp_weights_to_dlpack", self.handle, index)
                if isinstance(tensor, nn.Parameter):
                    # Another unit may have its memory, and a stale value would pass unseen.
                    absent = torch.tensor(torch.nan, dtype=whole.dtype).expand_as(whole)
                    unit.parameters.append((tensor, whole, absent))
                if tensor.requires_grad:
                    unit.trained.append(index)
                    tensor.register_post_accumulate_grad_hook(partial(self._take, unit, index))
            unit.acquires = 1
            self._release(unit)

    def _acquire(self, unit: Unit, for_pass: int) -> None:
        call("fsdp_acquire", self.handle, unit.index, for_pass, None)
        unit.acquires += 1
        for parameter, whole, _ in unit.parameters:
            parameter.data = whole

    def _release(self, unit: Unit) -> None:
        call("fsdp_release", self.handle, unit.index, None)
        unit.acquires -= 1
        for parameter, _, absent in unit.parameters if unit.acquires == 0 else []:
            parameter.data = absent

    def _take_back_buffers(self) -> None:
        """A forward that assigns to a buffer has put another tensor in its place."""
        for name, own in self._buffers.items():
            if (current := self._module.get_buffer(name)) is not own:
                path, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(path), attribute, own.copy_(current.detach()))

    def _before_forward(self, unit: Unit, _module: nn.Module, _inputs: Any) -> None:
        self._acquire(unit, binding.FORWARD)
        unit.first_node = torch.autograd._get_sequence_nr()
        unit.writes = unit.count_writes()

    def _after_forward(self, unit: Unit, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self._release(unit)
        if unit.count_writes() != unit.writes:
            raise ShardlibError(f"the forward of {unit} writes to a parameter. It must not.")
        for tensor in tensors_in(output):
            # An in-place change to a view leaves only its base's node. An older node is an input's.
            for node in tensor.grad_fn, getattr(tensor._base, "grad_fn", None):
                if node is not None and node._sequence_nr() >= unit.first_node:
                    node.register_prehook(partial(self._begin_backward, unit))

    def _begin_backward(self, unit: Unit, _gradients: Any) -> None:
        """Autograd runs the newest node first, so all units that began later have ended."""
        if not self._is_in_backward:
            raise ShardlibError("call FullySharded.backward(loss), not loss.backward().")
        if unit in self._open:
            return
        if unit in self._ended:
            raise ShardlibError(f"{unit} ran twice for one loss. Do not make it a unit.")
        while self._open and not self._open[-1].holds(unit):
            self._end_backward(self._open.pop())
        for outer in self._units[: unit.index + 1]:
            if outer.holds(unit) and outer not in self._open:
                call("fsdp_acquire_gradients", self.handle, outer.index, None)
                self._acquire(outer, binding.BACKWARD)
                outer.waiting = set(outer.trained)
                self._open.append(outer)

    def _take(self, unit: Unit, index: int, parameter: torch.Tensor) -> None:
        """Autograd calls this once it has summed all uses of a parameter."""
        if unit not in self._open:
            raise ShardlibError(f"a parameter of {unit} is used outside that unit's forward.")
        buffer = binding.borrow("fsdp_gradient_to_dlpack", self.handle, index)
        gradient = parameter.grad.to_dense()
        buffer.copy_(gradient) if index in unit.waiting else buffer.add_(gradient)
        unit.waiting.discard(index)
        parameter.grad = None

    def _end_backward(self, unit: Unit) -> None:
        for index in unit.waiting:
            call("fsdp_mark_unused", self.handle, index, None)
        self._release(unit)
        self._ended.add(unit)
        call("fsdp_finish_backward", self.handle, unit.index, None)


class AdamW:
    """Collective. `torch.optim.AdamW` on the shards, with clipping and checkpoints."""

    def __init__(
        self,
        model: FullySharded,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        options = binding.OptimizerOptions(binding.ADAMW, 0, lr, weight_decay, *betas, eps)
        self._handle = result_of("optimizer_create", model.handle, options)
        self._steps = ctypes.c_int64()
        self._weights, self._state = (result_of("state_create", model.world.handle) for _ in "ab")
        call("state_add_fsdp", self._weights, model.handle)
        call("state_add_fsdp", self._state, model.handle)
        call("state_add_optimizer", self._state, self._handle)
        call("state_add_integer", self._state, b"steps", self._steps)

    @property
    def steps(self) -> int:
        return self._steps.value

    def set_lr(self, lr: float) -> None:
        call("optimizer_set_lr", self._handle, lr, None)

    def step(self, max_norm: float = 0) -> Any:
        """Collective. Its report has the mean `loss` of all ranks, `grad_norm` and `skipped`."""
        report = result_of("step", self._handle, max_norm, None)
        self._steps.value += 1
        return report

    def save(self, folder: str | os.PathLike[str]) -> None:
        call("save", self._state, os.fsencode(folder), None)

    def load(self, folder: str | os.PathLike[str]) -> None:
        call("load", self._state, os.fsencode(folder), None)

    def export_weights(self, folder: str | os.PathLike[str]) -> None:
        call("export_weights", self._weights, os.fsencode(folder), None)

    def close(self) -> None:
        call("state_destroy", self._weights)
        call("state_destroy", self._state)
        call("optimizer_destroy", self._handle)
