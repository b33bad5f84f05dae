// Sends edits to the server in order, with undo and redo. "Saved" is shown only once it confirms.
//
// An edit that the server rejects is dropped. An edit that could not be written (disk full, server
// stopped) stays at the head of the queue for a retry.

import { coalesceCalls, postJson } from "./api.js";
import { showToast } from "./notifications.js";
import { setSelection, state, updateState, watch, watchValue } from "./store.js";
import { getNewerServerState, openImage } from "./sync.js";

const MAX_UNDO_STEPS = 200;
const REJECTION_STATUSES = [400, 413]; // a retry would fail again
const queue = []; // { edit, run, resolve }; `edit` is null for an undo or a redo
let wasLastEditRejected = false;

/**
 * Queue an edit.
 * @param {object} edit A request body of /api/edit.
 * @param {{ isUndoable?: boolean }} options Whether to record the edit in the undo history.
 * @returns {Promise<object | null>} The inverse edit, or null if the edit was not saved.
 */
export function submitEdit(edit, { isUndoable = true } = {}) {
  if (edit.op === "marks") updateState({ pendingEdits: [...state.pendingEdits, edit] });
  return enqueue(edit, async () => {
    const inverse = await sendEdit(edit);
    if (isUndoable) updateHistory({ undo: [...state.history.undo, inverse], redo: [] });
    return inverse;
  });
}

/** Like `submitEdit`, then show `message` with a button that undoes this edit, not the latest. */
export async function submitEditWithToast(edit, message) {
  const inverse = await submitEdit(edit);
  const onAction = () => applyHistoryStep("undo", "redo", inverse);
  if (inverse) showToast(message, { actionLabel: "Undo", onAction });
  return inverse;
}

/**
 * Queue an edit of an image's marks.
 * @param {{ put?: object[], remove?: string[], complete?: boolean }} changes
 * @param {string} [message] If given, shown in a toast with an Undo button.
 * @param {{ name: string, size: number[] }} [image] Defaults to the open image.
 */
export function submitMarksEdit(changes, message, image = state.image) {
  const edit = { op: "marks", image: image.name, size: image.size, ...changes };
  return message ? submitEditWithToast(edit, message) : submitEdit(edit);
}

/** Undo this tab's latest edit. */
export const undo = () => applyHistoryStep("undo", "redo");

/** Redo this tab's latest undone edit. */
export const redo = () => applyHistoryStep("redo", "undo");

/** Apply an edit from the `source` stack (the top one by default); push its inverse on `target`. */
function applyHistoryStep(source, target, requestedEdit) {
  return enqueue(null, async () => {
    const edit = requestedEdit ?? state.history[source].at(-1);
    if (!state.history[source].includes(edit)) return null;
    const getRemaining = () => state.history[source].filter((other) => other !== edit);
    if (edit.image) openImage(edit.image);
    setSelection(null);
    try {
      const inverse = await sendEdit(edit);
      updateHistory({ [source]: getRemaining(), [target]: [...state.history[target], inverse] });
      return inverse;
    } catch (error) {
      // Drop a rejected step, or it would block all earlier steps.
      if (REJECTION_STATUSES.includes(error.status)) updateHistory({ [source]: getRemaining() });
      throw error;
    }
  });
}

function enqueue(edit, run) {
  return new Promise((resolve) => {
    queue.push({ edit, run, resolve });
    updateState({ saveStatus: "saving" });
    flushEditQueue();
  });
}

/** Send the queued edits until the queue is empty or a write fails. */
export const flushEditQueue = coalesceCalls(async () => {
  let [anySaved, anyRejected] = [false, false];
  while (queue.length) {
    let inverse = null;
    try {
      inverse = await queue[0].run();
    } catch (error) {
      if (!REJECTION_STATUSES.includes(error.status))
        return updateState({ saveStatus: "blocked", saveError: error.message });
      const { edit } = queue[0];
      showToast(`Not ${edit ? "saved" : "taken back"}: ${error.message}`, { isError: true });
      anyRejected ||= Boolean(edit);
    }
    anySaved ||= Boolean(inverse);
    resolveQueueItem(queue.shift(), inverse);
  }
  wasLastEditRejected = anyRejected || (wasLastEditRejected && !anySaved);
  updateState({ saveStatus: wasLastEditRejected ? "rejected" : "saved", saveError: null });
});

function resolveQueueItem({ edit, resolve }, inverse) {
  if (state.pendingEdits.includes(edit))
    updateState({ pendingEdits: state.pendingEdits.filter((other) => other !== edit) });
  resolve(inverse);
}

/** Drop all queued edits, if the queue is blocked by a failed write. */
export function discardPendingEdits() {
  if (state.saveStatus !== "blocked") return;
  for (const item of queue.splice(0)) resolveQueueItem(item, null);
  wasLastEditRejected = true;
  flushEditQueue();
}

async function sendEdit(edit) {
  if (state.saveStatus === "blocked") updateState({ saveStatus: "saving" });
  const { state: server, image, undo: inverse } = await postJson("edit", edit);
  const isOpenImage = image?.name === state.imageName;
  updateState({ server: getNewerServerState(server), ...(isOpenImage && { image }) });
  return inverse;
}

function updateHistory(changes) {
  const { undo, redo } = { ...state.history, ...changes };
  updateState({ history: { undo: undo.slice(-MAX_UNDO_STEPS), redo } });
}

/** Retry on reconnection, warn before unloading unsaved edits, and persist the undo history. */
export function initEditQueue() {
  addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
  watch(["isConnected"], () => state.isConnected && flushEditQueue());
  // Keyed by project directory, because another project may be served at this URL later.
  const getStorageKey = () => `history of ${state.server.folder}`;
  addEventListener(
    "pagehide",
    () => state.server && sessionStorage.setItem(getStorageKey(), JSON.stringify(state.history)),
  );
  watchValue(["server"], getStorageKey, () =>
    updateHistory(JSON.parse(sessionStorage.getItem(getStorageKey()))),
  );
}
