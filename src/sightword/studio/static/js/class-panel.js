// The list of classes and views, the input for a new class, and the controls of the open image.

import { activateClass, addClass, toggleFullyAnnotated } from "./annotations.js";
import {
  $,
  createButton,
  createElement,
  createIconButton,
  createNode,
  formatCount,
  setChildren,
} from "./dom.js";
import { submitEdit, submitEditWithToast, submitMarksEdit } from "./edit-queue.js";
import { generateId, getClasses, state, watch, watchValue } from "./store.js";

const MAX_NAME_LENGTH = 200; // as in the project schema

const newClassInput = $("new-class");
let isEditingName = false; // suspends re-rendering of the list, which would discard the input
let isAutofocused = false; // `newClassInput` was focused by the page, not by the user

/** Replace the content of `row` with a text input. Enter or blur calls `onSave`; Escape cancels. */
function editNameInline(row, value, placeholder, onSave) {
  isEditingName = true;
  const properties = { value, placeholder, ariaLabel: placeholder, maxLength: MAX_NAME_LENGTH };
  const input = createElement("input", properties);
  input.onkeydown = ({ key }) => {
    if (key === "Escape") input.value = value;
    if (key === "Escape" || key === "Enter") input.blur();
  };
  input.onblur = () => {
    const name = input.value.trim();
    input.onblur = null;
    isEditingName = false;
    renderClassList();
    if (name && name !== value) onSave(name);
  };
  setChildren(row, input);
  input.focus();
  input.select();
}

/** Create the list row of `classEntry` with its key `number`, or of its `view` if that is given. */
function createClassRow(classEntry, view, number) {
  const { id: classId } = classEntry;
  const entry = view ?? classEntry;
  const editTarget = view
    ? { op: "view", class_id: classId, id: view.id }
    : { op: "class", id: classId };
  const isActive = state.activeClass?.classId === classId && state.activeClass.viewId === view?.id;
  const hasShortcut = number <= 9;
  const createAction = (iconName, title, onclick) =>
    createIconButton(iconName, `${title} ${entry.name}`, onclick, "button.plain.tool");
  const renameEntry = () =>
    editNameInline(row, entry.name, "New name", (name) => submitEdit({ ...editTarget, name }));
  const addView = () => {
    const viewRow = createNode("li.entry.view");
    row.after(viewRow);
    editNameInline(viewRow, "", "Name of the view", async (name) => {
      const id = generateId();
      if (await submitEdit({ op: "view", class_id: classId, id, name })) activateClass(classId, id);
    });
  };
  const deleteEntry = () =>
    submitEditWithToast(
      { ...editTarget, deleted: true },
      view
        ? `Deleted the view “${entry.name}”; its labels keep their class.`
        : `Deleted “${entry.name}” and its ${formatCount(entry.count, "label")}.`,
    );
  const row = createNode(
    `li.entry${view ? ".view" : ""}${isActive ? ".active" : ""}`,
    !view &&
      createElement("input", {
        type: "color",
        value: entry.colour,
        ariaLabel: `Colour of ${entry.name}`,
        onchange: ({ target }) => submitEdit({ ...editTarget, colour: target.value }),
      }),
    createElement(
      "button.plain.name",
      { title: entry.name, onclick: () => activateClass(classId, view?.id) },
      createNode("span.clip", entry.name),
    ),
    !view && state.server.learns_views && createAction("plus", "Add a view to", addView),
    !entry.fixed && createAction("rename", "Rename", renameEntry),
    !entry.fixed && createAction("delete", "Delete", deleteEntry),
    createElement("span.count", { title: formatCount(entry.count, "label") }, String(entry.count)),
    createElement(
      "kbd",
      { style: { visibility: hasShortcut ? "" : "hidden" } },
      hasShortcut && String(number),
    ),
  );
  return row;
}

function renderClassList() {
  if (isEditingName) return;
  const rows = getClasses().flatMap((entry, index) => [
    createClassRow(entry, null, index + 1),
    ...entry.views.map((view) => createClassRow(entry, view)),
  ]);
  setChildren($("classes"), rows);
}

