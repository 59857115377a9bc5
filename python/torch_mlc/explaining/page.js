"use strict";
// Everything that the data holds reaches the document as a text node, and never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const ROW = 28;
const LONGEST_TEXT = 400_000;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, unit, prefixes = ["", "k", "M", "G", "T", "P"], base = 1000) {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), prefixes.length - 1);
  return `${Number((value / base ** power).toPrecision(3))} ${prefixes[power]}${unit}`;
}
const bytes = (count) => scaled(count, "B", ["", "Ki", "Mi", "Gi"], 1024);
const time = (seconds) => scaled(seconds * 1e6, "s", ["µ", "m", ""]);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const ofKind = (kind) => data.steps.filter((step) => step.kind === kind);
const shortName = (step) => (step.kind === "kernel" ? step.name.replace(/_\w{10}$/, "") : step.name);
const titled = (title, ...body) => (body.flat().some(Boolean) ? [html("h3", {}, title), ...body.flat()] : []);
const table = (rows) =>
  rows.length && html("table", {}, rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));

function opsOf(step) {
  const counts = new Map();
  for (const op of step.ops ?? []) counts.set(op, (counts.get(op) ?? 0) + 1);
  return [...counts].map(([op, count]) => op.replace("aten.", "") + (count > 1 ? ` ×${count}` : "")).join(", ");
}

// A row of buttons, of which one is pressed.
function tabs(names, show, first = names[0]) {
  const buttons = names.map((name) => html("button", { onclick: () => choose(name) }, name));
  function choose(name) {
    buttons.forEach((button, number) => button.setAttribute("aria-pressed", names[number] === name));
    show(name);
  }
  choose(first);
  return { buttons, choose };
}

let preferredLevel = "tiled";

function levelViewer(levels) {
  const text = html("pre", {});
  let shown;
  async function show(level) {
    shown = level;
    if (Object.keys(levels).includes("tiled")) preferredLevel = level;
    const packed = Uint8Array.from(atob(levels[level]), (character) => character.charCodeAt(0));
    const whole = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    if (shown !== level) return;
    const rest = html("button", { onclick: () => text.replaceChildren(whole) }, "Show the rest");
    text.replaceChildren(whole.slice(0, LONGEST_TEXT), whole.length > LONGEST_TEXT ? rest : "");
  }
  const names = Object.keys(levels);
  return [html("nav", {}, tabs(names, show, names.includes(preferredLevel) ? preferredLevel : names[0]).buttons), text];
}

function kernelFacts(step) {
  const { schedule, resources, bytes: moved, operations } = data.kernels[step.kernel];
  const [blocks, threads, asked] = step.launch;
  const fields = Object.entries(schedule).map(([name, value]) => `${name} ${[value].flat().join(" × ")}`);
  const rows = [
    ["schedule", fields.join(", ")],
    ["launch", `${counted(blocks, "block")} of ${counted(threads, "thread")}`],
    ["work", `${bytes(moved)} moved, ${scaled(operations, " operations").replace("  ", " ")}`],
  ];
  if (resources) {
    const spills = resources.stack_bytes ? `, and ${bytes(resources.stack_bytes)} of stack` : "";
    rows.push(["registers", `${resources.registers}${spills}`], ["shared memory", bytes(resources.shared_bytes + asked)]);
  }
  if (step.seconds) {
    const share = Math.max(moved / data.roofs[0], operations / data.roofs[1]) / step.seconds;
    rows.push(["rate", `${scaled(moved / step.seconds, "B/s")}, ${Math.round(100 * share)}% of the roof`]);
  }
  return rows;
}

function tensorList(tensors) {
  const counts = new Map();
  for (const tensor of tensors) counts.set(tensor, (counts.get(tensor) ?? 0) + 1);
  return html("code", {}, [...counts].map(([text, count]) => (count > 1 ? `${count} × ${text}` : text)).join("; "));
}

