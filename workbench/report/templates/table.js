const table = document.getElementById("runs");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const isEmpty = (cell) => cell.hasAttribute("data-empty");

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (a, b) => {
    if (isEmpty(a) !== isEmpty(b)) return isEmpty(a) ? 1 : -1; // last, in both directions
    if (a.dataset.value && b.dataset.value) return sign * (a.dataset.value - b.dataset.value);
    return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  };
  const column = heading.cellIndex;
  table.tBodies[0].append(...rows.sort((a, b) => compare(a.cells[column], b.cells[column])));
}

for (const heading of headings) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sortBy(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
}

const filters = document.getElementById("filters");
const box = document.getElementById("filter");
const matches = document.getElementById("matches");

// A menu for each setting, of the values in its column.
const menus = headings.filter((heading) => heading.classList.contains("setting")).map((heading) => {
  const valueOf = (row) => row.cells[heading.cellIndex].textContent;
  const menu = document.createElement("select");
  menu.append(new Option("any", ""), ...[...new Set(rows.map(valueOf))].map((value) => new Option(value, value)));
  const label = document.createElement("label");
  label.append(`${heading.textContent} `, menu);
  matches.before(label);
  return (row) => !menu.value || valueOf(row) === menu.value;
});

const plain = (text) => text.toLowerCase().replace(/[\s_]+/g, " ");
const textOf = new Map(rows.map((row) => [row, plain([row.dataset.words, ...[...row.cells].map((cell) => cell.textContent)].join("|"))]));

// Words stay together as long as some row has them so. "fused on" thus does not find "fused off, packing on".
function phrasesOf(query) {
  const phrases = [];
  for (const word of plain(query).split(/[ ,]+/).filter(Boolean)) {
    const longer = `${phrases.at(-1)} ${word}`;
    const belongsToLast = ["on", "off"].includes(word) || [...textOf.values()].some((text) => text.includes(longer));
    phrases.push(phrases.length && belongsToLast ? `${phrases.pop()} ${word}` : word);
  }
  return phrases;
}

filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  const phrases = phrasesOf(box.value);
  for (const row of rows) {
    row.hidden = !(menus.every((allows) => allows(row)) && phrases.every((phrase) => textOf.get(row).includes(phrase)));
  }
  const left = rows.filter((row) => !row.hidden).length;
  matches.textContent = left < rows.length ? `${left} of ${rows.length} runs` : "";
});

table.addEventListener("click", (event) => {
  if (event.target.hash) document.querySelector(event.target.hash).open = true;
});
