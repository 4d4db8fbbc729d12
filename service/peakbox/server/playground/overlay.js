// The boxes and labels over the preview image.
import { $, createElement } from "./common.js";
import { clampToBounds, layOutLabels } from "./labels.js";

const LABEL_HEIGHT = 18;
const textContext = document.createElement("canvas").getContext("2d");

let result = null;

export function renderOverlay(newResult) {
  result = newResult;
  $("hidden-labels-hint").hidden = true;
  if (!result) return;
  $("preview").style.setProperty("--aspect", result.width / result.height);
  const boxes = document.createDocumentFragment();
  for (const detection of result.detections.toReversed()) boxes.append(createBox(detection)); // highest score on top
  $("boxes").replaceChildren(boxes);
  renderLabels();
}

export function applyClassColor(node, classId) {
  node.style.setProperty("--color", `hsl(${(classId * 137.5 + 50) % 360} 90% 65%)`);
  return node;
}

function createBox({ box: [x1, y1, x2, y2], class_id }) {
  const node = createElement("div", { className: "box" });
  const toPercentX = (pixels) => `${(100 * pixels) / result.width}%`;
  const toPercentY = (pixels) => `${(100 * pixels) / result.height}%`;
  Object.assign(node.style, {
    left: toPercentX(x1),
    top: toPercentY(y1),
    width: toPercentX(x2 - x1),
    height: toPercentY(y2 - y1),
  });
  return applyClassColor(node, class_id);
}

const formatLabel = ({ label, score, track_id }) =>
  `${track_id === undefined ? "" : `#${track_id} `}${label} ${score.toFixed(2)}`;

function measureLabel(detection, bounds) {
  const width = Math.ceil(textContext.measureText(formatLabel(detection)).width) + 8;
  return { width: Math.min(width, bounds.width), height: LABEL_HEIGHT };
}

function createLabel(detection, { x, y, width, height }) {
  const node = createElement("span", { className: "label" }, formatLabel(detection));
  Object.assign(node.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  return applyClassColor(node, detection.class_id);
}

function renderLabels() {
  if (!result) return;
  const bounds = $("preview").getBoundingClientRect();
  const { fontSize, fontFamily } = getComputedStyle($("labels"));
  textContext.font = `${fontSize} ${fontFamily}`;
  const boxes = result.detections.map(({ box }) =>
    box.map((coordinate) => (coordinate * bounds.width) / result.width),
  );
  const rects = layOutLabels(bounds, boxes, (index) => measureLabel(result.detections[index], bounds));
  const labels = rects.flatMap((rect, index) => (rect ? [createLabel(result.detections[index], rect)] : []));
  $("labels").replaceChildren(...labels);
  $("hovered").replaceChildren();
  $("hidden-labels-hint").hidden = labels.length === result.detections.length;
  $("hidden-labels-hint").textContent =
    "Some labels do not fit. Point at a box, or tap it, to see its label.";
}

// Label the smallest box under the pointer.
function renderHovered(event) {
  const bounds = $("preview").getBoundingClientRect();
  const scale = bounds.width / result.width;
  const [x, y] = [(event.clientX - bounds.x) / scale, (event.clientY - bounds.y) / scale];
  const computeArea = ({ box: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
  const candidates = result.detections.filter(
    ({ box: [x1, y1, x2, y2] }) => x1 <= x && x <= x2 && y1 <= y && y <= y2,
  );
  const [smallest] = candidates.sort((a, b) => computeArea(a) - computeArea(b));
  $("hovered").replaceChildren();
  if (!smallest) return;
  const corner = { x: smallest.box[0] * scale, y: smallest.box[1] * scale - LABEL_HEIGHT };
  const rect = clampToBounds(bounds, { ...corner, ...measureLabel(smallest, bounds) });
  $("hovered").append(createBox(smallest), createLabel(smallest, rect));
}

$("preview").onpointermove = $("preview").onpointerdown = renderHovered;
$("preview").onmouseleave = () => $("hovered").replaceChildren();
new ResizeObserver(renderLabels).observe($("preview"));
