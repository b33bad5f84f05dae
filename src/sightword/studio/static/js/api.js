// The HTTP client of the studio's server, and helpers for scheduling requests.

/** Return the URL of the API route `path` with the `query` parameters. */
export const buildApiUrl = (path, query) => `/api/${path}?${new URLSearchParams(query)}`;

/**
 * Call `fetch`, and return the response if its status is 2xx.
 * @throws {Error} With a message for the user, and the HTTP `status` if the server responded.
 */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The studio is not answering. Is “sightword studio” still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error ?? `The studio failed (${response.status}); its terminal says why.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** GET the API route `path`, and return the parsed JSON body. */
export const getJson = async (path, query = {}) =>
  (await sendRequest(buildApiUrl(path, query))).json();

/**
 * POST `body` to the API route `path`, retrying while the model is training (status 202).
 * @param {string} path
 * @param {object} body
 * @param {() => boolean} isNeeded Checked before each attempt.
 * @returns {Promise<Response | null>} Null once `isNeeded` returns false.
 */
export async function postWithRetry(path, body = {}, isNeeded = () => true) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body) };
  while (isNeeded()) {
    const response = await sendRequest(`/api/${path}`, options);
    if (response.status !== 202) return response;
  }
  return null;
}

/** Like `postWithRetry`, but return the parsed JSON body. */
export const postJson = async (...request) => (await postWithRetry(...request))?.json() ?? null;

/** Return whether a request failed because the user canceled its job. */
export const isCancellation = (error) => error.status === 409;

/** Wrap `run` so that calls never overlap. Calls made during a run cause exactly one more run. */
export function coalesceCalls(run) {
  let isRunning = false;
  let isRequested = false;
  return async () => {
    isRequested = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isRequested) {
        isRequested = false;
        await run();
      }
    } finally {
      isRunning = false;
    }
  };
}

/** Resolve after `milliseconds`. */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
