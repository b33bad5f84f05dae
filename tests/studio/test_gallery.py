"""The image gallery and the browser history."""

import os
import shutil
import unicodedata

from PIL import Image
from playwright.sync_api import expect
from studio.projects import RED, make_box_mark, make_project, make_whole_image_mark, write_scene

from sightword.studio.edits import MarksEdit
from sightword.studio.workspace import Workspace


def test_gallery_default_order_lists_least_certain_first(project, open_tab):
    write_scene(project / "zebra.png", is_striped=True)
    tab = open_tab(project, "a.png")
    expect(tab.page.locator(".badge", has_text="sure")).to_have_count(2)
    expect(tab.page.locator(".thumbnail .clip")).to_have_text(
        ["zebra.png", "c.png", "a.png", "b.png"]
    )
    tab.press("n")
    tab.wait_for_image("zebra.png")


def test_names_with_markup_stay_text_and_corrupt_image_shows_error(project, open_tab):
    markup = "<img src=x onerror=alert(1)>&amp;"
    shutil.copy(project / "c.png", project / f"{markup}#%20é.png")
    (project / "broken.jpg").write_text("not a photo")
    tab = open_tab(project, "c.png")
    page = tab.page
    tab.open_image(f"{markup}#%20é.png")
    tab.drag_box(*RED)
    tab.add_class(markup)
    tab.click(50, 50)
    tab.wait_for_prediction()
    expect(page.locator("#answer")).to_contain_text(markup)
    expect(page.locator("#caption")).to_contain_text(markup)
    expect(page.locator('img[src="x"]')).to_have_count(0)
    page.get_by_title("broken.jpg").click()
    expect(page.locator("#image-error")).to_contain_text("broken.jpg: ")


def test_gallery_large_directory_renders_only_visible_rows(tmp_path, open_tab):
    Image.new("RGB", (8, 8)).save(first := tmp_path / "0000.png")
    for index in range(1, 1000):
        os.link(first, tmp_path / f"{index:04}.png")
    tab = open_tab(tmp_path, "0000.png")
    tab.page.locator("#gallery").evaluate("gallery => gallery.scrollTop = 1e9")
    tab.open_image("0999.png")
    assert tab.page.locator(".thumbnail").count() < 30
    tab.press("ArrowLeft")
    tab.wait_for_image("0998.png")
    tab.page.locator("#filter").fill("012")
    expect(tab.page.locator("#image-count")).to_have_text("11")


def test_arrow_key_after_labeling_keeps_list_position(project, open_tab):
    write_scene(project / "zebra.png", is_striped=True)
    tab = open_tab(project, "zebra.png")
    names = tab.page.locator(".thumbnail .clip")
    expect(names).to_have_text(["zebra.png", "c.png", "a.png", "b.png"])
    tab.press("f")
    expect(tab.page.locator(".badge", has_text="empty")).to_be_visible()
    tab.press("ArrowRight")
    tab.wait_for_image("c.png")
    tab.press("ArrowLeft")
    tab.wait_for_image("zebra.png")


def test_badge_shows_percentage_only_for_whole_image_model(tmp_path, open_tab):
    make_project(tmp_path, labeled=(), unlabeled=("a.png", "c.png"), classes=("lawn", "zebra"))
    write_scene(tmp_path / "z.png", is_striped=True)
    for image, name in (("a.png", "lawn"), ("z.png", "zebra")):
        mark = make_whole_image_mark(name)
        Workspace(tmp_path).apply_edit(MarksEdit(image=image, put=[mark]))
    tab = open_tab(tmp_path, "c.png")
    badge = tab.page.get_by_title("c.png").first.locator(".badge")
    tab.press("w")
    tab.wait_for_prediction()
    expect(badge).to_have_text(f"{tab.page.locator('#confidence').text_content()} sure")
    Workspace(tmp_path).apply_edit(MarksEdit(image="a.png", put=[make_box_mark("b", "zebra", RED)]))
    expect(badge).to_have_text("least sure")


def test_gallery_names_sort_naturally_and_filter_without_accents(tmp_path, open_tab):
    accented = unicodedata.normalize("NFD", "été.png")
    for name in ("100.png", "10.png", "9.png", "x/one/a.png", "x/two/a.png", accented):
        write_scene(tmp_path / name)
    page = open_tab(tmp_path, "9.png").page
    names = page.locator(".thumbnail .clip")
    expect(names).to_have_text(["9.png", "10.png", "100.png", accented, "one/a.png", "two/a.png"])
    page.locator("#filter").fill(" Été ")
    expect(names).to_have_text([accented])
    page.locator("#filter").fill("winter")
    expect(page.locator("#no-match")).to_have_text("No image has “winter” in its name.")


def test_history_reload_and_back_restore_page_and_image(project, open_tab):
    tab = open_tab(project, "a.png")
    page = tab.page
    assert "token" not in page.url
    tab.open_image("c.png")
    page.get_by_role("button", name="Export").click()
    page.reload()
    expect(page.locator("#export")).to_be_visible()
    page.go_back()
    tab.wait_for_image("c.png")
    page.go_back()
    tab.wait_for_image("a.png")
    page.go_forward()
    tab.wait_for_image("c.png")
