// DOM construction and text formatting. Strings become text nodes, so names cannot inject HTML.

const ICON_PATHS = {
  point: "M12 14a2 2 0 1 1 0-4 2 2 0 0 1 0 4M12 3v4M12 17v4M3 12h4M17 12h4",
  box: "M4 8V5h3M10.5 5h3M17 5h3v3M20 11v2M20 16v3h-3M13.5 19h-3M7 19H4v-3M4 13v-2",
  lasso:
    "M7 15.5C4.5 14.5 3 12.7 3 10.5 3 7 7 4.5 12 4.5s9 2.5 9 6-4 6-9 6H10M10 16.5a1.7 1.7 0 1 1-3.4 0 1.7 1.7 0 0 1 3.4 0M8 18.2c0 1.5-.8 2.5-2.5 3",
  brush:
    "M6.5 20a3.5 3.5 0 0 1-2.5-6l10-10a4 4 0 0 1 6 6L10 19a4 4 0 0 1-3.5 1M9 15l.1-.1M12 12l.1-.1M15 9l.1-.1",
  object: "M10 10l11 4-5 2-2 5zM9 3v2.5M3 9h2.5M4.5 4.5l1.8 1.8M13.5 4.5l-1.6 1.7M4.5 13.5l1.7-1.6",
  whole: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15.5 9h.1",
  paint: "M20 4c-4 1.5-8 6-10 9.5l2 2C15.5 13 19 8 20 4M9.5 14.5c-4 0-2 4-5.5 5 4 1.5 7.5 0 7.5-3",
  erase: "M9 19l-5-5L14 4l7 7-8 8zM9 19h11M8.5 9.5l7 7",
  pan: "M12 3v18M3 12h18M9.5 5.5L12 3l2.5 2.5M9.5 18.5L12 21l2.5-2.5M5.5 9.5L3 12l2.5 2.5M18.5 9.5L21 12l-2.5 2.5",
  overlay: "M12 4l9 5-9 5-9-5zM3 14l9 5 9-5",
  detect: "M3 4h11v9H3zM17 10h4v10H10v-4",
  anomalies:
    "M10.5 17a6.5 6.5 0 1 1 0-13 6.5 6.5 0 0 1 0 13M15.5 15.5L21 21M10.5 7.5v3.5M10.5 13.6v.1",
  labels: "M4 4h8l9 9-8 8-9-9zM8.5 8.5h.1",
  undo: "M8 5L4 9l4 4M4 9h10a5 5 0 0 1 0 10h-4",
  redo: "M16 5l4 4-4 4M20 9H10a5 5 0 0 0 0 10h4",
  help: "M12 21a9 9 0 1 1 0-18 9 9 0 0 1 0 18M9.5 9.5a2.5 2.5 0 1 1 3.5 2.3c-.7.4-1 .9-1 1.7M12 16.8v.1",
  rename: "M4 20l1-5L16 4l4 4L9 19zM13.5 6.5l4 4",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  plus: "M12 6v12M6 12h12",
  minus: "M6 12h12",
};

/** Return the element with this `id`. */
export const $ = (id) => document.getElementById(id);

/**
 * Create an element.
 * @param {string} selector A tag name and CSS classes, such as "button.small".
 * @param {object} properties Assigned to the element; `style` is merged into its style.
 * @param {...*} children As for `setChildren`.
 */
export function createElement(selector, { style, ...properties } = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const node = document.createElement(tagName);
  node.classList.add(...classNames);
  Object.assign(node.style, style);
  Object.assign(node, properties);
  setChildren(node, ...children);
  return node;
}

/** Replace the children of `node`. Arrays are flattened by one level; falsy values are skipped. */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
}

/** `createElement` without properties. */
export const createNode = (selector, ...children) => createElement(selector, {}, ...children);

/** Create a button that shows `label`. */
export const createButton = (label, onclick, selector = "button") =>
  createElement(selector, { onclick }, label);

/** Create a round swatch of a CSS `color`. */
export const createSwatch = (color) => createElement("span.dot", { style: { background: color } });

/** Create the SVG icon `name`, a key of `ICON_PATHS`. */
export function createIcon(name) {
  const [svg, path] = ["svg", "path"].map((tagName) =>
    document.createElementNS("http://www.w3.org/2000/svg", tagName),
  );
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.classList.add("icon");
  path.setAttribute("d", ICON_PATHS[name]);
  svg.append(path);
  return svg;
}

/** Create a button that shows only an icon. `title` is its tooltip and accessible name. */
export function createIconButton(iconName, title, onclick, selector = "button.plain") {
  return createElement(selector, { title, ariaLabel: title, onclick }, createIcon(iconName));
}

/** Size `canvas` to `width` × `height` CSS pixels, and return a cleared context in those units. */
export function resetCanvas(canvas, width = canvas.clientWidth, height = canvas.clientHeight) {
  const pixelWidth = Math.round(width * devicePixelRatio);
  const pixelHeight = Math.round(height * devicePixelRatio);
  if (canvas.width !== pixelWidth || canvas.height !== pixelHeight)
    [canvas.width, canvas.height] = [pixelWidth, pixelHeight];
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/** Format a `fraction` in [0, 1] as a percentage with `digits` decimals. */
export const formatPercent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;

/** Format a count with its noun: "1 image", "1,200 images". */
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;

/** Format `value` with at most three significant digits. */
export const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

/** Format a class and its optional view as "label / view". */
export const formatClassView = ({ label, view }) => (view ? `${label} / ${view}` : label);
