// A heading's button sorts its table: the best first, and then the other way. Empty cells stay last.
function keyOf(cell) {
  if ("value" in cell.dataset) return Number(cell.dataset.value);
  return cell.classList.contains("number") ? null : cell.textContent;
}

function sortBy(heading, column) {
  const was = heading.getAttribute("aria-sort");
  const descending = was ? was === "ascending" : "descending" in heading.dataset;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => keyOf(row.cells[column]));
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "number" ? a - b : a.localeCompare(b)) * (descending ? -1 : 1);
  });
  body.append(...rows);
}

for (const table of document.querySelectorAll("table.sortable")) {
  let column = 0;
  for (const heading of table.tHead.rows[0].cells) {
    const own = column;
    heading.querySelector("button")?.addEventListener("click", () => sortBy(heading, own));
    column += heading.colSpan;
  }
}
