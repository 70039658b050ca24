import pytest
import typer

from tracemark.cli.tensorrt_options import parse_compute_capabilities, parse_profiles, parse_workspace


def test_profiles():
    texts = ["ids=1x1,4x128,8x512", "decode:extra=0,4,8"]
    assert parse_profiles(texts) == {"ids": [[1, 1], [4, 128], [8, 512]], "decode:extra": [0, 4, 8]}


def test_compute_capabilities():
    assert parse_compute_capabilities(["8.6", "sm_89,SM120", "12.1"]) == [86, 89, 120, 121]


def test_workspace():
    assert [parse_workspace(text) for text in (None, "1000", "512M", "1.5 GiB")] == [None, 1000, 2**29, 3 * 2**29]


@pytest.mark.parametrize(
    ("parse", "given"),
    [
        (parse_profiles, ["ids=1x1,4x128"]),
        (parse_profiles, ["1,2,3"]),
        (parse_profiles, ["n=1,2,3", "n=1,2,4"]),
        (parse_compute_capabilities, ["ampere"]),
        (parse_workspace, "-4G"),
    ],
)
def test_bad_text(parse, given):
    with pytest.raises(typer.BadParameter):
        parse(given)
