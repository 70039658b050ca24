import pytest
import torch
from torch import nn

from tests.helpers.parity import arrays, assert_same, convert
from tests.helpers.parts import assert_parts_match, inputs_by_part, kinds_by_part, loaded
from tracemark import ExecutionError, UsageError
from tracemark.partitioning import ByCut
from tracemark.runtime import Model


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Conv2d(4, 4, 3, stride=2))
        self.language = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4))
        self.head = Head()

    def forward(self, image, ids):
        patches = self.vision(image).flatten(2).transpose(1, 2)
        joined = torch.cat([patches, self.language(ids)], 1)
        return self.head(joined, ids)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.prompt, self.score = nn.Parameter(torch.randn(1, 1, 4)), nn.Linear(4, 2)

    def forward(self, hidden, ids):
        return self.score(torch.cat([self.prompt.expand(ids.shape[0], 1, 4), hidden], 1).tanh())


def captioner_inputs(batch, side, length):
    return torch.randn(batch, 3, side, side + 3), torch.randint(10, (batch, length))


@pytest.fixture(scope="module")
def captioner():
    model = Captioner()
    return model, convert(model, captioner_inputs(2, 17, 5), [(0, 2, 3), (0, 1)])


def route(program):
    return program.partition_report().entry_points["main"]


def test_towers_and_a_head_become_named_parts(captioner):
    model, whole = captioner
    program = whole.partition(ByCut({"tower": "vision", "text": "language", "head": "head"}))
    assert sorted(route(program)[:2]) == ["text", "tower"]
    assert route(program)[2:] == ("main_1", "head")
    assert_parts_match(program, model, captioner_inputs(3, 24, 2))


def test_a_head_needs_no_tokens_and_is_right_on_noise(captioner, tmp_path):
    model, whole = captioner
    program = whole.partition(ByCut("head"), names={"main_1_output": "hidden"})
    program.save_onnx(tmp_path / "head.onnx", entrypoint_name="head")
    head, noise = Model.open(tmp_path / "head.onnx"), torch.randn(5, 11, 4)
    assert [spec.name for spec in head.inputs] == ["hidden"]
    assert_same(list(head.run(noise).values()), arrays(model.head(noise, torch.zeros(5, 1))))


def test_the_innermost_module_wins_and_several_can_be_one_part(captioner):
    _, whole = captioner
    kinds = kinds_by_part(whole.partition(ByCut({"towers": ["vision", "language"], "last": "vision.2"})))
    assert kinds["last"] == ["conv"]
    assert sorted(kinds["towers"]) == ["check_indices", "conv", "gather", "linear", "relu"]


def test_a_cut_follows_an_fx_node_or_a_line(captioner):
    model, whole = captioner
    by_node = whole.partition(ByCut(values={"front": "cat"}))
    by_line = whole.partition(
        ByCut(values={"front": f"test_by_cut.py:{Captioner.forward.__code__.co_firstlineno + 2}"})
    )
    assert by_node.partition_report() == by_line.partition_report()
    assert kinds_by_part(by_node)["front"][-1] == "concat"
    inside = whole.partition(ByCut("vision", values="relu"))
    assert [kinds_by_part(inside)[name] for name in ("vision_1", "vision_2")] == [["conv", "relu"], ["conv"]]
    assert_parts_match(inside, model, captioner_inputs(1, 20, 3))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.positions = nn.Linear(40, 40), Positions()

    def forward(self, x):
        return self.block(self.block(x).sin() + self.positions(x))


class Positions(nn.Module):
    def forward(self, x):
        return torch.arange(x.shape[0])[:, None] / 4


def test_a_module_that_is_called_twice_gives_one_part_that_runs_twice():
    model = Twice()
    whole = convert(model, (torch.randn(3, 40),), [(0,)])
    program = whole.partition(ByCut("block"))
    report = program.partition_report()
    assert route(program) == ("block", "main_1", "block")
    assert report.weight_bytes == report.parts["block"].weight_bytes == 41 * 40 * 4
    assert_parts_match(program, model, (torch.randn(5, 40),))
    sizes_only = whole.partition(ByCut("positions"))
    assert kinds_by_part(sizes_only)["positions"][0] == "range"
    assert_parts_match(sizes_only, model, (torch.randn(5, 40),))


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        torch._assert_async((x < 9).all(), "too large")
        return self.second(self.first(x)), x


def test_checks_and_returned_inputs_get_no_part_of_their_own():
    program = convert(Checked(), (torch.randn(3, 2),)).partition(ByCut(["first", "second"]))
    assert list(inputs_by_part(program)) == ["first", "second"]
    with pytest.raises(ExecutionError, match="too large"):
        loaded(program).run(torch.full((3, 2), 10.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs modules or values"),
        ({"modules": "visoin"}, "no op comes from a module 'visoin'; did you mean 'vision'"),
        ({"modules": "score"}, "did you mean 'head.score'"),
        ({"modules": "xyz"}, "the outermost modules are: head, language, vision"),
        ({"modules": [nn.ReLU()]}, "takes a string"),
        ({"modules": {"a/b": "head"}}, "a name is made of"),
        ({"modules": {"a": "head", "b": "head"}}, "'head' twice"),
        ({"values": "conv2d_7"}, "is no FX node .* did you mean"),
        ({"values": "test_by_cut.py:1"}, "no file:line that computes a value"),
        ({"values": "p_head_prompt"}, "it is a weight"),
    ],
)
def test_bad_places_are_refused(captioner, options, message):
    with pytest.raises(UsageError, match=message):
        captioner[1].partition(ByCut(**options))


def test_the_parts_of_a_stack_of_strided_layers_take_only_features():
    model = nn.Sequential(*(nn.Conv2d(2, 2, size, stride, size // 2) for size, stride in ((7, 2), (3, 3), (2, 2))))
    model.append(nn.AdaptiveAvgPool2d(1))
    program = convert(model, (torch.randn(2, 2, 40, 50),), [(0, 2, 3)]).partition(ByCut("1"))
    assert [len(inputs) for inputs in inputs_by_part(program).values()] == [1, 1, 1]
    for side in (31, 36, 38):
        assert_parts_match(program, model, (torch.randn(1, 2, side, 71 - side),))
