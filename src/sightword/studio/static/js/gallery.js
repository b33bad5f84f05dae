// The thumbnail gallery: filtering, sorting, and a virtualized grid that holds only visible rows.

import { buildApiUrl } from "./api.js";
import { $, createElement, createNode, createSwatch, formatPercent, setChildren } from "./dom.js";
import { showToast } from "./notifications.js";
import { findClassById, getFileName, state, updateState, watch, watchValue } from "./store.js";
import { openImage } from "./sync.js";
import { clamp } from "./viewport.js";

const MIN_COLUMN_WIDTH_PX = 100;
const ROW_HEIGHT_PX = 110;
const MAX_BADGE_SWATCHES = 7;
const SORT_KEYS = { unranked: 2, unreadable: 3, labeled: 4 }; // after all certainties, in [0, 1]
const ORDINAL_SUFFIXES = { one: "st", two: "nd", few: "rd", other: "th" };

const ordinalRules = new Intl.PluralRules("en", { type: "ordinal" });
const collator = new Intl.Collator(undefined, { numeric: true });
const gallery = $("gallery");
let nameIndex = null;
let listedNames = [];
let pinnedCount = 0; // the leading entries that the user has visited, which are not re-sorted
let rankByName = new Map();
let thumbnailsByName = new Map();

const isLabeled = (name) => Object.hasOwn(state.classIdsByFile, name);

function getSortKey(name) {
  if (isLabeled(name)) return SORT_KEYS.labeled;
  const certainty = state.certaintyByFile.get(name);
  return certainty ? (certainty.value ?? SORT_KEYS.unreadable) : SORT_KEYS.unranked;
}

const sortByCertainty = (names) => names.toSorted((a, b) => getSortKey(a) - getSortKey(b));

/** Remove case and diacritics, which file systems store in either NFC or NFD. */
const normalizeForSearch = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/** Return lookup tables of `state.fileNames`, cached until that changes. */
function getNameIndex() {
  if (nameIndex?.source === state.fileNames) return nameIndex;
  const sortedNames = (state.fileNames ?? []).toSorted(collator.compare);
  return (nameIndex = {
    source: state.fileNames,
    sortedNames,
    searchKeys: sortedNames.map(normalizeForSearch),
    namesByBasename: Map.groupBy(sortedNames, (name) => name.split("/").at(-1)),
  });
}

function getFilteredNames() {
  const query = normalizeForSearch(state.filter.trim());
  const { sortedNames, searchKeys } = getNameIndex();
  const names = sortedNames.filter((_, index) => searchKeys[index].includes(query));
  if (state.order === "labelled") return names.filter(isLabeled);
  return state.order === "certainty" ? sortByCertainty(names) : names;
}

/** Return the shortest trailing part of the path `name` that no other file ends with. */
function getUniqueSuffix(name) {
  const segments = name.split("/");
  const namesWithBasename = getNameIndex().namesByBasename.get(segments.at(-1)) ?? [];
  const suffixes = segments.map((_, index) => segments.slice(-1 - index).join("/"));
  const isUnique = (suffix) =>
    namesWithBasename.every((other) => other === name || !`/${other}`.endsWith(`/${suffix}`));
  return suffixes.find(isUnique) ?? name;
}

/** Return the 1-based rank of each file that the current model has scored, least certain first. */
function computeRanks() {
  const isRanked = (name) =>
    getSortKey(name) <= 1 && state.certaintyByFile.get(name).revision === state.server.revision;
  const rankedNames = sortByCertainty(getNameIndex().sortedNames.filter(isRanked));
  return new Map(rankedNames.map((name, index) => [name, index + 1]));
}

const getColumnCount = () => Math.max(Math.floor(gallery.offsetWidth / MIN_COLUMN_WIDTH_PX), 1);
const getOpenIndex = () => listedNames.indexOf(getFileName(state.imageName));
const pinVisitedEntries = () => (pinnedCount = Math.max(pinnedCount, getOpenIndex() + 1));

function updateList() {
  const matches = new Set(getFilteredNames());
  const pinned = listedNames.slice(0, state.order === "certainty" ? pinnedCount : 0);
  listedNames = [...new Set([...pinned.filter((name) => matches.has(name)), ...matches])];
  $("image-count").textContent = listedNames.length ? listedNames.length.toLocaleString("en") : "";
  const filter = state.filter.trim();
  const subject = state.order === "labelled" ? "labelled image" : "image";
  $("no-match").hidden = Boolean(listedNames.length || !state.fileNames?.length);
  $("no-match").textContent = `No ${subject} ${filter ? `has “${filter}” in its name.` : "yet."}`;
  renderThumbnails();
}

function resetList() {
  pinnedCount = gallery.scrollTop = 0;
  updateList();
}

/** Apply new annotations and certainties, but do not reorder the list under the pointer. */
function updateRanks() {
  rankByName = computeRanks();
  if (gallery.matches(":hover")) renderThumbnails();
  else updateList();
}

