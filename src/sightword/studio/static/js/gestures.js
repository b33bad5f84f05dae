// Pointer input on the canvas. A gesture is `{ onMove(point), onEnd(hasDragged) }`, with points in
// image coordinates.

import { addPoint, dismissDetection } from "./annotations.js";
import { brushCursor, scheduleRedraw } from "./canvas.js";
import { $, formatClassView } from "./dom.js";
import { submitMarksEdit } from "./edit-queue.js";
import { showToast } from "./notifications.js";
import { getUnlabeledDetections } from "./objects.js";
import {
  applyShapeOperation,
  getVisibleInstanceMarks,
  refineSelectionAt,
  selectAtPoint,
  selectMark,
  selectWholeImage,
  selectWithSam,
} from "./selection.js";
import {
  computeIntersectionArea,
  computeRadialDistance,
  createBoxShape,
  createPointShape,
  findPointMarkAt,
  findResizeHandleAt,
  findSmallestAt,
  getBoundingBox,
  isInsideImage,
  resizeBoundingBox,
} from "./shapes.js";
import {
  createPaintMark,
  findMarkById,
  getClassNames,
  getMarks,
  setSelection,
  state,
  updateState,
  watch,
} from "./store.js";
import {
  clamp,
  clampToImage,
  computeScreenDistance,
  panBy,
  screenToImage,
  viewport,
  zoomBy,
} from "./viewport.js";

const DRAG_THRESHOLD_PX = 4; // a press that moves no further is a click
const WHEEL_ZOOM_RATE = 0.002; // log zoom factor per unit of deltaY
const MAX_WHEEL_DELTA = 200; // per event
const CENTER_RADIAL_DISTANCE = 0.5; // a click this near to a mark's center means the same object
const PINCH_GAIN = 5; // a touchpad pinch arrives as a wheel event with ctrlKey set

const canvas = $("canvas");
let gesture = null;
let gestureId = 0;
let isSpacePressed = false;

/** Return whether the current tool uses the brush radius. */
export const isBrushToolActive = () => ["brush", "paint", "erase"].includes(state.tool);

const hasSubtractModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;
const roundToTenth = (value) => Math.round(value * 10) / 10;

const buildBox = (points) => createBoxShape(points[0], points.at(-1));
const buildLasso = (points) =>
  points.length > 2 && { kind: "lasso", paths: [points.map(clampToImage)] };

function buildStroke(points) {
  const radius = Math.max(roundToTenth(state.brushRadius / viewport.scale), 0.5);
  return { kind: "stroke", paths: [points], radius };
}

/**
 * Return a gesture that records the pointer's path. It calls `onUpdate(shape)` with each truthy
 * result of `buildShape(points)`, and `onEnd(lastShape, hasDragged)` on release.
 */
function beginTrace(start, buildShape, onUpdate, onEnd) {
  const points = [start.map(roundToTenth)];
  let lastShape = null;
  const updateShape = () => {
    const shape = buildShape([...points]);
    if (shape) onUpdate((lastShape = shape));
  };
  updateShape();
  const onMove = (point) => {
    if (computeScreenDistance(point, points.at(-1)) < 1) return;
    points.push(point.map(roundToTenth));
    updateShape();
  };
  return { onMove, onEnd: (hasDragged) => onEnd(lastShape, hasDragged) };
}

/** Draw a new selection; or, with a modifier key, a shape to add to it or subtract from it. */
function beginSelect(start, event, buildShape, handlers = {}) {
  const { onClick = selectAtPoint, onDrag = setSelection } = handlers;
  const isSubtracting = hasSubtractModifier(event);
  const hasArea = state.selection
    ? state.selection.shape.kind !== "point"
    : state.pendingSelection?.prompts;
  if (!(isSubtracting || event.shiftKey) || !hasArea)
    return beginTrace(
      start,
      buildShape,
      (shape) => setSelection({ shape, gestureId }),
      (shape) => (shape ? onDrag({ shape }) : onClick(start)),
    );
  const operation = isSubtracting ? "subtract" : "add";
  const onUpdate = (shape) => updateState({ shapeOperation: { operation, shape } });
  return beginTrace(start, buildShape, onUpdate, (shape) => {
    updateState({ shapeOperation: null });
    if (!shape) refineSelectionAt(start, operation);
    else if (state.selection) applyShapeOperation(operation, shape);
  });
}

