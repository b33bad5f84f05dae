// The Judge page: method choice, cross-validated accuracy, the confusion matrix and the embedding.
//
// In the response of /api/judge, `clusters` lists the class views. An example's `cluster` is the
// index of its true class view, and `named` that of the predicted one (negative if untested).

import { coalesceCalls, postJson } from "./api.js";
import {
  $,
  createButton,
  createElement,
  createNode,
  createSwatch,
  formatClassView,
  formatCount,
  formatPercent,
  setChildren,
} from "./dom.js";
import { submitEdit } from "./edit-queue.js";
import { createEmbeddingPlot } from "./embedding-plot.js";
import { createExampleButton } from "./examples.js";
import { getClassColor, isCurrentRevision, state, watch, watchValue } from "./store.js";

const MAX_EXAMPLES_PER_GROUP = 300;

const accuracyByMethod = new Map(); // for the current annotations
let evaluation = null;

function renderMethodCards() {
  const { methods, method: currentMethod, base: baseModel } = state.server;
  const createMethodCard = ({ name, summary }) =>
    createElement(
      "button.card",
      {
        id: `method-${name}`,
        ariaPressed: name === currentMethod,
        disabled: Boolean(baseModel) && name !== currentMethod,
        onclick: () => name !== currentMethod && submitEdit({ op: "method", method: name }),
      },
      createNode(
        "span.heading",
        createNode("h3", name),
        accuracyByMethod.has(name) && createNode("b", formatPercent(accuracyByMethod.get(name), 1)),
      ),
      createNode("span.muted", summary),
    );
  setChildren($("methods"), methods.map(createMethodCard));
}

const getTrueClassView = (example) => evaluation.clusters[example.cluster];
const getPredictedClassView = (example) => evaluation.clusters[example.named];
const isClassCorrect = (example) =>
  getTrueClassView(example).label === getPredictedClassView(example).label;

function getExampleCaption(example) {
  const [truth, predicted] = [getTrueClassView(example), getPredictedClassView(example)];
  if (truth === predicted) return example.file.split("/").at(-1);
  return isClassCorrect(example)
    ? `${truth.view ?? "no view"} → ${predicted.view ?? "no view"}`
    : `${truth.label} → ${predicted.label}`;
}

function createExampleGroup(title, examples) {
  const buttons = examples
    .slice(0, MAX_EXAMPLES_PER_GROUP)
    .map((example) => createExampleButton(example, getExampleCaption(example)));
  const omittedCount = examples.length - buttons.length;
  return [
    createNode("h3", title),
    createNode("div.examples", buttons),
    omittedCount > 0 && createNode("p.muted", `And ${omittedCount} more.`),
  ];
}

function createConfusionMatrix({ clusters: classViews, confusion, examples }) {
  // Omit class views whose row and column are all zero.
  const indices = [...classViews.keys()].filter((index) =>
    confusion.some((row, other) => row[index] || confusion[index][other]),
  );
  const names = classViews.map(formatClassView);
  const createHeader = (index) => createElement("span.clip", { title: names[index] }, names[index]);
  const createCell = (row, column, rowTotal) => {
    const count = confusion[row][column];
    if (!count) return createNode("td");
    const title = `${names[row]} named as ${names[column]}: ${formatCount(count, "example")}`;
    const isSameClass = classViews[row].label === classViews[column].label;
    const outcome = row === column ? "correct" : isSameClass ? "wrong-view" : "wrong-class";
    const onclick = ({ currentTarget }) => {
      for (const other of $("confusion").querySelectorAll("button"))
        other.ariaPressed = other === currentTarget;
      const inCell = examples.filter(({ cluster, named }) => cluster === row && named === column);
      setChildren($("cell-examples"), createExampleGroup(title, inCell));
      $("cell-examples").scrollIntoView({ block: "nearest" });
    };
    const button = createElement(
      `button.${outcome}`,
      { title, ariaLabel: title, onclick },
      `${count}`,
    );
    button.style.setProperty("--fill-fraction", formatPercent(0.3 + (0.7 * count) / rowTotal));
    return createNode("td", button);
  };
  const createRow = (row) => {
    const rowTotal = confusion[row].reduce((a, b) => a + b);
    return createNode(
      "tr",
      createNode("th", createHeader(row), createSwatch(getClassColor(classViews[row].label))),
      indices.map((column) => createCell(row, column, rowTotal)),
      createNode("td.muted", rowTotal ? formatPercent(confusion[row][row] / rowTotal) : "–"),
    );
  };
  const headerRow = createNode(
    "tr",
    createNode("th"),
    indices.map((index) => createNode("th", createHeader(index))),
    createNode("th.muted", "recall"),
  );
  const body = createNode("tbody", indices.map(createRow));
  return createElement("table", { id: "confusion" }, createNode("thead", headerRow), body);
}

