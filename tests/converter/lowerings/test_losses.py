import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches
from tests.helpers.torch_versions import needs_torch

REDUCTIONS = ("none", "mean", "sum")


def test_class_losses_skip_ignored_targets():
    def losses(x, target, weight):
        return [
            (
                F.nll_loss(x, target, reduction=reduction),
                F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=0.2),
                F.cross_entropy(x, x.softmax(1), weight, reduction=reduction, label_smoothing=0.1),
            )
            for reduction in REDUCTIONS
        ]

    targets = [[[0, 4], [-100, 2], [1, 1]], [[3]], [[-100, -100]]]
    trials = [(torch.randn(len(one), 5, len(one[0])) * 50, torch.tensor(one), torch.rand(5)) for one in targets]
    assert_matches(losses, *trials, dynamic=[(0, 2), (0, 1), ()])


def test_binary_losses_stay_finite():
    def losses(x, y):
        return F.binary_cross_entropy(x.sigmoid().round(), y), F.binary_cross_entropy_with_logits(
            x, y, reduction="none"
        )

    trials = [(torch.randn(3), torch.rand(3)), (torch.tensor([200.0, -200, 200, -200]), torch.tensor([0.0, 1, 1, 0]))]
    assert_matches(losses, *trials, dynamic=[(0,), (0,)])


@needs_torch("2.13", "there is no such layer")
def test_chunked_cross_entropy_of_a_trainable_layer():
    layer = torch.nn.LinearCrossEntropyLoss(
        4, 6, options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
    )
    assert_matches(layer, (torch.randn(5, 4), torch.tensor([0, 5, -100, 2, 2])))


def test_distances():
    def distances(x, y):
        return [torch.cdist(x, y, p) for p in (0, 1, 2, 3, torch.inf)], F.pdist(y), F.pdist(y, 1)

    sizes = [(3, 4), (1, 3), (20, 9), (0, 3)]
    assert_matches(distances, *[(torch.randn(2, m, 6), torch.randn(n, 6)) for m, n in sizes], dynamic=[(1,), (0,)])


def test_equal_points_are_no_distance_apart():
    assert_matches(lambda x: torch.cdist(x, x), (torch.randn(4, 3) * 100,), dynamic=[(0,)])


def test_distances_between_many_points():
    trials = [(torch.randn(m, 6), torch.randn(n, 6)) for m, n in ((30, 4), (50, 1))]
    assert_matches(torch.cdist, *trials, dynamic=[(0,), (0,)])


def test_distances_treat_nan_as_eager_does():
    def distances(x):
        return [(torch.cdist(x, x, p), F.pdist(x, p)) for p in (0, 1, torch.inf)]

    assert_matches(distances, (torch.tensor([[1, torch.nan, 2], [0, 1, torch.inf], [3, 1, 2]]),))


def test_margin_losses():
    def losses(x, labels):
        single = F.multi_margin_loss(x, labels[:, 0].abs(), p=2, margin=0.5, weight=x[-1], reduction="none")
        return single, F.multilabel_margin_loss(x, labels, reduction="none")

    with_nan = torch.tensor([[1, torch.nan, 2], [0.0, 1, 2]]), torch.tensor([[0, -1, -1], [2, 2, 1]])
    trials = [(torch.randn(n, c), torch.randint(-1, c, (n, c))) for n, c in ((5, 4), (1, 2))]
    assert_matches(losses, *trials, with_nan, dynamic=[(0, 1)] * 2)
