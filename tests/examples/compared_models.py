"""The tiny models that compare_with_pytorch.py trains, and the layouts on which it does."""

import copy
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from llama_meshes import TAKES_ALL, Flags, mesh, meshes, ranks_of
from transformers import AutoConfig

# From the most ranks that there may be, and whether they are GPUs', to each run's flags.
Layouts = Callable[[int, bool], list[Flags]]


@dataclass
class Compared:
    name: str
    config: Any
    layouts: Layouts
    optimizer: str = "adamw"
    stored_as: torch.dtype = torch.float32


def gpt(**settings: object) -> Any:
    sizes = {"vocab_size": 131, "n_positions": 71, "n_embd": 39, "n_layer": 3, "n_head": 3}
    return AutoConfig.for_model("gpt2", **sizes, **settings, bos_token_id=0, eos_token_id=0)


def strategies(*pairs: tuple[int, str]) -> Layouts:
    return lambda most, _: [("--ranks", min(n, most), "--strategy", name) for n, name in pairs]


GPT_MODELS = (
    Compared(
        "standard",
        gpt(),
        strategies((1, "full_shard"), (5, "full_shard"), (3, "shard_grad_op"), (3, "no_shard")),
    ),
    Compared("Muon", gpt(), strategies((5, "full_shard"), (3, "no_shard")), optimizer="muon"),
    Compared(
        "unusual",
        gpt(
            n_inner=53,
            layer_norm_epsilon=1e-3,
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            tie_word_embeddings=False,
        ),
        strategies((3, "full_shard")),
    ),
)


def llama(
    kind: str, width: int, heads: int, key_value_heads: int, layers: int = 2, **settings: object
) -> Any:
    return AutoConfig.for_model(
        kind,
        vocab_size=211,
        hidden_size=width,
        # transformers' grouped products need rows that are a multiple of 16 bytes.
        intermediate_size=52 if kind == "mixtral" else 53,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        max_position_embeddings=256,
        **settings,
    )


def on_meshes(*named: Flags, grains: int, layers: int = 2, **degrees: Sequence[int]) -> Layouts:
    """One rank, the `named` meshes and those of `degrees`; then some of them with grains."""

    def layouts(most: int, on_gpu: bool) -> list[Flags]:
        def largest(candidates: list[Flags]) -> list[Flags]:
            """A GPU's rank is slow to start, so there only the most involved mesh is run."""
            return sorted([mesh(1, 1), *candidates], key=lambda m: (ranks_of(m), len(m)))[-1:]

        plain = meshes(**degrees, layers=layers, most=most)
        whole_grains = [degree for degree in degrees.get("tensor", (1, 2, 4)) if degree <= grains]
        cut = meshes(**degrees | {"tensor": whole_grains or (1,)}, layers=layers, most=most)
        if on_gpu:
            plain, cut = largest(plain), largest(cut)
        else:
            plain = [mesh(1, 1), *(flags for flags in named if ranks_of(flags) <= most), *plain]
            cut = cut if TAKES_ALL else cut[-3:]
        cut = [(*flags, "--grains", grains) for flags in (mesh(1, 1), *cut)]
        return list(dict.fromkeys([*plain, *cut]))

    return layouts


# With heads of 14, one frequency is kept, one is blended and the others are divided.
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SMOLLM2 = {"is_llama_config": True, "rope_interleaved": False, "rms_norm_eps": 1e-5}