function beginResize(start, handle) {
  const original = state.selection;
  return beginTrace(
    start,
    (points) => points.length > 1 && resizeBoundingBox(original.shape, handle, points.at(-1)),
    (shape) => setSelection({ ...original, shape, gestureId }),
    (shape) => shape && applyShapeOperation("stretch", shape, original),
  );
}

/** Move the selected point. A mark is saved, and deselected so that a key cannot relabel it. */
function beginMovePoint(start) {
  const original = state.selection;
  return beginTrace(
    start,
    (points) => points.length > 1 && createPointShape(points.at(-1)),
    (shape) => setSelection({ ...original, shape, gestureId }),
    (shape) => {
      if (!shape) return;
      const mark = findMarkById(original.markId);
      if (mark) submitMarksEdit({ put: [{ ...mark, shape }] });
      setSelection(mark ? null : { ...original, shape });
    },
  );
}

function removeMark(mark) {
  const name = formatClassView(getClassNames(mark));
  submitMarksEdit({ remove: [mark.id] }, `Removed a label of “${name}”.`);
}

/** Remove the mark at `point`, or dismiss the detection there. */
function removeObjectAt(point) {
  const hit = findSmallestAt([...getVisibleInstanceMarks(), ...getUnlabeledDetections()], point);
  setSelection(null);
  if (hit?.id) removeMark(hit);
  else if (hit) dismissDetection(hit);
}

/** Add a point where the pointer is released, unless the object there has a mark already. */
function beginPoint(start, event) {
  if (hasSubtractModifier(event))
    return { onMove() {}, onEnd: (hasDragged) => hasDragged || removeObjectAt(start) };
  updateState({ showLabels: true });
  const marks = getVisibleInstanceMarks();
  const pointMark = findPointMarkAt(marks, start);
  if (pointMark) {
    selectMark(pointMark);
    return beginMovePoint(start);
  }
  const typedName = $("new-class").value.trim();
  let point = start;
  const isCenteredOnPoint = ({ shape }) =>
    computeRadialDistance(point, getBoundingBox(shape)) < CENTER_RADIAL_DISTANCE;
  const onEnd = () => {
    const mark = findSmallestAt(marks.filter(isCenteredOnPoint), point);
    if (mark) selectMark(mark);
    else if (isInsideImage(point)) addPoint(createPointShape(point), typedName);
  };
  return { onMove: (position) => (point = position), onEnd };
}

function beginPaint(start, classIds, onStroke) {
  const mark = createPaintMark(null, classIds);
  setSelection(null);
  updateState({ showLabels: true });
  const onUpdate = (shape) => updateState({ activeStroke: { ...mark, shape } });
  return beginTrace(start, buildStroke, onUpdate, (shape, hasDragged) => {
    if (shape.paths[0].some(isInsideImage)) onStroke({ ...mark, shape }, hasDragged);
    updateState({ activeStroke: null });
  });
}

// Erased paint counts too, so that one eraser click too many does not remove the enclosing mark.
const intersectsPaintBox = ({ shape }) =>
  getMarks().some(
    (mark) =>
      mark.paint &&
      mark.class_id &&
      computeIntersectionArea(getBoundingBox(mark.shape), getBoundingBox(shape)),
  );

