// Sliders for the axes of a stack or a video. Each plane is a separately annotated image.

import { $, createButton, createElement, createNode, setChildren } from "./dom.js";
import { getFileName, state, watch } from "./store.js";
import { openImage } from "./sync.js";
import { clamp } from "./viewport.js";

const AXIS_TITLES = { P: "Position", T: "Time", Z: "Slice" };
const LOOKAHEAD_FRAMES = 100; // the slider's range past the open frame, if the length is unknown

let layout = null; // `image.planes` of the open file; retained while the next plane loads
let sliders = [];

const getPlaneIndex = () =>
  Number(state.imageName.slice(layout.file.length).match(/\d+$/)?.[0] ?? 0);
const openPlane = (index) => openImage(index ? `${layout.file}, plane ${index}` : layout.file);
const getAxisLengths = () =>
  layout.shape.map((length) => length ?? getPlaneIndex() + LOOKAHEAD_FRAMES);
const multiplyAll = (numbers) => numbers.reduce((a, b) => a * b, 1);
const getStride = (axis) => multiplyAll(getAxisLengths().slice(axis + 1));

/** Open the plane `step` positions after the open one, stopping at the first and the last. */
export function stepPlane(step) {
  if (layout) openPlane(clamp(getPlaneIndex() + step, 0, multiplyAll(getAxisLengths()) - 1));
}

function createSlider(axisLetter) {
  const title = layout.is_video ? "Frame" : AXIS_TITLES[axisLetter];
  const oninput = () =>
    openPlane(
      sliders.reduce((sum, { input }, axis) => sum + input.valueAsNumber * getStride(axis), 0),
    );
  const input = createElement("input", { type: "range", min: 0, ariaLabel: title, oninput });
  const output = createNode("output");
  return { input, output, node: createNode("label.slider", title, input, output) };
}

const nextLabeledButton = createButton(
  "",
  () => openPlane(layout.labelled.find((index) => index > getPlaneIndex()) ?? layout.labelled[0]),
  "button.small",
);

function renderSliders() {
  const previousLayout = layout;
  if (state.image) layout = state.image.planes;
  else if (layout?.file !== getFileName(state.imageName)) layout = null;
  $("planes").hidden = !layout;
  if (!layout) return;
  if (layout.file !== previousLayout?.file || layout.axes.length !== sliders.length) {
    sliders = layout.axes.map(createSlider);
    setChildren($("planes"), ...sliders.map(({ node }) => node), nextLabeledButton);
  }
  sliders.forEach(({ input, output }, axis) => {
    input.max = getAxisLengths()[axis] - 1;
    input.value = Math.floor(getPlaneIndex() / getStride(axis)) % getAxisLengths()[axis];
    output.textContent = layout.shape[axis] ? `${input.value} of 0–${input.max}` : input.value;
  });
  nextLabeledButton.disabled = !layout.labelled.length;
  nextLabeledButton.textContent = `Next labelled (${layout.labelled.length})`;
}

/** Show the sliders whenever the open file has several planes. */
export const initPlaneSliders = () => watch(["image", "imageName"], renderSliders);
