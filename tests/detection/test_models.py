"""torchvision's stock detectors, converted whole with their pre- and post-processing. `make detection` runs these."""

import pytest
import torch
from torch.export import Dim

import tracemark
from tests.helpers.parity import (
    arrays,
    assert_fully_traced,
    assert_matches,
    assert_same,
    convert,
    onnx_session,
    run_onnx,
)
from tracemark import ExecutionError, TracemarkWarning
from tracemark.runtime import Model

detection = pytest.importorskip("torchvision.models.detection")

SETTINGS = {"weights": None, "weights_backbone": None, "num_classes": 4, "min_size": 96, "max_size": 160}
TWO_STAGES = {**SETTINGS, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 15, "box_score_thresh": 0.3}
SIZES = (80, 100), (120, 70), (64, 64), (50, 131)
"""The first is the example's. The last is so wide that `max_size` decides how it is resized."""


def picture(height, width):
    return torch.rand(3, height, width)


def blank(model, height, width):
    """An image that is all zeros once it is normalised."""
    return torch.tensor(model.transform.image_mean)[:, None, None].repeat(1, height, width)


def with_random_weights(model, last_layers):
    """Give a model weights with which it finds objects in noise, and none in a blank image.

    Without biases, a blank image gives zeros in every layer. Each layer's result is scaled to a spread of 1, since
    scores that saturate or nearly tie would leave their order to rounding.
    """
    layers = [
        one for one in model.modules() if isinstance(one, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear)
    ]
    hooks = {}

    def rescale(layer, inputs, output):
        hooks.pop(layer).remove()
        factor = last_layers.get(layer, 1.0) / output.std()
        layer.weight *= factor
        return output * factor

    with torch.no_grad():
        # A deep random network magnifies rounding errors, unless its residual branches are small.
        for name, parameter in model.named_parameters():
            if name.endswith("bn3.weight"):
                parameter.fill_(0.1)
        for layer in layers:
            # Filters that sum to zero answer to the image, and not to the mean that a ReLU leaves.
            layer.weight.normal_()
            layer.weight -= layer.weight.mean(tuple(range(1, layer.weight.ndim)), keepdim=True)
            if layer.bias is not None:
                layer.bias.zero_()
            hooks[layer] = layer.register_forward_hook(rescale)
        model.eval()([picture(*SIZES[0])])
    assert not hooks
    return model


def two_stages(build):
    model = build(**TWO_STAGES)
    # At a score of 0.25 for each of the four classes, nothing is found.
    with_random_weights(model, {model.rpn.head.bbox_pred: 0.2})
    # A user's model has not been called yet.
    for pooler in filter(None, (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool)):
        pooler.scales = pooler.map_levels = None
    return model


def retinanet():
    # At a score of 0.5, nothing is found.
    model = detection.retinanet_resnet50_fpn(**SETTINGS, score_thresh=0.8, detections_per_img=15)
    return with_random_weights(model, {model.head.regression_head.bbox_reg: 0.2})


MODELS = {
    "faster_rcnn": lambda: two_stages(detection.fasterrcnn_resnet50_fpn),
    "mask_rcnn": lambda: two_stages(detection.maskrcnn_resnet50_fpn),
    "retinanet": retinanet,
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_a_stock_detector_matches_eager(name, is_dynamic, tmp_path):
    model = MODELS[name]()
    shapes = ([{1: Dim.DYNAMIC, 2: Dim.DYNAMIC}],) if is_dynamic else None
    program = tracemark.Converter().add_pytorch_module(model, ([picture(*SIZES[0])],), dynamic_shapes=shapes).convert()
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    assert_fully_traced(tmp_path / "m.onnx")
    session, asset = onnx_session(tmp_path / "m.onnx"), Model.open(tmp_path / "m.tmk", threads=1)

    sizes = SIZES if is_dynamic else SIZES[:1]
    for image, has_objects in [*((picture(*size), True) for size in sizes), (blank(model, *sizes[-1]), False)]:
        with torch.no_grad():
            (found,) = model([image])
        assert bool(len(found["boxes"])) == has_objects
        # The corners of boxes are in pixels, and come through an exponential.
        tolerance = {"rtol": 1e-3, "atol": 1e-3}
        assert_same(run_onnx(session, arrays(image)), arrays(found), **tolerance, where=f"ONNX at {image.shape}")
        assert_same(list(asset.run(image).values()), arrays(found), **tolerance, where=f"the asset at {image.shape}")


def test_a_call_without_proposals_is_refused_with_its_line(tmp_path):
    coder = detection._utils.BoxCoder((1.0, 1.0, 1.0, 1.0))

    def model(shifts, boxes, is_kept):
        return coder.decode(shifts[is_kept], [boxes[is_kept]])

    shifts, boxes, is_kept = torch.rand(3, 8), torch.rand(3, 4), torch.ones(3, dtype=torch.bool)
    with pytest.warns(TracemarkWarning, match="if box_sum > 0"):
        convert(model, (shifts, boxes, is_kept)).save_asset(tmp_path / "m.tmk")
    with pytest.raises(ExecutionError, match=r"_utils\.py:\d+"):
        Model.open(tmp_path / "m.tmk").run(shifts, boxes, ~is_kept)


def test_masks_are_pasted_as_torchvision_pastes_them():
    def trial(height, width, boxes):
        boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
        return torch.rand(len(boxes), 1, 14, 14), boxes, torch.empty(height, width)

    def model(masks, boxes, image):
        return detection.roi_heads.paste_masks_in_image(masks, boxes, image.shape)

    # The whole image, boxes smaller than a pixel and than the mask, and one in a corner.
    odd = [[0, 0, 70, 50], [5.2, 5.2, 5.4, 5.3], [9, 9, 9, 9], [20.5, 3.1, 26, 44.9], [61.3, 40.2, 70, 50]]
    trials = trial(30, 40, [[2, 3, 25, 20], [10, 0, 40, 9]]), trial(50, 70, odd), trial(9, 5, [0, 1, 4, 8])
    assert_matches(model, *trials, trial(8, 8, []), dynamic=[(0,), (0,), (0, 1)])
