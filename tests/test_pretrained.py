"""Real models, end to end."""

import numpy as np
import onnx
import pytest
import torch

from tests.helpers import pretrained
from tests.helpers.parity import arrays, assert_fully_traced, assert_same, onnx_session, run_onnx
from tracemark.debugging import Position, parse_debug_infos, read_debug_infos
from tracemark.runtime import Model

MOST_BYTES_A_NODE = 150


@pytest.mark.pretrained
@pytest.mark.parametrize("name", pretrained.EACH_MODEL)
async def test_matches_eager_and_is_traced(name, tmp_path):
    workload, program = pretrained.workload(name), pretrained.converted(name)
    onnx_path, asset_path = tmp_path / "model.onnx", tmp_path / "model.tmk"
    program.save_onnx(onnx_path, external_data=True)
    program.save_asset(asset_path)
    onnx.checker.check_model(onnx_path, full_check=True)
    assert_fully_traced(onnx_path)

    weights = sum(tensor.nbytes for tensor in (*workload.module.parameters(), *workload.module.buffers()))
    assert asset_path.stat().st_size < 1.02 * weights
    assert onnx_path.with_suffix(".onnx.data").stat().st_size < 1.02 * weights

    proto = onnx.load(onnx_path, load_external_data=False)
    table = next(entry.value for entry in proto.metadata_props if entry.key == "tracemark.debug_table")
    assert len(table) <= MOST_BYTES_A_NODE * len(proto.graph.node)
    assert {node.domain for node in proto.graph.node} == {""}

    session = onnx_session(onnx_path)
    async with await Model.load(asset_path, threads=1) as model:
        (record,) = parse_debug_infos(model.debug_infos)
        assert [record] == read_debug_infos(asset_path)
        assert len(model.debug_infos) <= MOST_BYTES_A_NODE * len(record.operations)
        assert all(op.source_locations and all(one.column for one in op.source_locations) for op in record.operations)
        assert {origin.position for op in record.operations for origin in op.origins} <= {
            Position.EXACT,
            Position.DERIVED,
        }
        for sizes in workload.others:
            inputs = workload.inputs(*sizes)
            with torch.no_grad():
                want = arrays(workload.module(*inputs))
            close = {"rtol": 2e-3, "atol": 5e-4 * max(1, np.abs(want[0]).max())}
            assert_same(run_onnx(session, arrays(inputs)), want, **close, where=f"ONNX at {sizes}")
            assert_same(list(model.run(*arrays(inputs)).values()), want, **close, where=f"the asset at {sizes}")
