"""`save_pretrained`. One rank writes each folder, and the others only serve its gathers."""

import contextlib
import functools
import importlib
import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardlib.errors import FileError, UsageError
from shardlib.torch._job import Job, Pause
from shardlib.torch._tensor import Sharded
from shardlib.torch._values import Values


class Savers:
    """The ranks that have called `save_pretrained`. Any others serve from where they wait."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.number = job.register(self)
        self._text = ""
        self._is_saving = False

    def serve(self, _service: int, _subject: float) -> list[str]:
        return self._job.all_gather_texts(self._text)

    def save(self, module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_saving:  # one model's method calls another's
            return method(*args, **kwargs)
        call = inspect.signature(method).bind(*args, **kwargs)
        self._job.settle()
        self._is_saving = True
        try:
            is_willing = call.arguments.get("is_main_process", True)
            writes = self._choose_writer(next(iter(call.arguments.values())), is_willing)
            return self._on_all(lambda: _write(module, method, call) if writes else None)
        finally:
            self._is_saving = False

    def _exchange(self, text: str) -> list[str]:
        self._job.pause(Pause.SAVE)
        self._text = text
        try:
            texts: list[str] = self._job.ask(self, 0)
        finally:
            self._text = ""
        return texts

    def _on_all(self, work: Callable[[], Any]) -> Any:
        """Returns when all callers have done theirs. If any has raised, all do."""
        try:
            result = work()
        except Exception as error:
            self._exchange(f"{type(error).__name__}: {error}")
            raise
        for rank, report in enumerate(self._exchange("")):
            if report:
                kind = UsageError if report.startswith(UsageError.__name__) else FileError
                raise kind(f"save_pretrained has failed on rank {rank}, with {report}")
        return result

    def _choose_writer(self, folder: Any, is_willing: bool) -> bool:
        """Paths cannot tell if two hosts share a folder, so ranks claim it, the lowest first."""
        tokens = self._exchange(uuid.uuid4().hex if is_willing else "")
        first, token = next(((rank, t) for rank, t in enumerate(tokens) if t), (None, ""))
        with contextlib.ExitStack() as claims:

            def claim() -> bool:
                path = os.path.join(folder, f".shardlib-writer-{token}")
                try:
                    os.makedirs(folder, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(path)
                        claims.callback(os.rmdir, path)
                        return True
                except OSError as error:
                    raise FileError(f"cannot write in '{folder}': {error.strerror}.") from error
                return False

            is_first = self._on_all(lambda: self._job.rank == first and claim())
            return bool(self._on_all(lambda: is_first or (is_willing and claim())))


savers_of = functools.cache(Savers)


def saves_on_this_rank(_module: nn.Module, _method: Any, is_main_process: bool) -> bool:
    """Under torch.distributed, transformers would leave all but rank 0's folder empty."""
    return is_main_process


def _write(module: nn.Module, method: Any, call: inspect.BoundArguments) -> Any:
    """The tensors go to host memory, so that no GPU needs room for the whole model."""
    is_peft = type(module).__module__.startswith("peft.")
    if not is_peft and "state_dict" not in call.signature.parameters:
        return method(*call.args, **call.kwargs)
    options = call.arguments.setdefault("kwargs", {}) if is_peft else call.arguments
    tensors = options.get("state_dict")
    if tensors is None:
        kept = module.state_dict(keep_vars=True)
        tensors = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in kept.items()}
    wanted = _of_adapters(module, tensors, call) if is_peft else None
    gather = functools.cache(lambda values: values.whole().cpu())
    options["state_dict"] = {
        key: each.over(gather(each.sharded_values))
        if isinstance(each, Sharded) and (wanted is None or each.sharded_values in wanted)
        else each
        for key, each in tensors.items()
    }
    return method(*call.args, **call.kwargs)


def _of_adapters(
    model: Any, tensors: Mapping[str, Any], call: inspect.BoundArguments
) -> set[Values]:
    """What peft will write, so that its base model is never gathered."""
    pick = importlib.import_module("peft").get_peft_model_state_dict
    embeddings = call.arguments.get("save_embedding_layers", "auto")
    return {
        each.sharded_values
        for adapter in model.peft_config
        for each in pick(model, tensors, adapter, save_embedding_layers=embeddings).values()
        if isinstance(each, Sharded)
    }
