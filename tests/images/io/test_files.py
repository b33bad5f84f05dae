from sightword.images import find_images


def test_find_images_skips_system_files_and_link_cycles(tmp_path):
    for name in [
        "b/2.PNG",
        "b/._2.PNG",
        "a.jpg",
        "Thumbs.db",
        ".DS_Store",
        "__MACOSX/a.jpg",
        "c.txt",
        "png",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / "a.jpg", tmp_path / "b" / "2.PNG"]
    errors = []
    assert not list(find_images(tmp_path / "gone", errors.append)) and len(errors) == 1
