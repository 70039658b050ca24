"""torchvision's operators: the real ones under `make detection`, and those of `reference` elsewhere.

ONNX files are written at opset 20, which has kernels for them. The interpreter and assets mostly run decompositions.
"""

import sys
from importlib.util import find_spec
from math import inf, nan

import onnx
import pytest
import torch

from tests.detection import reference
from tests.helpers.engines import assert_builds_and_matches
from tests.helpers.parity import arrays, assert_matches, assert_same, convert, onnx_nodes, onnx_session, run_onnx
from tracemark import ConversionError, ExecutionError
from tracemark.runtime import Model

HAS_TORCHVISION = find_spec("torchvision") is not None
if HAS_TORCHVISION:
    from torchvision.ops import batched_nms
else:
    from tests.detection.reference import batched_nms

    reference.define_operators()

OPS = torch.ops.torchvision
ROWS, IMAGES = (0,), (0, 2, 3)
DOUBLE = pytest.param(torch.float64, marks=pytest.mark.sweep)
WEIGHT = torch.linspace(-1, 1, 108).reshape(9, 2, 3, 2)
ODD_BOXES = [[3, 3, 3, 3], [3, 3, 3.2, 3.1], [14, 12, 2, 2], [-9, -9, 30, 30], [40, 40, 50, 50], [-3, 1, 9, 13]]


@pytest.fixture(autouse=True)
def torchvision_modules(monkeypatch):
    for name in () if HAS_TORCHVISION else ("torchvision.ops.boxes", "torchvision._meta_registrations"):
        monkeypatch.setitem(sys.modules, name, reference)


def node_kinds(program, folder, **options):
    program.save_onnx(folder / "m.onnx", **options)
    return {node.op_type for node in onnx_nodes(onnx.load(folder / "m.onnx").graph)}


def random_boxes(count, dtype=torch.float32, extent=12):
    starts = torch.rand(count, 2, dtype=dtype) * extent - 2
    return torch.cat([starts, starts + torch.rand(count, 2, dtype=dtype) * 12], 1)


def candidates(count, dtype=torch.float32):
    """Boxes, with scores that are often tied."""
    return random_boxes(count, dtype), torch.randint(8, (count,)).to(dtype)


def regions(images, height, width, boxes, dtype=torch.float32):
    boxes = random_boxes(boxes, dtype) if isinstance(boxes, int) else torch.tensor(boxes, dtype=dtype)
    rois = torch.cat([torch.randint(images, (len(boxes), 1)), boxes], 1)
    return torch.randn(images, 12, height, width, dtype=dtype), rois


def pooling_trials(dtype=torch.float32):
    sizes = (2, 7, 9, 5), (3, 10, 8, ODD_BOXES), (1, 1, 1, 1), (1, 4, 5, 0)
    return [regions(*one, dtype) for one in sizes]


@pytest.mark.parametrize(
    ("threshold", "dtype", "has_kernel"),
    [
        (0.3, torch.float32, True),
        (0.3, torch.float64, False),
        pytest.param(0.0, torch.float32, True, marks=pytest.mark.sweep),
        pytest.param(0.5, torch.float32, True, marks=pytest.mark.sweep),
        pytest.param(-1.0, torch.float32, False, marks=pytest.mark.sweep),
    ],
)
def test_nms(threshold, dtype, has_kernel, tmp_path):
    # With the first, the next two overlap by exactly 0.3 and 0.5. The rest are inverted, empty or not finite.
    odd = [[0, 0, 10, 10], [0, 0, 10, 3], [0, 5, 10, 10], [10, 10, 0, 0], [10, 0, 0, 10], [2, 2, 2, 2], [2, 2, 2, 2]]
    odd += [[nan, 0, 10, 10], [0, 0, inf, 10], [0, 0, inf, 10], [20, 20, 30, 30], [20, 20, 30, 31]]
    scores = [9, 8, 7, 6, 5, -inf, -inf, inf, 1, 1, 3, nan]
    trials = [candidates(count, dtype) for count in (9, 40, 1, 0)]
    trials.append((torch.tensor(odd, dtype=dtype), torch.tensor(scores, dtype=dtype)))
    program = assert_matches(lambda boxes, scores: OPS.nms(boxes, scores, threshold), *trials, dynamic=[ROWS, ROWS])
    assert ("NonMaxSuppression" in node_kinds(program, tmp_path)) == has_kernel


