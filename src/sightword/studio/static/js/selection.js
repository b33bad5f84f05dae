// Selects marks, painted regions, detections and SAM outlines, and edits the selection's shape.

import { postJson } from "./api.js";
import { submitMarksEdit } from "./edit-queue.js";
import { showErrorToast } from "./notifications.js";
import { getUnlabeledDetections, getVisibleMarks } from "./objects.js";
import {
  compareBoxAreas,
  computeBoxIou,
  findSmallestAt,
  getBoundingBox,
  hitTestMarks,
  isInsideImage,
} from "./shapes.js";
import {
  createPaintMark,
  findMarkById,
  getClassNames,
  getMarks,
  isInstanceMark,
  setSelection,
  state,
  updateState,
} from "./store.js";
import { computeScreenDistance, getVisibleBox } from "./viewport.js";

const PROMPT_REPLACE_RADIUS_PX = 8; // a click this near to a point prompt replaces that prompt

const editedSelections = new WeakMap(); // a selection to the result of its shape operation
let shapeOperationChain = Promise.resolve(); // runs shape operations in order

const findWholeImageMark = () => getMarks().find(({ shape }) => shape.kind === "whole");

/** Return the instance marks that are shown on the canvas. */
export const getVisibleInstanceMarks = () => getVisibleMarks().filter(isInstanceMark);

/** Return the whole-image mark if it is the only mark, which makes the image a crop. */
export const findCropMark = () => (getMarks().length === 1 ? findWholeImageMark() : undefined);

/** Return `{ mark, iou }` for the one of `marks` whose box best matches `box`, or undefined. */
export const findBestMatch = (marks, box) =>
  marks
    .map((mark) => ({ mark, iou: computeBoxIou(getBoundingBox(mark.shape), box) }))
    .sort((a, b) => b.iou - a.iou)[0];

/** Select a mark. */
export const selectMark = ({ shape, id }) => setSelection({ shape, markId: id });

/** Select `detection`. */
export const selectDetection = (detection) => setSelection({ shape: detection.shape, detection });

/** Select the mark of a counted object, or its detection if it has no mark. */
export const selectObject = ({ mark, detection }) =>
  mark ? selectMark(mark) : selectDetection(detection);

/** Select the whole image, and its whole-image mark if it has one. */
export function selectWholeImage() {
  if (state.image) setSelection({ shape: { kind: "whole" }, markId: findWholeImageMark()?.id });
}

/** Select what `promise` resolves to, unless another selection has been made by then. */
async function selectWhenResolved(promise, pendingSelection = {}) {
  updateState({ pendingSelection });
  const selection = await promise.catch((error) => {
    if (state.pendingSelection === pendingSelection) showErrorToast(error);
    pendingSelection.onResolved = null;
    return state.selection;
  });
  if (state.pendingSelection !== pendingSelection) return;
  setSelection(selection);
  if (selection) pendingSelection.onResolved?.();
}

function selectPaintedRegion(path, body) {
  const toSelection = ({ shape, class_id, view_id }) => ({
    shape,
    paintIds: { class_id, view_id },
  });
  setSelection(null);
  const request = postJson(path, { image: state.imageName, ...body });
  selectWhenResolved(request.then((region) => region && toSelection(region)));
}

/** Select the annotation of the open image from which a training example was taken. */
export function selectExample({ label, view, box, painted }) {
  if (painted) return selectPaintedRegion("paint/all", { label, view });
  const candidates = getMarks().filter(
    (mark) => !mark.paint && getClassNames(mark).label === label,
  );
  const match = findBestMatch(candidates, box);
  if (match?.iou) selectMark(match.mark);
}

/**
 * Select the mark, detection or painted region at `point`, or else SAM's outline of the object.
 * @param {number[]} point In image coordinates.
 * @param {boolean} ignoreMarks Always prompt SAM, as an object may lie inside an annotated one.
 */