LLAMA_MODELS = (
    # No degree divides the key-value heads, or the layers.
    Compared(
        "Llama 3",
        llama("llama", 45, 15, 5, layers=5, head_dim=14, rope_parameters=LLAMA_3_ROPE),
        on_meshes(grains=4, layers=5),
    ),
    # At degree 4, two ranks share a key-value head and its three query heads.
    Compared(
        "SmolLM2",
        llama("llama", 36, 6, 2, layers=5, tie_word_embeddings=True, rope_theta=100_000, **SMOLLM2),
        on_meshes(grains=2, layers=5),
        stored_as=torch.bfloat16,
    ),
    Compared(
        "Qwen2",
        llama("qwen2", 42, 7, 1, tie_word_embeddings=True),
        on_meshes(grains=1, tensor=(2, 4)),
    ),
    Compared(
        "Qwen3",
        llama("qwen3", 37, 6, 2, head_dim=10, rope_theta=1e6),
        on_meshes(grains=2, tensor=(2, 4)),
    ),
    Compared(
        "Qwen3 with fewer heads than ranks",
        llama("qwen3", 23, 2, 2, head_dim=6, attention_bias=True, tie_word_embeddings=True),
        on_meshes(grains=2, tensor=(4,), data=(1,), pipeline=(1,)),
    ),
    Compared(
        "unusual Llama",
        llama(
            *("llama", 27, 9, 3),
            head_dim=4,
            attention_bias=True,
            mlp_bias=True,
            pad_token_id=0,
            rms_norm_eps=1e-3,
            rope_parameters={"rope_type": "linear", "rope_theta": 100.0, "factor": 2.5},
        ),
        on_meshes(grains=3, tensor=(2, 3, 6), data=(2,)),
    ),
    Compared(
        "Qwen2 under Muon",
        llama("qwen2", 36, 6, 2),
        on_meshes(grains=2, tensor=(2, 4), data=(2,)),
        optimizer="muon",
    ),
    # Four ranks do not divide the experts.
    Compared(
        "Mixtral",
        llama("mixtral", 32, 8, 4, layers=5, num_local_experts=6),
        on_meshes(mesh(1, 2, pipeline=2, expert=2), grains=4, layers=5, expert=(1, 2, 4)),
    ),
    Compared(
        "tied Mixtral with three experts a token",
        llama(
            *("mixtral", 36, 3, 3),
            head_dim=6,
            num_local_experts=5,
            num_experts_per_tok=3,
            tie_word_embeddings=True,
        ),
        on_meshes(grains=2, tensor=(1, 2), data=(1, 2), expert=(2, 4)),
        stored_as=torch.bfloat16,
    ),
)


def as_transformers_4_wrote(config: dict[str, Any]) -> dict[str, Any]:
    """It had `rope_scaling` and `torch_dtype`, no layer types, and Qwen's window even if unused."""
    old = copy.deepcopy(config) | {"transformers_version": "4.43.0"}
    rope = old.pop("rope_parameters")
    old["rope_theta"] = rope.pop("rope_theta")
    old["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if rope["rope_type"] == "linear":
        rope["type"] = rope.pop("rope_type")
    old["torch_dtype"] = old.pop("dtype")
    old.pop("layer_types", None)
    if old.get("head_dim") in (None, old["hidden_size"] / old["num_attention_heads"]):
        old.pop("head_dim", None)
    if "use_sliding_window" in old:
        old |= {"sliding_window": 16, "max_window_layers": 1}
    return old


def write_starts(compared: Compared, model: Any, folder: Path) -> list[Path]:
    """Saves the model in each form that its family has had. It keeps the values that were saved."""
    new, old = folder / "transformers 5", folder / "transformers 4"
    stored = copy.deepcopy(model).to(compared.stored_as)
    stored.save_pretrained(new)
    model.load_state_dict(stored.state_dict())
    if model.config.model_type == "gpt2":
        return [new]
    shutil.copytree(new, old)
    config = json.loads((new / "config.json").read_text())
    (old / "config.json").write_text(json.dumps(as_transformers_4_wrote(config)))
    rope = AutoConfig.from_pretrained(old).rope_parameters
    assert rope.items() >= model.config.rope_parameters.items(), "the two forms must mean the same"
    if model.config.model_type != "mixtral":
        return [new, old]
    stored.save_pretrained(folder / "stacked", save_original_format=False)
    return [new, old, folder / "stacked"]
