// The side panels that show model results: the selection's class, and anomalies.

import { acceptPrediction, deleteSelection } from "./annotations.js";
import {
  $,
  createButton,
  createElement,
  createIcon,
  createNode,
  createSwatch,
  formatClassView,
  formatCount,
  formatPercent,
  setChildren,
} from "./dom.js";
import { createExampleButton } from "./examples.js";
import { isPredictionCurrent } from "./predictions.js";
import { cycleOutline } from "./selection.js";
import {
  findMarkById,
  getClassColor,
  getClasses,
  getClassNames,
  isAnomalyMapVisible,
  isCurrentRevision,
  state,
  watch,
  watchValue,
} from "./store.js";

const MAX_CANDIDATE_ROWS = 3;
const MAX_DECIMALS = 8;
const UNKNOWN_COLOR = "#9aa3b2";

/** Format two numbers with two decimals, or with as many as it takes to distinguish them. */
function formatDistinctPair(first, second) {
  let decimals = 2;
  while (
    decimals < MAX_DECIMALS &&
    first !== second &&
    first.toFixed(decimals) === second.toFixed(decimals)
  )
    decimals += 1;
  return [first.toFixed(decimals), second.toFixed(decimals)];
}

const createShortcutButton = (selector, onclick, label, key) =>
  createElement(selector, { onclick }, createNode("span.clip", label), createNode("kbd", key));

function getCountingHint() {
  if (state.server?.detects !== "likely")
    return [
      "Count objects",
      state.tool === "point"
        ? "Click the middle of three objects of one kind."
        : "Label three objects of one kind.",
    ];
  return state.tool === "point"
    ? ["Correct the count", "Click a missed object to add it, or Alt-click a wrong one."]
    : [
        "Correct the count",
        "Label an object that was missed. Click a wrong detection to dismiss it.",
      ];
}

/** Return the [title, detail] that the prediction panel shows when it has no prediction. */
function getPlaceholderText() {
  const { selection, server, prediction } = state;
  const status = server?.model.status;
  if (!state.imageName) return ["Answers appear here", "Add a few photos to begin."];
  if (selection && prediction?.error && !selection.gestureId)
    return ["No answer", prediction.error];
  if (status === "error")
    return ["No model yet", "You can go on labelling: the message above says what is wrong."];
  if (selection?.shape.kind === "point")
    return selection.markId
      ? ["A point", "Drag it to move it, or choose another class for it."]
      : ["What is this?", "Type its name and press Enter, or go on clicking."];
  if (
    !selection &&
    (state.tool === "point" || (status === "waiting" && state.showDetections && server.detects))
  )
    return getCountingHint();
  if (isAnomalyMapVisible() && status !== "ready" && !selection)
    return ["Inspecting", "Open another photo to see how it differs from the good ones."];
  if (status === "waiting" || (!server?.labelled && !server?.base)) {
    if (selection?.markId) return ["A label", "Drag its handles, or choose another class for it."];
    if (selection && getClasses().length === 1)
      return ["What is this?", `Press 1 for “${getClasses()[0].name}”, or type a new name.`];
    if (selection) return ["What is this?", "Type its name and press Enter, or choose a class."];
    if (server?.detects)
      return [
        "Now some more",
        "Label three of one kind to count them, or a second kind to tell them apart.",
      ];
    if (server?.labelled)
      return [
        "Now something different",
        "Select and name another kind of thing, or some background. Two classes make a model.",
      ];
    return [
      "Teach your first class",
      "Drag a box round something and name it. To count, click objects with the Point tool.",
    ];
  }
  if (selection)
    return [status === "learning" ? "Learning…" : "Looking…", "The answer follows in a moment."];
  return ["Select something", "Drag a box or click an object, and its name appears here."];
}

function createPlaceholder() {
  const [title, detail] = getPlaceholderText();
  return createNode(
    "p.placeholder",
    createIcon(state.tool === "point" ? "point" : "box"),
    createNode("b", title),
    detail,
  );
}

function createCandidateRow(candidate, inlierProbability) {
  const percentage = formatPercent(candidate.confidence * inlierProbability);
  const style = { width: percentage, background: getClassColor(candidate.label) };
  return createNode(
    "li.candidate",
    createNode("span.clip", formatClassView(candidate)),
    createNode("div.bar", createElement("div", { style })),
    createNode("span", percentage),
  );
}

function createPredictionSummary(prediction) {
  const { label, view, similarity, threshold, ranking, doubtful: isUncertain } = prediction;
  if (label === null) {
    const name = createElement("span", { id: "label" }, "Unknown");
    const [similarityText, thresholdText] = formatDistinctPair(similarity, threshold);
    return [
      createNode("div.prediction", createSwatch(UNKNOWN_COLOR), name),
      createNode(
        "p.muted",
        `Unlike all that you taught: similarity ${similarityText}, where ${thresholdText} is needed.`,
      ),
    ];
  }
  const candidateRows = ranking
    .slice(0, MAX_CANDIDATE_ROWS - isUncertain) // the warning takes the space of one row
    .map((candidate) => createCandidateRow(candidate, prediction.familiarity));
  return [
    createNode(
      isUncertain ? "div.prediction.uncertain" : "div.prediction",
      createSwatch(getClassColor(label)),
      createElement("span.clip", { id: "label", title: label }, label),
      view && createElement("span.muted.clip", { id: "view" }, view),
      createElement(
        "span",
        { id: "confidence", title: "The chance that this name is right" },
        formatPercent(prediction.chance),
      ),
    ),
    isUncertain && createNode("p.warning", "This may be something that you have not taught."),
    createNode("ul", candidateRows),
  ];
}