const createCard = (title, description, ...children) =>
  createNode("div.card", createNode("h3", title), createNode("p.muted", description), ...children);

function createEmbeddingCard(examples) {
  const legendItems = [...new Set(examples.map(({ label }) => label))].map((label) =>
    createNode("span", createSwatch(getClassColor(label)), ` ${label}`),
  );
  return createCard(
    "Embedding",
    "Alike examples lie close. Drag to turn; click one to open it.",
    createEmbeddingPlot(examples),
    createNode("div.legend", legendItems),
  );
}

function createAccuracyCard(accuracy, testedCount, untestedCount) {
  const title = `Cross-validated accuracy of the class, on ${formatCount(testedCount, "example")}`;
  const untestedNote =
    untestedCount > 0 &&
    `${formatCount(untestedCount, "example")} could not be tested: label each class in more than one photo.`;
  return createNode(
    "div.card.wide.score",
    createElement("span", { id: "accuracy" }, formatPercent(accuracy, 1)),
    createNode(
      "div",
      createNode("h3", title),
      createNode("p.muted", "A photo is held out whole. ", untestedNote),
    ),
  );
}

function renderMessage(message, action) {
  setChildren($("evaluation"), createNode("div.card.wide", createNode("p.muted", message), action));
}

function renderMisclassified(testedExamples) {
  const classErrors = testedExamples.filter((example) => !isClassCorrect(example));
  const viewErrors = testedExamples.filter(
    (example) => example.named !== example.cluster && isClassCorrect(example),
  );
  let title = viewErrors.length ? "No class is wrong" : "No mistakes among those tested";
  if (classErrors.length) title = formatCount(classErrors.length, "wrong class", "wrong classes");
  const viewTitle = `${formatCount(viewErrors.length, "wrong view")} of the right class`;
  setChildren(
    $("cell-examples"),
    createExampleGroup(title, classErrors),
    viewErrors.length > 0 && createExampleGroup(viewTitle, viewErrors),
  );
}

function renderEvaluation() {
  const { examples, accuracy, error, hasFailed } = evaluation;
  if (!examples)
    return renderMessage(
      error ?? "There is no model to judge yet. Label at least two classes first.",
      hasFailed && createNode("div", createButton("Try again", runEvaluation)),
    );
  const testedExamples = examples.filter(({ named }) => named >= 0);
  if (!testedExamples.length) {
    const card = createCard(
      "Nothing can be tested yet",
      "A photo is held out whole, together with its near-duplicates. Label two classes in at least two unlike photos each.",
    );
    return setChildren($("evaluation"), card, createEmbeddingCard(examples));
  }
  const viewNote = evaluation.clusters.some(({ view }) => view) ? ", and purple a wrong view" : "";
  setChildren(
    $("evaluation"),
    createAccuracyCard(accuracy, testedExamples.length, examples.length - testedExamples.length),
    createCard(
      "Confusion",
      `Rows: taught as. Columns: named as. Orange is a wrong class${viewNote}. Click a cell for its examples.`,
      createNode("div.scroll", createConfusionMatrix(evaluation)),
    ),
    createEmbeddingCard(examples),
    createElement("div.card.wide", { id: "cell-examples" }),
  );
  renderMisclassified(testedExamples);
}

const dimIfStale = () => $("evaluation").classList.toggle("stale", !isCurrentRevision(evaluation));

const runEvaluation = coalesceCalls(async () => {
  const isNeeded = () => state.page === "judge" && state.isConnected;
  const isUpToDate = evaluation?.revision === state.server?.revision && !evaluation?.hasFailed;
  if (!state.server || !isNeeded() || isUpToDate) return;
  if (!evaluation?.examples) renderMessage("Cross-validating…");
  const response = await postJson("judge", {}, isNeeded).catch((error) => ({
    revision: state.server.revision,
    error: error.message,
    hasFailed: true,
  }));
  if (!response) return;
  evaluation = response;
  const { examples, accuracy, method, lessons: datasetHash } = response;
  if (examples && accuracy !== null && datasetHash === state.server.lessons)
    accuracyByMethod.set(method, accuracy);
  renderMethodCards();
  renderEvaluation();
  dimIfStale();
});

/** Cross-validate the model whenever the page is visible and the revision changes. */
export function initEvaluationPage() {
  const getDatasetHash = () => state.server.lessons;
  watchValue(["server"], getDatasetHash, () => accuracyByMethod.clear());
  watchValue(
    ["server"],
    () => [state.server.method, getDatasetHash(), state.server.base],
    renderMethodCards,
  );
  watchValue(
    ["server", "page", "isConnected"],
    () => [state.server?.revision, state.page, state.isConnected],
    runEvaluation,
  );
  watch(["server", "saveStatus"], dimIfStale);
}
