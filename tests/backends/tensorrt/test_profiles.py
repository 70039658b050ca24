import re

import pytest

from tests.helpers.engines import foreign
from tracemark import TracemarkWarning, UsageError
from tracemark.backends.tensorrt.profiles import resolve_profile
from tracemark.signatures.signature import Condition, Signature, SizeRange, TensorSpec


def signature(inputs, *sizes, conditions=()):
    specs = tuple(TensorSpec(name, "float32", shape) for name, shape in inputs.items())
    ranges = tuple(SizeRange(*size) for size in sizes)
    return Signature("main", specs, (), ranges, tuple(Condition(one, "the model needs it") for one in conditions))


TEXT = signature(
    {"ids": ("batch", "length"), "pairs": ("2 * length + 1", 3)}, ("batch", 0, None, 2), ("length", 0, 512, 16)
)


@pytest.mark.parametrize(
    "profiles",
    [
        {"batch": (1, 4, 8)},
        {"main:batch": [1, 4, 8], "batch": (9, 9, 9)},
        {"ids": [(1, 1), (4, 16), (8, 512)]},
        {"batch": (1, 4, 8), "pairs": [(3, 3), (33, 3), (1025, 3)]},
    ],
)
def test_by_size_by_input_or_from_the_export(profiles):
    assert resolve_profile(TEXT, profiles).shapes == {
        "ids": [[1, 1], [4, 16], [8, 512]],
        "pairs": [[3, 3], [33, 3], [1025, 3]],
    }


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        (None, "none for batch (axis 0 of ids)"),
        ([(1, 2, 3)], "is not a list"),
        ({"bacth": (1, 2, 3)}, "'bacth' names neither an input nor a size; choose from: batch, length, ids, pairs"),
        ({"batch": (1, 2)}, "three whole numbers"),
        ({"batch": (1, 2.5, 3)}, "three whole numbers"),
        ({"batch": (4, 2, 8)}, "min <= opt <= max"),
        ({"batch": (-1, 2, 8)}, "exported for batch at least 0"),
        ({"ids": (1, 2, 3)}, "three shapes of that rank"),
        ({"ids": [(1, 1), (1, 1), (1, 513)]}, "exported for length at most 512"),
        ({"ids": [(1, 1)] * 3, "batch": (1, 2, 3)}, "the profile of batch makes batch (1, 2, 3)"),
        ({"pairs": [(3, 3), (3, 3), (3, 4)]}, "has it fixed at 3"),
        ({"pairs": [(3, 3), (4, 3), (5, 3)]}, "of the form 2 * length + 1"),
    ],
)
def test_bad_profiles(profiles, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        resolve_profile(TEXT, profiles)


def test_a_guess_is_asked_for_and_announced():
    with pytest.warns(TracemarkWarning, match=re.escape("batch = (1, 2, 8)")):
        assert resolve_profile(TEXT, None, guess=True).shapes["ids"] == [[1, 1], [2, 16], [8, 512]]


def test_defaults_keep_to_the_conditions_and_hints_must():
    image = signature({"x": ("width",)}, ("width", 0, 100, 16), conditions=["width % 8 == 0"])
    assert resolve_profile(image, None).shapes == {"x": [[8], [16], [96]]}
    with pytest.raises(UsageError, match=re.escape("max of the profile of main has width = 20, but width % 8 == 0")):
        resolve_profile(image, {"x": (8, 16, 20)})


def test_a_size_that_is_ruled_out_does_not_fix_its_neighbour():
    sliced = signature({"x": ("width",)}, ("width", 0, 49, 9), conditions=["width != 2", "1 <= width"])
    assert resolve_profile(sliced, None).shapes == {"x": [[1], [9], [49]]}


def test_a_cache_and_its_mask_follow_from_one_tensor():
    decoder = signature(
        {"ids": ("ids_dim0", "new"), "mask": ("mask_dim0", "all"), "k": (1, "k_dim1"), "v": (1, "v_dim1")},
        *(
            (name, 0, None, size)
            for name, size in {"ids_dim0": 2, "new": 3, "mask_dim0": 2, "all": 8, "k_dim1": 5, "v_dim1": 5}.items()
        ),
        conditions=["k_dim1 + new + -1 * all <= 0", "all <= k_dim1 + new"],
    )
    shapes = resolve_profile(decoder, {"ids": [(1, 1), (1, 1), (4, 64)], "k_dim1": (0, 10, 100)}).shapes
    assert shapes["mask"] == [[1, 1], [1, 11], [4, 164]]
    assert shapes["v"] == shapes["k"] == [[1, 0], [1, 10], [1, 100]]


def test_sizes_that_were_named_apart_stay_apart():
    pair = signature({"x": ("rows",), "y": ("others",)}, ("rows", 0, None, 2), ("others", 0, None, 2))
    with pytest.raises(UsageError, match="none for others"):
        resolve_profile(pair, {"rows": (1, 2, 3)})


def test_an_input_that_is_a_size_has_values():
    counted = signature({"count": ()}, ("n", 0, None, 3, "count"))
    assert resolve_profile(counted, {"count": (0, 3, 9)}).values == {"count": (0, 3, 9)}


def test_anyones_graph():
    part = foreign(
        'g (float[past, ?] x, float[new] y, float["past + new", "odd name"] z) => (float[new] w) {w = Neg(y)}'
    )
    profiles = {"past": (0, 4, 8), "x_dim1": (2, 2, 2), "new": (1, 1, 3), "odd name": (5, 6, 7)}
    assert resolve_profile(part.signature, profiles).shapes["z"] == [[1, 5], [5, 6], [11, 7]]
