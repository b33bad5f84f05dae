// Creates and removes marks from selections, predictions and detections.

import { formatClassView, formatCount } from "./dom.js";
import { submitEdit, submitMarksEdit } from "./edit-queue.js";
import { showToast } from "./notifications.js";
import { getUnlabeledDetections, linkMarkToDetection } from "./objects.js";
import { getCurrentPrediction } from "./predictions.js";
import {
  findBestMatch,
  findCropMark,
  getVisibleInstanceMarks,
  selectWholeImage,
} from "./selection.js";
import { computeRadialDistance, getBoundingBox, getCenter } from "./shapes.js";
import {
  createPaintMark,
  findClassById,
  findClassByName,
  findMarkById,
  generateId,
  getClasses,
  getClassNames,
  setSelection,
  state,
  updateState,
  watch,
} from "./store.js";

const REPLACE_MARK_IOU = 0.8; // from which labeling a new selection replaces an existing mark
const REPLACE_CROP_IOU = 0.5; // lower, because a crop's object is smaller than the image
const DEFAULT_CLASS_NAME = "object"; // of points that are added before any class is named
const BACKGROUND_COLOR = "#9aa3b2";

let backgroundClassId = generateId();

/** Return the ids of the background class, which is created on first use. */
function ensureBackgroundClass() {
  const name = state.server.background;
  if (findClassByName(name)) return { class_id: findClassByName(name).id };
  if (state.server.deleted.some(({ target }) => target.id === backgroundClassId))
    backgroundClassId = generateId();
  submitEdit(
    { op: "class", name, deleted: false, id: backgroundClassId, colour: BACKGROUND_COLOR },
    { isUndoable: false },
  );
  return { class_id: backgroundClassId };
}

function resolveClassIds({ label, view }) {
  if (label === state.server.background && !view) return ensureBackgroundClass();
  const entry = findClassByName(label);
  return { class_id: entry.id, view_id: entry.views.find(({ name }) => name === view)?.id };
}

const pickClassIds = ({ class_id, view_id }) => ({ class_id, view_id });

/** Return the point mark of the class that lies in `shape`, unless there are several. */
function findEnclosedPointMark(shape, classId) {
  const marks = getVisibleInstanceMarks().filter(
    (mark) =>
      mark.shape.kind === "point" &&
      mark.class_id === classId &&
      computeRadialDistance(getCenter(mark.shape), getBoundingBox(shape)) < 1,
  );
  return marks.length === 1 ? marks[0] : undefined;
}

/** Return the mark that labeling `shape` would replace, with the shape that it will then have. */
function findMarkToReplace(shape, classId) {
  const cropMark = findCropMark();
  const candidates = cropMark ? [cropMark] : getVisibleInstanceMarks();
  const match = findBestMatch(candidates, getBoundingBox(shape));
  if (cropMark) return match.iou >= REPLACE_CROP_IOU ? cropMark : undefined;
  if (shape.kind === "whole") return undefined;
  const mark = match?.iou >= REPLACE_MARK_IOU ? match.mark : findEnclosedPointMark(shape, classId);
  return mark && { ...mark, shape };
}

function labelSelection(classIds) {
  const { shape, markId, paintIds, detection } = state.selection;
  const selectedMark = findMarkById(markId);
  const replacedMark = !selectedMark && !paintIds && findMarkToReplace(shape, classIds.class_id);
  const existingMark = selectedMark ?? replacedMark;
  // Erase old paint first, or it would reappear if the new class were deleted.
  const put = paintIds
    ? [createPaintMark(shape), createPaintMark(shape, classIds)]
    : [{ id: generateId(), shape, ...existingMark, view_id: undefined, ...classIds }];
  const message =
    replacedMark &&
    `Replaced the label “${formatClassView(getClassNames(replacedMark))}” that was there.`;
  if (detection) linkMarkToDetection(put[0].id, detection);
  submitMarksEdit({ put }, message);
  setSelection(state.tool === "whole" ? { shape, markId: put[0].id } : null);
}

/** Make a class and view active for painting, and assign them to the selection if there is one. */
export function activateClass(classId, viewId) {
  updateState({ activeClass: { classId, viewId } });
  const { selection, pendingSelection } = state;
  if (pendingSelection) pendingSelection.onResolved = () => activateClass(classId, viewId);
  else if (selection && !selection.gestureId)
    labelSelection({ class_id: classId, view_id: viewId });
}

