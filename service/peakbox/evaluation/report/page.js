// Filters the gallery by class and error type, and sorts it by error count.

const classSelect = document.getElementById("class");
const typeSelect = document.getElementById("type");
const gallery = document.getElementById("gallery");
const figures = [...gallery.children];

function matchesFilters(classId, errorType) {
  const classMatches = classSelect.value === "" || classSelect.value === String(classId);
  const typeMatches = typeSelect.value === "" || typeSelect.value === String(errorType);
  return classMatches && typeMatches;
}

function countMatchingErrors(figure) {
  let total = 0;
  for (const [classId, errorType, count] of JSON.parse(figure.dataset.counts)) {
    if (matchesFilters(classId, errorType)) total += count;
  }
  return total;
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function applyFilters() {
  const counts = new Map(figures.map((figure) => [figure, countMatchingErrors(figure)]));
  for (const [figure, count] of counts) {
    figure.hidden = count === 0;
    figure.classList.toggle("crowded", count > MAX_CAPTIONS);
    figure.querySelector(".count").textContent = formatCount(count, "error");
    for (const error of figure.querySelectorAll(".error")) {
      error.classList.toggle("hidden", !matchesFilters(error.dataset.class, error.dataset.type));
    }
  }
  gallery.append(...[...figures].sort((a, b) => counts.get(b) - counts.get(a)));
  gallery.classList.toggle("only-errors", !document.getElementById("show-correct").checked);
  const visibleCount = figures.filter((figure) => !figure.hidden).length;
  document.getElementById("visible-count").textContent =
    `${visibleCount} of the ${formatCount(figures.length, "image")} on this page`;
}

document.getElementById("filters").addEventListener("change", applyFilters);

for (const button of document.querySelectorAll("button[data-type]")) {
  button.addEventListener("click", () => {
    classSelect.value = button.dataset.class ?? "";
    typeSelect.value = button.dataset.type;
    applyFilters();
    document.getElementById("worst").scrollIntoView();
  });
}

for (const row of document.querySelectorAll("tr[data-curve]")) {
  const curve = document.getElementById(row.dataset.curve);
  row.addEventListener("pointerenter", () => curve.classList.add("highlighted"));
  row.addEventListener("pointerleave", () => curve.classList.remove("highlighted"));
}

applyFilters();
