// Requests model predictions: classification, segmentation, detection, anomalies and certainty.
// Each response holds the `revision` of the annotations on which its model was trained.

import { coalesceCalls, postJson, postWithRetry, sleep } from "./api.js";
import { showErrorToast } from "./notifications.js";
import {
  getClasses,
  isAnomalyMapVisible,
  isCurrentRevision,
  state,
  updateState,
  watch,
  watchValue,
} from "./store.js";
import { getVisibleBox, watchViewport } from "./viewport.js";

/** The lowest position of the threshold slider. All detections from this confidence are fetched. */
export const MIN_DETECTION_THRESHOLD = 0.05;
const VIEWPORT_DEBOUNCE_MS = 400;
const RANKING_IDLE_MS = 1200; // without input, before images are ranked
const RANKING_BATCH_SIZE = 400; // images per request
const RANKING_BUSY_INTERVAL_MS = 20;
const RANKING_IDLE_INTERVAL_MS = 400;

let prefetchedImageName = null;

/** Return whether `state.prediction` matches the selection. During a drag it may lag slightly. */
export function isPredictionCurrent() {
  const { selection, prediction } = state;
  if (!selection || !isCurrentRevision(prediction)) return false;
  const isSameGesture =
    Boolean(selection.gestureId) && selection.gestureId === prediction.gestureId;
  return prediction.shape === selection.shape || isSameGesture;
}

/** Return the class prediction for the selection, or null if it is missing or stale. */
export const getCurrentPrediction = () => (isPredictionCurrent() ? state.prediction.answer : null);

const classifySelection = coalesceCalls(async () => {
  const { imageName: image, selection, server } = state;
  if (!selection) return;
  if (selection.shape.kind === "point") return updateState({ prediction: null }); // has no extent
  const { shape, gestureId } = selection;
  const isNeeded = () => image === state.imageName && Boolean(state.selection);
  const response = await postJson("ask", { image, shape }, isNeeded).catch((error) => ({
    revision: server.revision,
    error: error.message,
  }));
  if (response && isNeeded()) updateState({ prediction: { ...response, shape, gestureId } });
});

/** Make the server encode the open image before the first click or selection needs it. */
const prefetchEncodings = coalesceCalls(async () => {
  const image = state.image?.name;
  if (!image || state.page !== "teach") return;
  const isNeeded = () => image === state.imageName;
  const postIgnoringErrors = (path, body) =>
    postJson(path, { image, ...body }, isNeeded).catch(() => {});
  if (["box", "lasso", "object"].includes(state.tool))
    await postIgnoringErrors("prepare", { window: getVisibleBox() });
  if (image === prefetchedImageName || state.server.model.status !== "ready") return;
  prefetchedImageName = image;
  await postIgnoringErrors("ask", { shape: { kind: "whole" } });
});

/**
 * Return a function that refreshes `state[resultKey]` for the open image while `isVisible()`.
 * It calls `fetchResults(imageName, isNeeded, setResult)`. An error turns `state[toggleKey]` off.
 */
function createRefresher(resultKey, toggleKey, isVisible, fetchResults) {
  return coalesceCalls(async () => {
    const { imageName } = state;
    const isNeeded = () => isVisible() && state.isConnected && imageName === state.image?.name;
    const setResult = (result) => {
      if (!result || imageName !== state.imageName) return;
      state[resultKey]?.bitmap?.close();
      updateState({ [resultKey]: result });
    };
    try {
      await fetchResults(imageName, isNeeded, setResult);
    } catch (error) {
      if (!isNeeded() || !error.status) return; // a lost connection is reported by a banner
      showErrorToast(error);
      updateState({ [toggleKey]: false });
    }
  });
}

/** Query a slow head: a stale or quick fit first, unless `hasResult`, then the current fit. */
async function fetchStaleThenCurrent(path, body, isNeeded, onResponse, hasResult) {
  let response = null;
  if (!hasResult) {
    response = await postJson(path, { ...body, or_earlier: true }, isNeeded);
    if (!response) return; // not needed; if that changes, the next call starts with the stale fit
    await onResponse(response);
  }
  if (response?.revision !== state.server.revision || response.quick)
    await onResponse(await postJson(path, body, isNeeded));
}

async function fetchOverlay(path, image, isNeeded) {
  const response = await postWithRetry(path, { image }, isNeeded);
  return (
    response && {
      revision: response.headers.get("x-revision"),
      resizeFactor: Number(response.headers.get("x-shrink") ?? 1),
      bitmap: response.status === 200 ? await createImageBitmap(await response.blob()) : null,
    }
  );
}

const createOverlayRefresher = (fetchResults) =>
  createRefresher("overlay", "showOverlay", () => state.showOverlay, fetchResults);

const refreshOverlay = createOverlayRefresher(async (image, isNeeded, setResult) => {
  setResult(await fetchOverlay("overlay", image, isNeeded));
  refineOverlay(); // not awaited: the next stroke's overlay must not queue behind it
});

const refineOverlay = createOverlayRefresher(async (image, isNeeded, setResult) => {
  const coarse = state.overlay;
  const isStillVisible = () => isNeeded() && Boolean(coarse?.bitmap) && state.overlay === coarse;
  const refined = await fetchOverlay("overlay/refined", image, isStillVisible);
  if (refined?.bitmap && isStillVisible()) setResult(refined);
});

