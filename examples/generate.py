"""Prints a language model's answer as it comes. It needs the runtime and `tokenizers`, and never imports torch.

tracemark convert hf:distilbert/distilgpt2 -o gpt2.tmk
python examples/generate.py gpt2.tmk "The compiler"
"""

import argparse
import asyncio
import sys

from tracemark import TracemarkError
from tracemark.runtime import Model


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an asset or a bundle, from `tracemark convert hf:NAME`")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    options = parser.parse_args()
    async with Model.load(options.model) as model:
        async for piece in model.generate_async(options.prompt, options.tokens):
            # A model's words must not drive the terminal.
            print("".join(one for one in piece if one.isprintable() or one in "\n\t"), end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except TracemarkError as error:
        sys.exit(f"error: {error}")
