// Renders the canvas: the image, model overlays, marks, detections and the selection.

import { $, formatClassView, formatPercent, resetCanvas } from "./dom.js";
import { drawImagePixels, ensurePreviewLoaded } from "./image-tiles.js";
import { getObjects, getVisibleMarks } from "./objects.js";
import { getCurrentPrediction } from "./predictions.js";
import {
  fillMarks,
  fillShape,
  getBoundingBox,
  getCenter,
  getContourPath,
  getResizeHandles,
} from "./shapes.js";
import {
  findClassById,
  findMarkById,
  getClassNames,
  getFileName,
  isAnomalyMapVisible,
  isBackground,
  isCurrentRevision,
  state,
  watch,
  watchValue,
} from "./store.js";
import { imageToScreen, viewport, watchViewport, zoomToFit } from "./viewport.js";

const STALE_OPACITY = 0.4; // of results from an earlier revision
const MAX_CAPTIONS = 30; // more would hide the objects
const MAX_CAPTION_WIDTH_PX = 300;
const POINT_RADIUS_PX = 4;
const UNCERTAIN_COLOR = "#ffd9a0";
const ADD_COLOR = "#5fe0a5";
const SUBTRACT_COLOR = "#ff7a66";
const ANOMALY_COLOR = "#e61e1e";
const REDRAW_KEYS = [
  ...["image", "imageName", "imageError", "pendingEdits", "saveStatus", "isConnected"],
  ...["selection", "shapeOperation", "activeStroke", "brushRadius"],
  ...["prediction", "overlay", "detections", "detectionThreshold", "anomalies"],
  ...["showLabels", "showOverlay", "showDetections", "showAnomalies"],
];

const canvas = $("canvas");
const layerCanvas = document.createElement("canvas");
let isRedrawScheduled = false;
let drawnFileName = null;

/** `position` is in screen coordinates while a brush tool is over the canvas, else null. */
export const brushCursor = { position: null };

/** Redraw the canvas in the next animation frame. */
export function scheduleRedraw() {
  if (isRedrawScheduled) return;
  isRedrawScheduled = true;
  requestAnimationFrame(() => {
    isRedrawScheduled = false;
    drawFrame();
  });
}

function drawFrame() {
  const { image, selection, activeStroke, shapeOperation } = state;
  const isReady = image && canvas.clientWidth > 0 && ensurePreviewLoaded(scheduleRedraw);
  canvas.dataset.image = isReady ? image.name : "";
  // Keep the previous plane until the next has loaded, or stepping through a stack would flicker.
  if (!isReady && drawnFileName === getFileName(state.imageName) && !state.imageError) return;
  drawnFileName = isReady ? getFileName(state.imageName) : null;
  const context = resetCanvas(canvas);
  if (!isReady) return;
  drawInImageSpace(context, () => drawImagePixels(context, scheduleRedraw));
  canvas.dataset.overlay = drawOverlay(context, state.showOverlay && state.overlay);
  canvas.dataset.anomalies = drawOverlay(context, isAnomalyMapVisible() && state.anomalies);
  if (isAnomalyMapVisible()) drawAnomalyRegions(context, state.anomalies?.regions ?? []);
  if (selection && selection.shape.kind !== "point") dimOutsideShape(context, selection.shape);
  const [marks, objects] = [getVisibleMarks(), getObjects()];
  const showCaptions = objects.length <= MAX_CAPTIONS;
  drawDetections(context, objects, showCaptions);
  drawMarks(context, activeStroke ? [...marks, activeStroke] : marks, showCaptions);
  if (selection) drawSelection(context, selection);
  canvas.dataset.outline = selection?.outlines ? getBoundingBox(selection.shape) : "";
  if (shapeOperation) {
    const color = shapeOperation.operation === "add" ? ADD_COLOR : SUBTRACT_COLOR;
    drawLayer(context, 0.5, (layer) => fillShape(layer, shapeOperation.shape, color));
  }
  if (brushCursor.position) {
    const circle = new Path2D();
    circle.arc(...brushCursor.position, state.brushRadius, 0, 2 * Math.PI);
    strokeWithHalo(context, circle, "#fff", 1);
  }
}

const getViewportMatrix = () => [viewport.scale, 0, 0, viewport.scale, viewport.x, viewport.y];

