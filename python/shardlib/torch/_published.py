"""Finds a model's tensors in stored ones. For a model of transformers, that follows its rules."""

import copy
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardlib.errors import FileError
from shardlib.torch._store import State

# Buffers that earlier versions of transformers stored, and that are now computed.
_ONCE_STORED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")

Shapes = Mapping[str, torch.Size]


@dataclass
class Matching:
    # For each stored tensor that is used, its entry once the rules have been applied.
    targets: dict[str, str] = field(default_factory=dict)
    rules: list[Callable[[State], None]] = field(default_factory=list)
    # The entries that will be filled, as they are called before the rules.
    found: set[str] = field(default_factory=set)
    unexpected: list[str] = field(default_factory=list)
    # Those of them that belong to a head which this class of model does not have.
    heads: set[str] = field(default_factory=set)

    def take(self, stored: str, entry: str) -> None:
        self.targets[stored] = entry
        self.found.add(entry)


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """The outermost models of transformers in it, each by the start of its tensors' names."""
    utils = sys.modules.get("transformers.modeling_utils")
    found: dict[str, Any] = {}
    for name, module in model.named_modules() if utils else ():
        if utils and isinstance(module, utils.PreTrainedModel) and not name.startswith((*found,)):
            found[f"{name}." if name else ""] = module
    return found


def config_files(model: nn.Module) -> dict[str, str]:
    """What a folder needs beside a model's weights for transformers to open it."""
    if (pretrained := pretrained_models(model).get("")) is None:
        return {}
    config = copy.deepcopy(pretrained.config)
    config.architectures, config.dtype = [type(pretrained).__name__], pretrained.dtype
    files = {"config.json": config.to_json_string()}
    if pretrained.can_generate():
        files["generation_config.json"] = pretrained.generation_config.to_json_string()
    return files


def match(
    model: nn.Module, entries: Mapping[str, str], stored: Shapes, is_published: bool
) -> Matching:
    """`entries` has the entry for each key of the model's state dict."""
    matching = Matching()
    pretrained = pretrained_models(model)
    is_wrapped = "" not in pretrained
    if len(pretrained) == 1 and not (is_wrapped and entries.keys() & stored.keys()):
        ((start, inner),) = pretrained.items()
        _Converter(inner, start, entries, stored, matching).run(is_published)
        return matching
    for name in stored:
        matching.take(name, entries[name]) if name in entries else matching.unexpected.append(name)
    return matching


class _Converter:
    """Turns the conversions of transformers into the library's rules, which move no values."""

    def __init__(
        self, model: Any, start: str, entries: Mapping[str, str], stored: Shapes, matching: Matching
    ) -> None:
        self._model, self._stored, self._matching = model, stored, matching
        # peft moves each layer that it adapts into a wrapper.
        self._keys = {
            re.sub(r"\.(base_layer|original_module)(?=\.)", "", inner): inner
            for inner in (key.removeprefix(start) for key in entries if key.startswith(start))
        }
        self._keys |= {inner: inner for inner in self._keys.values()}
        self._entries = {name: entries[start + inner] for name, inner in self._keys.items()}

    def run(self, is_published: bool) -> None:
        loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        steps = mapping.get_model_conversion_mapping(self._model) if is_published else []
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        converter_of = {source: each for each in converters for source in each.source_patterns}
        known = (self._model.base_model_prefix, self._entries)
        sources: dict[str, dict[str, list[str]]] = {}
        for name in sorted(self._stored, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(name, renamings, converters, *known)
            if key not in self._entries and name in self._entries:
                key, pattern = name, None
            if key not in self._entries:
                self._pass_over(name, key)
            elif pattern is None:
                self._matching.take(name, self._entries[key])
            else:
                sources.setdefault(key, {}).setdefault(pattern, []).append(name)
        for key, by_pattern in sources.items():
            converter = converter_of[next(iter(by_pattern))]
            parts = [by_pattern[each] for each in converter.source_patterns if each in by_pattern]
            self._convert(key, converter, parts)

    def _pass_over(self, name: str, key: str) -> None:
        ignored = (*_ONCE_STORED, *(self._model._keys_to_ignore_on_load_unexpected or ()))
        if any(re.search(pattern, key) for pattern in ignored):
            return
        self._matching.unexpected.append(name)
        # A tensor of a block, or of a layer that is there, shows that the config is another.
        layer = self._in_base(key).rpartition(".")[0]
        has_layer = any(self._in_base(own).rpartition(".")[0] == layer for own in self._entries)
        if not has_layer and not any(part.isdigit() for part in key.split(".")):
            self._matching.heads.add(name)

    def _in_base(self, key: str) -> str:
        return key.removeprefix(f"{self._model.base_model_prefix}.")

    def _convert(self, key: str, converter: Any, parts: list[list[str]]) -> None:
        """`parts` has the stored names that each of the converter's patterns has matched."""
        entry, operations = self._entries[key], converter.operations
        names = [name for part in parts for name in part]
        kinds = [type(operation).__name__ for operation in operations]
        self._matching.found.add(entry)
        if kinds == ["MergeModulelist"] and len(parts) == 1:
            self._unstack(entry, operations[0].dim, names)
        elif kinds == ["MergeModulelist", "Concatenate"] and 0 <= operations[0].dim < (
            dim := operations[1].dim
        ):
            stacks = self._split(entry, dim, [self._stored[part[0]][dim - 1] for part in parts])
            for stack, part in zip(stacks, parts, strict=True):
                self._unstack(stack, operations[0].dim, part)
        elif kinds == ["Concatenate"]:
            dim = operations[0].dim
            pieces = self._split(entry, dim, [self._stored[name][dim] for name in names])
            self._matching.targets |= zip(names, pieces, strict=True)
        elif kinds == ["Chunk"] and not operations[0].num_shards_attribute:
            first = converter.target_patterns[0]
            keys = [key.replace(first, target) for target in converter.target_patterns]
            self._join([self._entries.get(each, each) for each in keys], operations[0].dim, *names)
        elif kinds == ["Transpose"]:
            (name,), (swap,) = names, operations
            self._matching.take(name, entry)
            held = self._model.get_parameter_or_buffer(self._keys[key])
            if not (swap.check_dims and held.shape == self._stored[name]):
                self._add_rule(State.transpose, entry, swap.dim0, swap.dim1)
        else:
            raise FileError(
                f"transformers makes '{key}' from '{names[0]}' by {' and '.join(kinds)}, which "
                "cannot be done on shards. Open the model once with from_pretrained, and call "
                "fully_shard on that."
            )

    def _add_rule(self, rule: Callable[..., None], *arguments: Any) -> None:
        self._matching.rules.append(lambda state: rule(state, *arguments))

    def _split(self, entry: str, dim: int, sizes: list[int]) -> list[str]:
        parts = {f"{entry}, part {number}": size for number, size in enumerate(sizes)}
        self._add_rule(State.split, entry, dim, parts)
        return [*parts]

    def _unstack(self, entry: str, dim: int, names: list[str]) -> None:
        self._add_rule(State.unstack, entry, dim, f"{entry}, slice {{number}}")
        self._matching.targets |= {name: f"{entry}, slice {i}" for i, name in enumerate(names)}

    def _join(self, entries: list[str], dim: int, name: str) -> None:
        joined = " and ".join(entries)
        self._add_rule(State.join, entries, dim, joined)
        self._matching.targets[name] = joined
        self._matching.found.update(entries)
