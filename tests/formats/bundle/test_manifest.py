import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.bundles import edit_manifest, manifest_of, replace_file, save_release, sign
from tests.helpers.damage import slots
from tracemark import ArtifactError
from tracemark.bundles import verify
from tracemark.formats.bundle.manifest import decode_manifest, encode_manifest, read_manifest
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_release(tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original, tmp_path / "release")


def test_reading_loses_nothing(original):
    assert encode_manifest(read_manifest(original)) == (original / "manifest.json").read_bytes()


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (b"", "is empty"),
        (b'{"format_version": 1, "fi', "cannot be read as JSON"),
        (b"\xff\xfe", "cannot be read as JSON"),
        (b"[]", "not a Tracemark manifest"),
        (b'{"name": "a web app"}', "not a Tracemark manifest"),
        (b'{"format_version": true}', "True is not a format version"),
        (b'{"format_version": 2, "new": 1}', "has format version 2, and this Tracemark reads 1"),
        (b'{"format_version": 1, "files": [], "files": []}', "the key 'files' is repeated"),
        pytest.param(b"[" * 40 + b"]" * 40, "nested more than 32", id="deep"),
        pytest.param(b"[" * 1_000_000, "nested more than 32", id="very deep"),
        pytest.param(b"9" * 100_000, "cannot be read as JSON", id="long number"),
    ],
)
def test_what_is_no_manifest_is_refused(tmp_path, encoded, message):
    sign(tmp_path, encoded)
    with pytest.raises(ArtifactError, match=rf"manifest\.json .*{message}"):
        verify(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda one: one["files"][1].update(path=1.0), r"files\[1\].path must be a string, not a decimal"),
        (lambda one: one["files"][0].update(bytes=True), "must be an integer, not true or false"),
        (lambda one: one["files"][0].update(bytes=-1), "the size or the SHA-256 of 'encode.onnx'"),
        (lambda one: one["files"][0].update(sha256="abc"), "the size or the SHA-256 of 'encode.onnx'"),
        (lambda one: one["files"][0].pop("role"), r"the key 'files\[0\].role' is absent"),
        (lambda one: one.update(sates=[]), "the key 'sates' is unknown"),
        (lambda one: one.update(precision_plan=[]), "precision_plan must be a string or null, not an array"),
        (lambda one: one.update(precision_plan="../plan.json"), "omits '../plan.json', which precision_plan"),
        (lambda one: one["parts"].pop(), "omits the part 'tally', which the entry point 'tally' runs"),
        (lambda one: one["parts"].append(one["parts"][0]), "has two parts named 'encode'"),
    ],
)
def test_a_fault_is_located(release, edit, message):
    edit_manifest(release, edit)
    with pytest.raises(ArtifactError, match=rf"manifest\.json .*{message}"):
        open_artifact(release, verify=False)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/labels.json", "is absolute"),
        ("C:/labels.json", "is absolute"),
        ("C:labels.json", "is absolute"),
        ("\\labels.json", "is absolute"),
        ("../release/labels.json", "has a '..' component"),
        ("states/../labels.json", "has a '..' component"),
        ("..\\labels.json", "has a '..' component"),
        ("states\\total.bin", "has a backslash"),
        ("labels.json:stream", "or a colon"),
        ("./labels.json", "has an empty or '.' component"),
        ("states//total.bin", "has an empty or '.' component"),
        (".. /labels.json", "has an empty or '.' component"),
        ("", "has an empty or '.' component"),
        ("a\0b", "has a control character"),
        ("a\ud800", "is not valid Unicode"),
        pytest.param("a/" * 600 + "a", "is longer than", id="long"),
        ("labels.json", "duplicate path, 'labels.json'$"),
        ("Labels.JSON", "duplicate path, 'Labels.JSON', which can be 'labels.json'"),
        ("labels.json.", "duplicate path"),
        ("tokenizer/extra/cafe\u0301.txt", "duplicate path"),
        ("manifest.json", "duplicate path"),
    ],
)
def test_an_unsafe_path_is_refused(release, path, message):
    edit_manifest(release, lambda one: one["files"].append(one["files"][0] | {"path": path}))
    with pytest.raises(ArtifactError, match=message):
        verify(release)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda one: one.update(format="other"), "is not a bundle"),
        (lambda one: one.update(entry_points=[]), "has no entry point"),
        (lambda one: one["parts"][0].update(files={}), "gives the part 'encode' no ONNX file"),
        (lambda one: one["parts"][0].update(files={"onnx": "tally.onnx"}), "is not the part 'encode'"),
        (lambda one: one["states"][0]["tensor"].update(shape=[33]), "but the state is"),
        (lambda one: one["states"][0]["tensor"].update(shape=[0]), "does not fit the state"),
        (lambda one: one["states"][0]["tensor"].update(shape=[-4, -8]), "no state can be"),
        (lambda one: one["states"][0]["tensor"].update(shape=["batch"]), "no state can be"),
        (lambda one: one["states"][0]["tensor"].update(dtype="real"), "no state can be"),
        (lambda one: one["states"][0]["tensor"].update(dtype="object", shape=[16]), "no state can be"),
        (lambda one: one["entry_points"][0]["steps"][0].update(inputs=["y"]), "wiring"),
    ],
)
def test_sections_that_do_not_fit_the_files_are_refused(release, edit, message):
    edit_manifest(release, edit)
    with pytest.raises(ArtifactError, match=message):
        Model.open(release, verify=False)
    with pytest.raises(ArtifactError, match=f"{message}|but the state is"):
        verify(release)


def test_a_states_file_must_have_its_size(release):
    replace_file(release, "states/total.bin", bytes(4))
    with pytest.raises(ArtifactError, match="does not fit the state"):
        verify(release)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda route: route["steps"].clear(), "no part gives the output"),
        (lambda route: route["steps"][0]["inputs"].pop(), "no part 'tally' has 1 inputs"),
        (lambda route: route["steps"][0]["inputs"].reverse(), "nothing before it gives that"),
        (lambda route: route["signature"]["inputs"][0].update(dtype="real"), "nothing before it gives that"),
        (lambda route: route["signature"]["outputs"][1].update(updates="sum"), "updates 'sum', which is no input"),
        (lambda route: route["signature"].update(conditions=[{"expression": "k > 1", "reason": ""}]), "the sizes"),
        (lambda route: route["signature"].update(conditions=[{"expression": "k >", "reason": ""}]), "size expression"),
    ],
)
@pytest.mark.parametrize("opening", [verify, Model.open], ids=["verify", "open"])
def test_wiring_that_cannot_run_does_not_verify(release, edit, message, opening):
    edit_manifest(release, lambda one: edit(one["entry_points"][1]))
    with pytest.raises(ArtifactError, match=f"entry point 'tally' does not fit: .*{message}"):
        opening(release)


def test_a_plan_must_be_text(release):
    replace_file(release, "labels.json", b"\xff")
    edit_manifest(release, lambda one: one.update(precision_plan="labels.json"))
    with pytest.raises(ArtifactError, match="not UTF-8"):
        open_artifact(release)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=6)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(st.integers(0, 10_000), SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS))
def test_any_value_in_any_place_is_read_faithfully_or_refused(original, place, value):
    stored, path = manifest_of(original), original / "manifest.json"
    places = list(slots(stored))
    container, key = places[place % len(places)]
    container[key] = value
    try:
        manifest = decode_manifest(json.dumps(stored).encode(), path)
    except ArtifactError as error:
        assert str(error).startswith(str(path))
    else:
        assert json.loads(encode_manifest(manifest)) == stored
