// Shared by the playground and the API reference: DOM helpers, the API key, and HTTP requests.
export const $ = (id) => document.getElementById(id);

// String children become text nodes, so they are never parsed as HTML.
export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The key is kept in session storage or, if the browser blocks that, until a reload.
const STORAGE_KEY = "peakbox-api-key";
let key = "";
try {
  key = sessionStorage.getItem(STORAGE_KEY) ?? "";
} catch {}

export const getApiKey = () => key;

// Header values are byte strings, and the server compares them with its key's UTF-8.
export const encodeApiKey = () => String.fromCharCode(...new TextEncoder().encode(key));

export function setApiKey(value) {
  key = value.trim();
  try {
    sessionStorage.setItem(STORAGE_KEY, key);
  } catch {}
}

export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status; // undefined after a network error
  }
}

// Send a request, and return the response regardless of its status.
export async function sendRequest(path, options = {}) {
  const headers = {};
  if (/\p{Cc}/u.test(key)) throw new RequestError(describeAuthError(), 401);
  if (key) headers.Authorization = `Bearer ${encodeApiKey()}`;
  try {
    const response = await fetch(path, { ...options, headers });
    return { status: response.status, headers: response.headers, body: await response.blob() };
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new RequestError("The server is unreachable. It may be stopped or restarting.");
  }
}

// Like `sendRequest`, but throw a RequestError with the cause for any status except 200.
export async function fetchOrThrow(path, options) {
  const response = await sendRequest(path, options);
  if (response.status === 200) return response;
  if (response.status === 401) throw new RequestError(describeAuthError(), 401);
  const isProblemDocument = response.headers.get("Content-Type") === "application/problem+json";
  const cause = isProblemDocument
    ? (await parseJson(response)).detail
    : `The server returned status ${response.status}.`;
  throw new RequestError(cause, response.status);
}

export const parseJson = async (response) => JSON.parse(await response.body.text());

export function describeAuthError() {
  if (!key) return "This server needs its API key.";
  if (/^[\w+/=.-]+$/.test(key)) return "That API key is wrong.";
  return "That API key is wrong. Check it for extra characters, such as quotes or invisible ones.";
}