const GESTURE_FACTORIES = {
  box: (start, event) => beginSelect(start, event, buildBox),
  lasso: (start, event) => beginSelect(start, event, buildLasso),
  brush: (start, event) => beginSelect(start, event, buildStroke),
  object: (start, event) =>
    beginSelect(start, event, buildBox, {
      onClick: (point) => selectAtPoint(point, true),
      onDrag({ shape }) {
        setSelection({ shape });
        selectWithSam({ box: shape.box });
      },
    }),
  whole: (start, event) =>
    beginSelect(start, event, buildBox, {
      onClick: selectWholeImage,
      onDrag(selection) {
        updateState({ tool: "box" });
        setSelection(selection);
      },
    }),
  point: beginPoint,
  paint(start) {
    if (!state.activeClass) {
      showToast("Add a class first, then paint with it.");
      return void setTimeout(() => $("new-class").focus());
    }
    const classIds = { class_id: state.activeClass.classId, view_id: state.activeClass.viewId };
    return beginPaint(start, classIds, (stroke) => submitMarksEdit({ put: [stroke] }));
  },
  erase: (start) =>
    beginPaint(start, {}, (stroke, hasDragged) => {
      const hit = !hasDragged && findSmallestAt(getVisibleInstanceMarks(), start);
      if (intersectsPaintBox(stroke)) submitMarksEdit({ put: [stroke] });
      else if (hit && !intersectsPaintBox(hit)) removeMark(hit);
    }),
  pan: (start) => ({
    onMove: ([x, y]) => panBy((x - start[0]) * viewport.scale, (y - start[1]) * viewport.scale),
    onEnd() {},
  }),
};

/** Abort the gesture in progress, and clear the selection. */
export function cancelGesture() {
  gesture = null;
  updateState({ activeStroke: null, shapeOperation: null });
  setSelection(null);
}

const getScreenPoint = (event) => [event.offsetX, event.offsetY];
const getImagePoint = (event) => screenToImage(getScreenPoint(event));

function findHandleUnderPointer(event) {
  const hasModifier = event.shiftKey || hasSubtractModifier(event);
  if (hasModifier || isSpacePressed || !state.image) return undefined;
  return findResizeHandleAt(state.selection, getImagePoint(event));
}

function beginGesture(event) {
  const start = getImagePoint(event);
  if (event.button || isSpacePressed) return GESTURE_FACTORIES.pan(start);
  const handle = findHandleUnderPointer(event);
  if (!handle) return GESTURE_FACTORIES[state.tool](start, event);
  return handle.edgeIndices ? beginResize(start, handle) : beginMovePoint(start);
}

function updateCursor() {
  canvas.dataset.tool = isSpacePressed ? "pan" : state.pendingSelection ? "waiting" : state.tool;
}

/** Attach the pointer, wheel and Space key handlers of the canvas. */
export function initGestures() {
  canvas.onpointerdown = (event) => {
    if (!state.image || gesture) return;
    gestureId += 1;
    canvas.focus({ preventScroll: true });
    canvas.setPointerCapture(event.pointerId);
    const handlers = beginGesture(event);
    gesture = handlers ? { ...handlers, origin: getScreenPoint(event), hasDragged: false } : null;
  };
  canvas.onpointermove = (event) => {
    brushCursor.position = isBrushToolActive() ? getScreenPoint(event) : null;
    if (brushCursor.position) scheduleRedraw();
    if (!gesture) return void (canvas.style.cursor = findHandleUnderPointer(event)?.cursor ?? "");
    const [x, y] = gesture.origin;
    gesture.hasDragged ||= Math.hypot(event.offsetX - x, event.offsetY - y) > DRAG_THRESHOLD_PX;
    if (gesture.hasDragged) gesture.onMove(getImagePoint(event));
  };
  canvas.onpointerup = () => {
    const finished = gesture;
    gesture = null;
    finished?.onEnd(finished.hasDragged);
  };
  canvas.onpointercancel = cancelGesture;
  canvas.onpointerleave = () => {
    brushCursor.position = null;
    scheduleRedraw();
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    const gain = event.ctrlKey ? PINCH_GAIN : 1;
    const delta = clamp(event.deltaY * gain, -MAX_WHEEL_DELTA, MAX_WHEEL_DELTA);
    zoomBy(Math.exp(-WHEEL_ZOOM_RATE * delta), getScreenPoint(event));
  };
  for (const type of ["keydown", "keyup", "blur"]) {
    addEventListener(type, (event) => {
      if (type === "blur" || event.key === " ")
        isSpacePressed = type === "keydown" && [document.body, canvas].includes(event.target);
      updateCursor();
    });
  }
  watch(["tool", "pendingSelection"], updateCursor);
  watch(["image"], () => state.image || (gesture = null));
}
