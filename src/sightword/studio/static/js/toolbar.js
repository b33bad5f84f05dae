// The toolbar above the canvas, and the status line and zoom controls below it.

import {
  $,
  createElement,
  createIcon,
  createIconButton,
  createNode,
  formatPercent,
  setChildren,
} from "./dom.js";
import { isBrushToolActive } from "./gestures.js";
import { selectWholeImage } from "./selection.js";
import { isAnomalyMapVisible, setSelection, state, updateState, watch } from "./store.js";
import {
  clamp,
  viewport,
  watchViewport,
  ZOOM_STEP,
  zoomBy,
  zoomToActualSize,
  zoomToFit,
} from "./viewport.js";

const BRUSH_RADIUS_PX = { min: 2, max: 80 };
const RENDER_KEYS = [
  ...["tool", "brushRadius", "selection", "server", "imageName", "image", "imageError"],
  ...["showLabels", "showOverlay", "showDetections", "showAnomalies"],
];

let hasUsedPaintTool = false; // the first use of the paint tool turns the overlay on

function defineTool(name, label, key, hint) {
  const activate = () => {
    const isPaintTool = name === "paint" || name === "erase";
    if (isPaintTool || name === "point" || state.selection?.shape.kind === "whole")
      setSelection(null);
    updateState({ tool: name });
    if (name === "whole") selectWholeImage();
    if (name === "point") updateState({ showDetections: state.showDetections ?? true });
    if (name === "paint" && !hasUsedPaintTool) updateState({ showOverlay: true });
    hasUsedPaintTool ||= isPaintTool;
  };
  return { name, label, key, hint, activate, isActive: () => state.tool === name };
}

function defineToggle(name, label, key, hint, stateKey, isActive = () => state[stateKey]) {
  const activate = () => updateState({ [stateKey]: !isActive() });
  return { name, label, key, hint, activate, isActive };
}

const TOOL_GROUPS = [
  [
    defineTool("box", "Box", "B", "Drag a box round something, or click it."),
    defineTool("lasso", "Lasso", "L", "Draw round something."),
    defineTool("brush", "Brush", "S", "Brush over something to select it."),
    defineTool("object", "Object", "O", "Click an object, or drag a box that snaps to it."),
    defineTool("whole", "Whole", "W", "Select each image whole as it opens."),
  ],
  [
    defineTool("point", "Point", "X", "Click objects to count them. Alt-click takes one away."),
    defineTool("paint", "Paint", "P", "Paint strokes of the chosen class."),
    defineTool("erase", "Erase", "E", "Rub out paint, or click a label to remove it."),
    defineTool("pan", "Pan", "H", "Drag to move; or hold Space with any tool."),
  ],
  [
    defineToggle("labels", "Labels", "T", "Show what you taught.", "showLabels"),
    defineToggle("overlay", "Overlay", "M", "Show the class of every pixel.", "showOverlay"),
    defineToggle("detect", "Detect", "D", "Find and count objects.", "showDetections"),
    defineToggle(
      "anomalies",
      "Flaws",
      "I",
      "Show what is unlike the good parts.",
      "showAnomalies",
      isAnomalyMapVisible,
    ),
  ],
];

/** All tools and toggles, each as `{ name, label, key, hint, activate, isActive }`. */
export const TOOLS = TOOL_GROUPS.flat();

function getHint() {
  const { selection, tool } = state;
  if (selection?.shape.kind === "point") return "Drag the point to move it.";
  if (selection?.prompts) return "Shift-click adds a part, and Alt-click takes one away.";
  if (selection && !selection.gestureId && ["box", "lasso", "brush"].includes(tool))
    return "Shift-drag adds to it, and Alt-drag takes from it.";
  return TOOLS.find(({ name }) => name === tool).hint;
}

/** Multiply the brush radius by `factor`, within its limits. */
export function scaleBrushRadius(factor) {
  const { min, max } = BRUSH_RADIUS_PX;
  updateState({ brushRadius: clamp(state.brushRadius * factor, min, max) });
}

/** Show the factor by which the model resized the image, since that estimate may be wrong. */
function renderResizeNote() {
  const { prediction, showOverlay, overlay, showDetections, detections } = state;
  const resizeFactor = [
    prediction?.shrink,
    showOverlay && overlay?.resizeFactor,
    showDetections && detections?.resizeFactor,
  ].find((factor) => factor && factor !== 1);
  $("resize-note").hidden = !resizeFactor;
  if (resizeFactor)
    $("resize-note").textContent =
      `Seen at ${formatPercent(resizeFactor)} of its size, to match the taught images`;
}

function createToolButton({ name, label, key, hint, activate: onclick }) {
  return createElement(
    "button.plain",
    { id: `tool-${name}`, title: `${label} (${key}): ${hint}`, ariaLabel: label, onclick },
    createIcon(name),
    createNode("span", label),
  );
}

function initZoomControls() {
  const scaleLabel = createElement("span", { id: "scale" });
  setChildren(
    $("zoom"),
    createIconButton("minus", "Zoom out", () => zoomBy(1 / ZOOM_STEP)),
    scaleLabel,
    createIconButton("plus", "Zoom in", () => zoomBy(ZOOM_STEP)),
    createElement("button.plain", { title: "Fit the image (0)", onclick: zoomToFit }, "Fit"),
    createElement(
      "button.plain",
      { title: "Show it pixel for pixel (Z)", onclick: zoomToActualSize },
      "100%",
    ),
  );
  watchViewport(() => (scaleLabel.textContent = formatPercent(viewport.scale)));
}

function renderToolbar() {
  const { image, imageError } = state;
  for (const { name, isActive } of TOOLS)
    Object.assign($(`tool-${name}`), {
      ariaPressed: Boolean(isActive()),
      disabled: !state.imageName,
    });
  $("tool-anomalies").hidden = !state.server?.inspects;
  $("brush-size").lastElementChild.value = state.brushRadius;
  $("brush-size").hidden = !isBrushToolActive() || !image;
  $("zoom").hidden = !image;
  $("hint").textContent = image ? getHint() : "";
  $("caption").textContent = image ? `${image.name} · ${image.size.join(" × ")}` : "";
  $("image-error").hidden = !imageError;
  $("image-error").lastElementChild.textContent = imageError;
}

/** Build the toolbar, the brush slider and the zoom controls, and keep them up to date. */
export function initToolbar() {
  watch(["prediction", "showOverlay", "overlay", "showDetections", "detections"], renderResizeNote);
  const [selectTools, paintTools, toggles] = TOOL_GROUPS.map((group) =>
    group.map(createToolButton),
  );
  const [divider, spacer] = [createNode("hr"), createNode("span.gap")];
  setChildren($("toolbar"), selectTools, divider, paintTools, spacer, toggles);
  const oninput = ({ target }) => updateState({ brushRadius: target.valueAsNumber });
  const slider = createElement("input", { type: "range", ...BRUSH_RADIUS_PX, oninput });
  $("viewport").append(createElement("label.slider", { id: "brush-size" }, "Brush size", slider));
  initZoomControls();
  watch(RENDER_KEYS, renderToolbar);
  renderToolbar();
}
