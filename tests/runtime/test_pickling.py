import copy
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.decoders import causal_model, with_cache_as_state
from tracemark import ArtifactError, Converter, ExecutionError, UsageError
from tracemark.runtime import Model
from tracemark.runtime import model as model_module

IDS = np.array([1, 2])
KINDS = {
    "m.tmk": "save_asset",
    "m.onnx": "save_onnx",
    "external.onnx": "save_onnx",
    "bundle": "save_bundle",
}


class Table(nn.Module):
    """Two of these differ only in a weight that is too large to be part of the graph."""

    def __init__(self, value):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(value + torch.arange(4096.0)[:, None])

    def forward(self, ids):
        return self.table(ids).sum()


@cache
def program(value):
    return Converter().add_pytorch_module(Table(value), (torch.from_numpy(IDS),)).convert(check=False)


def save(path, value=0):
    shutil.rmtree(path, ignore_errors=True)
    getattr(program(value), KINDS[path.name])(path, **{"external_data": True} if "external" in path.name else {})
    return path


def total(model):
    return model.run(IDS)["output"].item()


@pytest.fixture
def loads(monkeypatch):
    """The options of each load of a model."""
    seen, executors = [], model_module._executors
    monkeypatch.setattr(
        model_module, "_executors", lambda one, options: seen.append(options) or executors(one, options)
    )
    return seen


@pytest.mark.parametrize("name", KINDS)
def test_a_pickle_names_the_content_and_not_the_file(tmp_path, monkeypatch, name):
    save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    model = Model.open(name)
    monkeypatch.chdir(tmp_path.parent)
    pickled = pickle.dumps(model)
    assert len(pickled) < 1000
    assert total(pickle.loads(pickled)) == 3
    save(tmp_path / name, 10)
    for late in (pickled, pickle.dumps(model)):
        with pytest.raises(ArtifactError, match=f"{name} is not the model that was pickled"):
            pickle.loads(late)
    assert total(pickle.loads(pickle.dumps(Model.open(tmp_path / name)))) == 23
    save(tmp_path / name)
    assert total(pickle.loads(pickled)) == 3


def test_a_process_loads_once_with_the_same_options(tmp_path, loads):
    pickled = pickle.dumps(Model.open(save(tmp_path / "m.tmk"), threads=1, providers=["cpu"], low_memory=True))
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(pickle.loads, [pickled] * 4)
    first.close()
    assert [total(one) for one in (*others, pickle.loads(pickled))] == [3] * 4
    assert loads == [loads[0]] * 2
    with pytest.raises(UsageError, match="closed"):
        total(first)


def test_a_process_keeps_only_the_latest_models(tmp_path, loads):
    pickles = [pickle.dumps(Model.open(save(tmp_path / str(number) / "m.tmk"))) for number in range(9)]
    loads.clear()
    for pickled in (*pickles, pickles[-1], pickles[1], pickles[0]):
        pickle.loads(pickled)
    assert len(loads) == 10


def test_a_closed_model_is_not_pickled_and_a_missing_file_is_named(tmp_path):
    with Model.open(path := save(tmp_path / "m.tmk")) as model:
        pickled = pickle.dumps(model["main"].run)
        assert pickle.loads(pickled)(IDS)["output"] == 3
    with pytest.raises(UsageError, match="closed"):
        pickle.dumps(model)
    path.unlink()
    with pytest.raises(ArtifactError, match=r"cannot read .*m\.tmk"):
        pickle.loads(pickled)


def test_each_copy_goes_on_from_the_state_by_itself(tmp_path):
    with_cache_as_state(causal_model("llama")).convert(check=False).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk", threads=1)
    model.run([[4, 5, 6]], [[1, 1, 1]])
    pickled, copies = pickle.dumps(model), [copy.copy(model), copy.deepcopy(model)]
    model.fork().run([[9]], [[1] * 4])
    want = model.run([[7]], [[1] * 4])["output_0"]
    model.rewind(1)
    model.run([[8, 8]], [[1] * 3])
    for one in (pickle.loads(pickled), pickle.loads(pickled), *copies):
        assert one.length == 3
        np.testing.assert_allclose(one.run([[7]], [[1] * 4])["output_0"], want, atol=1e-6)
        one.reset()
        assert one.length == 0


@pytest.mark.parametrize("start", sorted({"fork", "spawn"}.intersection(multiprocessing.get_all_start_methods())))
def test_a_pool_runs_a_model_and_reports_its_errors(tmp_path, start):
    model = Model.open(path := save(tmp_path / "m.tmk"), threads=1)
    with multiprocessing.get_context(start).Pool(1) as pool:
        answers = pool.map_async(model.run, [[0, n] for n in range(20)], chunksize=1).get(120)
        assert [one["output"] for one in answers] == list(range(20))
        with pytest.raises(ExecutionError, match=r"test_pickling\.py") as failure:
            pool.apply_async(model.run, ([0, 5000],)).get(120)
        assert failure.value.origins[0].module_path == "table"
        save(path, 10)
        with pytest.raises(ArtifactError, match="is not the model that was pickled"):
            pool.apply_async(model.run, (IDS,)).get(120)
        with pytest.raises(ArtifactError, match="is not the model that was pickled"):
            pool.apply_async(model["main"].run, (IDS,)).get(120)
