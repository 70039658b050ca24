"""Loading a .pt2 runs nothing that the file says. Each payload here would only make the folder `marker`."""

import collections
import contextlib
import io
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._export.serde.serialize import serialize
from torch.export import Dim

from tracemark import ArtifactError, Converter, export, load
from tracemark.debugging import compare, diff, read_debug_infos

MARK = "__import__('os').mkdir('marker')"
LEAF = {"type": None, "context": None, "children_spec": []}
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.offset = torch.ones(4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x) + self.offset,))


def saved(value):
    torch.save(value, stored := io.BytesIO())
    return stored.getvalue()


@pytest.fixture(scope="module")
def program():
    return export(Net(), (X,), dynamic_shapes=({0: Dim("rows")},))


@pytest.fixture(scope="module")
def archived(program):
    torch.export.save(program, stored := io.BytesIO())
    with zipfile.ZipFile(stored) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def members(archived, tmp_path, monkeypatch):
    """The members of an ordinary archive, with its JSON parsed. Importing `marking` makes the marker too."""
    monkeypatch.chdir(tmp_path)
    Path("marking.py").write_text(MARK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "marking", raising=False)
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in archived.items()}


def write(members, folder="m/"):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(folder + name, content if isinstance(content, bytes) else json.dumps(content))
    return "m.pt2"


def graph(members):
    return members["models/model.json"]["graph_module"]["graph"]


def replacing(old, new):
    def change(members):
        text = json.dumps(members["models/model.json"])
        assert old in text
        members["models/model.json"] = json.loads(text.replace(old, new))

    return change


def pickled(folder, name, path, content):
    def change(members):
        members[f"data/{folder}/model_{folder}_config.json"]["config"][name].update(use_pickle=True, path_name=path)
        members[f"data/{folder}/{path}"] = content

    return change


