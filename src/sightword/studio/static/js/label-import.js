// The dialog that previews and imports labels which the project directory holds in another format.

import { postJson } from "./api.js";
import { $, createButton, createNode, formatCount, setChildren } from "./dom.js";
import { showErrorToast, showToast } from "./notifications.js";
import { findClassByName } from "./store.js";
import { pollServer } from "./sync.js";

const MAX_LISTED_SKIPS = 20;

const dialog = $("import-preview");

function createNotes({
  part: split,
  parts: splits,
  overruled: duplicateCount,
  outdated: outdatedCount,
}) {
  const otherSplits = splits.filter((other) => other !== split);
  return [
    otherSplits.length &&
      `Only the ${split === "train" ? "training" : split} part is taken. The rest (${otherSplits.join(", ")}) stays unlabelled here, so that it can test the model.`,
    duplicateCount &&
      `${formatCount(duplicateCount, "label is", "labels are")} left out for your own label of the same object.`,
    outdatedCount &&
      `${formatCount(outdatedCount, "label")} that you imported earlier and that the files no longer hold will be removed.`,
  ]
    .filter(Boolean)
    .map((sentence) => createNode("p", sentence));
}

const createClassRow = ([name, labelCount]) =>
  createNode(
    "tr",
    createNode("th", name),
    createNode("td", formatCount(labelCount, "label")),
    createNode("td.muted", findClassByName(name) ? "" : "new class"),
  );

function createSkippedList(messages) {
  const items = messages.slice(0, MAX_LISTED_SKIPS).map((message) => createNode("li", message));
  const summary = createNode("summary", `${formatCount(messages.length, "thing")} left out`);
  return createNode("details", summary, createNode("ul", items));
}

async function importLabels() {
  dialog.close();
  const { images: imageCount } = await postJson("import");
  await pollServer();
  showToast(`Imported the labels of ${formatCount(imageCount, "image")}.`);
}

function showImportPlan(plan) {
  const source =
    plan.layout === "crops" ? "The names of the subfolders" : `The label files (${plan.layout})`;
  const summary = plan.images
    ? `${source} give labels to ${formatCount(plan.images, "image")}. Your files stay as they are.`
    : `${source} hold nothing that is not imported already.`;
  const onImport = () => importLabels().catch(showErrorToast);
  setChildren(
    dialog,
    createNode("h2", "Import labels"),
    createNode("p", summary),
    createNode(
      "div.scroll",
      createNode("table", createNode("tbody", plan.classes.map(createClassRow))),
    ),
    createNotes(plan),
    plan.skipped.length > 0 && createSkippedList(plan.skipped),
    createNode(
      "div.actions",
      plan.images > 0 && createButton("Import", onImport, "button.primary"),
      createButton(plan.images ? "Cancel" : "Close", () => dialog.close()),
    ),
  );
  dialog.showModal();
}

/** Request a dry run of the import, and show it in the dialog. */
export const openImportDialog = () =>
  postJson("import/preview").then(showImportPlan).catch(showErrorToast);

/** Attach the Import button. */
export const initLabelImport = () => ($("import").onclick = openImportDialog);
