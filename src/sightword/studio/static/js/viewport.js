// Pan and zoom: the transform between image coordinates and canvas (screen) coordinates.

import { $ } from "./dom.js";
import { state } from "./store.js";

const MARGIN_PX = 22; // around a fitted image
const MAX_FIT_SCALE = 8;
const MAX_SCALE = 40;
export const ZOOM_STEP = 1.5; // the factor of one key press or button click

/** screen = image * scale + (x, y). `isFitted` holds until the user pans or zooms. */
export const viewport = { scale: 1, x: 0, y: 0, isFitted: true };

const watchers = [];

/** Call `callback` after each pan or zoom. */
export const watchViewport = (callback) => watchers.push(callback);

function updateViewport(changes) {
  Object.assign(viewport, changes);
  for (const callback of watchers) callback();
}

const getCanvasSize = () => [$("canvas").clientWidth, $("canvas").clientHeight];

/** Return `value` limited to [min, max]. */
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

function computeFitScale() {
  const scales = getCanvasSize().map(
    (side, axis) => Math.max(side - 2 * MARGIN_PX, 1) / state.image.size[axis],
  );
  return Math.min(...scales, MAX_FIT_SCALE);
}

/** Convert a point from screen to image coordinates. */
export function screenToImage([x, y]) {
  return [(x - viewport.x) / viewport.scale, (y - viewport.y) / viewport.scale];
}

/** Convert a point from image to screen coordinates. */
export function imageToScreen([x, y]) {
  return [x * viewport.scale + viewport.x, y * viewport.scale + viewport.y];
}

/** Return the distance in screen pixels between two points in image coordinates. */
export const computeScreenDistance = (a, b) =>
  Math.hypot(a[0] - b[0], a[1] - b[1]) * viewport.scale;

/** Return the point within the open image that is nearest to `point`. */
export const clampToImage = (point) =>
  point.map((value, axis) => clamp(value, 0, state.image.size[axis]));

/** Return the visible region of the image as an integer box [x0, y0, x1, y1]. */
export const getVisibleBox = () => [
  ...clampToImage(screenToImage([0, 0])).map(Math.floor),
  ...clampToImage(screenToImage(getCanvasSize())).map(Math.ceil),
];

/** Center the image and scale it to fit the canvas. */
export function zoomToFit() {
  if (!state.image) return;
  const scale = computeFitScale();
  const [x, y] = getCanvasSize().map((side, axis) => (side - scale * state.image.size[axis]) / 2);
  updateViewport({ scale, x, y, isFitted: true });
}

/** Multiply the scale by `factor`, keeping the screen point `center` fixed. */
export function zoomBy(factor, center = getCanvasSize().map((side) => side / 2)) {
  if (!state.image) return;
  const [x, y] = screenToImage(center);
  viewport.scale = clamp(viewport.scale * factor, Math.min(computeFitScale() / 2, 1), MAX_SCALE);
  setOffset(center[0] - x * viewport.scale, center[1] - y * viewport.scale);
}

/** Zoom to 100%. */
export const zoomToActualSize = () => zoomBy(1 / viewport.scale);

/** Move the image by (dx, dy) screen pixels. */
export const panBy = (dx, dy) => setOffset(viewport.x + dx, viewport.y + dy);

function setOffset(...offset) {
  const minVisible = 2 * MARGIN_PX;
  const [x, y] = getCanvasSize().map((side, axis) =>
    clamp(offset[axis], minVisible - viewport.scale * state.image.size[axis], side - minVisible),
  );
  updateViewport({ x, y, isFitted: false });
}