def listed_twice(members):
    content = saved(Marker())
    pickled("weights", "layer.bias", "weight_9", content.ljust(-(-len(content) // 4) * 4, b"\0"))(members)
    members["data/weights/model_weights_config.json"]["config"]["layer.weight"].update(path_name="weight_9")


def size(text):
    return lambda members: graph(members)["tensor_values"]["x"]["sizes"][0]["as_expr"].update(expr_str=text)


def outputs(kind, context):
    spec = json.dumps([1, {"type": kind, "context": context, "children_spec": [LEAF]}])
    return replacing(json.dumps(json.dumps([1, LEAF])), json.dumps(spec))


RUN_BY_TORCH = {
    "examples": lambda members: members.update({"data/sample_inputs/model.pt": saved(((Marker(),), {}))}),
    "bare pickle": lambda members: members.update({"data/sample_inputs/model.pt": pickle.dumps(Marker())}),
    "weight": pickled("weights", "layer.bias", "weight_9", saved(Marker())),
    "all weights": lambda members: members.update({"data/weights/model.pt": saved({"layer.bias": Marker()})}),
    "constant": pickled("constants", "offset", "tensor_9", saved(Marker())),
    "weight that is also listed as raw": listed_twice,
    "size": size(f"{MARK} or Symbol('s1')"),
    "string in a size": size(f'Max("{MARK}", 2)'),
    "input name": replacing('"x"', json.dumps(f"x={MARK}")),
    "output class": outputs("marking.Result", "null"),
    "enum": outputs("builtins.dict", json.dumps([{"__enum__": True, "fqn": "marking:Key", "name": "A"}])),
    "default factory": outputs(
        "collections.defaultdict",
        {"default_factory_module": "marking", "default_factory_name": "f", "dict_context": ["y"]},
    ),
}
if torch.__version__ >= "2.13":
    RUN_BY_TORCH["object"] = pickled("constants", "offset", "opaque_obj_9", pickle.dumps(Marker()))
RUN_LATER = {
    "guard": lambda members: members["models/model.json"].update(guards_code=[MARK]),
    "function": replacing("torch.ops.aten.linear.default", "torch.os.mkdir"),
    "method of torch.ops": replacing("torch.ops.aten.linear.default", "torch.ops.load_library.__call__"),
    "operator on files": replacing("aten.linear.default", "aten.from_file.default"),
    "subgraph name": replacing('"true_graph_0"', json.dumps(f'a"+{MARK}+"')),
    "weight name": replacing('"layer.bias"', json.dumps(f'a"+{MARK}+"')),
}


@pytest.mark.parametrize("name", RUN_BY_TORCH | RUN_LATER)
def test_a_file_that_names_code_is_refused_unless_trusted(members, name):
    (RUN_BY_TORCH | RUN_LATER)[name](members)
    with pytest.raises(ArtifactError, match=r"loading m\.pt2 could run code, as .*--trust-code"):
        load(write(members))
    assert not os.path.exists("marker")
    if name in RUN_BY_TORCH:
        with contextlib.suppress(ArtifactError):
            load("m.pt2", trust_code=True)
        assert os.path.exists("marker")


@pytest.mark.parametrize("command", ["convert m.pt2 -o new.tmk", "check m.pt2", "compare m.pt2 m.tmk --inputs x.npy"])
def test_each_command_takes_the_flag(members, program, tracemark, command):
    Converter().add_exported_program(program).convert().save_asset("m.tmk")
    np.save("x.npy", X)
    RUN_BY_TORCH["examples"](members)
    write(members)
    code, printed = tracemark(*command.split())
    assert (code, f"names {os.name}.mkdir" in printed, os.path.exists("marker")) == (1, True, False), printed
    tracemark(*command.split(), "--trust-code")
    assert os.path.exists("marker")


def test_compiled_libraries_and_other_models_in_the_archive_are_not_loaded(members):
    members["data/aotinductor/model/model.so"] = b"not a library"
    members |= {"models/other.json": members["models/model.json"], "data/sample_inputs/other.pt": saved(Marker())}
    assert load(write(members)).state_dict.keys() == {"layer.weight", "layer.bias"}
    assert not os.path.exists("marker")


def test_an_ordinary_file_gives_the_same_artifact_and_records(members, program):
    for name, one in (("direct.tmk", program), ("loaded.tmk", load(write(members)))):
        Converter().add_exported_program(one).convert().save_asset(name)
    assert not diff("direct.tmk", "loaded.tmk").differs
    places = [
        [op.source_locations for op in read_debug_infos(f"{name}.tmk")[0].operations] for name in ("direct", "loaded")
    ]
    assert places[0] == places[1]
    assert not compare("m.pt2", "loaded.tmk", (torch.ones(5, 4),)).diverged


def test_the_format_of_older_releases_is_read_the_same_way(members, program):
    stored = serialize(program)
    old = {f"serialized_{name}.pt": getattr(stored, name) for name in ("state_dict", "constants", "example_inputs")}
    old["serialized_exported_program.json"] = stored.exported_program
    assert load(write(old, "")).state_dict["layer.weight"].equal(program.state_dict["layer.weight"])
    with pytest.raises(ArtifactError, match="could run code"):
        load(write(old | {"serialized_constants.pt": saved({"offset": Marker()})}, ""))


class Sizes(torch.nn.Module):
    def forward(self, x, again, options):
        rows, kept = x.shape[0], x[x > 0]
        torch._check(rows % 3 != 1)
        with torch.no_grad():
            head = x[: max(rows // 2, 1)] * (rows / 3) ** 0.5 + options["bias"]
        scaled = torch.nn.functional.interpolate(x[None, None], scale_factor=1.5)
        return collections.defaultdict(
            list, head=head, kept=kept * len(options["mode"]), scaled=scaled, again=again + 1
        )


def test_ordinary_sizes_guards_and_examples_need_no_trust(tmp_path):
    x = torch.randn(6, 4)
    shapes = {0: Dim.AUTO}, None, {"bias": None, "mode": None}
    plain = torch.export.export(Sizes(), (x, x[1:].T, {"bias": 0.5, "mode": "a b"}), dynamic_shapes=shapes)
    torch.export.save(plain, tmp_path / "m.pt2")
    loaded = load(tmp_path / "m.pt2")
    assert loaded._guards_code == plain._guards_code != []
    (first, second, options), _ = loaded.example_inputs
    assert first.equal(x) and second.equal(x[1:].T) and options == {"bias": 0.5, "mode": "a b"}
    assert second.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
