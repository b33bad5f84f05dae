import os
import stat

import pytest

from sightword.runtime.files import replace_atomically, write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("old_mode", [0o600, 0o640, 0o664, 0o400, 0o755])
def test_replace_atomically_existing_file_keeps_mode_and_is_private_while_written(
    tmp_path, old_mode
):
    path = tmp_path / "model"
    path.write_text("old")
    path.chmod(old_mode)
    with replace_atomically(path) as temp_path:
        temp_path.write_text("new")
        assert get_mode(temp_path) == 0o600
    assert (get_mode(path), path.read_text()) == (old_mode, "new")


def test_write_atomically_new_file_gets_default_mode(tmp_path):
    (tmp_path / "reference").write_text("")
    write_atomically(tmp_path / "new", "")
    assert get_mode(tmp_path / "new") == get_mode(tmp_path / "reference")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_write_atomically_as_root_keeps_owner(tmp_path):
    (path := tmp_path / "model").touch()
    os.chown(path, 1234, 4321)
    write_atomically(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)


@pytest.mark.parametrize("exists", [True, False])
def test_replace_atomically_symlink_replaces_its_target(tmp_path, exists):
    (tmp_path / "store").mkdir()
    if exists:
        (tmp_path / "store/v1").write_text("old")
    (tmp_path / "current").symlink_to("store/v1")
    (tmp_path / "link.png").symlink_to("current")
    with replace_atomically(tmp_path / "link.png") as temp_path:
        assert temp_path.suffix == ".png"
        temp_path.write_text("new")
    assert (tmp_path / "link.png").is_symlink() and (tmp_path / "current").is_symlink()
    assert [path.read_text() for path in (tmp_path / "store").iterdir()] == ["new"]


def test_write_atomically_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, "new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_replace_atomically_failure_leaves_only_old_file(tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(OSError, match="model"), replace_atomically(path) as temp_path:
        temp_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
