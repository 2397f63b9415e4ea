"""`fully_shard`."""

import os
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._backward import divert_gradient
from shardlib.torch._bank import Options
from shardlib.torch._blocks import blocks_of
from shardlib.torch._checks import check_model, check_options, names_of, watch_wrappers
from shardlib.torch._drift import drift_watch_of
from shardlib.torch._elementwise import checksum
from shardlib.torch._job import Job, start
from shardlib.torch._model import ShardedModel
from shardlib.torch._modules import adapt
from shardlib.torch._step import watch_optimizers
from shardlib.torch._stored_modules import adapt_storing
from shardlib.torch._table import Table
from shardlib.torch._table_modules import divert_lookups, folder_of, tables_of
from shardlib.torch._tensor import turn_into_shards
from shardlib.torch._weights import BankedWeights

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(
    model: Model,
    *,
    units: Iterable[nn.Module] | None = None,
    tables: Iterable[nn.Module] = (),
    table_folder: str | os.PathLike[str] | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    strategy: str = "full_shard",
    copying_gather: bool = False,
) -> Model:
    """Shards a model's parameters and gradients over the ranks, in place, and returns the model.

    Every rank calls it, and starts from rank 0's parameters and buffers.

    Args:
        units: the modules whose parameters are gathered together. By default, its blocks.
        tables: embeddings that stay cut by rows. Only the rows that are looked up travel.
        table_folder: if given, CPU ranks keep the tables' rows in files there, and not in memory.
        param_dtype: what forward and backward compute in. The parameters keep their own dtype.
        reduce_dtype: what gradients are summed in. The default is float32.
        strategy: "full_shard", "shard_grad_op", "no_shard" or "hybrid_shard".
        copying_gather: copy units even where ranks could read each other's memory.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"fully_shard takes an nn.Module, and not a {type(model).__name__}.")
    job = start(next((p.device for p in model.parameters() if not p.is_meta), None))
    job.settle()
    job.meet("fully_shard")
    with job.together():
        check_options(strategy, param_dtype=param_dtype, reduce_dtype=reduce_dtype)
        check_model(model)
        for tensor in (*model.parameters(), *model.buffers()):
            start(None if tensor.is_meta else tensor.device)
        unit_names = names_of(model, blocks_of(model) if units is None else units, "units")
        is_sparse_table = tables_of(model, tables)
        folder = folder_of(table_folder, job.device)
    options = Options(unit_names, reduce_dtype or torch.float32, strategy, bool(copying_gather))
    job.meet(
        "fully_shard",
        "\n".join(
            [*_describe(model, is_sparse_table), f"the {options}", f"the param_dtype {param_dtype}"]
        ),
        "Give every rank the same model and options.",
    )

    sharded = ShardedModel(job, options)
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    statistical = {p for m in model.modules() if _keeps_statistics(m) for p in m.parameters()}
    for index, (parameter, own) in enumerate(names.items()):
        converts = parameter.is_floating_point() and parameter.itemsize > 1
        dtype = param_dtype if converts and parameter not in statistical else None
        declared = (sharded, index, own, parameter, dtype or parameter.dtype)
        sharded.weights.append(
            Table(*declared, is_sparse_table[parameter], folder)
            if parameter in is_sparse_table
            else BankedWeights(*declared)
        )

    with torch.no_grad():
        parameters = list(names)
        sharded.build(lambda weights: _as_on_rank_0(job, parameters[weights.index]))
        for buffer in model.buffers():
            if not buffer.is_meta and buffer.layout == torch.strided and job.size > 1:
                first = _as_on_rank_0(job, buffer)
                if first is not None and checksum(first) != checksum(buffer):
                    buffer.copy_(first)
    nodes = []
    for parameter, weights in zip(parameters, sharded.weights, strict=True):
        turn_into_shards(parameter, weights)
        nodes.append(divert_gradient(parameter, weights))
    adapt_storing(job, model)
    entries = [*map(model.get_submodule, unit_names), *divert_lookups(model)]
    adapt(job, model, entries, nodes, param_dtype)
    drift_watch_of(job)
    watch_optimizers(model)
    watch_wrappers()
    return model


def _keeps_statistics(module: nn.Module) -> bool:
    """PyTorch's kernels want their parameters in the dtype of the running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def _describe(model: nn.Module, is_sparse_table: dict[nn.Parameter, bool]) -> list[str]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return [
        f"'{name}', {t.dtype} {tuple(t.shape)}"
        + (", trained" if t.requires_grad else "")
        + (", on the meta device" if t.is_meta else "")
        + (f", a table with sparse={is_sparse_table[t]}" if t in is_sparse_table else "")
        for name, t in tensors
    ]


def _as_on_rank_0(job: Job, tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_meta:
        return None
    if job.rank == 0:
        whole = tensor.detach().contiguous()
    else:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    job.broadcast(whole)
    return whole