function createThumbnail(name) {
  return createElement(
    "button.thumbnail",
    { title: name, onclick: () => openImage(name) },
    createElement("img", { src: buildApiUrl("thumbnail", { name }), alt: "", draggable: false }),
    createNode("span.clip"),
    createNode("span.badge"),
  );
}

function createBadgeContent(name) {
  if (isLabeled(name)) {
    const colors = state.classIdsByFile[name]
      .map((id) => findClassById(id)?.colour)
      .filter(Boolean);
    return colors.length ? colors.slice(0, MAX_BADGE_SWATCHES).map(createSwatch) : ["empty"];
  }
  const [rank, certainty] = [rankByName.get(name), state.certaintyByFile.get(name)];
  if (certainty?.value === null) return ["damaged"];
  if (!rank) return [];
  if (certainty.isWholeImage) return [`${formatPercent(certainty.value)} sure`];
  // A scene's certainty comes from its weakest regions and says little about its predictions, so
  // only its rank is shown.
  const suffix = ORDINAL_SUFFIXES[ordinalRules.select(rank)];
  return [rank === 1 ? "least sure" : `${rank}${suffix} least sure`];
}

function renderThumbnails() {
  const container = $("thumbnails");
  const columnCount = getColumnCount();
  container.style.height = `${Math.ceil(listedNames.length / columnCount) * ROW_HEIGHT_PX}px`;
  const firstIndex = Math.max(Math.floor(gallery.scrollTop / ROW_HEIGHT_PX) - 1, 0) * columnCount;
  const rowCount = Math.ceil(gallery.clientHeight / ROW_HEIGHT_PX) + 3;
  const names = listedNames.slice(firstIndex, firstIndex + rowCount * columnCount);
  const previous = thumbnailsByName;
  thumbnailsByName = new Map(
    names.map((name) => [name, previous.get(name) ?? createThumbnail(name)]),
  );
  for (const [name, node] of previous) {
    if (thumbnailsByName.has(name)) continue;
    node.firstChild.removeAttribute("src"); // aborts the download
    node.remove();
  }
  const focused = document.activeElement;
  names.forEach((name, offset) => {
    const [node, index] = [thumbnailsByName.get(name), firstIndex + offset];
    const [, caption, badge] = node.children;
    node.style.width = `${100 / columnCount}%`;
    node.style.left = `${(100 * (index % columnCount)) / columnCount}%`;
    node.style.top = `${Math.floor(index / columnCount) * ROW_HEIGHT_PX}px`;
    node.ariaPressed = name === getFileName(state.imageName);
    caption.textContent = getUniqueSuffix(name);
    setChildren(badge, createBadgeContent(name));
    badge.hidden = !badge.firstChild;
    const occupant = container.children[offset];
    if (occupant !== node) container.insertBefore(node, occupant ?? null);
  });
  // Moving a node in the DOM blurs it.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function scrollToOpenImage() {
  const top = Math.floor(getOpenIndex() / getColumnCount()) * ROW_HEIGHT_PX;
  if (top >= 0)
    gallery.scrollTop = clamp(gallery.scrollTop, top + ROW_HEIGHT_PX - gallery.clientHeight, top);
  renderThumbnails();
}

/** Open the image `step` positions after the open one, wrapping around at the ends of the list. */
export function stepImage(step) {
  if (!listedNames.length) return;
  openImage(listedNames.at((getOpenIndex() + step) % listedNames.length));
  pinVisitedEntries();
}

/** Re-sort the list, and open the least certain unlabeled image other than the open one. */
export function openLeastCertainImage() {
  resetList();
  const [name] = sortByCertainty(
    listedNames.filter((other) => !isLabeled(other) && other !== getFileName(state.imageName)),
  );
  if (name) openImage(name);
  else showToast("There is no other unlabelled image.");
}

/** Attach the gallery's controls, and keep it up to date with the files, labels and certainties. */
export function initGallery() {
  gallery.onscroll = renderThumbnails;
  gallery.onpointerleave = updateList;
  new ResizeObserver(renderThumbnails).observe(gallery);
  $("filter").oninput = ({ target }) => updateState({ filter: target.value });
  $("order").onchange = ({ target }) => updateState({ order: target.value });
  $("next").onclick = openLeastCertainImage;
  watch(["filter", "order"], () => {
    [$("filter").value, $("order").value] = [state.filter, state.order];
    resetList();
  });
  watch(["fileNames"], () => {
    updateList();
    $("welcome").hidden = state.fileNames.length > 0;
    $("next").disabled = !state.fileNames.length;
    const exists = (name) => state.fileNames.includes(getFileName(name));
    openImage([state.imageName, state.server.first_image, listedNames[0]].find(exists) ?? null);
  });
  watch(["pendingEdits"], () => state.pendingEdits.length && pinVisitedEntries());
  watch(["classIdsByFile", "certaintyByFile"], updateRanks);
  watch(["imageName"], scrollToOpenImage);
  watchValue(["server"], () => [state.server.classes, state.server.revision], updateRanks);
}
