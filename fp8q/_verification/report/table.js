// The table of all tensors. Only one page of it is ever in the document, and names enter it only as text.
"use strict";

const PAGE = 100;
const NAME = 0, SCHEME = 2, MAX_ERROR = 6, SHARE = 7;
const UNITS = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];

const $ = (selector) => document.querySelector(selector);
const count = (number) => number.toLocaleString("en");
const byNumber = (a, b) => a - b;
const byText = new Intl.Collator("en", { numeric: true }).compare; // layer 2 before layer 10
const elements = (shape) => shape.reduce((product, side) => product * side, 1);

function size(bytes) {
  const [unit, factor] = UNITS.find(([, least]) => bytes >= least) ?? [];
  return unit ? `${(bytes / factor).toFixed(bytes < 10 * factor ? 2 : 1)} ${unit}` : `${bytes} B`;
}

function decibels(sqnr, row) {
  if (sqnr !== null) return `${sqnr.toFixed(2)} dB`;
  return row[MAX_ERROR] === null ? "" : "exact";
}

const COLUMNS = [
  { style: "name", show: String, compare: byText },
  { style: "shape", show: (shape) => shape.join(" × ") || "scalar", compare: (a, b) => elements(a) - elements(b) },
  { style: "", show: String, compare: byText },
  { style: "number", show: size, compare: byNumber },
  { style: "number", show: size, compare: byNumber },
  { style: "number", show: decibels, compare: byNumber },
  { style: "number", show: (error) => error?.toPrecision(3) ?? "", compare: byNumber },
  { style: "number", show: (share) => (share === null ? "" : `${(100 * share).toFixed(2)}%`), compare: byNumber },
];

const rows = JSON.parse($("#rows").textContent);
const headers = [...document.querySelectorAll("#all th")];
let found = rows;

function showPage(first) {
  const body = $("#all tbody");
  const page = found.slice(first, first + PAGE);
  body.replaceChildren();
  for (const row of page) {
    const line = body.insertRow();
    COLUMNS.forEach(({ style, show }, column) => {
      Object.assign(line.insertCell(), { className: style, textContent: show(row[column], row) });
    });
  }
  const last = first + page.length;
  $("#range").textContent = last ? `${count(first + 1)}–${count(last)} of ${count(found.length)}` : "No tensor matches";
  Object.assign($("#previous"), { disabled: first === 0, onclick: () => showPage(first - PAGE) });
  Object.assign($("#next"), { disabled: last === found.length, onclick: () => showPage(last) });
  $(".wide").scrollTop = 0;
}

function search() {
  const words = $("#search").value.toLowerCase().split(" ");
  found = rows.filter((row) => {
    const text = `${row[NAME]} ${row[SCHEME]}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
  showPage(0);
}

function sortBy(column, descending = headers[column].getAttribute("aria-sort") === "ascending") {
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  const { compare } = COLUMNS[column];
  rows.sort(({ [column]: a }, { [column]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null); // what has no figure comes last either way
    return descending ? compare(b, a) : compare(a, b);
  });
  search();
}

headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
$("#search").addEventListener("input", search);
$(".heat")?.addEventListener("click", ({ target }) => {
  if (target.dataset.name === undefined) return;
  $("#search").value = target.dataset.name;
  search();
  $("#all").scrollIntoView();
});
$("#all").hidden = rows.length === 0;
if (rows.some((row) => row[SHARE] !== null)) {
  sortBy(SHARE, true);
} else {
  COLUMNS.pop();
  headers.pop().remove();
  showPage(0);
}
