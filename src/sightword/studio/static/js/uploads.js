// Uploads images from the file chooser, and files or directories that are dropped on the page.

import { buildApiUrl, postJson, sendRequest } from "./api.js";
import { $, formatCount } from "./dom.js";
import { showClientJob, showErrorToast, showToast } from "./notifications.js";
import { state, updateState, watch } from "./store.js";
import { loadFileNames, openImage } from "./sync.js";

const SYSTEM_FILE_PATTERN = /^(\..*|thumbs\.db|desktop\.ini|__macosx|@eadir)$/i;
const MAX_LISTED_ERRORS = 5;

const formatUploadLimit = () => `${state.server.upload_limit / 2 ** 20} MB`;
const hasImageSuffix = ({ name }) =>
  state.server.image_suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));

async function uploadFile({ file, directory = "" }) {
  if (file.size > state.server.upload_limit) {
    throw new Error(
      `${file.name}: larger than the ${formatUploadLimit()} limit for uploads; copy it into the project’s folder instead`,
    );
  }
  const url = buildApiUrl("upload", { name: file.name, folder: directory });
  return (await sendRequest(url, { method: "POST", body: file })).json();
}

/** Upload `items`, each `{ file, directory }`. `directory` is set if a directory was dropped. */
async function uploadFiles(items) {
  const userItems = items.filter(({ file }) => !SYSTEM_FILE_PATTERN.test(file.name));
  const imageItems = userItems.filter(({ file, directory }) => !directory || hasImageSuffix(file));
  const [stored, errors] = [[], []];
  let isCanceled = false;
  const cancel = () => (isCanceled = true);
  for (const [index, item] of imageItems.entries()) {
    if (isCanceled) break;
    showClientJob({ title: "Adding images", done: index, total: imageItems.length, cancel });
    await uploadFile(item).then(
      (response) => stored.push(response),
      (error) => errors.push(error.message),
    );
  }
  showClientJob(null);
  const added = stored.filter((response) => response.is_new);
  if (stored.length) {
    await loadFileNames();
    updateState({ page: "teach" });
    openImage((added[0] ?? stored[0]).name);
  }
  const duplicateCount = stored.length - added.length;
  const skippedCount = userItems.length - imageItems.length;
  const sentences = [
    added.length && `Added ${formatCount(added.length, "image")}.`,
    duplicateCount &&
      `${formatCount(duplicateCount, "image was", "images were")} in the project already.`,
    skippedCount &&
      `Left out ${formatCount(skippedCount, "file that is no image", "files that are no images")}.`,
  ].filter(Boolean);
  if (sentences.length) showToast(sentences.join(" "));
  if (errors.length) {
    const title = `${formatCount(errors.length, "file")} not added:`;
    showToast([title, ...errors.slice(0, MAX_LISTED_ERRORS)].join("\n"), { isError: true });
  }
  // New subdirectories may be class names that can be imported.
  if (added.some(({ name }) => name.includes("/"))) await postJson("import/look");
}

/** Return `{ file, directory }` for each file under a dropped FileSystemEntry, recursively. */
async function collectFiles(entry, directory = "") {
  if (SYSTEM_FILE_PATTERN.test(entry.name)) return [];
  if (entry.isFile)
    return [
      { file: await new Promise((resolve, reject) => entry.file(resolve, reject)), directory },
    ];
  const reader = entry.createReader();
  const items = [];
  for (;;) {
    const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!children.length) return items;
    for (const child of children)
      items.push(...(await collectFiles(child, `${directory}${entry.name}/`)));
  }
}

/** Attach the file chooser and the drag-and-drop handlers. */
export function initUploads() {
  for (const button of document.querySelectorAll(".choose-files"))
    button.onclick = () => $("files").click();
  $("files").onchange = ({ target }) => {
    uploadFiles([...target.files].map((file) => ({ file }))).catch(showErrorToast);
    target.value = "";
  };
  addEventListener("dragover", (event) => {
    event.preventDefault();
    $("drop").hidden = !event.dataTransfer.types.includes("Files");
  });
  addEventListener("dragleave", (event) => ($("drop").hidden ||= !event.relatedTarget));
  addEventListener("drop", (event) => {
    event.preventDefault();
    $("drop").hidden = true;
    const itemPromises = [...event.dataTransfer.items]
      .filter(({ kind }) => kind === "file")
      .map((item) =>
        item.webkitGetAsEntry()?.isDirectory
          ? collectFiles(item.webkitGetAsEntry())
          : { file: item.getAsFile() },
      );
    Promise.all(itemPromises)
      .then((items) => uploadFiles(items.flat()))
      .catch(showErrorToast);
  });
  watch(["server"], () => {
    $("upload-limit").textContent =
      `JPEG, PNG, TIFF, WebP, HEIC and more, up to ${formatUploadLimit()} each.`;
  });
}
