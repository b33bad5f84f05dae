// Keyboard shortcuts, and the dialog that lists them.

import {
  acceptAllDetections,
  acceptPrediction,
  activateClassByNumber,
  deleteSelection,
  toggleFullyAnnotated,
} from "./annotations.js";
import { isShortcutPassthrough } from "./class-panel.js";
import { $, createNode, setChildren } from "./dom.js";
import { redo, undo } from "./edit-queue.js";
import { openLeastCertainImage, stepImage } from "./gallery.js";
import { cancelGesture } from "./gestures.js";
import { stepPlane } from "./plane-sliders.js";
import { cycleOutline } from "./selection.js";
import { state, watch } from "./store.js";
import { scaleBrushRadius, TOOLS } from "./toolbar.js";
import { ZOOM_STEP, zoomBy, zoomToActualSize, zoomToFit } from "./viewport.js";

/** Open the list of shortcuts. */
export const showHelpDialog = () => $("help").showModal();

// Each is [displayed keys, description, { key: handler }].
const SHORTCUTS = [
  ...TOOLS.map(({ key, label, hint, activate }) => [
    key,
    `${label}: ${hint[0].toLowerCase()}${hint.slice(1, -1)}`,
    { [key.toLowerCase()]: activate },
  ]),
  ["Shift", "With a click or drag, add to the selection", {}],
  ["Alt", "With a click or drag, take from the selection", {}],
  [
    "↑ ↓",
    "Another outline of the clicked object",
    { arrowup: () => cycleOutline(-1), arrowdown: () => cycleOutline(1) },
  ],
  ["Enter", "Accept the answer as a label", { enter: acceptPrediction }],
  [
    "1 to 9",
    "Label the selection, or choose the class of points and paint",
    Object.fromEntries(
      [..."123456789"].map((key) => [key, () => activateClassByNumber(Number(key))]),
    ),
  ],
  ["C", "New class", { c: () => $("new-class").focus() }],
  ["A", "Accept all detections", { a: acceptAllDetections }],
  ["F", "Mark the image fully labelled, or empty", { f: toggleFullyAnnotated }],
  [
    "Delete",
    "Remove the selected label, or dismiss a detection",
    { delete: deleteSelection, backspace: deleteSelection },
  ],
  ["Esc", "Select nothing", { escape: cancelGesture }],
  ["Ctrl Z", "Undo", { "ctrl+z": undo }],
  ["Ctrl Shift Z", "Redo", { "ctrl+shift+z": redo, "ctrl+y": redo }],
  [
    "← →",
    "Previous and next image",
    { arrowleft: () => stepImage(-1), arrowright: () => stepImage(1) },
  ],
  [
    "PgUp PgDn",
    "Previous and next plane or frame",
    { pageup: () => stepPlane(-1), pagedown: () => stepPlane(1) },
  ],
  ["N", "The least certain image", { n: openLeastCertainImage }],
  ["[ ]", "Brush size", { "[": () => scaleBrushRadius(0.8), "]": () => scaleBrushRadius(1.25) }],
  [
    "+ − 0",
    "Zoom in, out and to fit; or scroll",
    {
      "+": () => zoomBy(ZOOM_STEP),
      "=": () => zoomBy(ZOOM_STEP),
      "-": () => zoomBy(1 / ZOOM_STEP),
      0: zoomToFit,
    },
  ],
  ["Z", "Zoom to 100%", { z: zoomToActualSize }],
  ["?", "This list", { "?": showHelpDialog }],
];
const HANDLERS_BY_KEY = new Map(SHORTCUTS.flatMap(([, , handlers]) => Object.entries(handlers)));

function handleKeyDown(event) {
  const { target } = event;
  const hasControl = (event.ctrlKey || event.metaKey) && !event.altKey;
  const modifiers = hasControl ? `ctrl+${event.shiftKey ? "shift+" : ""}` : "";
  const key = modifiers + event.key?.toLowerCase();
  const isTyping =
    target.matches("select, input:not([type]), input[type=search]") &&
    !isShortcutPassthrough(target, key);
  if (document.querySelector("dialog[open]")) return;
  if (isTyping && key === "escape") target.blur();
  else if (isTyping) return;
  const isHandledByTarget =
    target.matches(key === "enter" ? "button, summary" : "input[type=range]") &&
    /^(enter|arrow|page)/.test(key);
  const isBrowserShortcut = event.altKey && /^(arrow|[a-z]$)/.test(key);
  const isEnabled = state.page === "teach" || hasControl || key === "?";
  if (!HANDLERS_BY_KEY.has(key) || !isEnabled || isHandledByTarget || isBrowserShortcut) return;
  event.preventDefault();
  HANDLERS_BY_KEY.get(key)();
}

/** Attach the keyboard handler, and fill the help dialog. */
export function initShortcuts() {
  addEventListener("keydown", handleKeyDown);
  // Blur a clicked control, so that Enter accepts the prediction and Space pans.
  addEventListener("click", ({ detail }) => {
    if (detail && document.activeElement.matches("button, summary, [type=checkbox], [type=range]"))
      document.activeElement.blur();
  });
  // A control that was focused by keyboard loses focus once Enter has a selection to accept.
  watch(["selection"], () => {
    if (state.selection && document.activeElement.matches("button, summary")) $("canvas").focus();
  });
  $("order").addEventListener("change", ({ target }) => target.matches(":hover") && target.blur());
  const rows = SHORTCUTS.map(([keys, description]) =>
    createNode("div", createNode("dt", createNode("kbd", keys)), createNode("dd", description)),
  );
  setChildren($("help").lastElementChild, rows);
  $("help").querySelector("button").onclick = () => $("help").close();
}