/** Call `activateClass` for the class at the 1-based position `number` in the list. */
export function activateClassByNumber(number) {
  const entry = getClasses()[number - 1];
  if (!entry) return;
  const isActive = entry.id === state.activeClass?.classId;
  activateClass(entry.id, isActive ? state.activeClass.viewId : undefined);
}

/** Label the selection with its predicted or detected class. */
export function acceptPrediction() {
  const { selection } = state;
  const prediction = getCurrentPrediction();
  if (!selection || selection.gestureId || state.pendingSelection) return;
  if (selection.detection) labelSelection(pickClassIds(selection.detection));
  else if (prediction?.label) labelSelection(resolveClassIds(prediction));
  else if (prediction)
    showToast("Unknown cannot be accepted: press a class’s number, or C for a new class.");
}

/** Add a mark for each unlabeled detection. The selected one keeps its adjusted shape. */
export function acceptAllDetections() {
  const { selection } = state;
  const put = getUnlabeledDetections().map((detection) => {
    const { shape } = detection === selection?.detection ? selection : detection;
    const id = generateId();
    linkMarkToDetection(id, detection);
    return { id, shape, ...pickClassIds(detection) };
  });
  if (!put.length) return;
  setSelection(null);
  submitMarksEdit({ put }, `Added ${formatCount(put.length, "label")}.`);
}

/** Remove the selected mark, erase the selected paint, or label a detection as background. */
export function deleteSelection() {
  const { markId, paintIds, detection, shape } = state.selection ?? {};
  setSelection(null);
  if (markId) submitMarksEdit({ remove: [markId] });
  else if (paintIds) submitMarksEdit({ put: [createPaintMark(shape)] });
  else if (detection) dismissDetection(detection);
}

/** Label the outline of `detection` as background. */
export function dismissDetection({ outline: shape }) {
  submitMarksEdit({ put: [{ id: generateId(), shape, ...ensureBackgroundClass() }] });
}

/**
 * Add a point of the active class. Without a class, select the point so that it can be named. If it
 * is still unnamed at the next point, both get a new class.
 * @param {object} shape A point shape.
 * @param {string} typedName The text in the new-class input, which names that class.
 */
export function addPoint(shape, typedName) {
  const { selection } = state;
  const isUnnamedPoint =
    selection?.shape.kind === "point" && !selection.markId && !selection.detection;
  let classIds = state.pendingClass ?? state.activeClass;
  if (!classIds && !isUnnamedPoint) return setSelection({ shape });
  setSelection(null);
  if (!classIds) {
    addClass(typedName || DEFAULT_CLASS_NAME);
    classIds = state.pendingClass;
  }
  const { classId: class_id, viewId: view_id } = classIds;
  const shapes = isUnnamedPoint ? [selection.shape, shape] : [shape];
  submitMarksEdit({ put: shapes.map((shape) => ({ id: generateId(), shape, class_id, view_id })) });
}

/** Toggle whether the open image is fully annotated, so that its other pixels are background. */
export const toggleFullyAnnotated = () =>
  state.image && submitMarksEdit({ complete: !state.image.complete });

/** Create the class `name` if it is new, activate it, and assign it to an unchanged selection. */
export async function addClass(name) {
  const { selection, pendingSelection } = state;
  const id = findClassByName(name)?.id ?? generateId();
  if (!findClassById(id)) {
    updateState({ pendingClass: { classId: id } });
    const isSaved = await submitEdit({ op: "class", id, name });
    if (state.pendingClass?.classId === id) updateState({ pendingClass: null });
    if (!isSaved) return;
  }
  if (selection === state.selection || (pendingSelection && state.selection)) activateClass(id);
  else updateState({ activeClass: { classId: id } });
}

/** Keep the active class valid, and select each newly opened image while the Whole tool is on. */
export function initAnnotations() {
  watch(["server"], () => {
    const { classId, viewId } = state.activeClass ?? {};
    const entry = findClassById(classId);
    const isViewDeleted = viewId && !entry?.views.some(({ id }) => id === viewId);
    const fallback = entry ?? getClasses().find(({ name }) => name !== state.server.background);
    if (!entry || isViewDeleted)
      updateState({ activeClass: fallback ? { classId: fallback.id } : null });
  });
  let previousImageName = null;
  watch(["image"], () => {
    const isNewImage = state.image && state.image.name !== previousImageName;
    previousImageName = state.image?.name;
    if (isNewImage && state.tool === "whole") selectWholeImage();
  });
}
