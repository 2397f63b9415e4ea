#!/usr/bin/env python3
"""Turns UTF-8 text into the little-endian uint16 ids that `train_gpt --tokens` reads.

It needs `pip install transformers`.
"""

import argparse
import os
import struct
import sys
from pathlib import Path

from transformers import AutoTokenizer


def overwrites(output: Path, text: Path, tokenizer: Path) -> bool:
    kinds = {".json", ".txt", ".model", ".jinja", ".safetensors"}
    inputs = [text, *(path for path in tokenizer.glob("*") if path.suffix in kinds)]
    return output.exists() and any(output.samefile(path) for path in inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--tokenizer",
        default="openai-community/gpt2",
        help="a model's folder, or its name on the hub (default: %(default)s)",
    )
    arguments = parser.parse_args()
    # A running trainer maps the old file, and would crash if that were cut.
    partial = Path(f"{arguments.output}.{os.getpid()}.partial")
    try:
        if overwrites(arguments.output, arguments.text, Path(arguments.tokenizer)):
            sys.exit(f"error: {arguments.output} is one of the inputs. Give it a path of its own.")
        text = arguments.text.read_bytes().decode()
        tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not 0 <= max(ids, default=-1) < 1 << 16:
            sys.exit("error: there are no ids, or some exceed uint16. Use a GPT-2 tokenizer.")
        partial.write_bytes(struct.pack(f"<{len(ids)}H", *ids))
        partial.replace(arguments.output)
    except (OSError, ValueError) as error:
        partial.unlink(missing_ok=True)
        sys.exit(f"error: {error}")
    print(f"wrote {len(ids)} tokens to {arguments.output}")


if __name__ == "__main__":
    main()