export function selectAtPoint(point, ignoreMarks = false) {
  if (!isInsideImage(point)) return setSelection(null);
  if (state.showLabels && findCropMark()) return selectMark(findCropMark());
  const pixel = point.map(Math.floor);
  if (!ignoreMarks) {
    const hit = findSmallestAt([...getVisibleInstanceMarks(), ...getUnlabeledDetections()], point);
    if (hit) return hit.id ? selectMark(hit) : selectDetection(hit);
    const paintMarks = getVisibleMarks().filter((mark) => mark.paint);
    if (hitTestMarks(paintMarks, point)) return selectPaintedRegion("paint/part", { point: pixel });
  }
  setSelection(null);
  selectWithSam({ points: [pixel] });
}

const fetchOutlines = async (prompts) =>
  (await postJson("pick", { image: state.imageName, ...prompts })).outlines;

/** Select SAM's best outline for positive `points`, negative `exclude` points and a `box`. */
export function selectWithSam(partialPrompts) {
  const prompts = { points: [], exclude: [], window: getVisibleBox(), ...partialPrompts };
  const request = fetchOutlines({ ...prompts, with_patch: state.showOverlay });
  selectWhenResolved(
    request.then((outlines) => ({ shape: outlines[0], outlines, prompts })),
    { prompts },
  );
}

/**
 * Refine the selection with a click: as a further point prompt if the selection came from SAM, and
 * otherwise as a shape operation with the clicked object.
 * @param {number[]} point In image coordinates.
 * @param {"add" | "subtract"} operation
 */
export function refineSelectionAt(point, operation) {
  if (!isInsideImage(point)) return;
  const pixel = point.map(Math.floor);
  const prompts = state.pendingSelection?.prompts ?? state.selection?.prompts;
  if (!prompts) {
    // Add the best outline, or subtract the smallest.
    const operand = fetchOutlines({ points: [pixel], window: getVisibleBox() }).then(
      (outlines) => (operation === "add" ? outlines : outlines.sort(compareBoxAreas))[0],
    );
    return applyShapeOperation(operation, operand);
  }
  const isDistant = (other) => computeScreenDistance(other, pixel) > PROMPT_REPLACE_RADIUS_PX;
  const [points, exclude] = [prompts.points.filter(isDistant), prompts.exclude.filter(isDistant)];
  (operation === "add" ? points : exclude).push(pixel);
  if (points.length || prompts.box) selectWithSam({ ...prompts, points, exclude });
  else setSelection(null);
}

/** Select the next (`step` 1) or previous (`step` -1) of SAM's candidate outlines. */
export function cycleOutline(step) {
  const { outlines, shape } = state.selection ?? {};
  if (!outlines) return;
  const index = (outlines.indexOf(shape) + step) % outlines.length;
  setSelection({ ...state.selection, shape: outlines.at(index) });
}

/**
 * Combine the selection's shape with `operand` on the server. A selected mark or painted region is
 * saved with the new shape, even if it has been deselected by the time of the response.
 * @param {"add" | "subtract" | "stretch"} operation "stretch" scales it to the operand's box.
 * @param {object | Promise<object>} operand A shape.
 * @param {import("./store.js").Selection} original Defaults to the current selection.
 */
export function applyShapeOperation(operation, operand, original = state.selection) {
  const { image, selection: displayed } = state;
  const originalMark = findMarkById(original.markId);
  const run = async () => {
    let source = original;
    while (editedSelections.has(source)) source = editedSelections.get(source);
    const change = { how: operation, shape: await operand };
    const shape = await postJson("mend", { image: image.name, shape: source.shape, change });
    const { markId, paintIds, detection } = source;
    const result = { shape, markId, paintIds, detection };
    editedSelections.set(source, result);
    const mark = findMarkById(markId) ?? originalMark;
    if (mark) submitMarksEdit({ put: [{ ...mark, shape }] }, null, image);
    if (paintIds) {
      const put = [createPaintMark(source.shape), createPaintMark(shape, paintIds)];
      submitMarksEdit({ put }, null, image);
    }
    return [source, result];
  };
  const pendingSelection = {};
  updateState({ pendingSelection });
  shapeOperationChain = shapeOperationChain.then(async () => {
    const [source, result] = await run().catch((error) => {
      showErrorToast(error);
      pendingSelection.onResolved = null;
      return [original, original];
    });
    if ([source, displayed].includes(state.selection)) updateState({ selection: result });
    if (state.pendingSelection !== pendingSelection) return;
    updateState({ pendingSelection: null });
    pendingSelection.onResolved?.();
  });
}
