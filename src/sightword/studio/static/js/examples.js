// Thumbnails of training examples, which link to the annotation in its source image.

import { buildApiUrl } from "./api.js";
import { createElement, createNode, formatClassView } from "./dom.js";
import { showToast } from "./notifications.js";
import { selectExample } from "./selection.js";
import { state, updateState, watch } from "./store.js";
import { openImage } from "./sync.js";

let pendingExample = null; // to be selected once its image has loaded

/** Open the image of a training `example`, and select its annotation. */
export function openExample(example) {
  if (!example.in_project)
    return showToast(`This example came with the model, from ${example.file}.`);
  pendingExample = example;
  updateState({ page: "teach", showLabels: true, tool: "box" });
  openImage(example.file);
  selectPendingExample();
}

function selectPendingExample() {
  if (!pendingExample || !state.image) return;
  const example = pendingExample;
  pendingExample = null;
  if (example.file === state.image.name) selectExample(example);
}

/** Create a captioned thumbnail that opens `example`. `titleSuffix` extends its tooltip. */
export function createExampleButton(example, caption, titleSuffix = "") {
  const title = `${formatClassView(example)} in ${example.file}${titleSuffix}`;
  const source = example.has_thumbnail && { src: buildApiUrl("example", { key: example.key }) };
  const loading = state.page === "judge" ? "lazy" : "eager";
  return createElement(
    "button.example",
    { title, onclick: () => openExample(example) },
    createElement("img", { alt: "", loading, ...source }),
    createNode("span.clip", caption),
  );
}

/** Complete `openExample` when the example's image has loaded. */
export const initExamples = () => watch(["image"], selectPendingExample);