function details(step) {
  const isKernel = step.kind === "kernel";
  const facts = [
    ...(step.seconds ? [["time", time(step.seconds)]] : []),
    ...(isKernel ? kernelFacts(step) : []),
    ...["reads", "writes"].filter((way) => step[way]?.length).map((way) => [way, tensorList(step[way])]),
  ];
  const lines = step.sources.map((source) => [
    html("span", { title: source }, source.split("/").pop()),
    html("code", {}, data.lines[source]),
  ]);
  const why = { kernel: "Why it is apart from the kernels that it reads", library: "Why it is not generated", break: "Why" };
  return [
    html("h2", { class: step.kind }, step.name),
    step.module && html("p", {}, `In ${step.module}`),
    isKernel && html("p", {}, `Fuses ${opsOf(step) || "a copy"}`),
    ...titled("Source", table(lines)),
    ...titled(why[step.kind], step.reasons.map((reason) => html("p", {}, reason))),
    ...titled("Remedy", step.advice && html("p", {}, step.advice)),
    ...titled("Why it runs between CUDA graphs", step.outside && html("p", {}, step.outside)),
    ...titled("The graphs that it calls", (step.inner ?? []).map((text) => html("pre", {}, text))),
    ...titled("Facts", table(facts)),
    ...titled("IR", isKernel && levelViewer(data.kernels[step.kernel].levels)),
  ].filter(Boolean);
}

// The steps in the order in which they run, with an arc for each value that passes between two.
function graphView(start = 0) {
  const list = html("div", { class: "graph" });
  const pane = html("section", { id: "details" });
  let rows = new Map(), edges = [], chosen = start;

  function choose(number) {
    rows.get(chosen)?.setAttribute("aria-pressed", false);
    rows.get((chosen = number))?.setAttribute("aria-pressed", true);
    for (const { ends, path } of edges) path.classList.toggle("chosen", ends.includes(number));
    pane.replaceChildren(...details(data.steps[number]));
  }

  function row(number, shown) {
    const step = data.steps[number];
    const onkeydown = (event) => {
      const next = rows.get(shown[shown.indexOf(number) + { ArrowDown: 1, ArrowUp: -1 }[event.key]]);
      if (next) event.preventDefault(), next.focus(), next.click();
    };
    return html(
      "button",
      { class: step.outside ? "step cut" : "step", onclick: () => choose(number), onkeydown },
      html("b", { class: step.kind }, shortName(step)),
      step.outside && html("span", { class: "break" }, "cut"),
      html("span", { class: "ops" }, step.module || (step.kind === "kernel" ? opsOf(step) : step.reasons[0])),
      step.writes?.length && html("code", { class: "shape" }, step.writes[0] + (step.writes.length > 1 ? ", …" : "")),
      step.seconds && time(step.seconds),
    );
  }

  function draw(query) {
    const textOf = (step) => [step.kind, step.name, step.module, step.ops, step.reasons, step.sources, step.sources.map((s) => data.lines[s])];
    const shown = [...data.steps.keys()].filter((n) => textOf(data.steps[n]).join(" ").toLowerCase().includes(query));
    const heights = new Map(shown.map((number, place) => [number, (place + 0.5) * ROW]));
    rows = new Map(shown.map((number) => [number, row(number, shown)]));
    edges = shown.flatMap((to) =>
      (data.steps[to].after ?? []).filter((from) => heights.has(from)).map((from) => {
        const [top, bottom] = [heights.get(from), heights.get(to)];
        const bulge = 62 - Math.min(22 * Math.log2((bottom - top) / ROW), 78);
        return { ends: [from, to], path: svg("path", { class: "edge", d: `M62 ${top} C${bulge} ${top} ${bulge} ${bottom} 62 ${bottom}` }) };
      }),
    );
    const dots = shown.map((n) => svg("circle", { class: data.steps[n].kind, cx: 62, cy: heights.get(n), r: 4 }));
    const lines = svg("svg", { width: 72, height: shown.length * ROW }, edges.map((edge) => edge.path), dots);
    list.replaceChildren(lines, html("div", {}, [...rows.values()], !shown.length && "No step matches."));
    if (shown.length) choose(heights.has(chosen) ? chosen : shown[0]);
  }

  const placeholder = "Filter by module, op, kernel, reason, file or source text";
  const filter = html("input", { type: "search", placeholder, oninput: () => draw(filter.value.toLowerCase()) });
  draw("");
  requestAnimationFrame(() => rows.get(start)?.scrollIntoView({ block: "nearest" }));
  return [html("section", {}, filter, list), pane];
}

