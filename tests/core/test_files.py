import os

import pytest

from skexpert._core.files import open_atomic_path

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def test_atomic_path_appears_only_on_success(tmp_path):
    path = tmp_path / "stack.ome.tif"
    with open_atomic_path(str(path)) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.name.startswith(".")
        assert temporary_path.name.endswith(".ome.tif")
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "new"


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_atomic_path_preserves_old_file_on_error(error, tmp_path):
    path = tmp_path / "model"
    path.write_text("old")

    def write_and_fail():
        with open_atomic_path(path) as temporary_path:
            temporary_path.write_text("half")
            raise error

    with pytest.raises(error):
        write_and_fail()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_atomic_path_rejects_invalid_targets_early(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="directory"),
        open_atomic_path(tmp_path / "no" / "file"),
    ):
        pytest.fail("entered")
    with pytest.raises(IsADirectoryError, match="directory"), open_atomic_path(tmp_path):
        pytest.fail("entered")


@requires_posix
def test_atomic_path_rejects_special_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="device"), open_atomic_path(tmp_path / "pipe"):
        pytest.fail("entered")


@requires_posix
def test_atomic_path_preserves_symlinks_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    with open_atomic_path(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
