import { $, RequestError, createElement, fetchOrThrow, getApiKey, parseJson, setApiKey } from "./common.js";
import { applyClassColor, renderOverlay } from "./overlay.js";
import { closeCamera, openCamera, streamFrames } from "./webcam.js";

const MIN_REQUESTED_SCORE = Number($("threshold").min); // requested once; the slider filters client-side
const RETRY_DELAY_MS = 1000;
const FRAME_RATE_WINDOW = 30; // frames
const RETRYABLE_STATUSES = [undefined, 408, 429, 502, 503, 504]; // undefined is a network error

let models = [];
let file = null;
let isSample = false; // whether `file` is, or will be, the selected model's sample
let camera = null; // the MediaStream of the live view
let previewFile = null; // the file that the preview image was rendered from
let result = null;
let thresholdNotes = null; // `notes` and `note_codes` at the slider's value, if they may differ from `result`'s
let hasUserThreshold = false; // otherwise the slider follows the model's default
let abortController = new AbortController();
let notesAbortController = new AbortController();
const hiddenClassIds = new Set();
const classFilters = new Map(); // by class id; reused, so that a new frame does not interrupt a click

function setStatus(text, isError = false) {
  if ($("status").textContent !== text) $("status").textContent = text; // screen readers announce each write
  $("status").classList.toggle("error", isError);
}

const getSelectedModel = () => models.find(({ name }) => name === $("model").value);

// Reload the models and the detections, retrying on transient errors.
async function refreshPage() {
  abortController.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  result = thresholdNotes = null;
  render();
  if (file || isSample || camera) setStatus("Detecting…");
  while (!signal.aborted) {
    try {
      await loadModels(signal);
      if (isSample) await loadSample(signal);
      if (camera) await runLiveView(signal);
      else if (file) await runDetection(signal);
      else setStatus("");
      return;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) promptForApiKey();
      const isRetryable = error instanceof RequestError && RETRYABLE_STATUSES.includes(error.status);
      setStatus(isRetryable ? `${error.message} Retrying.` : error.message, true);
      if (!isRetryable) return setCamera(null);
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}

function promptForApiKey() {
  $("key-form").hidden = false;
  $("key").focus();
}

async function loadModels(signal) {
  const listing = await parseJson(await fetchOrThrow("v1/models", { signal }));
  signal.throwIfAborted();
  if (!$("key-form").hidden) $("choose").focus();
  $("key-form").hidden = true;
  if (JSON.stringify(listing.models) === JSON.stringify(models)) return;
  const previous = getSelectedModel();
  models = listing.models;
  $("model").replaceChildren(...models.map(({ name, device }) => new Option(`${name} (${device})`, name)));
  const stillServed = models.some(({ name }) => name === previous?.name);
  $("model").value = stillServed ? previous.name : (listing.default ?? models[0].name);
  if (getSelectedModel().revision !== previous?.revision) resetFilters();
}

function resetFilters() {
  if (!hasUserThreshold) $("threshold").value = getSelectedModel().card.min_score;
  hiddenClassIds.clear();
  result = null;
  render();
}

async function runDetection(signal) {
  const model = $("model").value;
  const request = { method: "POST", body: file, signal };
  // Otherwise a file deleted since it was selected would be reported as a network error.
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw new Error("That file cannot be read. Choose it again.");
    });
  const response = await fetchOrThrow(
    `v1/detect?${new URLSearchParams({ model, min_score: MIN_REQUESTED_SCORE })}`,
    request,
  );
  const newResult = await parseJson(response);
  if (previewFile !== file) {
    // The server applies the EXIF orientation, and converts to a format that browsers support.
    const preview = await fetchOrThrow(`playground/picture?${new URLSearchParams({ model })}`, request);
    signal.throwIfAborted();
    URL.revokeObjectURL($("image").src);
    $("image").src = URL.createObjectURL(preview.body);
    $("image").alt = file.name;
    previewFile = file;
  }
  await loadThresholdNotes(newResult, signal);
  signal.throwIfAborted();
  result = newResult;
  renderTimings(response.headers.get("Server-Timing") ?? "");
  render();
}

