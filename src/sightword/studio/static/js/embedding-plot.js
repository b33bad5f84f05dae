// A rotatable 3D scatter plot of the training examples' embedding.

import { createElement, formatClassView, resetCanvas } from "./dom.js";
import { openExample } from "./examples.js";
import { getClassColor } from "./store.js";

const POINT_RADIUS_PX = 5;
const DRAG_PX_PER_RADIAN = 100;

/** Create a canvas that plots each example at its `point`. Dragging rotates; a click opens one. */
export function createEmbeddingPlot(examples) {
  const canvas = createElement("canvas", {
    id: "embedding",
    role: "img",
    ariaLabel: "The embedding of the examples",
  });
  const maxNorm = examples.reduce((max, { point }) => Math.max(max, Math.hypot(...point)), 1e-6);
  let [yaw, pitch, hasDragged] = [0.5, 0.35, false];
  let projectedPoints = [];

  function projectPoint([x, y, z]) {
    const rotatedX = x * Math.cos(yaw) + z * Math.sin(yaw);
    const rotatedZ = z * Math.cos(yaw) - x * Math.sin(yaw);
    const rotatedY = y * Math.cos(pitch) - rotatedZ * Math.sin(pitch);
    const depth = y * Math.sin(pitch) + rotatedZ * Math.cos(pitch);
    const { clientWidth: width, clientHeight: height } = canvas;
    const scale = (Math.min(width, height) / 2 - 2 * POINT_RADIUS_PX) / maxNorm;
    return {
      x: width / 2 + rotatedX * scale,
      y: height / 2 - rotatedY * scale,
      depth: depth / maxNorm,
    };
  }

  function drawPlot() {
    const context = resetCanvas(canvas);
    context.strokeStyle = "#8885";
    for (const axis of [0, 1, 2]) {
      const [start, end] = [-maxNorm, maxNorm].map((value) =>
        projectPoint([0, 0, 0].with(axis, value)),
      );
      context.moveTo(start.x, start.y);
      context.lineTo(end.x, end.y);
    }
    context.stroke();
    projectedPoints = examples
      .map((example) => ({ example, ...projectPoint(example.point) }))
      .sort((a, b) => a.depth - b.depth);
    context.strokeStyle = "#0006";
    for (const { example, x, y, depth } of projectedPoints) {
      context.beginPath();
      context.arc(x, y, POINT_RADIUS_PX + 1.5 * depth, 0, 2 * Math.PI);
      context.fillStyle = getClassColor(example.label);
      context.fill();
      context.stroke();
    }
  }

  function findExampleAt({ offsetX, offsetY }) {
    const isHit = ({ x, y }) => Math.hypot(x - offsetX, y - offsetY) < POINT_RADIUS_PX + 2;
    return projectedPoints.findLast(isHit)?.example;
  }

  canvas.onpointerdown = (event) => {
    hasDragged = false;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) {
      yaw += event.movementX / DRAG_PX_PER_RADIAN;
      pitch += event.movementY / DRAG_PX_PER_RADIAN;
      hasDragged = true;
      return drawPlot();
    }
    const example = findExampleAt(event);
    canvas.title = example ? `${formatClassView(example)} in ${example.file}` : "";
    canvas.style.cursor = example ? "pointer" : "";
  };
  canvas.onclick = (event) => {
    const example = !hasDragged && findExampleAt(event);
    if (example) openExample(example);
  };
  new ResizeObserver(drawPlot).observe(canvas);
  return canvas;
}