@pytest.mark.parametrize(
    ("dtype", "dynamic", "counts"),
    [
        (torch.int64, [ROWS] * 3, (30, 1, 0, 1001)),
        (torch.float32, None, (30, 30)),
        pytest.param(torch.float32, [ROWS] * 3, (1200, 1000, 7), marks=pytest.mark.sweep),
    ],
)
def test_batched_nms(dtype, dynamic, counts, tmp_path):
    # Moving so distant a class apart rounds its boxes, so that torchvision's two ways keep different ones.
    labels, code = torch.tensor([-1, 0, 3, 2_000_000], dtype=dtype), batched_nms.__code__
    # Beyond 1000 boxes, torchvision leaves the order of tied scores to an unstable sort.
    trials = [(random_boxes(n), torch.randperm(n).float(), labels[torch.randint(4, (n,))]) for n in counts]
    program = assert_matches(lambda *given: batched_nms(*given, 0.4), *trials, dynamic=dynamic)
    assert {"NonMaxSuppression", "Loop"} & node_kinds(program, tmp_path) == {"NonMaxSuppression"}
    assert batched_nms.__code__ is code


@pytest.mark.parametrize(
    ("samples", "aligned", "dtype"),
    [
        (2, False, torch.float32),
        (-1, True, torch.float32),
        pytest.param(0, False, torch.float64, marks=pytest.mark.sweep),
        pytest.param(3, True, torch.float64, marks=pytest.mark.sweep),
    ],
)
def test_roi_align(samples, aligned, dtype, tmp_path):
    def model(x, rois):
        return OPS.roi_align(x, rois, 0.7, 2, 3, samples, aligned)

    program = assert_matches(model, *pooling_trials(dtype), dynamic=[IMAGES, ROWS])
    assert "RoiAlign" in node_kinds(program, tmp_path)


def test_a_box_that_eager_cannot_align_fails_the_call(tmp_path):
    def model(x, rois):
        return OPS.roi_align(x, rois, 1.0, 2, 2, 0, True)

    given = regions(1, 8, 8, [[7, 1, 1, 6]])
    convert(model, regions(1, 8, 8, 1)).save_asset(tmp_path / "m.tmk")
    with pytest.raises((RuntimeError, ValueError)):
        model(*given)
    with pytest.raises(ExecutionError, match="end after they start"):
        Model.open(tmp_path / "m.tmk").run(*given)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_roi_pool(dtype, tmp_path):
    x, rois = regions(1, 6, 7, 4, dtype)
    x[0, 0, 2, 2], x[0, 1], x[0, 2], x[0, 3, 1] = nan, -inf, nan, inf
    trials = *pooling_trials(dtype), (x, rois)
    program = assert_matches(lambda x, rois: OPS.roi_pool(x, rois, 0.5, 2, 3)[0], *trials, dynamic=[IMAGES, ROWS])
    assert ("MaxRoiPool" in node_kinds(program, tmp_path)) == (dtype == torch.float32)


@pytest.mark.parametrize("samples", [0, pytest.param(2, marks=pytest.mark.sweep)])
def test_position_sensitive_roi_align(samples):
    trials = *pooling_trials(), regions(1, 8, 8, [[14, 1, 1, 12]])
    assert_matches(lambda x, rois: OPS.ps_roi_align(x, rois, 0.5, 2, 3, samples)[0], *trials, dynamic=[IMAGES, ROWS])


def test_position_sensitive_roi_pool():
    assert_matches(lambda x, rois: OPS.ps_roi_pool(x, rois, 0.5, 2, 3)[0], *pooling_trials(), dynamic=[IMAGES, ROWS])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x, rois: OPS.roi_pool(x, rois, 1.0, 2, 2)[1], "meant for the backward pass"),
        (lambda x, rois: OPS.roi_pool(x.half(), rois.half(), 1.0, 2, 2)[0], r"cast its arguments with \.float\(\)"),
    ],
)
def test_what_cannot_match_is_refused_with_its_line(model, message):
    with pytest.raises(ConversionError, match=rf"(?s){message}.*test_operators\.py:\d+"):
        convert(model, regions(1, 6, 6, 2))


