// The status badges in the header, and the banners for errors and importable labels.

import { postJson } from "./api.js";
import { $, createButton, createElement, createNode, formatCount, setChildren } from "./dom.js";
import { discardPendingEdits, flushEditQueue, submitEdit } from "./edit-queue.js";
import { openImportDialog } from "./label-import.js";
import { showErrorToast } from "./notifications.js";
import { state, watch, watchValue } from "./store.js";
import { pollServer } from "./sync.js";

const MAX_LISTED_ITEMS = 3;
const SAVE_BADGES = {
  saved: ["ok", "Saved"],
  saving: ["busy", "Saving…"],
  blocked: ["error", "Not saved yet"],
  rejected: ["error", "Last edit not saved"],
};

let isImportOfferDismissed = false;

function setStatusBadge(id, [level, text]) {
  $(id).textContent = text;
  $(id).dataset.level = level;
}

function renderStatusBadges() {
  const saveBadge = state.isConnected ? SAVE_BADGES[state.saveStatus] : ["error", "Not connected"];
  setStatusBadge("save-status", saveBadge);
  if (!state.server) return;
  const { model, method, project, inspects, detects } = state.server;
  const oneClassTask = inspects === "likely" ? "inspects" : detects === "likely" && "counts";
  const modelBadges = {
    ready: ["ok", `${method} · ${formatCount(model.examples, "example")}`],
    learning: ["busy", "Learning…"],
    waiting: oneClassTask ? ["ok", `${method} · ${oneClassTask}`] : ["", "Needs more labels"],
    error: ["error", "No model"],
  };
  setStatusBadge("model-status", modelBadges[model.status]);
  $("project").textContent = project;
  document.title = `${project} · Sightword`;
}

function createBanner(level, title, detail, ...buttons) {
  return createElement(
    level === "error" ? "div.banner.error" : "div.banner",
    { role: level === "error" ? "alert" : "status" },
    createNode("p", createNode("b", `${title} `), detail),
    ...buttons,
  );
}

const createRetryButton = (label, path) =>
  createButton(label, () => postJson(path).then(pollServer, showErrorToast));

function createConnectionBanner() {
  const [title, advice] = state.isTokenRejected
    ? [
        "The studio has been started again.",
        "Open the address that it printed in a new tab, and this page carries on.",
      ]
    : [
        "The studio has stopped.",
        "All that was shown as saved is safe. Start “sightword studio” again to carry on.",
      ];
  const note =
    state.saveStatus === "blocked" ? " This page keeps the edits that are not saved." : "";
  return createBanner("error", title, advice + note);
}

const createSaveErrorBanner = () =>
  createBanner(
    "error",
    "Your last edits are not saved yet.",
    state.saveError,
    createButton("Try again", flushEditQueue, "button.primary"),
    createButton("Discard them", discardPendingEdits),
  );

function createModelErrorBanner({ model, base: baseModel, base_is_lost: isBaseModelMissing }) {
  const createEditButton = (label, edit) =>
    createButton(label, () => submitEdit(edit), "button.primary");
  return createBanner(
    "error",
    model.lacks_weights ? "The deep method needs its weights." : "There is no model.",
    model.error,
    model.lacks_weights &&
      !baseModel &&
      createEditButton("Use words instead", { op: "method", method: "words" }),
    isBaseModelMissing && createEditButton("Go on without it", { op: "base", model: null }),
    createRetryButton("Try again", "refit"),
  );
}

const joinTruncated = (items, separator) =>
  items.slice(0, MAX_LISTED_ITEMS).join(separator) +
  (items.length > MAX_LISTED_ITEMS
    ? `${separator}and ${items.length - MAX_LISTED_ITEMS} more`
    : "");

function createImportBanner({ problem: error, images: imageCount, layout, folders: directories }) {
  const dismissButton = createButton("Not now", () => {
    isImportOfferDismissed = true;
    renderBanners();
  });
  if (error) {
    const title = "This folder’s labels cannot be imported.";
    const retryButton = createRetryButton("Look again", "import/look");
    return createBanner("error", title, error, retryButton, dismissButton);
  }
  return createBanner(
    "info",
    directories.length
      ? `Do the subfolders name your classes (${joinTruncated(directories, ", ")})?`
      : `This folder already has labels for ${formatCount(imageCount, "image")} (${layout}).`,
    "Once you edit here, only the studio’s labels count. Importing leaves your files as they are.",
    createButton("Import labels…", openImportDialog, "button.primary"),
    dismissButton,
  );
}

function createSkippedBanner(messages) {
  const title = `The labels of ${formatCount(messages.length, "image")} are not used.`;
  return createBanner("info", title, joinTruncated(messages, "; "));
}

function renderBanners() {
  const { model, offer: importOffer, skipped } = state.server ?? {};
  setChildren(
    $("banners"),
    state.isConnected ? state.saveError && createSaveErrorBanner() : createConnectionBanner(),
    model?.error && createModelErrorBanner(state.server),
    skipped?.length && createSkippedBanner(skipped),
    importOffer && !isImportOfferDismissed && createImportBanner(importOffer),
  );
}

/** Keep the status badges and banners up to date. */
export function initStatus() {
  watch(["server", "saveStatus", "isConnected"], renderStatusBadges);
  const getBannerInputs = () => [
    [state.isConnected, state.isTokenRejected, state.saveError],
    [state.server?.model.error, state.server?.offer, state.server?.skipped],
  ];
  const keys = ["server", "isConnected", "isTokenRejected", "saveError"];
  watchValue(keys, getBannerInputs, renderBanners);
}
