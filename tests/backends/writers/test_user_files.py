import os

import pytest

from tests.helpers.bundles import cache_snapshot, contents, converted, manifest_of
from tracemark import ArtifactError, TracemarkWarning, UsageError
from tracemark.debugging import strip
from tracemark.formats.opening import open_artifact


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("a/config.json", "b/config.json", "b/manifest.json", "b/states/x", "b/Tally.onnx"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)


def saved(files, folder="out"):
    converted()[1].save_bundle(folder, files=files)
    return open_artifact(folder).user_files


def test_a_name_that_is_taken_goes_under_its_role(tmp_path):
    files = {"two": "b/config.json", "one": "a/config.json", "web": "b/manifest.json", "states": "b/states/"}
    found = saved(files | {"../up": "b/Tally.onnx"})
    assert manifest_of(tmp_path / "out")["user_files"] == {
        "../up": "_up/Tally.onnx",
        "one": "config.json",
        "states": "states_/states",
        "two": "two/config.json",
        "web": "web/manifest.json",
    }
    assert [found[role].read_text() for role in ("one", "two")] == ["a/config.json", "b/config.json"]
    saved(found, "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


@pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")
def test_links_to_a_cache_or_to_what_is_named_are_followed_and_litter_is_left(tmp_path):
    snapshot = cache_snapshot(tmp_path / "b", tmp_path / "cache")
    (snapshot / ".DS_Store").write_text("x")
    (snapshot / "more").symlink_to(tmp_path / "a")
    found = saved({"tokenizer": snapshot, "config": snapshot / "config.json", "more": "a"})
    assert contents(found["tokenizer"]) == contents(tmp_path / "b") | {"more/config.json": b"a/config.json"}
    assert found["config"] == tmp_path / "out" / "config.json"
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


@pytest.fixture
def secrets(tmp_path):
    for path in ("a/.env", "a/.ssh/id", "a/.git/config", "a/deep/.netrc", "blobs/key"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("secret")
    links = {"alias": "config.json", "env": ".env", "id": ".ssh/id", "key": "../blobs/key", "up": "..", "lost": "/no"}
    for name, target in links.items():
        os.symlink(target, f"a/{name}")


def test_hidden_files_and_links_to_elsewhere_are_left_out_and_listed(secrets):
    with pytest.warns(TracemarkWarning, match="name it under a role of its own") as caught:
        assert contents(saved({"mine": "a"})["mine"]).keys() == {"alias", "config.json"}
    for listed in ("a/.env (hidden)", "a/.ssh (hidden)", "a/deep/.netrc (hidden)", "a/key (a link to ../blobs/key)"):
        assert listed in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")
def test_what_is_named_is_shipped_and_stays_through_stripping(secrets):
    found = saved({"mine": "a", "settings": "a/.env", "keys": "blobs"})
    shipped = contents(found["mine"])
    assert (shipped.keys(), found["settings"].name) == ({".env", "alias", "config.json", "env", "key"}, ".env")
    for output in ("copy", None):
        assert contents(open_artifact(strip("out", output).path).user_files["mine"]) == shipped


@pytest.mark.parametrize(
    ("given", "prepare", "message"),
    [
        ("gone", lambda: None, "cannot read gone: No such file"),
        ("", lambda: None, "No such file"),
        ("a", lambda: os.symlink("gone", "a/link"), "cannot read a/link: No such file"),
        ("a", lambda: os.symlink(".", "a/loop"), "a/loop is a link back"),
        ("a", lambda: os.mkfifo("a/pipe"), "a/pipe is neither a regular file nor a folder"),
        ("a", lambda: os.link("a/config.json", "a/x\\y"), "has a backslash"),
        ("empty", lambda: os.mkdir("empty"), "empty holds no files"),
        (".", lambda: None, r"the model would be written inside \."),
    ],
)
def test_what_cannot_be_bundled_is_named(given, prepare, message):
    prepare()
    before = os.listdir()
    with pytest.raises(ArtifactError, match=f"the role 'mine': .*{message}"):
        saved({"mine": given})
    assert os.listdir() == before


def test_names_that_differ_only_in_case_are_refused():
    if os.path.exists("a/CONFIG.json"):
        pytest.skip("the file system takes the two for one")
    os.link("a/config.json", "a/CONFIG.json")
    with pytest.raises(ArtifactError, match="would be one file"):
        saved({"mine": "a"})


@pytest.mark.parametrize(
    ("files", "message"),
    [(["a"], "by role"), ({"": "a"}, "a role must be"), ({"onnx": "a"}, "bundle's own"), ({"a": b"x"}, "a path")],
)
def test_files_are_paths_by_role(files, message):
    with pytest.raises(UsageError, match=message):
        saved(files)
