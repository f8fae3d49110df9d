"""Turns each line of stdin into token ids for example_decoder, or a line of ids back into text."""

import argparse
import sys
from typing import Any

from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder")
    parser.add_argument("direction", choices=["encode", "decode"])
    arguments = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    for line in sys.stdin:
        if arguments.direction == "encode":
            print(*tokenizer.encode(line.removesuffix("\n")))
        else:
            print(tokenizer.decode([int(word) for word in line.split()]))


if __name__ == "__main__":
    main()
