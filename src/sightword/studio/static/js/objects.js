// The one list of the open image's objects, from which the canvas, the counts and the table are
// derived. An object is a mark, or a detection that no mark accounts for.

import {
  computeBoxArea,
  computeBoxIou,
  computeIntersectionArea,
  computeRadialDistance,
  getBoundingBox,
  getBoxCenter,
  hitTestMarks,
} from "./shapes.js";
import {
  findClassById,
  getMarks,
  isBackground,
  isInstanceMark,
  isObjectMark,
  state,
} from "./store.js";

/**
 * @typedef {object} CountedObject
 * @property {string} class_id
 * @property {string} [view_id]
 * @property {object} [mark] The object's mark, if it is labeled.
 * @property {object} [detection] The detection that gives its outline and its measurements.
 */

const SAME_OBJECT_IOU = 0.5;
const MIN_CONTAINMENT = 0.7; // intersection over the smaller box, for a resized mark of an object
const MIN_OUTLINE_IOU = 0.7; // from which a box mark takes the outline of its detection

// The box of the detection from which a mark was accepted, by mark id. The mark may have been
// resized and relabeled beyond any geometric match.
const sourceBoxes = new Map();

/** Return a function that calls `compute` again only if an item of `getInputs()` has changed. */
function memoizeByInputs(getInputs, compute) {
  let [cachedInputs, cachedResult] = [null, null];
  return () => {
    const inputs = getInputs();
    if (!cachedInputs?.every((input, index) => input === inputs[index]))
      [cachedInputs, cachedResult] = [inputs, compute()];
    return cachedResult;
  };
}

/** Record that the mark `markId` was accepted from `detection`. */
export const linkMarkToDetection = (markId, detection) =>
  sourceBoxes.set(markId, detection.outline.box);

/** Return how well `detection` matches the mark, in [0, 1]; 0 if they are different objects. */
function computeMatchScore({ mark, box: markBox }, detection) {
  const { box } = detection.outline;
  const intersection = computeIntersectionArea(markBox, box);
  const sourceIou = sourceBoxes.has(mark.id) ? computeBoxIou(sourceBoxes.get(mark.id), box) : 0;
  if (sourceIou >= SAME_OBJECT_IOU) return sourceIou;
  if (!intersection) return 0;
  if (mark.shape.kind === "point")
    return Math.max(1 - computeRadialDistance(getBoxCenter(markBox), box), 0);
  const iou = computeBoxIou(markBox, box);
  const containment = intersection / Math.min(computeBoxArea(markBox), computeBoxArea(box));
  const isResized = mark.class_id === detection.class_id && containment >= MIN_CONTAINMENT;
  return iou >= SAME_OBJECT_IOU || isResized ? iou : 0;
}

/** Return whether a background or crowd mark covers `detection`. It may cover any number. */
function isCoveredBy({ mark, box: markBox }, detection) {
  const { box } = detection.outline;
  if (computeMatchScore({ mark, box: markBox }, detection) >= SAME_OBJECT_IOU) return true;
  if (mark.shape.kind === "point") return computeRadialDistance(getBoxCenter(markBox), box) < 1;
  const isInside = computeIntersectionArea(markBox, box) >= MIN_CONTAINMENT * computeBoxArea(box);
  const isRelevant = isBackground(mark) || mark.class_id === detection.class_id;
  return isInside && isRelevant && hitTestMarks([mark], getBoxCenter(box));
}

/**
 * Match detections to marks one to one, by descending confidence. The matches above a threshold
 * therefore do not depend on the detections below it.
 */
const matchDetections = memoizeByInputs(
  () => [state.detections, state.image, state.pendingEdits, JSON.stringify(state.server.classes)],
  () => {
    const entries = getMarks()
      .filter(isInstanceMark)
      .map((mark) => ({ mark, box: getBoundingBox(mark.shape) }));
    const objectEntries = entries.filter(({ mark }) => isObjectMark(mark));
    const areaEntries = entries.filter(({ mark }) => !isObjectMark(mark));
    const unmatched = [];
    for (const detection of state.detections?.instances ?? []) {
      if (!findClassById(detection.class_id)) continue;
      let [bestEntry, bestScore, isDuplicate] = [null, 0, false];
      for (const entry of objectEntries) {
        const score = computeMatchScore(entry, detection);
        if (entry.match) isDuplicate ||= score >= SAME_OBJECT_IOU;
        else if (score > bestScore) [bestEntry, bestScore] = [entry, score];
      }
      if (bestEntry) bestEntry.match = detection;
      else if (!isDuplicate && !areaEntries.some((entry) => isCoveredBy(entry, detection)))
        unmatched.push(detection);
    }
    return { labeledObjects: objectEntries.map(createLabeledObject), unmatched };
  },
);

function createLabeledObject({ mark, box, match }) {
  const { class_id, view_id, shape } = mark;
  const takesOutline =
    shape.kind === "point" ||
    (shape.kind === "box" && match && computeBoxIou(box, match.outline.box) >= MIN_OUTLINE_IOU);
  return { class_id, view_id, mark, detection: takesOutline ? match : undefined };
}

/** Return the slider's threshold, or else the detector's default; null without a detector. */
export const getDetectionThreshold = () =>
  state.detectionThreshold ?? state.detections?.threshold ?? null;

/**
 * Return the labeled objects, then the others by descending confidence. The array is cached between
 * changes, and empty while detections are hidden.
 * @type {() => CountedObject[]}
 */
export const getObjects = memoizeByInputs(
  () => [state.showDetections && state.image && matchDetections(), getDetectionThreshold()],
  () => {
    if (!state.showDetections || !state.image) return [];
    const { labeledObjects, unmatched } = matchDetections();
    const newObjects = unmatched
      .filter(({ confidence }) => confidence >= getDetectionThreshold())
      .map((detection) => ({
        class_id: detection.class_id,
        view_id: detection.view_id,
        detection,
      }));
    return [...labeledObjects, ...newObjects];
  },
);

/** Return the detections of the objects that have no mark. */
export const getUnlabeledDetections = () =>
  getObjects()
    .filter(({ mark }) => !mark)
    .map(({ detection }) => detection);

/** Return the marks on the canvas. Those of counted objects stay while labels are hidden. */
export const getVisibleMarks = () =>
  state.showLabels ? getMarks() : getObjects().flatMap(({ mark }) => mark ?? []);
