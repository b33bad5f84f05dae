// The page state. Modules change it with `updateState` and subscribe to it with `watch`.
//
// A "mark" is one stored annotation: a shape with a `class_id`. Paint marks have `paint` set.
// Properties of server responses keep the spelling of their JSON keys.

/**
 * @typedef {object} Selection
 * @property {object} shape The selected region, in image coordinates.
 * @property {string} [markId] The selected mark, if the selection is one.
 * @property {object} [paintIds] `{ class_id, view_id }`, if the selection is a painted region.
 * @property {object} [detection] The selected detection, if the selection is one.
 * @property {object} [prompts] The SAM prompts that produced `outlines`.
 * @property {object[]} [outlines] SAM's candidate shapes, of which `shape` is one.
 * @property {number} [gestureId] Set while a pointer gesture is still drawing the selection.
 */

export const state = {
  server: null, // the latest response of /api/state
  isConnected: true,
  isTokenRejected: false, // the server responds, but was restarted with another token
  saveStatus: "saved", // or "saving", "blocked" while edits await a retry, or "rejected"
  saveError: null, // the error message, while `saveStatus` is "blocked"
  history: { undo: [], redo: [] },
  page: "teach",
  filter: "",
  order: "certainty",
  fileNames: null, // the project's image files
  classIdsByFile: {}, // annotated files only
  certaintyByFile: new Map(), // file name to { value, revision, isWholeImage }
  imageName: null, // a file name, with ", plane N" for a later plane of a stack or video
  image: null, // the response of /api/image, once loaded
  imageError: null,
  pendingEdits: [], // edits of marks that the server has not confirmed
  tool: "box",
  brushRadius: 10, // screen pixels
  activeClass: null, // { classId, viewId } for the paint and point tools
  pendingClass: null, // { classId } of a new class that the server has not confirmed
  selection: null, // a Selection
  pendingSelection: null, // { prompts, onResolved }, while the server computes a selection
  shapeOperation: null, // { operation, shape } being added to or subtracted from the selection
  activeStroke: null, // the paint mark being drawn
  prediction: null, // the response of /api/ask, plus the request's { shape, gestureId }
  showLabels: true,
  showOverlay: false,
  overlay: null, // { revision, resizeFactor, bitmap }
  showDetections: null, // null until the user toggles it, or the labels suit counting
  detectionThreshold: null, // null for the model's default
  detections: null, // { key, revision, isQuick, threshold, resizeFactor, instances }
  markMeasurements: null, // the response of /api/measure
  showAnomalies: null, // null until the user toggles it
  anomalies: null, // the response of /api/inspect, plus its decoded `bitmap`
};

const DEFAULT_CLASS_COLOR = "#888888";
const watchers = [];

/** Call `callback` after each update that changes one of the state's `keys`. */
export function watch(keys, callback) {
  watchers.push({ keys, callback });
}

/** Like `watch`, but call `callback` only if the JSON of `getValue()` has changed too. */
export function watchValue(keys, getValue, callback) {
  let previousJson;
  watch(keys, () => {
    const json = JSON.stringify(getValue());
    if (json === previousJson) return;
    previousJson = json;
    callback();
  });
}

/** Merge `changes` into the state, and notify the watchers of the keys that changed identity. */
export function updateState(changes) {
  const changedKeys = Object.keys(changes).filter((key) => state[key] !== changes[key]);
  Object.assign(state, changes);
  for (const { keys, callback } of watchers)
    if (keys.some((key) => changedKeys.includes(key))) callback();
}

/**
 * Replace the selection, and discard a pending one so that the last action wins.
 * @param {Selection | null} selection
 */
export const setSelection = (selection) => updateState({ selection, pendingSelection: null });

/** Return `imageName` without its ", plane N" suffix. */
export const getFileName = (imageName) => imageName?.replace(/, plane \d+$/, "");

/** Return whether the anomaly map is shown: the user's choice, or else the server's suggestion. */
export const isAnomalyMapVisible = () =>
  Boolean(state.server?.inspects) && (state.showAnomalies ?? state.server.inspects === "likely");

/** Return the classes that are not deleted. */
export const getClasses = () => state.server?.classes ?? [];

/** Return the class with this `id`, or undefined. */
export const findClassById = (id) => getClasses().find((entry) => entry.id === id);

/** Return the class with this `name`, or undefined. */
export const findClassByName = (name) => getClasses().find((entry) => entry.name === name);

/** Return the hex color of the class `name`; gray if the class does not exist. */
export const getClassColor = (name) => findClassByName(name)?.colour ?? DEFAULT_CLASS_COLOR;

/** Return whether `mark` belongs to the background class. */
export const isBackground = (mark) =>
  findClassById(mark.class_id)?.name === state.server.background;

/** Return whether `mark` annotates an object instance, rather than paint or the whole image. */
export const isInstanceMark = (mark) => !mark.paint && mark.shape.kind !== "whole";

/** Return whether `mark` annotates exactly one object to count. */
export const isObjectMark = (mark) => isInstanceMark(mark) && !mark.crowd && !isBackground(mark);

/** Return `{ label, view }`: the class and view names of a mark or a detection. */
export function getClassNames({ class_id, view_id }) {
  const entry = findClassById(class_id);
  return { label: entry?.name, view: entry?.views.find(({ id }) => id === view_id)?.name };
}

/** Return a random id for a mark, class or view. */
export const generateId = () => crypto.randomUUID().slice(-12);

/** Return a new paint mark. Without `classIds` (`{ class_id, view_id }`) it erases. */
export function createPaintMark(shape, classIds = {}) {
  return { id: generateId(), paint: true, shape, ...classIds };
}

/** Return whether `response` came from the model that was trained on the current annotations. */
export const isCurrentRevision = (response) =>
  state.isConnected &&
  !["saving", "blocked"].includes(state.saveStatus) &&
  response?.revision === state.server?.revision;

/** Return the open image's marks, with the pending edits applied and deleted classes omitted. */
export function getMarks() {
  const marksById = new Map(state.image?.marks.map((mark) => [mark.id, mark]));
  for (const edit of state.pendingEdits.filter(({ image }) => image === state.imageName)) {
    for (const id of edit.remove ?? []) marksById.delete(id);
    for (const mark of edit.put ?? []) marksById.set(mark.id, mark);
  }
  return [...marksById.values()].filter((mark) => !mark.class_id || findClassById(mark.class_id));
}

/** Return the open image's mark with this id, or undefined. */
export const findMarkById = (markId) => getMarks().find(({ id }) => id === markId);