// Only the server can tell whether the model's candidate limit is also reached at a higher threshold.
async function loadThresholdNotes({ model, note_codes }, pageSignal) {
  if (!note_codes?.includes("candidate_limit")) return;
  const signal = AbortSignal.any([pageSignal, notesAbortController.signal]);
  const query = new URLSearchParams({ model, min_score: $("threshold").value });
  const body = await parseJson(await fetchOrThrow(`v1/detect?${query}`, { method: "POST", body: file, signal }));
  signal.throwIfAborted();
  thresholdNotes = { notes: body.notes, note_codes: body.note_codes };
}

async function commitThreshold() {
  if (camera || !result) return refreshPage(); // the tracker applies the threshold on the server
  notesAbortController.abort();
  notesAbortController = new AbortController();
  try {
    await loadThresholdNotes(result, abortController.signal);
    render();
  } catch (error) {
    if (error.name !== "AbortError") refreshPage();
  }
}

function runLiveView(signal) {
  const query = { model: $("model").value, min_score: $("threshold").value };
  const frameTimes = [];
  return streamFrames(camera, query, signal, (newResult, frame) => {
    // Show the frame that the result belongs to, so that the boxes do not lag behind the image.
    Object.assign($("frame"), { width: frame.width, height: frame.height });
    $("frame").getContext("2d").drawImage(frame, 0, 0);
    if (frameTimes.push(performance.now()) > FRAME_RATE_WINDOW) frameTimes.shift();
    const frameRate = (1000 * (frameTimes.length - 1)) / (frameTimes.at(-1) - frameTimes[0]);
    $("file-name").textContent = frameRate ? `${frameRate.toFixed(1)} frames/s` : "";
    result = newResult;
    render();
  });
}

function setCamera(newCamera) {
  if (camera) closeCamera(camera);
  if (camera || newCamera) {
    file = result = null;
    isSample = false;
    $("file-name").textContent = "";
  }
  camera = newCamera;
  $("webcam").textContent = camera ? "Stop webcam" : "Start webcam";
  render();
}

async function toggleWebcam() {
  try {
    setCamera(camera ? null : await openCamera());
  } catch (error) {
    return setStatus(error.message, true);
  }
  camera?.getVideoTracks()[0].addEventListener("ended", () => {
    abortController.abort();
    setCamera(null);
    setStatus("The camera was disconnected.", true);
  });
  refreshPage();
}

function selectFile(newFile) {
  if (!newFile) return;
  setCamera(null);
  file = newFile;
  isSample = false;
  $("file-name").textContent = file.name;
  refreshPage();
}

function selectSample() {
  setCamera(null);
  isSample = true;
  refreshPage();
}

async function loadSample(signal) {
  const name = getSelectedModel().card.labels.includes("RBC") ? "smear.jpg" : "coffee.jpg";
  const { body } = await fetchOrThrow(`playground/${name}`, { signal });
  signal.throwIfAborted();
  file = new File([body], name);
  $("file-name").textContent = name;
}

