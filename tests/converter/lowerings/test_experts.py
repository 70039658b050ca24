import torch

from tests.helpers.parity import assert_matches


def test_groups_may_be_empty():
    def model(x, weights, ends):
        return torch._grouped_mm(x.bfloat16(), weights.bfloat16().transpose(1, 2), ends).float()

    weights = torch.randint(-3, 4, (3, 16, 8)).float()
    layouts = ([2, 3, 6], [0, 0, 1], [4, 4, 4])
    trials = [(torch.randint(-3, 4, (ends[-1], 8)).float(), weights, torch.tensor(ends).int()) for ends in layouts]
    assert_matches(model, *trials, dynamic=[(0,), (), ()])
