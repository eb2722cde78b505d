"use strict";
const COLOURS = ["#2f6fde", "#e8710a", "#1a9e5c", "#d93a49", "#8b5cd6", "#0aa2b8", "#c9469f", "#8a6a3c", "#8fa31e", "#6b7686"];
const MARGIN = { left: 60, right: 16, top: 14, bottom: 42 };
const rows = [...document.querySelectorAll("tbody tr")];
const boxes = rows.map((row) => row.querySelector("input"));
const all = document.getElementById("all");
const colourOf = (row) => COLOURS[row % COLOURS.length];
const shown = (number) => String(Number(number.toPrecision(7)));

// Text only ever enters the page as textContent.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// Numbers come before words. Blanks and NaN come last, whichever way the column is sorted.
function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const keys = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.value ?? cell.textContent;
    const number = text.trim() ? Number(text) : NaN;
    return { row, text, number, rank: ["-", "NaN"].includes(cell.textContent) ? 2 : Number(Number.isNaN(number)) };
  });
  const words = new Intl.Collator(undefined, { numeric: true });
  keys.sort((a, b) => a.rank - b.rank || sign * (a.rank ? words.compare(a.text, b.text) : a.number - b.number));
  rows[0].parentNode.append(...keys.map((key) => key.row));
}

function choose(row) {
  for (const each of document.querySelectorAll("[data-row]")) each.classList.toggle("chosen", each.dataset.row == row);
}

// Maps the range of `values` to the pixels between `from` and `to`, and finds round numbers to mark.
function scale(values, from, to, isLog) {
  const warp = isLog ? Math.log10 : (value) => value;
  let low = warp(values.reduce((a, b) => Math.min(a, b), values[0] ?? 1));
  let high = warp(values.reduce((a, b) => Math.max(a, b), values[0] ?? 1));
  if (low === high) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const rough = (high - low) / 6, unit = 10 ** Math.floor(Math.log10(rough));
  const isByPowers = isLog && high - low >= 2;
  const gap = isByPowers ? Math.ceil(rough) : unit * [1, 2, 5, 10].find((times) => times * unit >= rough);
  const marks = Array.from({ length: 8 }, (_, index) => (Math.ceil(low / gap) + index) * gap).filter((mark) => mark <= high);
  const place = (value) => from + ((warp(value) - low) / (high - low)) * (to - from);
  return { place, marks: isLog ? marks.map((mark) => Number((10 ** mark).toPrecision(3))) : marks };
}

function makeChart(chart) {
  const figure = add(document.getElementById("charts"), "figure", { class: "card" });
  const caption = add(figure, "figcaption");
  add(caption, "h2", {}, chart.metric);
  const readout = add(caption, "output");
  const label = add(caption, "label");
  const logarithmic = add(label, "input", { type: "checkbox" });
  label.append(" log scale");
  const svg = add(figure, "svg", { role: "img", "aria-label": chart.metric });
  let dots = [];

  function draw() {
    const right = svg.clientWidth - MARGIN.right, bottom = svg.clientHeight - MARGIN.bottom;
    const lines = chart.lines.filter((line) => boxes[line.row].checked);
    const fits = (value) => value !== null && (value > 0 || !logarithmic.checked);
    const points = lines.flatMap((line) => line.points);
    const x = scale(points.map(([at]) => at), MARGIN.left, right, false);
    const y = scale(points.map(([, value]) => value).filter(fits), bottom, MARGIN.top, logarithmic.checked);
    svg.replaceChildren();
    dots = [];
    for (const mark of points.length ? y.marks : []) {
      add(svg, "line", { x1: MARGIN.left, x2: right, y1: y.place(mark), y2: y.place(mark) });
      add(svg, "text", { x: MARGIN.left - 8, y: y.place(mark) + 4, "text-anchor": "end" }, shown(mark));
    }
    for (const mark of points.length ? x.marks : []) {
      add(svg, "line", { x1: x.place(mark), x2: x.place(mark), y1: MARGIN.top, y2: bottom });
      add(svg, "text", { x: x.place(mark), y: bottom + 17, "text-anchor": "middle" }, shown(mark));
    }
    add(svg, "text", { x: (MARGIN.left + right) / 2, y: bottom + 35, "text-anchor": "middle" }, points.length ? chart.axis : "no readings");
    for (const line of lines) {
      const curve = add(svg, "g", { class: "curve", "data-row": line.row, stroke: colourOf(line.row), fill: colourOf(line.row) });
      let path = "";
      line.points.forEach(([at, value], index) => {
        const [before, after] = [index - 1, index + 1].map((other) => line.points[other]?.[1]);
        const [left, top] = [x.place(at), fits(value) ? y.place(value) : MARGIN.top];
        const isJoined = (other) => other !== undefined && fits(other);
        if (fits(value)) path += `${isJoined(before) ? "L" : "M"}${left.toFixed(1)},${top.toFixed(1)}`;
        if (fits(value) && !isJoined(before) && !isJoined(after)) add(curve, "circle", { cx: left, cy: top, r: 2.5 });
        // A cross at the top marks where the readings stop being finite.
        if (value === null && before !== null) add(curve, "path", { class: "gap", d: `M${left - 4},${top - 4}l8,8m0,-8l-8,8` });
        if (fits(value) || value === null) dots.push({ left, top, line, at, value });
      });
      add(curve, "path", { d: path });
    }
  }

  svg.onpointermove = (event) => {
    const away = (dot) => Math.hypot(dot.left - event.offsetX, dot.top - event.offsetY);
    const dot = dots.reduce((a, b) => (away(a) <= away(b) ? a : b), dots[0]);
    if (!dot) return;
    readout.textContent = `${dot.line.name}: ${dot.value === null ? "NaN or infinite" : shown(dot.value)} at ${chart.axis} ${shown(dot.at)}`;
    choose(dot.line.row);
  };
  svg.onpointerleave = () => {
    readout.textContent = "";
    choose(null);
  };
  logarithmic.onchange = draw;
  return draw;
}

const charts = JSON.parse(document.getElementById("data").textContent).map(makeChart);

function drawAll() {
  all.checked = boxes.every((box) => box.checked);
  for (const draw of charts) draw();
}

rows.forEach((row, number) => {
  boxes[number].style.accentColor = colourOf(number);
  boxes[number].onchange = drawAll;
  row.onpointerenter = () => choose(number);
  row.onpointerleave = () => choose(null);
});
all.onchange = () => {
  for (const box of boxes) box.checked = all.checked;
  drawAll();
};
for (const button of document.querySelectorAll("thead button")) button.parentNode.onclick = () => sortBy(button.parentNode);
window.onresize = drawAll;
drawAll();
