"""Converts a small model, loads it asynchronously, checks it against eager, and shows its ops beside their source."""

import asyncio
import inspect
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import tiny_decoder
import torch

from tracemark import Converter
from tracemark.debugging import parse_debug_infos
from tracemark.runtime import Model


def print_ops_beside_source(record):
    kinds = defaultdict(list)
    for op in record.operations:
        for line in {location.line for location in op.source_locations}:
            kinds[line].append(op.kind)
    source = inspect.getsource(tiny_decoder).splitlines()
    for line in sorted(kinds):
        print(f"tiny_decoder.py:{line}  {source[line - 1].strip():78} {' '.join(dict.fromkeys(kinds[line]))}")


async def main(path):
    module, example, sizes = tiny_decoder.build()
    Converter().add_pytorch_module(module, example, dynamic_shapes=sizes).convert().save_asset(path)

    async with await Model.load(path) as model:
        print(*model.inputs, "->", *model.outputs)
        for shape in ((1, 1), (3, 50)):
            tokens = torch.randint(256, shape)
            logits = (await model.run_async(tokens=tokens.numpy()))["logits"]
            expected = module(tokens)["logits"].detach().numpy()
            np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)
            print(f"tokens {shape}: matches eager, largest error {np.abs(logits - expected).max():.1e}")
        print()
        print_ops_beside_source(parse_debug_infos(model.debug_infos)[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "tiny_decoder.tmk")))
