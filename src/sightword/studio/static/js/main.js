// The entry point: the header's navigation, and the initialization of all modules.

import { initAnnotations } from "./annotations.js";
import { initCanvas } from "./canvas.js";
import { initClassPanel } from "./class-panel.js";
import { initDetectionPanel } from "./detection-panel.js";
import { $, createIconButton, setChildren } from "./dom.js";
import { initEditQueue, redo, undo } from "./edit-queue.js";
import { initEvaluationPage } from "./evaluation-page.js";
import { initExamples } from "./examples.js";
import { initExportPage } from "./export-page.js";
import { initGallery } from "./gallery.js";
import { initGestures } from "./gestures.js";
import { initLabelImport } from "./label-import.js";
import { initJobProgress } from "./notifications.js";
import { initPlaneSliders } from "./plane-sliders.js";
import { initPredictions, runCertaintyRanking } from "./predictions.js";
import { initResultPanels } from "./result-panels.js";
import { initShortcuts, showHelpDialog } from "./shortcuts.js";
import { initStatus } from "./status.js";
import { state, updateState, watch } from "./store.js";
import { initUrlSync, runServerSync } from "./sync.js";
import { initToolbar } from "./toolbar.js";
import { initUploads } from "./uploads.js";

function initHeader() {
  const undoButton = createIconButton("undo", "Undo", undo);
  const redoButton = createIconButton("redo", "Redo", redo);
  const helpButton = createIconButton("help", "Keyboard shortcuts", showHelpDialog);
  setChildren($("history"), undoButton, redoButton, helpButton);
  const renderHeader = () => {
    for (const tab of document.querySelectorAll("nav button")) {
      const { page } = tab.dataset;
      tab.ariaPressed = page === state.page;
      tab.onclick = () => updateState({ page });
      $(page).hidden = page !== state.page;
    }
    undoButton.disabled = !state.history.undo.length;
    redoButton.disabled = !state.history.redo.length;
  };
  watch(["page", "history"], renderHeader);
  renderHeader();
}

// State watchers run in the order in which these calls register them.
initHeader();
initEditQueue();
initPredictions();
initAnnotations();
initExamples();
initCanvas();
initGestures();
initToolbar();
initPlaneSliders();
initGallery();
initResultPanels();
initDetectionPanel();
initClassPanel();
initEvaluationPage();
initExportPage();
initUploads();
initLabelImport();
initStatus();
initJobProgress();
initShortcuts();
initUrlSync();
runServerSync();
runCertaintyRanking();
