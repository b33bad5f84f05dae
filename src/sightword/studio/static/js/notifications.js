// Toast messages, and progress bars for long-running jobs.

import { isCancellation, postJson } from "./api.js";
import { $, createButton, createElement, createNode } from "./dom.js";
import { state, watch } from "./store.js";

const MAX_TOASTS = 3;
const TOAST_TIMEOUT_MS = 3500;
const ACTION_TOAST_TIMEOUT_MS = 8000;
const PROGRESS_DELAY_SECONDS = 0.7; // shorter server jobs get no progress bar

let clientJob = null;

/**
 * Show a short message. An error stays until it is dismissed or displaced by newer toasts.
 * @param {string} message
 * @param {{ actionLabel?: string, onAction?: () => void, isError?: boolean }} options
 */
export function showToast(message, { actionLabel, onAction, isError = false } = {}) {
  const onclick = () => {
    toast.remove();
    onAction?.();
  };
  const buttonLabel = actionLabel ?? (isError && "Dismiss");
  const toast = createElement(
    isError ? "div.toast.error" : "div.toast",
    { role: isError ? "alert" : "status" },
    createNode("span", message),
    buttonLabel && createButton(buttonLabel, onclick, "button.small"),
  );
  const others = [...$("toasts").children].filter((old) => old.textContent !== toast.textContent);
  $("toasts").replaceChildren(...others.slice(1 - MAX_TOASTS), toast);
  if (!isError)
    setTimeout(() => toast.remove(), actionLabel ? ACTION_TOAST_TIMEOUT_MS : TOAST_TIMEOUT_MS);
}

/** Show the message of `error`. A cancellation is shown as an ordinary toast. */
export const showErrorToast = (error) =>
  showToast(error.message, { isError: !isCancellation(error) });

const createJobRow = () =>
  createNode(
    "div.toast",
    createNode("span"),
    createNode("progress"),
    createNode("button.small", "Cancel"),
  );

function renderJobs() {
  const serverJobs = state.server?.tasks.filter(({ seconds }) => seconds > PROGRESS_DELAY_SECONDS);
  const jobs = [...(serverJobs ?? []), clientJob].filter(Boolean);
  const rows = [...$("jobs").children];
  for (const row of rows.splice(jobs.length)) row.remove();
  jobs.forEach(({ id, title, step, done, total, cancel }, index) => {
    // Reuse rows: replacing one between pointerdown and pointerup would lose a click on Cancel.
    const row = rows[index] ?? $("jobs").appendChild(createJobRow());
    const [caption, progressBar, cancelButton] = row.children;
    caption.textContent =
      [title, step?.toLowerCase()].filter(Boolean).join(": ") +
      (total > 1 ? ` (${done} of ${total})` : "…");
    if (total > 1) progressBar.value = done / total;
    else progressBar.removeAttribute("value");
    cancelButton.onclick = cancel ?? (() => postJson("cancel", { task: id }).catch(showErrorToast));
  });
}

/** Show the progress `{ title, done, total, cancel }` of a job in the browser; null hides it. */
export function showClientJob(job) {
  clientJob = job;
  renderJobs();
}

/** Show the progress of the server's jobs. */
export const initJobProgress = () => watch(["server"], renderJobs);