const refreshDetections = createRefresher(
  "detections",
  "showDetections",
  () => state.showDetections,
  (image, isNeeded, setResult) => {
    const { revision } = state.server;
    const onResponse = (response) => {
      const isQuick = Boolean(response?.quick);
      const key = [response?.revision, isQuick, state.image?.stamp].join();
      if (!response || key === state.detections?.key) return; // keeps a selected detection valid
      const { threshold, shrink: resizeFactor, found } = response;
      const instances = found.map((item) => ({
        ...item,
        shape: item.point ?? item.box ?? item.outline,
      }));
      setResult({ key, revision: response.revision, isQuick, threshold, resizeFactor, instances });
    };
    return fetchStaleThenCurrent(
      "detect",
      { image, threshold: MIN_DETECTION_THRESHOLD },
      () => isNeeded() && revision === state.server.revision,
      onResponse,
    );
  },
);

/** Make the server encode the image for counting: before the first point, or the third box. */
const prefetchDetections = coalesceCalls(async () => {
  const { image, server, showDetections } = state;
  if (!image) return;
  const awaitsFirstPoint =
    state.tool === "point" && showDetections && !server.labelled && !server.base;
  const awaitsThirdBox =
    showDetections === null && server.detects === "possible" && getClasses().length === 1;
  if (!awaitsFirstPoint && !awaitsThirdBox) return;
  const isNeeded = () => server.revision === state.server.revision;
  await postJson("detect/prepare", { image: image.name }, isNeeded).catch(() => {});
});

const refreshMarkMeasurements = coalesceCalls(async () => {
  const image = state.image?.name;
  if (!image || !state.showDetections) return;
  const markMeasurements = await postJson("measure", { image }).catch(() => null);
  if (image === state.imageName) updateState({ markMeasurements });
});

const decodeBase64Image = (base64) =>
  createImageBitmap(new Blob([Uint8Array.from(atob(base64), (char) => char.charCodeAt(0))]));

const refreshAnomalies = createRefresher(
  "anomalies",
  "showAnomalies",
  isAnomalyMapVisible,
  (image, isNeeded, setResult) => {
    const onResponse = async (response) => {
      const bitmap = response?.map && (await decodeBase64Image(response.map));
      setResult(response && { ...response, bitmap });
    };
    const hasResult = Boolean(state.anomalies);
    return fetchStaleThenCurrent("inspect", { image }, isNeeded, onResponse, hasResult);
  },
);

/** Keep the predictions up to date with the model, the open image and the selection. */
export function initPredictions() {
  const watchModelInputs = (keys, getValue, callback) =>
    watchValue(
      ["server", "image", "isConnected", ...keys],
      () => {
        const { server, image, isConnected } = state;
        return [server?.revision, image?.name, image?.stamp, isConnected, getValue()];
      },
      callback,
    );
  const getClassColors = () => getClasses().map((entry) => entry.colour);
  watchModelInputs(["showOverlay"], () => [state.showOverlay, getClassColors()], refreshOverlay);
  watchModelInputs(["showDetections"], () => state.showDetections, refreshDetections);
  watchModelInputs(
    ["tool", "showDetections"],
    () => [state.tool === "point", state.showDetections],
    prefetchDetections,
  );
  watchValue(
    ["image", "showDetections"],
    () => [state.image?.name, state.image?.stamp, state.image?.version, state.showDetections],
    refreshMarkMeasurements,
  );
  watch(["server"], () => {
    if (state.server.detects === "likely")
      updateState({ showDetections: state.showDetections ?? true });
  });
  watchModelInputs(["showAnomalies"], isAnomalyMapVisible, refreshAnomalies);
  watchModelInputs([], () => null, classifySelection);
  watch(["selection"], () => {
    if (!state.selection) updateState({ prediction: null });
    else if (state.selection.shape !== state.prediction?.shape) classifySelection();
  });
  watchValue(
    ["image", "tool", "page", "server"],
    () => [state.image?.stamp, state.tool, state.page, state.server?.model.status === "ready"],
    () => setTimeout(prefetchEncodings), // deferred until the viewport is fitted to the image
  );
  let debounceTimer;
  watchViewport(() => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(prefetchEncodings, VIEWPORT_DEBOUNCE_MS);
  });
}

/** Request the certainty of some unranked files. Return whether any value was received. */
async function rankNextBatch() {
  const needsRanking = (name) =>
    !Object.hasOwn(state.classIdsByFile, name) &&
    state.certaintyByFile.get(name)?.revision !== state.server.revision;
  const images = (state.fileNames ?? []).filter(needsRanking).slice(0, RANKING_BATCH_SIZE);
  if (!images.length) return false;
  const { revision, values, of_whole: isWholeImage } = await postJson("certainty", { images });
  const certaintyByFile = new Map(state.certaintyByFile);
  for (const [index, value] of values.entries())
    certaintyByFile.set(images[index], { value, revision, isWholeImage });
  updateState({ certaintyByFile });
  return values.length > 0;
}

/** Rank the unlabeled files by model certainty whenever the user is idle. Never returns. */
export async function runCertaintyRanking() {
  let lastInputTime = performance.now();
  const recordInput = ({ type, buttons }) => {
    if (type !== "pointermove" || buttons) lastInputTime = performance.now();
  };
  for (const type of ["pointerdown", "pointermove", "keydown", "wheel"])
    addEventListener(type, recordInput, { passive: true });
  for (;;) {
    const isNeeded = state.order === "certainty" && state.page === "teach" && !document.hidden;
    const isIdle =
      state.server?.model.status === "ready" && performance.now() - lastInputTime > RANKING_IDLE_MS;
    const hasProgressed = isNeeded && isIdle && (await rankNextBatch().catch(() => false));
    await sleep(hasProgressed ? RANKING_BUSY_INTERVAL_MS : RANKING_IDLE_INTERVAL_MS);
  }
}
