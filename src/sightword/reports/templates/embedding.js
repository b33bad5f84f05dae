// An orbitable 3D scatter plot of the training examples. It is inlined in the classification report.
(() => {
  const MAX_LABELED_CLASS_VIEWS = 24; // with more, only the highlighted one gets a label
  const PIXELS_PER_RADIAN = 150; // drag distance for one radian of rotation
  const KEY_DELTAS = { ArrowLeft: [-15, 0], ArrowRight: [15, 0], ArrowUp: [0, -15], ArrowDown: [0, 15] };
  const AXES = [0, 1, 2];

  const section = document.getElementById("embedding");
  const data = JSON.parse(section.querySelector("script").textContent);
  const classViews = data.clusters.map(({ name, colour: color }) => ({ name, color }));
  const points = data.points.map(([x, y, z, classViewId, file]) => ({ position: [x, y, z], classViewId, file }));
  const canvas = section.querySelector("canvas");
  const hint = section.querySelector(".hint");
  const instructions = hint.textContent;
  const context = canvas.getContext("2d");
  let yaw = 0.6, pitch = 0.35, highlightedId = null, projectedPoints = [];

  const medians = classViews.map((_, id) => {
    const members = points.filter((point) => point.classViewId === id);
    return AXES.map((axis) => members.map((p) => p.position[axis]).sort((a, b) => a - b)[members.length >> 1]);
  });
  const halfExtents = AXES.map((axis) => Math.max(0.2, ...points.map((p) => Math.abs(p.position[axis]))));
  // The bits of a corner's index are the signs of its coordinates.
  const corners = [...Array(8).keys()].map((index) => halfExtents.map((e, axis) => (index >> axis & 1 ? e : -e)));

  /** Return the canvas x and y of a 3D position in perspective, and its depth. */
  function projectPosition([x, y, z]) {
    const viewX = x * Math.cos(yaw) + y * Math.sin(yaw);
    const rotatedY = y * Math.cos(yaw) - x * Math.sin(yaw);
    const viewY = z * Math.cos(pitch) + rotatedY * Math.sin(pitch);
    const depth = rotatedY * Math.cos(pitch) - z * Math.sin(pitch);
    const { clientWidth: width, clientHeight: height } = canvas;
    const scale = (0.47 * Math.min(width, height)) / (1 + depth / 8);
    return [width / 2 + viewX * scale, height / 2 - viewY * scale, depth];
  }

  function drawPlot() {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.strokeStyle = "#dde2e8";
    corners.forEach((corner, index) => [1, 2, 4].filter((bit) => index & bit).forEach((bit) => {
      context.moveTo(...projectPosition(corner));
      context.lineTo(...projectPosition(corners[index ^ bit]));
    }));
    context.stroke();
    projectedPoints = points.map((point) => [...projectPosition(point.position), point]).sort((a, b) => b[2] - a[2]);
    for (const [x, y, depth, { classViewId }] of projectedPoints) {
      context.globalAlpha = highlightedId === null || highlightedId === classViewId ? 0.8 : 0.06;
      context.fillStyle = classViews[classViewId].color;
      context.beginPath();
      context.arc(x, y, (points.length > 400 ? 2.8 : 4) - depth, 0, 2 * Math.PI);
      context.fill();
    }
    drawLabels();
  }

  /** Draw each class view's name above its median, moved up until it overlaps no other label. */
  function drawLabels() {
    Object.assign(context, {
      globalAlpha: 1, font: "600 12px system-ui, sans-serif", textAlign: "center",
      fillStyle: "#1c2530", strokeStyle: "#fff", lineWidth: 3, lineJoin: "round",
    });
    const labels = [];
    classViews.forEach(({ name }, id) => {
      if (highlightedId === null ? classViews.length > MAX_LABELED_CLASS_VIEWS : highlightedId !== id) return;
      const [x, y] = projectPosition(medians[id]);
      const text = name.slice(0, 30);
      const label = { x, y, halfWidth: context.measureText(text).width / 2 };
      const overlaps = (other) =>
        Math.abs(other.x - x) < label.halfWidth + other.halfWidth && Math.abs(other.y - label.y) < 13;
      do label.y -= 14;
      while (labels.some(overlaps));
      labels.push(label);
      context.strokeText(text, x, label.y);
      context.fillText(text, x, label.y);
    });
  }

  function rotateView(deltaX, deltaY) {
    yaw += deltaX / PIXELS_PER_RADIAN;
    pitch = Math.max(-1.57, Math.min(1.57, pitch + deltaY / PIXELS_PER_RADIAN));
    drawPlot();
  }

  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (event) => {
    if (event.buttons) return rotateView(event.movementX, event.movementY);
    const point = projectedPoints.findLast(([x, y]) => Math.hypot(x - event.offsetX, y - event.offsetY) < 6)?.[3];
    hint.textContent = point ? `${classViews[point.classViewId].name}: ${point.file}` : instructions;
  };
  canvas.onkeydown = (event) => {
    if (!KEY_DELTAS[event.key]) return;
    event.preventDefault();
    rotateView(...KEY_DELTAS[event.key]);
  };
  classViews.forEach(({ name, color }, id) => {
    const button = document.createElement("button");
    button.append(document.createElement("i"), name);
    button.firstChild.style.background = color;
    button.onpointerenter = button.onfocus = () => { highlightedId = id; drawPlot(); };
    button.onpointerleave = button.onblur = () => { highlightedId = null; drawPlot(); };
    canvas.nextElementSibling.append(button);
  });
  new ResizeObserver(drawPlot).observe(canvas);
})();
