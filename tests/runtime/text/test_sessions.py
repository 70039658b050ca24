"""A session can be forked, rewound and reordered."""

import numpy as np
import pytest
import torch

from tests.helpers.parity import Function
from tracemark import Converter, UsageError
from tracemark.runtime import Model


def assert_next(session, eager, ids, new=1):
    """The session has cached all but the new tokens of these."""
    ids = np.array(ids)
    logits = session.run(ids[:, -new:], np.ones_like(ids))["logits"]
    np.testing.assert_allclose(logits, eager(torch.tensor(ids)).logits[:, -1].detach(), atol=1e-4)


def test_forks_and_rewinds_never_write_over_each_other(causal):
    model, eager, _ = causal
    session = model.new_session()
    assert_next(session, eager, [[5, 6, 7]], 3)
    first, second = session.fork(), session.fork()
    assert_next(session, eager, [[5, 6, 7, 8]])
    assert_next(first, eager, [[5, 6, 7, 9]])
    assert_next(session, eager, [[5, 6, 7, 8, 10]])
    session.rewind(1)
    assert_next(session, eager, [[5, 20, 21]], 2)
    assert_next(second, eager, [[5, 6, 7, 11]])
    assert (session.length, first.length, model.length) == (3, 4, 0)
    session.rewind(0)
    assert_next(session, eager, [[30], [31]])


def test_rows_can_be_swapped_repeated_and_dropped(causal):
    model, eager, _ = causal
    session = model.new_session()
    assert_next(session, eager, [[5, 6], [7, 8], [9, 10]], 2)
    session.reorder([2, 0, 0, 2])
    assert_next(session, eager, [[9, 10, 1], [5, 6, 2], [5, 6, 3], [9, 10, 4]])
    for rows in ([], [4], [-1], [0.5], 3):
        with pytest.raises(UsageError, match="from 0 to 3"):
            session.reorder(rows)
    for length in (-1, 4, 1.0):
        with pytest.raises(UsageError, match="from 0 to 3"):
            session.rewind(length)


def test_the_source_of_an_encoder_decoder_is_reordered_and_never_rewound(translator):
    model, eager, _ = translator
    session, source = model.new_session(), np.array([[5, 6, 7], [8, 9, 10]])
    session["encode"].run(source, np.ones_like(source))
    session["decode"].run([[1, 11, 12], [1, 13, 14]])
    session.rewind(2)
    session.reorder([1])
    wanted = eager(torch.tensor(source[1:]), decoder_input_ids=torch.tensor([[1, 13, 20]])).logits[:, -1]
    np.testing.assert_allclose(session["decode"].run([[20]])["logits"], wanted.detach(), atol=1e-4)


def test_any_state_can_be_forked_but_only_a_cache_rewound(tmp_path):
    step = Function(lambda x, total: (x + total, total + x))
    converter = Converter().add_pytorch_module(
        step, (torch.ones(2), torch.zeros(2)), state_pairs={"args_1": "output_1"}
    )
    converter.convert().save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    model.run([1.0, 2.0])
    fork = model.fork()
    assert [one.run([1.0, 1.0])["output_0"].tolist() for one in (fork, fork, model)] == [[2, 3], [3, 4], [2, 3]]
    with pytest.raises(UsageError, match="not a cache"):
        model.rewind(0)
    with pytest.raises(UsageError, match="no state that has a dynamic batch axis"):
        model.reorder([0])
    with pytest.raises(UsageError, match="does not generate text"):
        model.generate("text")
    with pytest.raises(UsageError, match="does not embed texts"):
        model.embed(["text"])
