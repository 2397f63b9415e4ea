"""AdamW in one pass over memory."""

import contextlib
import mmap
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch.optim.adamw import adamw

from shardlib._c import Function, Handle, structure
from shardlib.errors import UsageError
from shardlib.torch._dlpack import DTYPES
from shardlib.torch._job import started
from shardlib.torch._modules import weights_of
from shardlib.torch._tensor import wrap
from shardlib.torch._values import Values
from shardlib.torch._weights import Weights

_Piece = structure(
    "adamw_piece",
    count=c_int64,
    weights=c_void_p,
    gradient=c_void_p,
    gradient_scale=c_void_p,
    exp_avg=c_void_p,
    exp_avg_sq=c_void_p,
    copy=c_void_p,
    copy_dtype=c_int,
    update=c_int64,
    lr=c_double,
    weight_decay=c_double,
    beta1=c_double,
    beta2=c_double,
    eps=c_double,
    reserved=c_uint64 * 4,
)
_update = Function("adamw_update", Handle, POINTER(_Piece), c_size_t, c_void_p)

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LEAST_MAPPED_BYTES = 1 << 20


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` for sharded parameters, with the same groups and the same state.

    One pass applies the clip, updates the moments and the weights, and writes `param_dtype`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`foreach` and `fused` choose among PyTorch's kernels, so they change nothing here."""
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            updated = [
                (group, parameter, _weights_of(parameter))
                for group in self.param_groups
                for parameter in group["params"]
                if parameter.grad is not None
            ]
            pieces = []
            for group, parameter, weights in updated:
                state = self._state_of(parameter, group)
                if _suits_kernel(weights, state, group):
                    pieces.append(_piece_of(weights, state, group))
                else:
                    _update_with_pytorch(parameter, state, group)
            if pieces and (job := started()) is not None:
                _update(job.handle, (_Piece * len(pieces))(*pieces), len(pieces), job.stream)
            torch.autograd.graph.increment_version([parameter for _, parameter, _ in updated])
        return loss

    def _state_of(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            for key in (*_MOMENTS, "max_exp_avg_sq") if group["amsgrad"] else _MOMENTS:
                state[key] = _new_moment(parameter)
        return state


def _weights_of(parameter: torch.Tensor) -> Weights:
    if (weights := weights_of(parameter)) is None:
        raise UsageError(
            "slt.AdamW has a parameter that is not sharded. Call slt.fully_shard(model) once the "
            "model is complete, with any adapters, and before the first step."
        )
    return weights


def _new_moment(parameter: torch.Tensor) -> torch.Tensor:
    """A CPU maps it apart, since on the heap it would take the room that activations have left."""
    weights = _weights_of(parameter)
    local = weights.local
    if parameter.dim() == 0:
        return torch.zeros_like(parameter)
    if local.is_cpu and local.nbytes >= _LEAST_MAPPED_BYTES:
        pages = mmap.mmap(-1, local.nbytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        run = torch.frombuffer(pages, dtype=local.dtype)
    else:
        run = torch.zeros_like(local)
    return wrap(Values(weights.job, f"a moment of {weights.name}", weights.cut, run))


def _suits_kernel(weights: Weights, state: dict[str, Any], group: dict[str, Any]) -> bool:
    return (
        weights.gradient is not None
        and len(weights.cut.shape) > 0
        and not (group["amsgrad"] or group["maximize"])
        and {weights.dtype, *(state[key].dtype for key in _MOMENTS)} == {torch.float32}
    )


def _piece_of(weights: Weights, state: dict[str, Any], group: dict[str, Any]) -> Any:
    assert weights.gradient is not None
    gradient, scale = weights.gradient.unscaled()
    own, copy = weights.edit_with_copy("AdamW")
    return _Piece(
        own.numel(),
        own.data_ptr(),
        gradient.data_ptr(),
        None if scale is None else scale.data_ptr(),
        *(state[key].sharded_values.local.data_ptr() for key in _MOMENTS),
        None if copy is None else copy.data_ptr(),
        0 if copy is None else DTYPES[copy.dtype],
        int(state["step"].add_(1)),
        *map(float, (group["lr"], group["weight_decay"], *group["betas"], group["eps"])),
    )


def _update_with_pytorch(
    parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    adamw(
        [parameter],
        [parameter.grad],
        *([state[key]] for key in _MOMENTS),
        [state["max_exp_avg_sq"]] if group["amsgrad"] else [],
        [state["step"]],
        foreach=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
    )