def deformations(images, height, width, dtype=torch.float32):
    """An input, offsets and a mask, for a kernel of 3 by 2 with two offset groups."""
    size = (height - 1) // 2 + 1, width + 2
    shapes = (images, 6, height, width), (images, 24, *size), (images, 12, *size)
    return tuple(torch.randn(shape, dtype=dtype) * scale for shape, scale in zip(shapes, (1, 2, 1), strict=True))


@pytest.mark.parametrize(
    ("has_mask", "groups", "dtype", "opset"),
    [(True, 3, torch.float32, 20), pytest.param(False, 1, torch.float64, 18, marks=pytest.mark.sweep)],
)
def test_deform_conv2d(has_mask, groups, dtype, opset, tmp_path):
    weight, bias = torch.randn(9, 6 // groups, 3, 2, dtype=dtype), torch.randn(9, dtype=dtype)

    def model(x, offsets, mask):
        return OPS.deform_conv2d(x, weight, offsets, mask, bias, 2, 1, 1, 2, 1, 2, groups, 2, has_mask)

    trials = [deformations(*sizes, dtype) for sizes in ((2, 5, 4), (3, 4, 3), (1, 1, 1), (0, 3, 3))]
    for row, column in (0, 0), (2, 1):
        x, offsets, mask = deformations(1, 5, 4, dtype)
        x[0, 0, row, column], offsets[0, 3, 1, 1], offsets[0, 4, 0, 2] = nan, 1e12, -inf
        trials.append((x, offsets.round(), mask))
    program = assert_matches(model, *trials, dynamic=[IMAGES] * 3, opset=opset)
    assert ("DeformConv" in node_kinds(program, tmp_path, opset=opset)) == (opset >= 19)


@pytest.mark.sweep
@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT")
@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda x, rois: OPS.roi_align(x, rois, 0.5, 2, 3, 2, True), lambda: regions(2, 7, 9, 5)),
        (
            lambda x, *given: OPS.deform_conv2d(x, WEIGHT, *given, WEIGHT[:, 0, 0, 0], 2, 1, 1, 2, 1, 2, 3, 2, True),
            lambda: deformations(2, 5, 4),
        ),
    ],
)
def test_tensorrt_builds(model, inputs, tmp_path):
    assert_builds_and_matches(model, inputs(), folder=tmp_path)


@pytest.mark.skipif(not HAS_TORCHVISION, reason="needs torchvision")
def test_roi_align_under_autocast_keeps_its_boxes_in_float32(tmp_path):
    def model(x, rois):
        with torch.autocast("cpu", torch.bfloat16):
            return OPS.roi_align(x.bfloat16(), rois, 1.0, 2, 2, 2, True).float()

    given = regions(1, 9, 9, 20)
    convert(model, given).save_onnx(tmp_path / "m.onnx")
    # A result may fall on the other side of a step of bfloat16.
    assert_same(run_onnx(onnx_session(tmp_path / "m.onnx"), arrays(given)), arrays(model(*given)), rtol=2**-7)


@pytest.mark.skipif(not HAS_TORCHVISION, reason="needs torchvision")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_reference_agrees_with_torchvision():
    x, offsets, mask = deformations(2, 5, 4)
    images, rois = regions(2, 7, 9, ODD_BOXES + random_boxes(9).tolist())
    calls = {
        "nms": (*candidates(50), 0.3),
        "roi_align": (images, rois, 0.7, 2, 3, 0, True),
        "roi_pool": (images, rois, 0.5, 2, 3),
        "ps_roi_align": (images, rois, 0.5, 2, 3, 0),
        "ps_roi_pool": (images, rois, 0.5, 2, 3),
        "deform_conv2d": (x, torch.randn(9, 2, 3, 2), offsets, mask, torch.randn(9), 2, 1, 1, 2, 1, 2, 3, 2, True),
    }
    for name, schema in reference.SCHEMAS.items():
        real, ours = getattr(OPS, name), getattr(reference, name)
        assert str(real.default._schema) == f"torchvision::{name}{schema}"
        assert_same(arrays(ours(*calls[name]))[:1], arrays(real(*calls[name]))[:1], where=name)