function libraryView() {
  const numbers = [...data.steps.keys()].filter((number) => data.steps[number].kind === "library");
  const groups = [...Map.groupBy(numbers, (number) => data.steps[number].reasons[0])];
  const cost = ([, own]) => sum(own.map((number) => data.steps[number].seconds ?? 1e-9));
  const row = (number) => {
    const { name, module, reads, outside } = data.steps[number];
    const onclick = () => ((openAt = number), views.choose("Graph"));
    return [html("button", { class: "link library", onclick }, name), module, tensorList(reads), outside && html("span", { class: "break" }, "cut")];
  };
  const parts = groups.sort((a, b) => cost(b) - cost(a)).flatMap(([reason, own]) => [
    html("h2", { class: "reason" }, `${counted(own.length, "call")}, because ${reason}`),
    html("p", {}, data.steps[own[0]].advice),
    table(own.map(row)),
  ]);
  return [html("section", {}, parts)];
}

function chart(across, down, marks, ticksAcross, ticksDown) {
  return svg(
    "svg",
    { class: "chart", viewBox: "-90 -12 1010 470" },
    ticksDown.flatMap(([y, label]) => [svg("line", { x2: 900, y1: y, y2: y }), svg("text", { x: -8, y: y + 4, "text-anchor": "end" }, label)]),
    ticksAcross.map(([x, label]) => svg("text", { x, y: 418, "text-anchor": "middle" }, label)),
    svg("text", { x: 450, y: 444, "text-anchor": "middle" }, across),
    svg("text", { transform: "translate(-78 200) rotate(-90)", "text-anchor": "middle" }, down),
    marks,
  );
}

function stepMark(tag, number, attributes, text) {
  const onclick = () => ((openAt = number), views.choose("Graph"));
  return svg(tag, { ...attributes, class: data.steps[number].kind, onclick }, svg("title", {}, `${data.steps[number].name}: ${text}`));
}

function memoryView() {
  const charts = data.graphs.filter((graph) => graph.arena).flatMap(({ arena, buffers }) => {
    const first = Math.min(...buffers.map(([from]) => from));
    const count = Math.max(...buffers.map(([, to]) => to)) + 1 - first;
    const [x, y] = [(row) => (900 * (row - first)) / count, (offset) => 400 * (1 - offset / arena)];
    const marks = buffers.map(([from, to, offset, size, text]) =>
      stepMark("rect", from, { x: x(from), width: x(to + 1) - x(from), y: y(offset + size), height: Math.max(400 - y(size), 2) }, text));
    const rows = [...new Set([0, 1, 2, 3, 4].map((n) => first + Math.round((n * (count - 1)) / 4)))];
    const heights = [0, 1, 2, 3, 4].map((n) => [y((n * arena) / 4), bytes((n * arena) / 4)]);
    return [
      html("p", {}, `${counted(buffers.length, "buffer")} of ${bytes(sum(buffers.map((b) => b[3])))} in all share an arena of ${bytes(arena)}.`),
      chart("step", "offset in the arena", marks, rows.map((row) => [x(row + 0.5), `${row + 1}`]), heights),
    ];
  });
  return [html("section", {}, charts.length ? charts : "No intermediate is stored in an arena.")];
}