/** Create the heading's note: the selection's current label, or a button to cycle SAM outlines. */
function createSelectionNote(selection) {
  const { outlines, shape, paintIds, markId } = selection ?? {};
  const classIds = paintIds ?? findMarkById(markId);
  if (classIds) {
    const name = formatClassView(getClassNames(classIds));
    return createElement("span.muted.clip", { id: "current-label" }, `Labelled ${name}`);
  }
  if (!(outlines?.length > 1)) return null;
  const label = `Outline ${outlines.indexOf(shape) + 1} of ${outlines.length}`;
  const button = createButton(
    [label, createNode("kbd", "↓")],
    () => cycleOutline(1),
    "button.small",
  );
  return Object.assign(button, { id: "outline" });
}

function createDetectionSummary(detection) {
  const names = getClassNames(detection);
  return [
    createNode(
      "div.prediction",
      createSwatch(getClassColor(names.label)),
      createElement("span.clip", { id: "label" }, formatClassView(names)),
      createElement("span", { id: "confidence" }, formatPercent(detection.confidence)),
    ),
    createNode(
      "p.muted.grow",
      `Drag its ${detection.point ? "point" : "handles"} to adjust this detection. Dismissing it teaches background.`,
    ),
    createNode(
      "div.actions",
      createShortcutButton("button.primary", acceptPrediction, "Accept", "Enter"),
      createShortcutButton("button", deleteSelection, "Dismiss", "Del"),
    ),
  ];
}

function renderPredictionPanel() {
  const { selection, prediction: response } = state;
  const prediction = selection && response?.answer;
  const isCurrent = Boolean(prediction) && isPredictionCurrent();
  const isAnnotation = selection?.markId || selection?.paintIds;
  const removeButton =
    isAnnotation && createShortcutButton("button", deleteSelection, "Remove", "Del");
  const panel = $("answer");
  panel.classList.toggle("stale", Boolean(prediction) && !isCurrent && !selection.detection);
  panel.dataset.selection = isCurrent ? (response.shape.box ?? response.shape.kind) : "";
  const heading = createNode(
    "div.heading",
    createNode("h2", "Answer"),
    createSelectionNote(selection),
  );
  if (selection?.detection)
    return setChildren(panel, heading, createDetectionSummary(selection.detection));
  if (!prediction) {
    const actions = removeButton && createNode("div.actions", removeButton);
    return setChildren(panel, heading, createPlaceholder(), actions);
  }
  const neighborButtons = response.nearest.map((example) =>
    createExampleButton(
      example,
      formatClassView(example),
      `, similarity ${example.similarity.toFixed(2)}`,
    ),
  );
  const acceptSelector = prediction.doubtful ? "button" : "button.primary";
  const mainButton =
    prediction.label === null
      ? createShortcutButton("button", () => $("new-class").focus(), "New class", "C")
      : createShortcutButton(acceptSelector, acceptPrediction, "Accept", "Enter");
  setChildren(
    panel,
    heading,
    createPredictionSummary(prediction),
    createNode("h3.muted", "Nearest taught examples"),
    createElement("div", { id: "nearest" }, neighborButtons),
    createNode("div.actions", mainButton, removeButton),
  );
}

function describeAnomalyResult({ score, threshold, regions, flawed: isAnomalous }) {
  const isTrainingImage = state.image?.standing;
  const [scoreText, thresholdText] = formatDistinctPair(score, threshold);
  const sentences = [
    `It scores ${scoreText}, and a part is flawed above ${thresholdText}.`,
    isAnomalous && `The map marks ${formatCount(regions.length, "place")}.`,
    isTrainingImage
      ? "This image was taught, so its score is no fair test."
      : isAnomalous && "If it is good, press W and choose the good class to teach it.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function renderAnomalyPanel() {
  const result = state.anomalies?.map && state.anomalies;
  $("anomalies").hidden = !isAnomalyMapVisible() || !state.image;
  $("anomalies").classList.toggle("stale", Boolean(result) && !isCurrentRevision(result));
  const title = result?.flawed ? "Flawed" : "No flaw found";
  $("anomaly-result").textContent = result ? title : "Inspecting…";
  $("anomaly-result").classList.toggle("error-text", Boolean(result?.flawed));
  $("anomaly-detail").textContent = result ? describeAnomalyResult(result) : "";
}

/** Keep the prediction and anomaly panels up to date. */
export function initResultPanels() {
  const getModelState = () => {
    const { revision, model, classes, inspects, detects } = state.server;
    return [revision, model.status, classes, inspects, detects];
  };
  watchValue(["server"], getModelState, renderPredictionPanel);
  watch(
    ["selection", "prediction", "imageName", "saveStatus", "isConnected"],
    renderPredictionPanel,
  );
  watch(["tool", "showDetections", "showAnomalies"], renderPredictionPanel);

  watch(["server", "anomalies", "showAnomalies", "image", "saveStatus"], renderAnomalyPanel);
}
