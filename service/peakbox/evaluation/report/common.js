// Zooms gallery images, and sorts tables by a column.

const MAX_CAPTIONS = 12; // more captions would cover the image

for (const figure of document.querySelectorAll(".gallery figure")) {
  figure.classList.toggle("crowded", figure.querySelectorAll(".error").length > MAX_CAPTIONS);
  const toggleZoom = () => {
    figure.classList.toggle("large");
    figure.scrollIntoView({ block: "nearest" });
  };
  figure.querySelector("svg").addEventListener("click", toggleZoom);
  figure.addEventListener("keydown", (event) => event.key === "Enter" && toggleZoom());
}

function sortByColumn(header) {
  const [body] = header.closest("table").tBodies;
  const isNumeric = header.classList.contains("number");
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = direction === 1 ? "ascending" : "descending";
  const getText = (row) => row.cells[header.cellIndex].textContent.trim();
  const getNumber = (row) => Number(getText(row).replaceAll(",", "")) || 0;
  const compareRows = (a, b) =>
    isNumeric ? getNumber(a) - getNumber(b) : getText(a).localeCompare(getText(b), "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => direction * compareRows(a, b)));
}

for (const button of document.querySelectorAll("button.sort")) {
  button.addEventListener("click", () => sortByColumn(button.parentElement));
}
