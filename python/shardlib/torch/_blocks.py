"""Finds the modules of a model that make good units."""

from torch import nn


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists. One that is most of its list is searched instead."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return [block for child in module.children() for block in blocks_of(child)]
    whole, blocks = _size(module), []
    for member in module.children():
        if (size := _size(member)) > 0:
            blocks += (blocks_of(member) if 2 * size > whole else []) or [member]
    return blocks
