// Loads and draws the open image: a downscaled preview, plus visible tiles when zoomed in.

import { buildApiUrl, sendRequest } from "./api.js";
import { state, updateState } from "./store.js";
import { getVisibleBox, viewport } from "./viewport.js";

const MAX_CACHED_TILES = 160;
const MAX_TILE_REQUESTS = 2; // more would make prediction requests wait for a connection
const MIN_NEAREST_NEIGHBOR_SCALE = 4; // from this zoom, pixels are drawn without smoothing

let cache = null; // { name, stamp, preview, tiles } of the open image; `stamp` hashes its file key
let activeRequestCount = 0;

const fetchBitmap = async (path, query) =>
  createImageBitmap(await (await sendRequest(buildApiUrl(path, query))).blob());

/** Return whether the open image's preview is loaded. If not, load it and then call `onLoad`. */
export function ensurePreviewLoaded(onLoad) {
  const { name, stamp } = state.image;
  if (cache?.name !== name || cache.stamp !== stamp) loadPreview(name, stamp, onLoad);
  return Boolean(cache.preview);
}

/** Draw the open image into `context`, in image coordinates. `onLoad` is called per new tile. */
export function drawImagePixels(context, onLoad) {
  const { size } = state.image;
  context.imageSmoothingEnabled = viewport.scale < MIN_NEAREST_NEIGHBOR_SCALE;
  context.drawImage(cache.preview, 0, 0, ...size);
  const downsample = 2 ** Math.max(Math.floor(-Math.log2(viewport.scale * devicePixelRatio)), 0);
  if (size[0] / downsample > cache.preview.width) drawTiles(context, downsample, onLoad);
}

function loadPreview(name, stamp, onLoad) {
  for (const bitmap of [cache?.preview, ...(cache?.tiles.values() ?? [])]) bitmap?.close();
  const newCache = (cache = { name, stamp, preview: null, tiles: new Map() });
  fetchBitmap("preview", { name, stamp }).then(
    (bitmap) => {
      newCache.preview = bitmap;
      onLoad();
    },
    (error) => name === state.imageName && updateState({ imageError: error.message }),
  );
}

function drawTiles(context, downsample, onLoad) {
  const stride = state.server.tile_side * downsample;
  const [left, top, right, bottom] = getVisibleBox();
  for (let row = Math.floor(top / stride); row * stride < bottom; row++) {
    for (let column = Math.floor(left / stride); column * stride < right; column++) {
      const bitmap = getTile({ shrink: downsample, column, row }, onLoad);
      if (!bitmap) continue;
      const [width, height] = [bitmap.width * downsample, bitmap.height * downsample];
      context.drawImage(bitmap, column * stride, row * stride, width, height);
    }
  }
}

/** Return a tile from the LRU cache. On a miss, request it if a request slot is free. */
function getTile(query, onLoad) {
  const { name, stamp, tiles } = cache;
  const key = JSON.stringify(query);
  const bitmap = tiles.get(key);
  if (tiles.delete(key)) {
    tiles.set(key, bitmap); // a Map keeps insertion order, so the least recently used is first
  } else if (activeRequestCount < MAX_TILE_REQUESTS) {
    activeRequestCount += 1;
    tiles.set(key, null);
    fetchBitmap("tile", { name, stamp, ...query })
      .then((loaded) => tiles.set(key, loaded))
      .catch(() => {}) // the preview shows instead
      .finally(() => {
        activeRequestCount -= 1;
        onLoad();
      });
  }
  if (tiles.size > MAX_CACHED_TILES) {
    const [[oldestKey, oldestBitmap]] = tiles;
    oldestBitmap?.close();
    tiles.delete(oldestKey);
  }
  return bitmap;
}
