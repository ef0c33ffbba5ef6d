"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const OPTIONS = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};
const FRAME = { font: { family: "system-ui, sans-serif" }, margin: { l: 50, r: 10, t: 24, b: 40 } };
const RED = "#b3261e";

// Users' text goes into the page only through this, or through `plain`.
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Plotly reads tags in its labels.
const plain = (text) => text.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const colourOf = (curve) => data.colours[curve.look % data.colours.length];

function traces(curve, isError) {
  const turn = curve.look && 1 + ((curve.look - 1) % 3);
  const common = { x: curve.steps, legendgroup: String(curve.look), type: "scatter" };
  const band = curve.band.map((y, edge) => ({
    ...common, y, mode: "lines", line: { width: 0 }, hoverinfo: "skip",
    fill: edge ? "tonexty" : "none", fillcolor: `${colourOf(curve)}26`,
  }));
  return [...band, {
    ...common,
    y: curve.values,
    customdata: curve.values.map((value) => (isError ? (1 + value).toFixed(7) : value)),
    mode: curve.steps.length <= 60 ? "lines+markers" : "lines",
    // Later lines are thinner and broken, so that curves which coincide can all be seen.
    line: { color: colourOf(curve), width: [3.5, 2, 1.6, 1.4][turn], dash: ["solid", "dash", "dot", "dashdot"][turn] },
    marker: { size: [8, 5, 4, 4][turn] },
    hovertemplate: `${plain(curve.name)}<br>step %{x}: %{customdata}<extra></extra>`,
  }];
}

function layoutOf(chart, part) {
  const last = Math.max(...part.curves.map((curve) => curve.steps.at(-1) ?? 0));
  const layout = {
    ...FRAME, height: 290, showlegend: false, hovermode: "closest",
    xaxis: { title: { text: "step" }, zeroline: false, dtick: last < 8 ? 1 : undefined },
    yaxis: { automargin: true, zeroline: false },
  };
  if (chart.ticks) {
    const places = chart.ticks.map(([place]) => place);
    Object.assign(layout.yaxis, {
      type: "log", tickvals: places, ticktext: chart.ticks.map(([, text]) => text),
      range: [Math.log10(places[0] / 2), Math.log10(places.at(-1) * 2)],
    });
    layout.shapes = chart.thresholds.map((threshold) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: threshold - 1, y1: threshold - 1,
      line: { color: RED, width: 1 },
      label: { text: `threshold ${threshold}`, textposition: "end", font: { color: RED, size: 12 } },
    }));
  }
  return layout;
}

function drawCharts() {
  const plots = [], looks = new Map();
  for (const chart of data.charts) {
    for (const part of chart.parts) {
      const figure = add(byId(`chart-${chart.metric}`), "figure");
      add(figure, "figcaption", "", part.title);
      plots.push({ element: add(figure, "div"), chart, part });
      part.curves.forEach((curve) => looks.set(curve.look, curve));
    }
  }
  // Only now, when the grid has settled each figure's width.
  for (const { element, chart, part } of plots) {
    const lines = part.curves.flatMap((curve) => traces(curve, Boolean(chart.ticks)));
    Plotly.newPlot(element, lines, layoutOf(chart, part), OPTIONS);
  }
  for (const [look, curve] of looks) {
    const label = add(byId("legend"), "label");
    const box = Object.assign(add(label, "input"), { type: "checkbox", checked: true });
    box.style.accentColor = colourOf(curve);
    add(label, "span", "", ` ${curve.name}${curve.remark ? ` (${curve.remark})` : ""}`);
    box.onchange = () => plots.forEach(({ element }) => {
      const own = element.data.flatMap((trace, index) => (trace.legendgroup === String(look) ? [index] : []));
      if (own.length) Plotly.restyle(element, { visible: box.checked }, own);
    });
  }
}

function drawPhases() {
  const runs = data.runs.filter((run) => Object.keys(run.phases).length);
  byId("time").hidden = !runs.length;
  if (!runs.length) return;
  const places = runs.map((_, index) => index);
  const bars = [...new Set(runs.flatMap((run) => Object.keys(run.phases)))].map((phase, index) => ({
    type: "bar", orientation: "h", name: plain(phase), y: places,
    x: runs.map((run) => run.phases[phase] ?? 0),
    marker: { color: data.colours[index] },
    hovertemplate: "%{x:.3g} s",
  }));
  const short = (name) => plain(name.length > 32 ? `...${name.slice(-29)}` : name);
  Plotly.newPlot(add(byId("time"), "div"), bars, {
    ...FRAME, barmode: "stack", height: 120 + 26 * runs.length, showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    yaxis: { tickvals: places, ticktext: runs.map((run) => short(run.name)), autorange: "reversed", automargin: true },
  }, OPTIONS);
}

const sizeOf = (gap) => (gap === null ? Infinity : Math.abs(gap));
const errorOf = (sample) => sample.gaps.reduce((sum, gap) => sum + Math.exp(sizeOf(gap)), 0) / sample.gaps.length;

function drawSample(sample, threshold) {
  const card = add(byId("list"), "div", "sample");
  const facts = [`step ${sample.step}`, `reward ${sample.reward === null ? "none" : +sample.reward.toFixed(3)}`];
  if (sample.gaps.length) facts.push(`error ${errorOf(sample).toFixed(6)}`);
  if (sample.worst) facts.push("among its step's worst");
  add(card, "div", "hint", facts.join(" · "));
  add(card, "div", "prompt text", sample.prompt);
  const completion = add(card, "div", "completion text");
  sample.tokens.forEach((text, index) => {
    const token = add(completion, "span", "", text), gap = sample.gaps[index];
    if (gap === undefined) return;
    // Over the three powers of ten below the threshold.
    const depth = 1 + Math.log10(sizeOf(gap) / Math.log(threshold)) / 3;
    token.style.background = `rgba(214, 48, 36, ${0.6 * Math.min(Math.max(depth, 0), 1) ** 2})`;
    token.title = `trainer minus generator: ${gap ?? "not finite"} nats`;
  });
}

function browseSamples() {
  const runs = data.runs.filter((run) => run.samples.length);
  byId("samples").hidden = !runs.length;
  if (!runs.length) return;
  const orders = { step: (s) => s.step, mismatch: (s) => -errorOf(s) || 0, reward: (s) => -s.reward };
  const chosen = () => runs[byId("run").selectedIndex];
  let waiting = [];
  const showMore = () => {
    waiting.splice(0, 16).forEach((sample) => drawSample(sample, chosen().threshold));
    byId("more").hidden = !waiting.length;
  };
  const list = () => {
    const step = byId("step").value, key = orders[byId("order").value];
    waiting = chosen().samples.filter((s) => step === "all" || String(s.step) === step);
    waiting.sort((a, b) => key(a) - key(b));
    byId("list").replaceChildren();
    showMore();
  };
  const listSteps = () => {
    const steps = [...new Set(chosen().samples.map((s) => s.step))].sort((a, b) => a - b);
    byId("step").replaceChildren(...["all", ...steps].map((step) => new Option(step)));
    list();
  };
  runs.forEach((run) => add(byId("run"), "option", "", run.name));
  byId("run").onchange = listSteps;
  byId("step").onchange = byId("order").onchange = list;
  byId("more").onclick = showMore;
  listSteps();
}

drawCharts();
drawPhases();
browseSamples();
