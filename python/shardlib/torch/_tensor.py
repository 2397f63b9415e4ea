"""The tensors that a script sees in place of its parameters, gradients and optimizer state.

They have the whole tensor's shape, and no memory. PyTorch hands each operation on one to
`__torch_dispatch__`, in backward too, so none can read a weight that is not there.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._values import Link, Values

_Kind = TypeVar("_Kind", bound="Sharded")


class Sharded(torch.Tensor):
    """Some `Values`, or a view of them."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    # It is set by _dispatch.py, which builds on this module.
    dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

    _link: Link
    # The values' model lasts as long as a tensor refers to it.
    _model: object
    # A meta tensor with this one's geometry, on which views are worked out.
    outline: torch.Tensor
    # The dtype that the values are converted to before they are viewed.
    read_dtype: torch.dtype
    is_entire: bool
    _is_alias: bool

    @classmethod
    def make(cls: type[_Kind], link: Link, outline: torch.Tensor, read_dtype: torch.dtype) -> _Kind:
        values, offset = link.values, outline.storage_offset()
        made: _Kind = torch.Tensor._make_wrapper_subclass(
            cls,
            outline.shape,
            outline.stride(),
            offset,
            dtype=outline.dtype,
            device=values.job.device,
        )
        made._link, made.outline, made.read_dtype, made._is_alias = link, outline, read_dtype, True
        made._model = values.model
        made.is_entire = (
            outline.shape == values.cut.shape
            and outline.dtype == read_dtype
            and outline.is_contiguous()
            and offset == 0
        )
        return made

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return Sharded.dispatch(operation, args, kwargs or {})

    @property
    def sharded_values(self) -> Values:
        return self._link.values

    def viewed(self, outline: torch.Tensor) -> "Sharded":
        if torch.is_inference_mode_enabled() and not self.is_inference():
            with torch.inference_mode(False):  # a view shares its base's count of versions
                return Sharded.make(self._link, outline, self.read_dtype)
        return Sharded.make(self._link, outline, self.read_dtype)

    def over(self, flat: torch.Tensor) -> torch.Tensor:
        """This view of the whole values."""
        outline = self.outline
        if outline.dtype != self.read_dtype:
            flat = flat.view(outline.dtype)
        return flat.as_strided(outline.shape, outline.stride(), outline.storage_offset())

    def full_tensor(self) -> torch.Tensor:
        """A plain copy, outside autograd."""
        values = self.sharded_values
        values.job.settle([values])
        whole = self.over(values.whole().to(self.read_dtype))
        return whole if self.is_entire else whole.clone()

    def unrounded(self) -> torch.Tensor:
        """The same in the values' own dtype, for an edit of other values."""
        is_converted = self.dtype == self.read_dtype != self.sharded_values.dtype
        return self.over(self.sharded_values.whole()) if is_converted else self.full_tensor()

    # The methods below would reach for the memory without asking the dispatcher.

    @property
    def data(self) -> "Sharded":
        return self.viewed(self.outline)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        values = self.sharded_values
        if isinstance(new, Sharded) and new._link is self._link and new.is_entire:
            return
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                f"{values.name} is sharded, so it cannot take another shape, dtype or device. "
                "Make that change before fully_shard."
            )
        if self._is_alias:
            raise UsageError(
                f"`.data =` on a view of {values.name} would not reach its shards. "
                "Edit it in place, as with `.data.copy_(...)`."
            )
        values.job.settle([values])
        del self._link
        values.leave_copy()  # `backup = p.data` keeps the old values, as it does in PyTorch
        self._link = Link(values)
        self.data.copy_(new.detach())
        if isinstance(new, Sharded):
            self._link.twin, new._link.twin = weakref.ref(new._link), weakref.ref(self._link)

    def data_ptr(self) -> int:
        values = self.sharded_values
        if values.job.is_computing and (first := values.address(self.read_dtype)) is not None:
            return first + int(self.storage_offset() * self.itemsize)
        raise UsageError(
            f"{values.name} is sharded, so it has no address here. Work on a copy, from .clone()."
        )

    def share_memory_(self) -> "Sharded":
        raise UsageError(
            f"{self.sharded_values.name} is sharded, so it has no memory to share with another "
            "process. Share a plain copy, from copy.deepcopy(model)."
        )

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # an edit of this copy would be lost
        return array

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.full_tensor().__dlpack__(**options)

    def __format__(self, specification: str) -> str:
        if self.dim() == 0:
            return format(self.item(), specification)
        return object.__format__(self, specification)

    def __repr__(self, **_options: Any) -> str:
        """It shows no values, so that a debugger on one rank starts no collective."""
        kind, name = type(self).__name__, self.sharded_values.name
        return f"{kind}({name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def _plain_copy(self) -> torch.Tensor:
        return self.full_tensor().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self._plain_copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)


