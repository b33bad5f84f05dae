// Synchronizes the state with the URL and with the server, which other tabs also change.

import { coalesceCalls, getJson, sleep } from "./api.js";
import { showErrorToast } from "./notifications.js";
import { getFileName, state, updateState, watch, watchValue } from "./store.js";

const BUSY_POLL_INTERVAL_MS = 250;
const IDLE_POLL_INTERVAL_MS = 1000;
const CLASS_IDS_THROTTLE_MS = 400;
// The allowed values of these URL parameters. The first of each is the default.
const URL_CHOICES = {
  page: ["teach", "judge", "export"],
  order: ["certainty", "name", "labelled"],
};
// The state keys that are reset when another image opens.
const PER_IMAGE_KEYS = [
  ...["image", "imageError", "selection", "pendingSelection", "shapeOperation", "activeStroke"],
  ...["prediction", "overlay", "detections", "markMeasurements", "anomalies"],
];

/** Return the newer of `received` and `state.server`, since responses can arrive out of order. */
export function getNewerServerState(received) {
  const { server } = state;
  const isStale = server?.session === received.session && server.sequence > received.sequence;
  return isStale ? server : received;
}

/** Fetch the server state, and record whether the connection works. */
export async function pollServer() {
  try {
    const server = getNewerServerState(await getJson("state"));
    // Another project is now served at this URL. It must not receive this page's edits.
    if (state.server && server.folder !== state.server.folder) return location.reload();
    updateState({ server, isConnected: true, isTokenRejected: false });
  } catch (error) {
    updateState({ isConnected: false, isTokenRejected: error.status === 403 });
  }
}

/** Fetch the list of image files. */
export async function loadFileNames() {
  const fileNames = await getJson("images");
  if (JSON.stringify(fileNames) !== JSON.stringify(state.fileNames)) updateState({ fileNames });
}

/** Open `imageName`, or no image if it is null, and reset the per-image state. */
export function openImage(imageName) {
  if (imageName === state.imageName) return;
  updateState({ imageName, ...Object.fromEntries(PER_IMAGE_KEYS.map((key) => [key, null])) });
}

const loadImage = coalesceCalls(async () => {
  const name = state.imageName;
  if (!name || !state.server) return;
  const changes = await getJson("image", { name }).then(
    (image) => (image.version < state.server.version ? {} : { image, imageError: null }),
    (error) =>
      state.image && error.status !== 400 ? {} : { image: null, imageError: error.message },
  );
  if (name === state.imageName) updateState(changes);
});

const loadClassIdsByFile = coalesceCalls(async () => {
  await getJson("labelled").then(
    (classIdsByFile) => updateState({ classIdsByFile }),
    () => {},
  );
  await sleep(CLASS_IDS_THROTTLE_MS);
});

/** Poll the server forever, and reload the open image and the file lists when they change. */
export async function runServerSync() {
  const getVersion = () => [state.server?.session, state.server?.version];
  watchValue(
    ["server", "imageName", "isConnected"],
    () => [getVersion(), state.imageName, state.isConnected],
    loadImage,
  );
  watchValue(["server"], getVersion, loadClassIdsByFile);
  watchValue(
    ["server"],
    () => [state.server.session, state.server.listing],
    () => loadFileNames().catch(showErrorToast),
  );
  addEventListener("focus", () => loadFileNames().then(loadImage, () => {}));
  document.addEventListener("visibilitychange", pollServer);
  for (;;) {
    if (!document.hidden || !state.server) await pollServer();
    const isBusy = state.server?.model.status === "learning" || state.server?.tasks.length;
    await sleep(isBusy && state.isConnected ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
  }
}

function parseUrlHash() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const getChoice = (key) =>
    URL_CHOICES[key].find((value) => value === parameters.get(key)) ?? URL_CHOICES[key][0];
  return {
    page: getChoice("page"),
    order: getChoice("order"),
    filter: parameters.get("filter") ?? "",
    image: parameters.get("image"),
  };
}

function writeUrlHash() {
  const previous = parseUrlHash();
  const { page, order, filter, imageName: image } = state;
  const parameters = Object.entries({ page, order, filter, image }).filter(
    ([key, value]) => value && value !== URL_CHOICES[key]?.[0],
  );
  const previousFile = previous.image && getFileName(previous.image);
  const hasNavigated =
    page !== previous.page || (previous.image && getFileName(image) !== previousFile);
  const previousExists = !previous.image || state.fileNames?.includes(previousFile);
  // This URL also drops the token, which is in a cookie by now.
  const url = `/#${new URLSearchParams(parameters)}`;
  history[hasNavigated && previousExists ? "pushState" : "replaceState"](null, "", url);
}

function applyUrlHash() {
  const { image, ...changes } = parseUrlHash();
  updateState(changes);
  if (image) openImage(image);
}

/** Keep the page, image, filter and sort order in the URL, so that Reload and Back restore them. */
export function initUrlSync() {
  applyUrlHash();
  writeUrlHash();
  addEventListener("popstate", applyUrlHash);
  // Deferred, so that an action that changes both page and image adds one history entry.
  watch(["page", "order", "filter", "imageName"], () => queueMicrotask(writeUrlHash));
}
