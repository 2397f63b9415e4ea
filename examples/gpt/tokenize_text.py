#!/usr/bin/env python3
"""Turns UTF-8 text into the ids that `train_gpt` and `train_llama` read with --tokens.

They are bare uint16, or for a tokenizer of more than 65,536 ids, uint32 after llm.c's header.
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


def packed(ids: list[int], vocabulary: int) -> bytes:
    if vocabulary <= 1 << 16:
        return struct.pack(f"<{len(ids)}H", *ids)
    header = struct.pack("<3I", 20240801, 7, len(ids)).ljust(1024, b"\0")
    return header + struct.pack(f"<{len(ids)}I", *ids)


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
        if not ids:
            sys.exit(f"error: {arguments.text} gives no tokens. Check the text and the tokenizer.")
        partial.write_bytes(packed(ids, max(len(tokenizer), max(ids) + 1)))
        partial.replace(arguments.output)
    except (OSError, ValueError) as error:
        partial.unlink(missing_ok=True)
        sys.exit(f"error: {error}")
    print(f"wrote {len(ids)} tokens to {arguments.output}")


if __name__ == "__main__":
    main()
