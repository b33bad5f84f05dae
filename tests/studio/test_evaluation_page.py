"""The Judge page: cross-validation and the confusion matrix."""

from playwright.sync_api import expect
from studio.projects import BLUE, FAST_SETTINGS, RED, make_box_mark, make_project

from sightword.studio.edits import MarksEdit, MethodEdit, ViewEdit
from sightword.studio.workspace import Workspace

# The WCAG contrast ratio between each node's text and background.
CONTRAST_RATIOS_SCRIPT = """(nodes) => nodes.map((node) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    const [dark, light] = ["color", "backgroundColor"].map((key) => {
        context.fillStyle = getComputedStyle(node)[key];
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(
            (level) => ((level / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    }).sort((a, b) => a - b);
    return light / dark;
})"""


def test_evaluation_mislabeled_example_is_found(tmp_path, open_tab):
    make_project(tmp_path, labeled=[f"{index}.png" for index in range(5)], unlabeled=())
    # With k=3 the wrong label is outvoted, so it changes no other prediction.
    knn_edit = MethodEdit(method="words", settings={**FAST_SETTINGS, "classifier": "knn", "k": 3})
    Workspace(tmp_path).apply_edit(knn_edit)
    Workspace(tmp_path).apply_edit(
        MarksEdit(image="3.png", put=[make_box_mark("red", "blue", RED)])
    )
    tab = open_tab(tmp_path, "0.png")
    page = tab.page
    page.get_by_role("button", name="Judge").click()
    expect(page.locator("#accuracy")).to_have_text(f"{14 / 15:.1%}")
    expect(page.locator("#embedding")).to_be_visible()
    page.get_by_label("grass named as grass").click()
    expect(page.locator("#cell-examples .example")).to_have_count(5)
    page.get_by_label("blue named as red").click()
    page.locator("#cell-examples .example").click()
    tab.wait_for_image("3.png")
    assert tab.wait_for_selection() == RED
    expect(page.locator("#current-label")).to_have_text("Labelled blue")
    page.get_by_role("button", name="Judge").click()
    page.locator("#method-phase").click()
    expect(page.locator("#method-phase b")).to_contain_text("%")
    expect(page.locator("#method-words b")).to_have_text("93.3%")


def test_evaluation_wrong_view_is_not_a_wrong_class(tmp_path, open_tab):
    make_project(tmp_path, labeled=[f"{index}.png" for index in range(5)], unlabeled=())
    workspace = Workspace(tmp_path)
    workspace.apply_edit(
        MethodEdit(method="words", settings={**FAST_SETTINGS, "classifier": "knn", "k": 3})
    )
    for view in ("near", "far"):
        workspace.apply_edit(ViewEdit(class_id="red", id=view, name=view))
    for index in range(5):
        near = make_box_mark("red", "red", RED) | {"view_id": "far" if index == 3 else "near"}
        far = make_box_mark("blue", "red", BLUE) | {"view_id": "far"}
        workspace.apply_edit(MarksEdit(image=f"{index}.png", put=[near, far]))
    page = open_tab(tmp_path, "0.png").page
    page.get_by_role("button", name="Judge").click()
    expect(page.locator("#accuracy")).to_have_text("100.0%")
    titles = ["No class is wrong", "1 wrong view of the right class"]
    expect(page.locator("#cell-examples h3")).to_have_text(titles)
    expect(page.locator("#cell-examples .example")).to_have_text(["far → near"])
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert min(page.locator("#confusion button").evaluate_all(CONTRAST_RATIOS_SCRIPT)) > 4.5


def test_evaluation_failed_request_can_be_retried(project, open_tab):
    page = open_tab(project, "a.png").page
    page.route("**/api/judge", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Judge").click()
    page.get_by_text("Try again").click()
    expect(page.locator("#accuracy")).to_be_visible()
