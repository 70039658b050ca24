"""An app, for an install of the runtime alone: `python app.py ARTIFACT INPUTS.npz EXPECTED.npz`."""

import asyncio
import sys
from importlib.util import find_spec

import numpy as np

from tracemark import bundles, debugging
from tracemark.runtime import Model


async def run_async(path, inputs):
    async with await Model.load(path, verify=True) as model:
        return await model.run_async(**inputs)


def main(path, inputs_file, expected_file):
    assert not find_spec("torch") and not find_spec("onnx")
    inputs, expected = dict(np.load(inputs_file)), dict(np.load(expected_file))
    with Model.open(path) as model:
        results = [model.run(**inputs), asyncio.run(run_async(path, inputs))]
        records = debugging.parse_debug_infos(model.debug_infos)
    for outputs in results:
        assert list(outputs) == list(expected)
        for name, array in outputs.items():
            np.testing.assert_allclose(array.astype(np.float32), expected[name], rtol=1e-5, atol=1e-5)

    assert bundles.verify(path).total_bytes > 0
    assert records == debugging.read_debug_infos(path)
    op = records[0].operations[-1]
    file_name = op.source_locations[0].file_name
    assert file_name in str(debugging.inspect(path))
    assert file_name in str(debugging.explain(path, op.name))
    assert ".py:" in str(debugging.profile(path, inputs))
    print(f"{path} runs, and its last op is from {file_name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
