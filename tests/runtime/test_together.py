import numpy as np
import pytest
import torch

from tests.helpers.parts import loaded, parsed
from tracemark import InputError, UsageError
from tracemark.partitioning import BySharing
from tracemark.runtime.onnxruntime.executor import Executor

ENTRIES = {
    "plain": ("", "return {'h': h}"),
    "twin": ("", "return {'h': h}"),
    "scaled": (", scale: float32[()]", "y = mul(h, scale); return {'y': y}"),
    "counting": (", total: float32[5]", "y = add(h, total); return {'y': y, 'new': updates('total', y)}"),
    "writing": ("", "y = neg(x); return {'h': h, 'new': updates('x', y)}"),
}


@pytest.fixture(scope="module")
def shared():
    body = "w = constant(value=weight(float32[5], 'w')); h = mul(x, w)"
    lines = [f"def {name}(x: float32[5]{more}): {body}; {end}" for name, (more, end) in ENTRIES.items()]
    lines += [f"def renamed(z: float32[5]): {body.replace('(x', '(z')}; return {{'h': h}}"]
    text = "\n".join([f"state('total', tensor(float32[5], {[0.0] * 5}))", *lines])
    return loaded(parsed(text, {"w": 2 * torch.ones(5)}).partition(BySharing()))


@pytest.fixture
def session(shared):
    return shared.new_session()


@pytest.fixture
def runs(monkeypatch):
    """The parts that have run."""
    names, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, *given: names.append(self._name) or run(self, *given))
    return names


def ones():
    return np.ones(5, np.float32)


def firsts(results):
    return {name: [array[0] for array in outputs.values()] for name, outputs in results.items()}


@pytest.mark.parametrize("x", [ones(), torch.ones(5), [1.0] * 5])
def test_a_shared_part_runs_once(session, runs, x):
    group = session.together("plain", "scaled")
    assert [spec.name for spec in group.inputs] == ["x", "scale"]
    assert firsts(group.run(x, scale=3)) == {"plain": [2], "scaled": [6]}
    assert runs == ["shared", "scaled_head"]


async def test_it_can_be_awaited(session, runs):
    assert firsts(await session.together("scaled", "plain").run_async(ones(), 3)) == {"scaled": [6], "plain": [2]}
    assert runs.count("shared") == 1


def test_inputs_of_other_names_share_a_run_only_when_they_are_one_object(session, runs):
    group, x = session.together("plain", "renamed"), torch.ones(5)
    assert firsts(group.run(x=x, z=x)) == {"plain": [2], "renamed": [2]}
    assert firsts(group.run(x=x, z=x * 2)) == {"plain": [2], "renamed": [4]}
    assert runs == ["shared"] * 3


def test_no_two_outputs_are_one_array(session):
    results = session.together("plain", "twin").run(ones())
    assert not np.shares_memory(results["plain"]["h"], results["twin"]["h"])


def test_state_and_writes_take_effect_in_turn(session):
    group, x = session.together("writing", "counting"), ones()
    assert firsts(group.run(x)) == {"writing": [2], "counting": [-2]}
    assert firsts(group.run(x)) == {"writing": [-2], "counting": [0]}
    assert (x[0], session.state["total"][0]) == (1, 0)


def test_nothing_runs_unless_all_inputs_are_right(session, runs):
    group = session.together("counting", "scaled")
    with pytest.raises(InputError, match="'scale' is missing"):
        group.run(ones())
    with pytest.raises(InputError, match="'scale' has rank 1"):
        group.run(ones(), ones())
    assert runs == []


@pytest.mark.parametrize("names", [(), ("plain", "plain"), (["plain", "twin"],), ("plain", "absent")])
def test_bad_names_are_refused(session, names):
    with pytest.raises(UsageError, match="entry point"):
        session.together(*names)
