#!/usr/bin/env python3
"""Checks that trainers follow transformers' models under PyTorch's optimizers and clip, in fp32.

A trainer's runs with --grains must also have the same bits as each other.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from compared_models import GPT_MODELS, LLAMA_MODELS, Compared, write_starts
from llama_meshes import MOST_RANKS
from pytorch_reference import (
    have_same_bits,
    make_model,
    make_tokens,
    relative_errors,
    run_pytorch,
    run_trainer,
)
from transformers.utils import logging

TOLERANCE = 1e-4
GPUS_OF_THE_DOUBLE = 4


def compare(model: Compared, trainers: list[Path], most: int, flags: list[str]) -> list[bool]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tokens = make_tokens(model.config.vocab_size, folder / "tokens")
        reference = make_model(model.config)
        starts = write_starts(model, reference, folder)
        expected = run_pytorch(reference, tokens, model.optimizer == "muon")
        results = []
        for trainer in trainers:
            on_gpu = trainer.name.endswith(("_cuda", "_double"))
            layouts = model.layouts(min(most, GPUS_OF_THE_DOUBLE) if on_gpu else most, on_gpu)
            first_with_grains = None
            for index, layout in enumerate(layouts):
                start = starts[index % len(starts)]
                command = [trainer, *flags, "--init", start, "--optimizer", model.optimizer]
                found = run_trainer([*command, *layout], tokens, folder)
                errors = relative_errors(found, expected)
                results.append(all(error <= TOLERANCE for error in errors.values()))
                figures = ", ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
                if "--grains" in layout:
                    first_with_grains = first_with_grains or found
                    if not have_same_bits(found, first_with_grains):
                        results[-1], figures = False, f"{figures}, and other bits"
                verdict = "ok" if results[-1] else "FAILED"
                run = " ".join(map(str, (trainer.name, *layout)))
                print(f"{verdict}: {run}, {model.name}, {start.name}: {figures}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="+", type=Path, help="unknown flags go to them")
    parser.add_argument("--max-ranks", type=int, default=MOST_RANKS)
    arguments, flags = parser.parse_known_args()
    logging.disable_progress_bar()
    torch.set_num_threads(1)

    llamas = [path for path in arguments.trainers if path.name.startswith("train_llama")]
    gpts = [path for path in arguments.trainers if path not in llamas]
    results = []
    for models, trainers in (GPT_MODELS, gpts), (LLAMA_MODELS, llamas):
        for model in models if trainers else ():
            results += compare(model, trainers, arguments.max_ranks, flags)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
