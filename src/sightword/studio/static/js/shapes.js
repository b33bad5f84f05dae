// Shape geometry in image coordinates: boxes, rasterization, hit testing and resize handles.
// Shapes are filled by the same rules as on the server. A box is [x0, y0, x1, y1].

import { state } from "./store.js";
import { clamp, clampToImage, computeScreenDistance, viewport } from "./viewport.js";

const HANDLE_HIT_RADIUS_PX = 7; // screen pixels
const POINT_HIT_RADIUS_PX = 7; // screen pixels
const MIN_SIDE_HANDLE_SIZE_PX = 40; // a smaller selection has corner handles only
// Each handle is [box index of the x edge, box index of the y edge, cursor direction].
const CORNER_HANDLES = [
  [0, 1, "nwse"],
  [2, 1, "nesw"],
  [0, 3, "nesw"],
  [2, 3, "nwse"],
];
const SIDE_HANDLES = [
  [0, null, "ew"],
  [2, null, "ew"],
  [null, 1, "ns"],
  [null, 3, "ns"],
];

const hitTestContext = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

function memoize(compute) {
  const cache = new WeakMap();
  return (shape) => {
    if (!cache.has(shape)) cache.set(shape, compute(shape));
    return cache.get(shape);
  };
}

const getPathBounds = memoize(({ paths, radius = 0 }) =>
  paths
    .flat()
    .reduce(
      ([x0, y0, x1, y1], [x, y]) => [
        Math.min(x0, x - radius),
        Math.min(y0, y - radius),
        Math.max(x1, x + radius),
        Math.max(y1, y + radius),
      ],
      [Infinity, Infinity, -Infinity, -Infinity],
    ),
);

/** Return the bounding box of `shape`. */
export function getBoundingBox(shape) {
  if (shape.kind === "whole") return [0, 0, ...state.image.size];
  if (shape.kind !== "point") return shape.box ?? getPathBounds(shape);
  const [x, y] = shape.point.map(Math.floor);
  return [x, y, x + 1, y + 1];
}

/** Return the center [x, y] of a box. */
export const getBoxCenter = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];

/** Return the center [x, y] of the bounding box of `shape`. */
export const getCenter = (shape) => getBoxCenter(getBoundingBox(shape));

/** Return the distance of a point from the center of a box: 1 on the box's inscribed ellipse. */
export const computeRadialDistance = ([x, y], [x0, y0, x1, y1]) =>
  Math.hypot((2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0));

/** Return the area of a box; 0 if it is empty. */
export const computeBoxArea = ([x0, y0, x1, y1]) => Math.max(x1 - x0, 0) * Math.max(y1 - y0, 0);

/** Compare two shapes by the area of their bounding boxes, for an ascending sort. */
export const compareBoxAreas = (a, b) =>
  computeBoxArea(getBoundingBox(a)) - computeBoxArea(getBoundingBox(b));

