import errno
import os
import stat

import pytest

from tracemark import ArtifactError, UsageError
from tracemark.bundles import verify
from tracemark.formats.bundle.folder_writer import new_folder
from tracemark.formats.bundle.manifest import ENGINES, ListedPart, read_manifest


def write(folder, meanwhile=lambda writer: None):
    with new_folder(folder) as writer:
        part = ListedPart("main", {"engine": writer.write("plans/main.engine", "engine", b"plan")})
        meanwhile(writer)
        return writer.finish(ENGINES, ["numpy", "no-such-package"], parts=(part,))


def test_parts_need_no_onnx_file_and_no_wiring(tmp_path):
    manifest = write(tmp_path / "new" / "out")
    assert read_manifest(tmp_path / "new" / "out") == manifest
    assert list(manifest.versions) == ["tracemark", "numpy"]
    assert verify(tmp_path / "new" / "out").format == ENGINES


def test_nothing_shows_until_all_is_written(tmp_path):
    seen = []
    write(tmp_path / "out", lambda writer: seen.append((tmp_path / "out").exists()))
    assert seen == [False] and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("folder", ["new", "empty", "."])
@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), ArtifactError)]
)
def test_a_failure_leaves_nothing(tmp_path, monkeypatch, folder, failure, raised):
    def fail(writer):
        raise failure

    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty" if folder == "." else tmp_path)
    with pytest.raises(raised):
        write(folder, fail)
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


def test_an_empty_folder_keeps_its_mode_and_the_links_to_it(tmp_path):
    (tmp_path / "real").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and verify(tmp_path / "real").file_count == 1
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o700


def test_the_working_directory_is_filled_where_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(".")
    assert sorted(os.listdir()) == ["manifest.json", "manifest.sha256", "plans"]


@pytest.mark.parametrize(("folder", "message"), [("", "must be new or empty, but it holds 'mine'"), ("mine", "a file")])
def test_what_is_there_is_never_replaced(tmp_path, folder, message):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(ArtifactError, match=message):
        write(tmp_path / folder)
    assert os.listdir(tmp_path) == ["mine"] and (tmp_path / "mine").read_text() == "kept"


def test_of_two_writers_the_first_to_finish_wins(tmp_path):
    with pytest.raises(ArtifactError, match="must be new or empty"):
        write(tmp_path / "out", lambda writer: write(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["out"] and verify(tmp_path / "out").file_count == 1


@pytest.mark.parametrize("path", ["../x", "Manifest.json", "plans", "PLANS/Main.engine"])
def test_a_path_that_would_not_verify_is_not_written(tmp_path, path):
    with pytest.raises(UsageError, match="the path"):
        write(tmp_path / "out", lambda writer: writer.write(path, "other", b""))
    assert not os.listdir(tmp_path)