function render() {
  const threshold = Number($("threshold").value);
  $("threshold-value").textContent = threshold.toFixed(2);
  $("result").hidden = $("preview").hidden = !result;
  $("hint").hidden = Boolean(result);
  $("image").hidden = $("request").hidden = Boolean(camera);
  $("frame").hidden = !camera;
  if (!result) {
    $("notes").replaceChildren();
    $("classes").replaceChildren();
    classFilters.clear();
    return renderOverlay(null);
  }
  // A track keeps its object through frames in which the score is below the threshold.
  const aboveThreshold = result.detections.filter(({ score }) => camera || score >= threshold);
  const detections = aboveThreshold.filter(({ class_id }) => !hiddenClassIds.has(class_id));
  const displayed = { ...result, ...thresholdNotes, detections };
  renderClassFilters(aboveThreshold);
  renderOverlay(displayed);
  $("notes").replaceChildren(...(displayed.notes ?? []).map((note) => createElement("li", {}, note)));
  $("json").textContent = formatJson(displayed);
  if (!camera) $("curl").textContent = formatCurlCommand(detections, detections.length < aboveThreshold.length);
  const count = `${detections.length} object${detections.length === 1 ? "" : "s"}`;
  setStatus(`${camera ? "Tracking live" : count} in ${result.width}×${result.height} pixels.`);
}

function renderClassFilters(detections) {
  const groups = Map.groupBy(detections, ({ class_id }) => class_id);
  for (const [classId, [{ label }]] of groups) {
    if (!classFilters.has(classId)) classFilters.set(classId, createClassFilter(classId, label));
  }
  for (const [classId, filter] of classFilters) {
    filter.lastChild.textContent = groups.get(classId)?.length ?? 0;
    filter.hidden = !camera && !groups.has(classId); // a live view keeps its layout
    if (!filter.isConnected) $("classes").append(filter);
  }
}

function createClassFilter(classId, label) {
  const checkbox = createElement("input", { type: "checkbox", checked: !hiddenClassIds.has(classId) });
  checkbox.onchange = () => {
    checkbox.checked ? hiddenClassIds.delete(classId) : hiddenClassIds.add(classId);
    render();
  };
  return applyClassColor(createElement("label", {}, checkbox, ` ${label} ×`, "0"), classId);
}

function renderTimings(header) {
  const stages = [...header.matchAll(/(\w+);dur=([\d.]+)/g)];
  const cells = stages.flatMap(([, name, ms]) => [
    createElement("dt", {}, name),
    createElement("dd", {}, Number(ms).toFixed(1)),
  ]);
  $("timings").replaceChildren(...cells);
}

function formatJson({ detections, ...rest }) {
  const rows = detections.map((detection) => `\n  ${JSON.stringify(detection)}`);
  return `${JSON.stringify(rest).slice(0, -1)},\n "detections":[${rows.join(",")}]}`;
}

function formatCurlCommand(detections, hasClassFilter) {
  const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const query = new URLSearchParams({ model: result.model, min_score: $("threshold").value });
  if (hasClassFilter) {
    const ids = [...new Set(detections.map(({ class_id }) => class_id))];
    query.set("class_ids", ids.length ? ids.join() : -1); // -1 matches no class
  }
  const key = getApiKey() ? '-H "Authorization: Bearer $PEAKBOX_API_KEY" ' : "";
  const url = new URL(`v1/detect?${query}`, location.href);
  const formatUpload = (name) => `curl ${key}--data-binary ${quoteForShell(`@${name}`)} ${quoteForShell(url.href)}`;
  if (!isSample) return formatUpload(file.name);
  const sampleUrl = new URL(`playground/${file.name}`, location.href);
  return `curl -s ${quoteForShell(sampleUrl.href)} | ${formatUpload("-")}`;
}

$("choose").onclick = () => $("file").click();
$("sample").onclick = selectSample;
$("webcam").onclick = toggleWebcam;
$("file").onchange = () => {
  selectFile($("file").files[0]);
  $("file").value = ""; // so that the same file can be selected again
};
$("model").onchange = () => {
  resetFilters();
  refreshPage();
};
$("threshold").oninput = () => {
  hasUserThreshold = true;
  render();
};
$("threshold").onchange = commitThreshold;
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey($("key").value);
  refreshPage();
};
document.addEventListener("paste", (event) => selectFile(event.clipboardData.files[0]));
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", name === "dragover");
    if (name === "drop") selectFile(event.dataTransfer.files[0]);
  });
}
refreshPage();
