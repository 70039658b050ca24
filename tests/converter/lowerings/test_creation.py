import torch

from tests.helpers.parity import assert_matches


def test_ranges_of_a_dynamic_length():
    def ranges(x):
        n = x.shape[0]
        return (
            *(torch.arange(n, 0, -2), torch.arange(0.0, n), torch.arange(0.5, n, 0.3), torch.arange(0, 20, n)),
            *(torch.arange(0, 1, 1 / n), torch.arange(n / 2), torch.eye(n), torch.eye(2, n, dtype=torch.bool)),
        )

    assert_matches(ranges, *[(torch.zeros(n),) for n in (7, 4, 12)], dynamic=[(0,)])


def test_fractional_ranges_in_integer_dtypes():
    def ranges(x):
        bounds = [(0, 3.1), (0.5, 3.2, 1.5), (-1.5, 1.6, 1), (5, -1.5, -2.5)]
        return [torch.arange(*one, dtype=dtype) for one in bounds for dtype in (torch.int64, torch.int32, None)]

    assert_matches(ranges, (torch.zeros(1),))


def test_spacing_between_tensors():
    def spaced(start, end):
        return (
            *(torch.linspace(start, end, steps) for steps in (0, 1, 2, 7)),
            *(torch.linspace(start, 9, 5, dtype=torch.int64), torch.logspace(start, end, 4, base=2)),
        )

    assert_matches(spaced, *[(torch.tensor(a), torch.tensor(b)) for a, b in ((-2.5, 3.0), (4.0, -1.0), (1.0, 1.0))])


def test_tables_of_fixed_numbers():
    def tables(x):
        return (
            *(torch.hann_window(8), torch.hamming_window(5, False, 0.6, 0.3), torch.blackman_window(1)),
            *(torch.bartlett_window(6, dtype=torch.float64), torch.kaiser_window(7, True, 4.0)),
            *(
                torch.tril_indices(3, 4, -1),
                torch.triu_indices(3, 2, dtype=torch.int32),
                torch.logspace(0, 2, 3),
                torch.ops.aten.range(1, 2, 0.5),
            ),
            *(torch.empty_strided((2, 3), (1, 2)).fill_(2), torch.empty_permuted((2, 3), (1, 0)).zero_()),
        )

    assert_matches(tables, (torch.zeros(1),))