function drawInImageSpace(context, draw) {
  context.save();
  context.transform(...getViewportMatrix());
  context.beginPath();
  context.rect(0, 0, ...state.image.size);
  context.clip();
  draw();
  context.restore();
}

/** Draw on a transparent layer and composite it, so overlaps do not darken and erasing works. */
function drawLayer(context, opacity, draw) {
  const layer = resetCanvas(layerCanvas, canvas.clientWidth, canvas.clientHeight);
  drawInImageSpace(layer, () => draw(layer));
  context.globalAlpha = opacity;
  context.drawImage(layerCanvas, 0, 0, canvas.clientWidth, canvas.clientHeight);
  context.globalAlpha = 1;
}

/** Draw `overlay.bitmap` over the image. Return its revision if that is current, and else "". */
function drawOverlay(context, overlay) {
  if (!overlay?.bitmap) return "";
  drawInImageSpace(context, () => {
    context.globalAlpha = isCurrentRevision(overlay) ? 1 : STALE_OPACITY;
    context.drawImage(overlay.bitmap, 0, 0, ...state.image.size);
  });
  return isCurrentRevision(overlay) ? overlay.revision : "";
}

function drawAnomalyRegions(context, regions) {
  for (const { box, label } of regions) {
    const shape = { kind: "box", box };
    drawContour(context, shape, ANOMALY_COLOR);
    if (regions.length <= MAX_CAPTIONS) drawCaption(context, shape, label ?? "flaw", ANOMALY_COLOR);
  }
}

const getMarkColor = (mark) => findClassById(mark.class_id)?.colour ?? "#000000";
const isRasterMark = ({ shape }) => shape.kind === "mask" || shape.kind === "stroke";

function drawMarks(context, marks, showCaptions) {
  const paintMarks = marks.filter((mark) => mark.paint);
  const objectMarks = marks.filter((mark) => !mark.paint);
  const drawFilled = (opacity, subset) =>
    subset.length && drawLayer(context, opacity, (layer) => fillMarks(layer, subset, getMarkColor));
  drawFilled(paintMarks.some(({ shape }) => shape.kind === "mask") ? 0.5 : 0.8, paintMarks);
  drawFilled(0.45, objectMarks.filter(isRasterMark));
  for (const mark of objectMarks) {
    const isSelected = mark.id === state.selection?.markId;
    if (mark.shape.kind === "point") {
      if (!isSelected) drawPoint(context, mark.shape, getMarkColor(mark));
      continue;
    }
    if (!isRasterMark(mark)) drawContour(context, mark.shape, getMarkColor(mark));
    const needsCaption = !(isBackground(mark) && isRasterMark(mark)) && !isSelected;
    if (needsCaption && showCaptions && objectMarks.length <= MAX_CAPTIONS)
      drawCaption(context, mark.shape, formatClassView(getClassNames(mark)), getMarkColor(mark));
  }
}

/** Draw the outlines of `objects`. Their marks are drawn by `drawMarks`. */
function drawDetections(context, objects, showCaptions) {
  context.globalAlpha = isCurrentRevision(state.detections) ? 1 : 1.5 * STALE_OPACITY;
  for (const object of objects) {
    const { mark, detection } = object;
    if (!detection || (detection === state.selection?.detection && !detection.point)) continue;
    const color = getMarkColor(object);
    drawContour(context, detection.outline, color, mark ? 1 : 2);
    if (mark || !showCaptions) continue;
    if (detection.box) drawContour(context, detection.box, color, 1, [6, 5]);
    const caption = `${formatClassView(getClassNames(detection))}? ${formatPercent(detection.confidence)}`;
    drawCaption(context, detection.outline, caption, color);
  }
  context.globalAlpha = 1;
}

function drawPoint(context, shape, color, radiusPx = POINT_RADIUS_PX) {
  const path = new Path2D();
  path.arc(...imageToScreen(getCenter(shape)), radiusPx, 0, 2 * Math.PI);
  context.fillStyle = color;
  context.fill(path);
  strokeWithHalo(context, path, "#fff", 1);
}

function dimOutsideShape(context, shape) {
  drawLayer(context, 0.25, (layer) => {
    fillShape(layer, { kind: "whole" }, "#0b0e14");
    layer.globalCompositeOperation = "destination-out";
    fillShape(layer, shape, "#000");
  });
}

