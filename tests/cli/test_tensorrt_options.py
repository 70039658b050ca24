import pytest
import typer

from tracemark.cli.options.tensorrt import TensorRtOptions


def test_profiles():
    options = TensorRtOptions(ranges=["ids=1x1,4x128,8x512", "decode:extra=0,4,8"])
    assert options.profiles() == {"ids": [[1, 1], [4, 128], [8, 512]], "decode:extra": [0, 4, 8]}


def test_compute_capabilities():
    assert TensorRtOptions(gpus=["8.6", "sm_89,SM120", "12.1"]).settings().compute_capabilities == (86, 89, 120, 121)


@pytest.mark.parametrize(("text", "size"), [(None, None), ("1000", 1000), ("512M", 2**29), ("1.5 GiB", 3 * 2**29)])
def test_workspace(text, size):
    assert TensorRtOptions(workspace=text).settings().workspace == size


@pytest.mark.parametrize(
    "given",
    [
        {"ranges": ["ids=1x1,4x128"]},
        {"ranges": ["1,2,3"]},
        {"ranges": ["n=1,2,3", "n=1,2,4"]},
        {"gpus": ["ampere"]},
        {"workspace": "-4G"},
    ],
)
def test_bad_text(given):
    options = TensorRtOptions(**given)
    with pytest.raises(typer.BadParameter):
        options.profiles(), options.settings()