class ShardedParameter(Sharded, nn.Parameter):
    """What `fully_shard` turns each parameter into. A copy of one is plain and whole."""

    # This hides them from autograd, which would call them before the gradient is complete.
    _post_accumulate_grad_hooks: dict[int, Callable[[torch.Tensor], None]] | None = None

    def _plain_copy(self) -> torch.Tensor:
        return nn.Parameter(self.full_tensor(), self.requires_grad)


class StandIn(Sharded):
    """A parameter that reads as `param_dtype`. Writes to it reach the values unrounded.

    It is no leaf of autograd's graph, so it passes what concerns training on to the parameter.
    """

    parameter: Sharded

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.autograd.grad:  # a shortcut has used the parameter, and not this
            outputs, inputs = args
            args = outputs, [t.parameter if isinstance(t, StandIn) else t for t in inputs]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def of(cls, parameter: Sharded, dtype: torch.dtype) -> "StandIn":
        outline = torch.empty(parameter.shape, dtype=dtype, device="meta")
        made = cls.make(parameter._link, outline, dtype)
        made.parameter = parameter
        return made

    @property
    def data(self) -> Sharded:
        """It is unrounded, since scripts use it to compute a parameter's next values."""
        return self.parameter.data

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        self.parameter.data = new

    @property
    def grad(self) -> torch.Tensor | None:
        return self.parameter.grad

    @grad.setter
    def grad(self, new: torch.Tensor | None) -> None:
        self.parameter.grad = new

    @property
    def requires_grad(self) -> bool:
        return bool(self.parameter.requires_grad)

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        self.parameter.requires_grad = trains

    def register_hook(self, hook: Any) -> Any:
        return self.parameter.register_hook(hook)

    def requires_grad_(self, requires_grad: bool = True) -> "StandIn":
        self.requires_grad = requires_grad
        return self


def _owner(kind: type[_Kind], values: Values) -> _Kind:
    outline = torch.empty(values.cut.shape, dtype=values.dtype, device="meta")
    made = kind.make(Link(values), outline, values.dtype)
    made._is_alias = False
    return made


def wrap(values: Values, kind: type[Sharded] = Sharded) -> Sharded:
    return _owner(kind, values)


def all_of(tensor: Any) -> Values | None:
    """The values, if the tensor is all of them in their own dtype."""
    is_all = isinstance(tensor, Sharded) and tensor.is_entire
    return tensor.sharded_values if is_all and tensor.dtype == tensor.sharded_values.dtype else None


def trade_places(plain: torch.Tensor, sharded: Sharded) -> None:
    """The script's object becomes the sharded tensor, so whatever refers to it follows."""
    vars(plain).update(vars(sharded))
    plain.__class__, sharded.__class__ = type(sharded), type(plain)
    torch._C._swap_tensor_impl(plain, sharded)


def turn_into_shards(parameter: nn.Parameter, values: Values) -> None:
    other = _owner(ShardedParameter, values).requires_grad_(parameter.requires_grad)
    gradient, hooks = parameter.grad, parameter._backward_hooks
    other._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
    trade_places(parameter, other)
    if hooks:
        parameter._backward_hooks = hooks
    if gradient is not None and not gradient.is_meta:
        parameter.grad = gradient
    if other.requires_grad:
        other.register_hook(_refuse_earlier_graph)


def _refuse_earlier_graph(_gradient: torch.Tensor) -> None:
    raise UsageError("this loss was computed before fully_shard. Call fully_shard first.")