function drawSelection(context, selection) {
  const { shape, prompts, detection, markId } = selection;
  if (shape.kind === "point") {
    const item = detection ?? findMarkById(markId);
    drawPoint(context, shape, "#fff4", 2.5 * POINT_RADIUS_PX);
    return drawPoint(context, shape, item ? getMarkColor(item) : "#fff");
  }
  if (shape.kind === "stroke") drawLayer(context, 0.3, (layer) => fillShape(layer, shape, "#fff"));
  else drawContour(context, shape, "#fff");
  const prediction = !detection && getCurrentPrediction();
  if (prediction) {
    const { label, chance: probability, doubtful: isUncertain } = prediction;
    const name = formatClassView(prediction) + (isUncertain ? "?" : "");
    const caption = label === null ? "unknown" : `${name}  ${formatPercent(probability)}`;
    drawCaption(context, shape, caption, isUncertain ? UNCERTAIN_COLOR : "#ffffff", 15);
  }
  for (const { position } of getResizeHandles(selection)) drawMarker(context, position, "#fff", 1);
  for (const point of prompts?.points ?? []) drawMarker(context, point, ADD_COLOR, 4);
  for (const point of prompts?.exclude ?? []) drawMarker(context, point, SUBTRACT_COLOR, 4);
}

function drawMarker(context, point, color, cornerRadius) {
  const [x, y] = imageToScreen(point);
  const path = new Path2D();
  path.roundRect(x - 3.5, y - 3.5, 7, 7, cornerRadius);
  strokeWithHalo(context, path, color, 1);
  context.fillStyle = color;
  context.fill(path);
}

function drawContour(context, shape, color, lineWidth = 2, dashPattern = []) {
  const path = new Path2D();
  path.addPath(getContourPath(shape), new DOMMatrix(getViewportMatrix()));
  context.setLineDash(dashPattern);
  context.lineCap = "square";
  strokeWithHalo(context, path, color, lineWidth);
  context.setLineDash([]);
}

/** Stroke `path` over a wider dark line, so that it is visible on any image. */
function strokeWithHalo(context, path, color, lineWidth) {
  Object.assign(context, { strokeStyle: "#0007", lineWidth: lineWidth + 2, lineJoin: "round" });
  context.stroke(path);
  Object.assign(context, { strokeStyle: color, lineWidth });
  context.stroke(path);
}

function drawCaption(context, shape, caption, color, fontSize = 12) {
  const box = getBoundingBox(shape);
  const [[left, top], [right, bottom]] = [imageToScreen(box), imageToScreen(box.slice(2))];
  if (right < 0 || bottom < 0 || left > canvas.clientWidth) return;
  context.font = `600 ${fontSize}px system-ui, "Liberation Sans", sans-serif`;
  const width = Math.min(context.measureText(caption).width, MAX_CAPTION_WIDTH_PX) + fontSize;
  const height = fontSize + 8;
  const x = Math.max(Math.min(left - 1, canvas.clientWidth - width), 0);
  const y = Math.max(top - height - 2, 0);
  context.fillStyle = color;
  context.beginPath();
  context.roundRect(x, y, width, height, 4);
  context.fill();
  const [red, green, blue] = [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16));
  const luma = 0.3 * red + 0.59 * green + 0.11 * blue;
  context.fillStyle = luma > 125 ? "#10141b" : "#fff";
  context.textBaseline = "middle";
  context.fillText(caption, x + fontSize / 2, y + height / 2 + 1, MAX_CAPTION_WIDTH_PX);
}

/** Redraw the canvas whenever the state, the viewport or its size changes. */
export function initCanvas() {
  new ResizeObserver(() => (viewport.isFitted ? zoomToFit() : scheduleRedraw())).observe(canvas);
  watchViewport(scheduleRedraw);
  // Refit for each new file. Stepping through the planes of one file keeps the viewport.
  let fittedKey = null;
  watch(["image"], () => {
    const key = state.image && JSON.stringify([getFileName(state.image.name), state.image.size]);
    if (key && key !== fittedKey) zoomToFit();
    fittedKey = key ?? fittedKey;
  });
  watchValue(
    ["server"],
    () => [state.server.revision, state.server.classes, state.server.inspects],
    scheduleRedraw,
  );
  watch(REDRAW_KEYS, scheduleRedraw);
}
