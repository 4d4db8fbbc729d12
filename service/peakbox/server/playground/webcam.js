// The live view: frames from a camera, and their tracked detections from the WebSocket `/v1/stream`.
import { RequestError, createElement, encodeApiKey, fetchOrThrow } from "./common.js";

const JPEG_QUALITY = 0.85;
const CAMERA_ERRORS = {
  NotAllowedError: "Camera access is denied. Allow it in the browser's settings for this site.",
  NotFoundError: "No camera was found.",
  NotReadableError: "The camera cannot be opened. Another program may be using it.",
};

export async function openCamera() {
  if (!navigator.mediaDevices) throw new Error("A browser allows the webcam only on localhost or over HTTPS.");
  try {
    return await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  } catch (error) {
    throw new Error(CAMERA_ERRORS[error.name] ?? `The camera cannot be opened: ${error.message}`);
  }
}

export function closeCamera(camera) {
  for (const track of camera.getTracks()) track.stop();
}

// Call `onResult(result, frame)` for each frame, until `signal` aborts or an error rejects. One frame
// is in flight at a time, so a slow server lowers the frame rate, and the delay does not grow.
export async function streamFrames(camera, query, signal, onResult) {
  const path = `v1/stream?${new URLSearchParams({ ...query, track: true })}`;
  const video = createElement("video", { srcObject: camera, muted: true, playsInline: true });
  const frame = createElement("canvas");
  const socket = openSocket(path);
  const { promise, resolve, reject } = Promise.withResolvers();

  function sendFrame() {
    Object.assign(frame, { width: video.videoWidth, height: video.videoHeight });
    frame.getContext("2d").drawImage(video, 0, 0);
    const sendIfOpen = (image) => socket.readyState === WebSocket.OPEN && socket.send(image);
    frame.toBlob(sendIfOpen, "image/jpeg", JPEG_QUALITY);
  }

  signal.addEventListener("abort", resolve);
  socket.onclose = () => findHandshakeError(path, signal).then(reject);
  socket.onopen = () => {
    socket.onclose = () => reject(new RequestError("The server closed the stream."));
    video.requestVideoFrameCallback(sendFrame);
    video.play().catch(reject);
  };
  socket.onmessage = ({ data }) => {
    const { error, ...result } = JSON.parse(data);
    if (error) return reject(new RequestError(error.detail, error.status));
    onResult(result, frame);
    video.requestVideoFrameCallback(sendFrame);
  };
  try {
    await promise;
  } finally {
    socket.onclose = socket.onmessage = video.srcObject = null;
    socket.close();
  }
}

// A browser cannot set a WebSocket's headers, and a URL may be logged, so the key is a subprotocol.
function openSocket(path) {
  const url = new URL(path, location.href).href.replace(/^http/, "ws");
  const key = btoa(encodeApiKey()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(url, key ? ["peakbox", `peakbox.key.${key}`] : []);
}

// A browser hides the response to a failed handshake. A plain GET gets the same one, or else 426.
async function findHandshakeError(path, signal) {
  const error = await fetchOrThrow(path, { signal }).catch((error) => error);
  if (error instanceof Error && error.status !== 426) return error;
  return new RequestError("The WebSocket connection failed. A proxy must forward Upgrade and Host.");
}
