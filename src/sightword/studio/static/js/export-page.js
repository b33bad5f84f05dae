// The Export page. The server writes a file, and the browser then downloads it.

import { postJson } from "./api.js";
import { $, createElement, createNode, formatCount, formatPercent, setChildren } from "./dom.js";
import { showErrorToast, showToast } from "./notifications.js";
import { state, watch, watchValue } from "./store.js";

// Each `formats` maps a format of /api/export/{format} to the label of its button.
const RESULT_FORMATS = {
  names: "Names (CSV)",
  detections: "Detections with measurements (CSV)",
  counts: "Counts by class (CSV)",
  objects: "Object images (ZIP)",
  segments: "Segmentations (ZIP)",
  flaws: "Flaws (CSV)",
};
const DETECTION_FORMATS = ["detections", "counts", "objects"];
const EXPORT_GROUPS = [
  {
    title: "The model",
    description:
      "One file for the command line and Python, which holds no pictures. The ONNX file names and segments where Sightword is not installed.",
    needsModel: true,
    formats: { model: "Download the model", onnx: "ONNX file" },
  },
  {
    title: "Results for the whole folder",
    description: "The model’s answers for every image in the project.",
    needsModel: true,
    formats: RESULT_FORMATS,
  },
  {
    title: "Your labels",
    description: "With their images, for other tools. Each is a ZIP.",
    needsModel: false,
    formats: { coco: "COCO", labelme: "LabelMe", masks: "Masks" },
  },
];

const pendingFormats = new Set();

async function downloadExport(format) {
  pendingFormats.add(format);
  renderExportPage();
  try {
    const {
      url,
      name,
      failed: failedCount,
    } = await postJson(`export/${format}`, { threshold: state.detectionThreshold });
    createElement("a", { href: url, download: name }).click();
    const warning = `${name} lacks ${formatCount(failedCount, "image")} that could not be read.`;
    if (failedCount) showToast(warning, { isError: true });
  } catch (error) {
    showErrorToast(error);
  }
  pendingFormats.delete(format);
  renderExportPage();
}

function createExportCard({ title, description, needsModel, formats }) {
  const {
    model,
    labelled: labeledCount,
    inspects,
    detects,
    onnx_obstacle: onnxError,
  } = state.server;
  const canClassify = model.status === "ready" || model.status === "learning";
  const canDetect = Boolean(detects) && model.status !== "error";
  const isAvailable = needsModel ? canClassify || Boolean(inspects || canDetect) : labeledCount > 0;
  // A model of one class offers only the results of inspection or of detection.
  const isOffered = ([format]) => {
    if (format === "flaws") return inspects;
    if (canClassify || !isAvailable || !Object.hasOwn(RESULT_FORMATS, format)) return true;
    return canDetect && DETECTION_FORMATS.includes(format);
  };
  const createFormatButton = ([format, label]) => {
    const isPending = pendingFormats.has(format);
    return createElement(
      format === "model" ? "button.primary" : "button",
      {
        id: `export-${format}`,
        disabled: !isAvailable || isPending || Boolean(format === "onnx" && onnxError),
        onclick: () => downloadExport(format),
      },
      isPending ? "Preparing…" : label,
    );
  };
  return createNode(
    "div.card",
    createNode("h3", title),
    createNode("p.muted", description),
    !isAvailable &&
      createNode("p", needsModel ? "There is no model yet." : "Nothing is labelled yet."),
    formats.counts &&
      state.detectionThreshold !== null &&
      createNode(
        "p",
        `Objects are counted above your confidence of ${formatPercent(state.detectionThreshold)}.`,
      ),
    formats.onnx &&
      isAvailable &&
      onnxError &&
      createNode("p.muted", `No ONNX file: ${onnxError}.`),
    createNode(
      "div.button-list",
      Object.entries(formats).filter(isOffered).map(createFormatButton),
    ),
  );
}

function renderExportPage() {
  setChildren($("downloads"), EXPORT_GROUPS.map(createExportCard));
  $("commands").textContent = state.server.commands.join("\n");
}

/** Keep the Export page up to date with the server state. */
export function initExportPage() {
  const keys = ["model", "labelled", "commands", "inspects", "detects", "onnx_obstacle"];
  watchValue(["server"], () => keys.map((key) => state.server[key]), renderExportPage);
  watch(["page"], () => state.server && renderExportPage());
}
