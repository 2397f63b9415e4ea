"""Gives a sharded model's modules the methods that read and write all their tensors."""

import functools

from torch import nn

from shardlib.torch._blanks import replace_meta_buffers, to_empty
from shardlib.torch._job import Job
from shardlib.torch._override import Override
from shardlib.torch._pretrained import savers_of, saves_on_this_rank
from shardlib.torch._state_dict import load_own_tensors, state_dict


def adapt_storing(job: Job, model: nn.Module) -> None:
    """At a meeting."""
    replace_meta_buffers(job, model)
    savers = savers_of(job)
    for module in model.modules():
        Override(module, "to_empty", to_empty)
        if next(module.parameters(), None) is not None:
            Override(module, "state_dict", functools.partial(state_dict, job))
        if module._parameters:
            Override(module, "_load_from_state_dict", load_own_tensors)
        if hasattr(type(module), "save_pretrained"):
            Override(module, "save_pretrained", savers.save)
        if hasattr(type(module), "should_save_on_this_rank"):
            Override(module, "should_save_on_this_rank", saves_on_this_rank)
