// The API reference, generated from the server's OpenAPI document. Each route has a form that calls it.
import {
  $,
  createElement,
  describeAuthError,
  fetchOrThrow,
  getApiKey,
  parseJson,
  sendRequest,
  setApiKey,
} from "./common.js";

const createCode = (text) => createElement("code", {}, text);

// Descriptions put `code` in backticks.
const renderDescription = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? createCode(part) : part));

function formatType(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(formatType).join(" or ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(formatType).join(", ")}]`;
  if (schema.items) return `list of ${formatType(schema.items)}`;
  return schema.type ?? "any";
}

function createField(name, type, description, ...inputs) {
  const text = createElement(
    "span",
    {},
    createCode(name),
    " ",
    createElement("small", {}, type),
    createElement("br"),
    ...renderDescription(description),
  );
  return createElement(inputs.length ? "label" : "div", { className: "field" }, text, ...inputs);
}

function renderRoute(path, method, operation) {
  const form = createElement("form");
  const parameters = operation.parameters ?? [];
  for (const { name, description, schema, required } of parameters) {
    const input = createElement("input", {
      name,
      required: Boolean(required),
      placeholder: schema.default ?? "",
    });
    form.append(createField(name, formatType(schema).replace(" or null", ""), description, input));
  }
  const bodies = operation.requestBody?.content;
  if (bodies) {
    const [[name, schema]] = Object.entries(bodies["multipart/form-data"].schema.properties);
    const input = createElement("input", {
      type: "file",
      name,
      required: true,
      multiple: schema.type === "array",
    });
    form.append(createField(name, "the body", `Sent as ${Object.keys(bodies).join(", or ")}.`, input));
  }
  const output = createElement("output");
  form.append(createElement("button", {}, "Send"));
  let abortController = new AbortController();
  form.onsubmit = async (event) => {
    event.preventDefault();
    abortController.abort(); // so that an earlier response cannot replace this one
    abortController = new AbortController();
    const { signal } = abortController;
    showOutput(output, { text: "Sending…" });
    const response = await callRoute(path, method, parameters, form, signal).catch((error) => ({
      text: error.message,
    }));
    if (!signal.aborted) showOutput(output, response);
  };
  const summary = createElement("summary", {}, createCode(`${method} ${path}`));
  const description = createElement("p", {}, ...renderDescription(operation.description));
  return createElement(
    "details",
    { open: path === "/v1/detect" },
    summary,
    description,
    renderResponses(operation),
    form,
    output,
  );
}

function showOutput(output, { text, image }) {
  const scrollToOutput = () => output.scrollIntoView({ block: "nearest" });
  URL.revokeObjectURL(output.querySelector("img")?.src ?? "");
  output.replaceChildren(createElement("pre", { tabIndex: 0 }, text));
  if (image) {
    const src = URL.createObjectURL(image);
    output.append(createElement("img", { src, alt: "The response", onload: scrollToOutput }));
  }
  scrollToOutput();
}

function renderResponses({ responses }) {
  const lines = Object.entries(responses).map(([status, { description, content = {} }]) => {
    const reference = Object.values(content).find(({ schema }) => schema?.$ref);
    return `${status} ${reference ? formatType(reference.schema) : description}`;
  });
  return createElement("p", {}, createElement("small", {}, `Responses: ${lines.join(", ")}.`));
}

async function callRoute(path, method, parameters, form, signal) {
  const query = new URLSearchParams();
  for (const { name, in: location } of parameters) {
    const { value } = form.elements[name];
    if (location === "path") path = path.replace(`{${name}}`, encodeURIComponent(value));
    else if (value) query.set(name, value);
  }
  const fileInput = form.querySelector("[type=file]");
  const body = fileInput ? new FormData() : undefined;
  for (const file of fileInput?.files ?? []) body.append(fileInput.name, file);
  const target = query.size ? `${path}?${query}` : path;
  const response = await sendRequest(`.${target}`, { method, body, signal });
  const heading = `${method} ${target}\nStatus ${response.status}. ${response.status === 401 ? describeAuthError() : ""}`;
  const contentType = response.headers.get("Content-Type") ?? "";
  if (contentType.startsWith("image/")) return { text: heading, image: response.body };
  const isJson = contentType.includes("json");
  const text = isJson ? JSON.stringify(await parseJson(response), null, 2) : await response.body.text();
  return { text: `${heading}\n\n${text}` };
}

function renderSchema(name, { description, properties = {} }) {
  const fields = Object.entries(properties).map(([key, schema]) =>
    createField(key, formatType(schema), schema.description),
  );
  return createElement(
    "details",
    {},
    createElement("summary", {}, createCode(name)),
    createElement("p", {}, ...renderDescription(description)),
    ...fields,
  );
}

$("key").value = getApiKey();
$("key").oninput = () => setApiKey($("key").value);
try {
  const api = await parseJson(await fetchOrThrow("openapi.json"));
  $("key-form").hidden = !api.security;
  for (const [path, methods] of Object.entries(api.paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      $("routes").append(renderRoute(path, method.toUpperCase(), operation));
    }
  }
  for (const [name, schema] of Object.entries(api.components.schemas))
    $("types").append(renderSchema(name, schema));
} catch (error) {
  $("key-form").hidden = error.status !== 401;
  $("status").textContent = `${error.message} Reload this page to try again.`;
}