function rooflineView() {
  const [bandwidth, peak] = data.roofs;
  const points = [...data.steps.entries()].filter(([, step]) => step.kind === "kernel" && step.seconds).map(([number, step]) => {
    const { bytes: moved, operations } = data.kernels[step.kernel];
    // A copy counts one operation for each 8 bytes, so that it has a place.
    const work = Math.max(operations, moved / 8, 1);
    return { number, density: work / Math.max(moved, 1), rate: work / step.seconds, seconds: step.seconds };
  });
  const axis = (values, length) => {
    const logs = values.map(Math.log10), low = Math.floor(Math.min(...logs)), high = Math.floor(Math.max(...logs)) + 1;
    const place = (value) => (length * (Math.log10(value) - low)) / (high - low);
    return [place, Array.from({ length: high - low + 1 }, (_, n) => 10 ** (low + n))];
  };
  const [x, densities] = axis([...points.map((p) => p.density), peak / bandwidth], 900);
  const [up, rates] = axis([...points.map((p) => p.rate), peak, densities[0] * bandwidth], 400);
  const y = (rate) => 400 - up(rate), longest = Math.max(...points.map((p) => p.seconds));
  const roof = svg("path", { d: `M0 ${y(densities[0] * bandwidth)} L${x(peak / bandwidth)} ${y(peak)} H900` });
  const marks = points.map((p) =>
    stepMark("circle", p.number, { cx: x(p.density), cy: y(p.rate), r: 4 + 8 * Math.sqrt(p.seconds / longest) }, time(p.seconds)));
  const text = `The roof is what PyTorch reached here: ${scaled(bandwidth, "B/s")} in a copy, and ${scaled(peak, "FLOP/s")} in a matmul. ` +
    "A larger circle is a longer kernel. One whose data is in a cache can lie above the roof.";
  const ticks = [densities.map((n) => [x(n), `${Number(n.toPrecision(1))}`]), rates.map((n) => [y(n), scaled(n, "")])];
  return [html("section", {}, html("p", {}, text), chart("operations for each byte", "operations a second", [roof, ...marks], ...ticks))];
}

function compileView() {
  const passes = Object.entries(data.passes).sort((a, b) => b[1] - a[1]);
  const bar = (seconds) => html("div", { class: "bar", style: `width: ${Math.max((300 * seconds) / passes[0][1], 1)}px` });
  const rows = passes.map(([name, seconds]) => [html("code", { title: name }, name.slice(0, 70)), time(seconds), bar(seconds)]);
  const total = `${time(sum(passes.map(([, seconds]) => seconds)))} in all workers together, without tracing and with no cache.`;
  const causes = data.recompiles.map((cause) => html("p", {}, cause));
  return [html("section", {}, html("p", {}, total), titled("By pass", table(rows)), titled("Compiled again, because", causes))];
}

function wholeView() {
  const title = (number) => (data.graphs.length > 1 ? `Graph ${number + 1}` : "The whole graph");
  return [html("section", {}, data.graphs.flatMap((graph, number) => titled(title(number), levelViewer(graph.levels))))];
}

let openAt = 0;
const pages = {
  Graph: () => graphView(openAt),
  ...(ofKind("library").length && { "Library calls": libraryView }),
  Memory: memoryView,
  ...(data.roofs && { Roofline: rooflineView }),
  "Compile time": compileView,
  IR: wholeView,
};
const views = tabs(Object.keys(pages), (name) => document.getElementById("view").replaceChildren(...pages[name]()));
document.getElementById("views").append(...views.buttons);
document.title = document.getElementById("title").textContent = data.title;
const cuts = data.steps.filter((step) => step.outside).length;
document.getElementById("summary").textContent = [
  `${counted(ofKind("kernel").length, "kernel")} (${data.kernels.length} distinct)`,
  counted(ofKind("library").length, "library call"),
  counted(ofKind("break").length, "graph break"),
  ...(cuts ? [`${counted(cuts, "cut")} in the CUDA graph`] : []),
  ...(data.roofs ? [`${time(sum(data.steps.map((step) => step.seconds ?? 0)))} step by step`] : []),
  `for ${data.target}`,
].join(" · ");
