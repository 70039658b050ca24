import signal

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers.planting import saved
from tracemark.debugging.cutting import search
from tracemark.debugging.cutting.bench import open_bench
from tracemark.debugging.cutting.faults import Failing, Fault, Finding, Sighting
from tracemark.debugging.cutting.graph import Source, array_of, read_graphs
from tracemark.debugging.cutting.recording import follow
from tracemark.debugging.cutting.search import narrow
from tracemark.debugging.engines.engine import Engine, Failure, Stage
from tracemark.debugging.reading import read_artifact


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 40)

    def forward(self, x):
        h = self.layer(x).bfloat16().float()
        gate = h.sin()
        h = torch.cond(x.sum() > 0, lambda h: h * gate, lambda h: h - gate, (h,))
        for _ in range(20):
            h = h.cos() + h
        return h.reshape(x.shape[0] * 2, 20).exp()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuts") / "m.onnx"
    saved(path, Net(), torch.ones(2, 40), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    artifact, x = read_artifact(path), np.random.default_rng(0).standard_normal((9, 40), np.float32)
    with open_bench(Engine("onnxruntime", 1)) as bench:
        (recording,) = follow(read_graphs(artifact, artifact.route()), {"x": x}, bench.record)
        yield bench, recording


def of_kind(recording, *kinds):
    return [op for op in recording.graph.ops if op.node.op_type in kinds]


def test_any_cut_is_valid_and_gives_the_recorded_values(recorded):
    (bench, whole), generator = recorded, np.random.default_rng(0)
    assert not whole.failed
    for share in (0.1, 0.3, 0.5, 0.7, 0.9, 1) * 3:
        cut = whole.cut([op for op in whole.graph.ops if generator.random() < share]).graph
        onnx.shape_inference.infer_shapes(cut.model(), strict_mode=True)
        found = bench.run(cut)
        assert found
        for name, array in found.items():
            np.testing.assert_allclose(array.astype(float), array_of(whole.values[name]).astype(float), 1e-4, 1e-5)


def test_a_branch_is_fed_what_its_regions_read(recorded):
    _, whole = recorded
    cut = whole.cut(of_kind(whole, "If")[-1:]).graph
    assert of_kind(whole, "Sin")[0].results[0] in cut.inputs
    assert [op.kind for op in cut.operations] in (["If", "Mul", "Sub"], ["If", "Sub", "Mul"])


def test_only_what_left_the_ops_before_is_an_output(recorded):
    _, whole = recorded
    cosine, total = of_kind(whole, "Cos")[3], of_kind(whole, "Add")[3]
    assert whole.cut([cosine, total]).graph.outputs == total.results
    assert whole.cut([cosine]).graph.outputs == cosine.results


def test_sizes_are_stored_and_an_unknown_tensor_keeps_its_op(recorded):
    _, whole = recorded
    reshape, (exp,) = of_kind(whole, "Reshape")[-1], of_kind(whole, "Exp")
    cut = whole.cut([reshape]).graph
    assert [cut.sources[name] for name in (*cut.inputs, *cut.stored)] == [Source.INPUTS, Source.CODE]
    known = {name: value for name, value in whole.values.items() if name not in exp.reads}
    assert whole.graph.cut([exp], known).ops[-2:] == tuple(
        whole.graph.makers[name] for name in (*exp.reads, *exp.results)
    )


class Needing(Fault):
    def __init__(self, ops):
        self.ops, self.work = set(ops), 0

    def look(self, recording):
        self.work += len(recording.graph.ops)
        return Sighting("") if self.ops <= set(recording.graph.ops) else None


@pytest.mark.parametrize("chosen", [[0], [-1], [19, 20], [2, 21, 37], [9, 10, 11, 12, 13]])
def test_the_search_keeps_just_the_ops_that_are_needed(recorded, chosen):
    bench, whole = recorded
    needed = [of_kind(whole, "Cos", "Add")[index] for index in chosen]
    fault = Needing(needed)
    assert list(narrow(bench, Finding(fault, whole, Sighting(""))).recording.graph.ops) == needed
    assert fault.work < 3 * len(whole.graph.ops) * len(chosen)


def test_a_crash_is_the_same_whatever_was_printed_before_it(recorded):
    def is_same(number):
        def attempt(graph):
            raise Failure.of_process(Stage.RUN, -number, "these words")

        return bool(Failing(attempt, Failure.of_process(Stage.RUN, -number, "others")).look(recorded[1]))

    assert (is_same(signal.SIGSEGV), is_same(signal.SIGABRT)) == (True, False)


def test_the_search_gives_up_on_a_fault_that_needs_every_op(recorded, monkeypatch):
    (bench, whole), fault = recorded, Needing(recorded[1].graph.ops)
    monkeypatch.setattr(search, "_MOST_VAIN_TRIALS", 5)
    monkeypatch.setattr(search, "recorded_regions", lambda *arguments: ())
    assert narrow(bench, Finding(fault, whole, Sighting(""))).recording is whole
    assert fault.work < 5 * len(whole.graph.ops)


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (Failure(Stage.RUN, "Gather_9: index 12 of x is out of range"), True),
        (Failure(Stage.RUN, "Gather_3: index 5 has the wrong type"), False),
        (Failure(Stage.BUILD, "Gather_3: index 5 is out of range"), False),
        (Failure(Stage.RUN, "Gather_3: index 5 is out of range", "its process was killed by SIGSEGV"), False),
        (Failure(Stage.RUN, "1"), False),
    ],
)
def test_a_different_failure_is_not_the_same_fault(recorded, other, is_same):
    def attempt(graph):
        raise other

    fault = Failing(attempt, Failure(Stage.RUN, "in Loop_1, Gather_3: index 5 is out of range"))
    assert bool(fault.look(recorded[1])) == is_same
