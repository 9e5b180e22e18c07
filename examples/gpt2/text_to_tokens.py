#!/usr/bin/env python3
"""Turns a UTF-8 text file into little-endian uint16 tokens, with a model's own tokenizer."""

import argparse
import sys
from pathlib import Path

import numpy  # type: ignore[import-not-found, unused-ignore]
from transformers import AutoTokenizer  # type: ignore[import-not-found, unused-ignore]


def convert(model: str, text: Path, output: Path) -> int:
    tokenizer = AutoTokenizer.from_pretrained(model)
    # Not read_text, which would change the line ends.
    content = text.read_bytes().decode("utf-8-sig")
    tokens = tokenizer.encode(content, add_special_tokens=False, verbose=False)
    if not tokens:
        raise ValueError(f"no tokens: {text} is empty, or {model} has no tokenizer files")
    if max(tokens) >= 1 << 16:
        raise ValueError(f"the tokenizer gave the token {max(tokens)}, which does not fit a uint16")
    numpy.array(tokens, dtype="<u2").tofile(output)
    return len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's folder, or its name on the Hugging Face Hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        print(f"{convert(args.model, args.text, args.output)} tokens")
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