function createDeletedRow({ name, target, count }) {
  const onclick = () => submitEdit({ ...target, deleted: false });
  return createNode(
    "li",
    createNode("span.clip", name),
    createNode("span.muted", formatCount(count, "label")),
    Object.assign(createButton("Restore", onclick, "button.small"), {
      ariaLabel: `Restore ${name}`,
    }),
  );
}

function renderDeletedList() {
  const { deleted } = state.server;
  $("deleted").hidden = !deleted.length;
  $("deleted").firstElementChild.textContent = `Deleted (${deleted.length})`;
  setChildren($("deleted").lastElementChild, deleted.map(createDeletedRow));
}

function describeCompleteness({ standing, complete, complete_is_explicit: isExplicit }) {
  if (!standing) return "Empty: nothing to find here";
  return complete && !isExplicit && state.server.detects
    ? "Fully labelled, unless training finds more"
    : "Fully labelled: the rest is background";
}

function renderImageControls() {
  const { selection, image } = state;
  $("class-hint").textContent =
    selection && getClasses().length ? "Choose one to label the selection" : "";
  $("image-controls").hidden = !image;
  $("image-problem").textContent = image?.problem ?? "";
  $("complete").checked = Boolean(image?.complete);
  $("complete-text").textContent = image ? describeCompleteness(image) : "";
  $("clear-labels").disabled = !image?.marks.length && !image?.misplaced.length;
}

/** The second click of a double click would hit the row that has moved under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail > 1) event.stopPropagation();
}

/**
 * Return whether `key` is a shortcut although `target` is a text input. The empty new-class input
 * passes some keys on, because it can have the focus without the user asking for it.
 */
export function isShortcutPassthrough(target, key) {
  if (target !== newClassInput || newClassInput.value) return false;
  const isClassNumber = /^[1-9]$/.test(key) && Number(key) <= getClasses().length;
  return /^(arrow|page|ctrl\+(shift\+)?[zy]$)/.test(key) || (isAutofocused && isClassNumber);
}

function resetNewClassInput() {
  isAutofocused = false;
  newClassInput.value = "";
  newClassInput.blur();
}

/** Focus the new-class input for each new selection, until the project has two classes. */
function updateAutofocus() {
  const { selection, pendingSelection } = state;
  newClassInput.placeholder = selection ? "Name the selection…" : "New class…";
  const { gestureId, markId, paintIds, detection } = selection ?? {};
  const isNewRegion = selection && !gestureId && !markId && !paintIds && !detection;
  const needsClasses = getClasses().length < 2 && state.server?.model.status !== "ready";
  const shouldFocus = needsClasses && (isNewRegion || pendingSelection?.prompts);
  if (shouldFocus && document.activeElement === newClassInput) return;
  if (isAutofocused) resetNewClassInput();
  if (!shouldFocus) return;
  newClassInput.focus({ preventScroll: true });
  isAutofocused = true;
}

function initNewClassInput() {
  $("add-class").onsubmit = (event) => {
    event.preventDefault();
    const name = newClassInput.value.trim();
    resetNewClassInput();
    if (name) addClass(name);
  };
  for (const type of ["pointerdown", "focus"])
    newClassInput.addEventListener(type, () => (isAutofocused = false));
  newClassInput.addEventListener("keydown", ({ key }) => key === "Escape" && resetNewClassInput());
  watch(["selection", "pendingSelection"], updateAutofocus);
  updateAutofocus();
}

/** Attach the panel's controls, and keep it up to date with the classes and the open image. */
export function initClassPanel() {
  watchValue(["server", "activeClass"], () => [getClasses(), state.activeClass], renderClassList);
  watchValue(["server"], () => state.server.deleted, renderDeletedList);
  watch(["selection", "image", "saveStatus"], renderImageControls);
  renderImageControls();
  for (const list of [$("classes"), $("deleted")])
    list.addEventListener("click", ignoreSecondClick, { capture: true });
  $("complete").onchange = toggleFullyAnnotated;
  $("clear-labels").onclick = () => {
    const remove = [...state.image.marks.map(({ id }) => id), ...state.image.misplaced];
    submitMarksEdit({ remove, complete: false }, "Cleared this image’s labels.");
  };
  initNewClassInput();
}