/** Return the area of the intersection of two boxes. */
export function computeIntersectionArea(a, b) {
  const [x0, y0] = [Math.max(a[0], b[0]), Math.max(a[1], b[1])];
  return computeBoxArea([x0, y0, Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
}

/** Return the IoU of two boxes. */
export function computeBoxIou(a, b) {
  const intersection = computeIntersectionArea(a, b);
  return intersection / (computeBoxArea(a) + computeBoxArea(b) - intersection);
}

/** Decode a run-length mask into one array per row: [start x, end x, start x, end x, ...]. */
function decodeMaskRows({ box: [left, top, right, bottom], runs }) {
  const width = right - left;
  const rows = Array.from({ length: bottom - top }, () => []);
  let offset = 0;
  runs.forEach((runLength, index) => {
    const end = offset + runLength;
    while (index % 2 && offset < end) {
      const column = offset % width;
      const length = Math.min(end - offset, width - column);
      rows[Math.floor(offset / width)].push(left + column, left + column + length);
      offset += length;
    }
    offset = end;
  });
  return rows;
}

/** Return the Path2D objects whose union is the shape. */
const getFillPaths = memoize((shape) => {
  if (shape.paths)
    return shape.paths.map((points) => createPolyline(points, shape.kind !== "stroke"));
  const path = new Path2D();
  const [x0, y0, x1, y1] = getBoundingBox(shape);
  if (shape.kind !== "mask") path.rect(x0, y0, x1 - x0, y1 - y0);
  else
    decodeMaskRows(shape).forEach((xs, row) => {
      for (let i = 0; i < xs.length; i += 2) path.rect(xs[i], y0 + row, xs[i + 1] - xs[i], 1);
    });
  return [path];
});

function createPolyline(points, isClosed) {
  const path = new Path2D();
  path.moveTo(points[0][0] + 0.01, points[0][1]); // the offset makes a single point draw as a dot
  for (const point of points) path.lineTo(...point);
  if (isClosed) path.closePath();
  return path;
}

/** Return the contour of a shape as a Path2D. */
export const getContourPath = memoize((shape) => {
  const path = new Path2D();
  if (shape.kind !== "mask") {
    for (const fillPath of getFillPaths(shape)) path.addPath(fillPath);
    return path;
  }
  const rows = [...decodeMaskRows(shape), []];
  rows.forEach((xs, row) => {
    const y = shape.box[1] + row;
    for (const x of xs) {
      path.moveTo(x, y);
      path.lineTo(x, y + 1);
    }
    // The sorted span endpoints of two adjacent rows delimit their XOR: the horizontal edges.
    const endpoints = [...xs, ...(rows[row - 1] ?? [])].sort((a, b) => a - b);
    endpoints.forEach((x, index) => (index % 2 ? path.lineTo(x, y) : path.moveTo(x, y)));
  });
  return path;
});

/** Fill the pixels of `shape` with `color`. */
export function fillShape(context, shape, color) {
  context.fillStyle = context.strokeStyle = color;
  Object.assign(context, { lineWidth: 2 * shape.radius, lineCap: "round", lineJoin: "round" });
  for (const path of getFillPaths(shape)) {
    if (shape.kind === "stroke") context.stroke(path);
    else context.fill(path, shape.kind === "polygon" ? "evenodd" : "nonzero");
  }
}

/** Fill `marks` in order, each with `getColor(mark)`. A mark without a class erases. */
export function fillMarks(context, marks, getColor) {
  for (const mark of marks) {
    context.globalCompositeOperation = mark.class_id ? "source-over" : "destination-out";
    fillShape(context, mark.shape, getColor(mark));
  }
}

/** Return whether the pixel at the point is filled after compositing `marks` in order. */
export function hitTestMarks(marks, [x, y]) {
  hitTestContext.reset();
  hitTestContext.translate(0.5 - x, 0.5 - y);
  fillMarks(hitTestContext, marks, () => "#000");
  return hitTestContext.getImageData(0, 0, 1, 1).data[3] > 127;
}

/** Return the point mark in `marks` that is nearest to `point`, if its dot is under the pointer. */
export function findPointMarkAt(marks, point) {
  const getDistance = ({ shape }) => computeScreenDistance(getCenter(shape), point);
  return marks
    .filter((mark) => mark.shape.kind === "point" && getDistance(mark) <= POINT_HIT_RADIUS_PX)
    .sort((a, b) => getDistance(a) - getDistance(b))[0];
}

/**
 * Return the point mark at `point`, or else the smallest mark or detection in `items` there.
 * A detection that would be accepted as a point is hit anywhere in its outline.
 */
export function findSmallestAt(items, point) {
  const neighborhood = [...point.map((value) => value - 1), ...point.map((value) => value + 1)];
  const getHitShape = (item) => (item.point ? item.outline : item.shape);
  const isHit = (item) =>
    computeIntersectionArea(getBoundingBox(getHitShape(item)), neighborhood) &&
    hitTestMarks([{ ...item, shape: getHitShape(item) }], point);
  const marks = items.filter((item) => item.id);
  return (
    findPointMarkAt(marks, point) ??
    items.filter(isHit).sort((a, b) => compareBoxAreas(getHitShape(a), getHitShape(b)))[0]
  );
}

/**
 * Return the resize handles of `selection`, each as `{ edgeIndices, position, cursor }`.
 * A point has one handle, without `edgeIndices`, which moves it.
 */
export function getResizeHandles(selection) {
  const { shape, markId, detection, gestureId } = selection ?? {};
  if (!shape || gestureId || shape.kind === "whole") return [];
  if (shape.kind === "point") return [{ position: getCenter(shape), cursor: "move" }];
  if (!(shape.kind === "box" || markId || detection)) return [];
  const box = getBoundingBox(shape);
  const shortSidePx = Math.min(box[2] - box[0], box[3] - box[1]) * viewport.scale;
  const sideHandles = shortSidePx > MIN_SIDE_HANDLE_SIZE_PX ? SIDE_HANDLES : [];
  return [...CORNER_HANDLES, ...sideHandles].map(([xEdge, yEdge, direction]) => ({
    edgeIndices: [xEdge, yEdge],
    position: [xEdge, yEdge].map((edge, axis) => box[edge] ?? (box[axis] + box[axis + 2]) / 2),
    cursor: `${direction}-resize`,
  }));
}

/** Return the resize handle of `selection` at `point`, or undefined. */
export const findResizeHandleAt = (selection, point) =>
  getResizeHandles(selection).find(({ position }) =>
    position.every(
      (value, axis) => Math.abs(value - point[axis]) * viewport.scale <= HANDLE_HIT_RADIUS_PX,
    ),
  );

/** Return the point shape of the image's pixel that is nearest to `point`. */
export const createPointShape = (point) => ({
  kind: "point",
  point: point.map((value, axis) => clamp(Math.floor(value), 0, state.image.size[axis] - 1)),
});

/** Return whether `point` lies inside the open image. */
export const isInsideImage = (point) =>
  point.every((value, axis) => value >= 0 && value < state.image.size[axis]);

/** Return the box shape between two corners, in integer pixels; null if it would be empty. */
export function createBoxShape(...corners) {
  const [[ax, ay], [bx, by]] = corners.map((corner) => clampToImage(corner).map(Math.round));
  const box = [Math.min(ax, bx), Math.min(ay, by), Math.max(ax, bx), Math.max(ay, by)];
  return ax !== bx && ay !== by ? { kind: "box", box } : null;
}

/** Return the bounding box of `shape` after dragging `handle` to `point`, as `createBoxShape`. */
export function resizeBoundingBox(shape, handle, point) {
  const box = [...getBoundingBox(shape)];
  handle.edgeIndices.forEach((edge, axis) => edge !== null && (box[edge] = point[axis]));
  return createBoxShape(box.slice(0, 2), box.slice(2));
}
