"""TensorRT-RTX's compiled kernels are kept between loads."""

import os
import sys
import warnings

import platformdirs
import pytest
import tensorrt_rtx as trt
import torch

from tests.helpers import simulated_gpu
from tests.helpers.engines import settings
from tests.helpers.gpu import needs_rtx_gpu
from tests.helpers.parity import convert
from tracemark import TracemarkWarning
from tracemark.runtime import Model
from tracemark.runtime.tensorrt import runtime_cache

ALL_KERNELS = ["for any shape", "for [(3,)]"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        simulated_gpu.remember_graphs(patch)
        for name, function in (("neg", lambda x: -x), ("abs", lambda x: x.abs())):
            convert(function, (torch.ones(3),)).save_asset(folder / name, tensorrt=settings(compute_capabilities=[]))
    return folder


def run(path):
    with Model.open(path) as model:
        assert next(iter(model.run([-1, -2, -3]).values())).tolist() == [1, 2, 3]


def compiled(path, simulated):
    simulated.compiled.clear()
    run(path)
    return simulated.compiled


def files(simulated):
    return sorted((simulated.cache_folder / "tensorrt-rtx").iterdir())


def test_kernels_are_compiled_once_for_each_engine_gpu_and_version(built, simulated, monkeypatch):
    assert compiled(built / "neg", simulated) == ALL_KERNELS
    (file,) = files(simulated)
    inode = file.stat().st_ino
    assert compiled(built / "neg", simulated) == [] and file.stat().st_ino == inode
    assert compiled(built / "abs", simulated) == ALL_KERNELS
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "name", b"Another")
        assert compiled(built / "neg", simulated) == ALL_KERNELS
        patch.setattr(trt, "__version__", "1.99.0")
        assert compiled(built / "neg", simulated) == ALL_KERNELS
    assert compiled(built / "neg", simulated) == [] and len(files(simulated)) == 4


def test_what_loading_compiles_is_kept_even_if_the_process_never_ends_well(built, simulated):
    with Model.open(built / "neg"):
        assert compiled(built / "neg", simulated) == ALL_KERNELS[1:]


def test_a_damaged_or_refused_file_is_replaced(built, simulated):
    run(built / "neg")
    (file,) = files(simulated)
    whole, foreign = file.read_bytes(), b"Another\nfor any shape"
    for content in (b"", whole[:-1], whole[:-1] + b"?", runtime_cache.hashlib.sha256(foreign).digest() + foreign):
        file.write_bytes(content)
        with warnings.catch_warnings(action="error"):
            assert compiled(built / "neg", simulated) == ALL_KERNELS
        assert file.read_bytes() == whole


@pytest.mark.parametrize("fault", ["a file for a folder", "a folder for a file", "no platformdirs", "open to others"])
def test_a_cache_that_cannot_be_used_costs_one_warning(built, simulated, monkeypatch, fault):
    run(built / "neg")
    (file,) = files(simulated)
    assert file.parent.stat().st_mode & 0o777 == 0o700
    if fault == "a file for a folder":
        simulated.cache_folder = file
    elif fault == "a folder for a file":
        file.unlink()
        file.mkdir()
    elif fault == "no platformdirs":
        monkeypatch.setitem(sys.modules, "platformdirs", None)
    else:
        file.parent.chmod(0o777)
    with pytest.warns(TracemarkWarning, match="each load compiles them again") as caught:
        assert compiled(built / "neg", simulated) == ALL_KERNELS
    assert len(caught) == 1 and list(file.parent.iterdir()) == [file]


def test_the_files_that_were_used_longest_ago_make_room(built, simulated, monkeypatch):
    run(built / "neg")
    (used,) = files(simulated)
    (unused := used.with_stem("unused")).write_bytes(used.read_bytes())
    os.utime(used, (1, 1))
    os.utime(unused, (2, 2))
    run(built / "neg")
    monkeypatch.setattr(runtime_cache, "_MOST_BYTES", 2 * used.stat().st_size)
    run(built / "abs")
    assert used.exists() and not unused.exists() and len(files(simulated)) == 2


def test_the_simulation_has_the_methods_of_the_real_classes():
    for real, simulation, own in (
        (trt.ICudaEngine, simulated_gpu.Engine, set()),
        (trt.IRuntimeConfig, simulated_gpu.RuntimeConfig, set()),
        (trt.IRuntimeCache, simulated_gpu.RuntimeCache, {"need"}),
    ):
        assert {name for name in vars(simulation) if not name.startswith("_")} - set(dir(real)) == own


@needs_rtx_gpu
def test_tensorrt_takes_back_the_cache_that_it_wrote(built, tmp_path, monkeypatch):
    def noted(cache):
        restore(cache)
        restored.append(bool(cache._stored))

    restored, restore = [], runtime_cache.RuntimeCache._restore
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *names, **options: tmp_path)
    monkeypatch.setattr(runtime_cache.RuntimeCache, "_restore", noted)
    run(built / "neg")
    run(built / "neg")
    assert restored == [False, True]
