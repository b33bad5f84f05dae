// The side panel of the counted objects: the threshold slider, the counts and the measurements.

import { acceptAllDetections } from "./annotations.js";
import {
  $,
  createElement,
  createNode,
  createSwatch,
  formatClassView,
  formatCount,
  formatNumber,
  formatPercent,
  setChildren,
} from "./dom.js";
import { getDetectionThreshold, getObjects, getUnlabeledDetections } from "./objects.js";
import { MIN_DETECTION_THRESHOLD } from "./predictions.js";
import { selectObject } from "./selection.js";
import {
  getClassColor,
  getClasses,
  getClassNames,
  isCurrentRevision,
  state,
  updateState,
  watch,
  watchValue,
} from "./store.js";

const MAX_MEASUREMENT_ROWS = 300;
const MIN_VALIDATION_IMAGES = 2; // fully labeled: one to train on, and one to hold out
const MISSING_VALUE = "–";

let tableInputs = []; // from which the measurement table was last built

function createClassCounts(objects) {
  return getClasses().map(({ id, name, colour: color }) => {
    const count = objects.filter((object) => object.class_id === id).length;
    const countNode = createNode("b", count.toLocaleString("en"));
    return count && createNode("li", createSwatch(color), createNode("span.clip", name), countNode);
  });
}

/** Return the measurements of the shape that the canvas shows for an object; a point has none. */
const getMeasurements = ({ mark, detection }) =>
  detection?.measured ?? state.markMeasurements?.[mark.id];

const formatValue = (value) => (value == null ? MISSING_VALUE : formatNumber(value));

function createMeasurementRow(object) {
  const { area, major_axis, minor_axis, perimeter, mean_intensity } = getMeasurements(object) ?? {};
  const names = getClassNames(object);
  const swatch = createSwatch(getClassColor(names.label));
  const cells = [
    object.mark ? "label" : formatPercent(object.detection.confidence),
    ...[area, major_axis, minor_axis, perimeter].map(formatValue),
    mean_intensity?.map(formatValue).join(" / ") ?? MISSING_VALUE,
  ];
  return createElement(
    "tr",
    { onclick: () => selectObject(object) },
    createNode("th", createNode("span.clip", swatch, ` ${formatClassView(names)}`)),
    cells.map((cell) => createNode("td", cell)),
  );
}

function createMeasurementTable(objects) {
  const unit = objects.map(getMeasurements).find(Boolean)?.unit ?? "px";
  const titles = ["Sure", `Area, ${unit}²`, `Length, ${unit}`, "Width", "Perimeter", "Intensity"];
  const headerCells = ["Class", ...titles].map((title) => createNode("th", title));
  const rows = objects.slice(0, MAX_MEASUREMENT_ROWS).map(createMeasurementRow);
  const omittedCount = objects.length - rows.length;
  return [
    createNode(
      "table",
      createNode("thead", createNode("tr", headerCells)),
      createNode("tbody", rows),
    ),
    omittedCount > 0 &&
      createNode("p.muted", `And ${omittedCount} more, which the Export page gives.`),
  ];
}

function renderMeasurementTable(objects) {
  $("measurements").hidden = !objects.length;
  const inputs = [objects, state.markMeasurements];
  if (inputs.every((input, index) => input === tableInputs[index])) return;
  tableInputs = inputs;
  setChildren(
    $("measurements").lastElementChild,
    objects.length > 0 && createMeasurementTable(objects),
  );
}

function renderThresholdSlider(objectCount) {
  const threshold = getDetectionThreshold();
  const hasDetector = state.detections?.threshold != null;
  $("threshold-controls").hidden = !hasDetector;
  if (!hasDetector) return;
  $("detection-threshold").value = threshold;
  $("detection-threshold-value").textContent = formatPercent(threshold);
  $("threshold-count").textContent = objectCount.toLocaleString("en");
  $("reset-threshold").disabled = state.detectionThreshold === null;
}

function formatHeading(objectCount, unlabeledCount) {
  if (!state.detections) return "Searching…";
  if (state.detections.threshold === null) return "Nothing to count yet";
  return objectCount
    ? `${formatCount(objectCount, "object")}, ${unlabeledCount} new`
    : "No object found";
}

function getProgressNote(result) {
  if (!result || result.threshold === null) return "";
  if (!isCurrentRevision(result))
    return "These are from before your last edit. The detector is catching up.";
  return result.isQuick ? "A quick estimate. The full detector is still learning." : "";
}

function describeCompleteness({ complete: completeCount, partial: partialCount }) {
  const [fully, partly] = [completeCount, partialCount].map((count) => formatCount(count, "image"));
  const decision = [
    completeCount && `${fully} as fully labelled`,
    partialCount && `${partly} as partly labelled`,
  ].filter(Boolean);
  return decision.length ? `Training took ${decision.join(", and ")}.` : "";
}

function describeCountError({ is_fitted: isFitted, count_error: countError, complete }) {
  if (!isFitted) return "";
  if (countError !== null) return `Expect counts to be off by about ${formatPercent(countError)}.`;
  return complete < MIN_VALIDATION_IMAGES
    ? "To measure the count error, label two images fully and press F in each."
    : "The count error could not be measured on these labels.";
}

function renderTrainingSummary() {
  const { detector } = state.server;
  $("completeness").textContent = detector ? describeCompleteness(detector) : "";
  $("count-error").textContent = detector ? describeCountError(detector) : "";
}

function renderDetectionPanel() {
  const result = state.detections;
  const objects = getObjects();
  const unlabeledCount = getUnlabeledDetections().length;
  $("detections").hidden = !state.showDetections;
  $("detections").dataset.source =
    !result || !isCurrentRevision(result) ? "" : result.isQuick ? "quick" : "model";
  $("detection-count").textContent = formatHeading(objects.length, unlabeledCount);
  $("detection-progress").textContent = getProgressNote(result);
  $("accept-detections").disabled = !unlabeledCount;
  renderThresholdSlider(objects.length);
  setChildren($("class-counts"), createClassCounts(objects));
  renderMeasurementTable(objects);
}

/** Attach the panel's controls, and keep it up to date with the objects of the open image. */
export function initDetectionPanel() {
  watchValue(["server"], () => [state.server.revision, state.server.classes], renderDetectionPanel);
  watch(
    ["showDetections", "detections", "detectionThreshold", "markMeasurements"],
    renderDetectionPanel,
  );
  watch(["image", "pendingEdits", "saveStatus"], renderDetectionPanel);
  watchValue(["server"], () => state.server.detector, renderTrainingSummary);
  $("accept-detections").onclick = acceptAllDetections;
  $("reset-threshold").onclick = () => updateState({ detectionThreshold: null });
  $("detection-threshold").min = MIN_DETECTION_THRESHOLD;
  $("detection-threshold").oninput = ({ target }) =>
    updateState({ detectionThreshold: target.valueAsNumber });
}
