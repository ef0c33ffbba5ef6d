// The charts of metrics over steps, their legend, and reading them by keyboard.

const RED = "#b3261e";
const DASHES = ["9px,0px", "9px,5px", "2px,4px", "9px,4px,2px,4px", "16px,5px", "14px,4px,2px,4px,2px,4px"];
const DOUBLE_CLICK_MS = 400;
const HEIGHT = 290;
const plots = [];
const seeds = [...new Set(data.runs.map((run) => run.seed))];
const dashOf = (turn) => DASHES[turn % DASHES.length];
const colourOf = (look) => data.colours[look % data.colours.length];

// An error is drawn by its distance from 1, on a logarithmic axis whose ends take what is beyond.
const heightOf = (chart) => (value) => (chart.ticks ? Math.min(Math.max((value ?? Infinity) - 1, 1e-8), 1e3) : value);

function shownCurves(chart, part) {
  const isShown = (curve) => curve.steps.length && curve.runs.some((run) => !view.hiddenRuns.includes(run));
  return part.curves.filter((curve) => !view.hiddenLooks.includes(curve.look)).flatMap((curve) => {
    const own = curve.seeds.filter(isShown), isWhole = !curve.runs.some((run) => view.hiddenRuns.includes(run));
    if (!curve.seeds.length || (isWhole && !view.eachRun)) return [curve];
    if (own.length > 1 && !view.eachRun && !curve.thinned) return [joined(chart, curve, own)];
    return own.map((seed) => ({ ...seed, turn: seeds.indexOf(data.runs[seed.runs[0]].seed) }));
  }).filter(isShown);
}

// Returns a curve anew from some of its seeds: their mean or for an error their worst, and their range.
function joined(chart, curve, own) {
  const steps = curve.steps.filter((step) => own.some((seed) => seed.steps.includes(step)));
  const points = steps.map((step) => own.filter((seed) => seed.steps.includes(step))
    .map((seed) => ({ run: seed.runs[0], value: seed.values[seed.steps.indexOf(step)] ?? Infinity }))
    .sort((a, b) => a.value - b.value));
  const line = (pick) => points.map(pick).map((value) => (Number.isFinite(value) ? value : null));
  const band = [0, -1].map((end) => line((sorted) => sorted.at(end).value));
  const values = chart.ticks ? band[1] : line((all) => all.reduce((sum, each) => sum + each.value, 0) / all.length);
  const worst = chart.ticks ? points.map((sorted) => sorted.at(-1).run) : null;
  return { ...curve, steps, values, band, worst, runs: own.map((seed) => seed.runs[0]) };
}

const runAt = (curve, index) => curve.worst?.[index] ?? curve.runs[0];

// Returns the lines of text that name a point and give its value.
function describe(chart, curve, index) {
  const value = curve.values[index];
  const printed = chart.ticks && value !== null ? value.toFixed(7) : figure(value);
  const point = `step ${curve.steps[index]}: ${printed}`;
  if (curve.runs.length === 1) return [data.runs[curve.runs[0]].name, point];
  if (chart.ticks) return [data.runs[runAt(curve, index)].name, `${point}, the worst of the seeds`];
  const [low, high] = curve.band.map((edge) => figure(edge[index]));
  return [curve.name, `${point}, the mean of seeds from ${low} to ${high}`];
}

function traces(chart, curve) {
  const common = { x: curve.steps, type: "scatter" }, height = heightOf(chart), colour = colourOf(curve.look);
  const band = curve.band.map((values, edge) => ({
    ...common, y: values.map(height), mode: "lines", line: { width: 0 }, hoverinfo: "skip",
    fill: edge ? "tonexty" : "none", fillcolor: `${colour}26`,
  }));
  // Later lines are thinner and broken, so that curves which coincide can all be seen.
  const turn = curve.look && 1 + ((curve.look - 1) % 3), isSeed = curve.turn !== undefined;
  const isShort = curve.steps.length <= 60;
  return [...band, {
    ...common,
    y: curve.values.map(height),
    customdata: curve.steps.map((_, i) => describe(chart, curve, i).map((line) => plain(shortened(line, 90))).join("<br>")),
    meta: curve.runs.length === 1 ? curve.runs : curve.worst,
    mode: isShort ? "lines+markers" : "lines",
    line: {
      color: colour,
      width: isSeed ? 1.3 : [3.5, 2, 1.6, 1.4][turn] / (isShort ? 1 : 1.5),
      dash: dashOf(curve.turn ?? turn),
    },
    marker: { size: isSeed ? 4 : [8, 5, 4, 4][turn] },
    hovertemplate: "%{customdata}<extra></extra>",
  }];
}

function padded(values) {
  const finite = values.filter((value) => value !== null);
  if (!finite.length) return [0, 1];
  const low = finite.reduce((a, b) => Math.min(a, b)), high = finite.reduce((a, b) => Math.max(a, b));
  const margin = (high - low) * 0.04 || Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin];
}

// All panels of a metric share its ranges, so that they can be compared by eye.
function rangesOf(chart) {
  const curves = chart.parts.flatMap((part) => part.curves);
  const x = padded(curves.flatMap((curve) => curve.steps));
  if (!chart.ticks) return { x, y: padded(curves.flatMap((curve) => [curve.values, ...curve.band].flat())) };
  return { x, y: [Math.log10(chart.ticks[0][0] / 2), Math.log10(chart.ticks.at(-1)[0] * 2)] };
}

// Powers of ten label an error's axis. Zoomed in between them, round distances from 1 do.
function errorTicks(chart, range) {
  const [low, high] = range.map((power) => 10 ** power);
  let ticks = chart.ticks.filter(([place]) => low <= place && place <= high);
  if (ticks.length < 3) {
    const unit = (place) => 10 ** Math.floor(Math.log10(Math.min(place, (high - low) / 2)));
    const places = [1, 3, 5, 7, 9].map((tenth) => low * (high / low) ** (tenth / 10));
    ticks = [...new Map(places.map((place) => {
      const round = Math.round(place / unit(place)) * unit(place);
      return [(1 + round).toFixed(Math.min(Math.max(0, -Math.round(Math.log10(unit(place)))), 15)), round];
    }))].map(([text, place]) => [place, text]);
  }
  return { tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, text]) => text) };
}

function layoutOf(chart, ranges) {
  const layout = {
    ...FRAME, height: HEIGHT, showlegend: false, hovermode: "closest",
    xaxis: { title: { text: "step" }, zeroline: false, range: [...ranges.x], dtick: ranges.x[1] < 8 ? 1 : undefined },
    yaxis: { automargin: true, zeroline: false, range: [...ranges.y] },
  };
  if (chart.ticks) {
    Object.assign(layout.yaxis, { type: "log" }, errorTicks(chart, ranges.y));
    layout.shapes = chart.thresholds.map((threshold) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: threshold - 1, y1: threshold - 1,
      line: { color: RED, width: 1 },
      label: { text: `threshold ${threshold}`, textposition: "end", font: { color: RED, size: 12 } },
    }));
  }
  return layout;
}

function followError({ element, chart, output }) {
  let waiting, pointer, zoomedOut = -Infinity;
  element.addEventListener("pointerdown", (event) => {
    pointer = event.pointerType;
    clearTimeout(waiting);  // This may be the second half of a double-click.
  }, { capture: true });
  element.on("plotly_doubleclick", () => { zoomedOut = performance.now(); });
  element.on("plotly_relayout", (change) => {
    if ("yaxis.tickvals" in change) return;
    const { tickvals, ticktext } = errorTicks(chart, element.layout.yaxis.range);
    Plotly.relayout(element, { "yaxis.tickvals": tickvals, "yaxis.ticktext": ticktext });
  });
  element.on("plotly_click", ({ points: [point] }) => {
    const open = () => openWorst(point.data.meta[point.pointIndex] ?? point.data.meta[0], point.x);
    clearTimeout(waiting);
    if (pointer === "touch") {  // A tap is the only way to read a value, so it must not leave the chart.
      output.replaceChildren();
      add(output, "button", "", `See the worst token of step ${point.x}`).onclick = open;
    } else if (performance.now() - zoomedOut > DOUBLE_CLICK_MS) {
      waiting = setTimeout(open, DOUBLE_CLICK_MS);
    }
  });
}

// On a touch screen the magnifier is good for one drag. After it, a drag scrolls the page again.
function scrollAfterZoom({ element }) {
  element.on("plotly_relayout", (change) => {
    const hasMoved = Object.keys(change).some((key) => /axis\.(auto)?range/.test(key));
    if (hasMoved && element.layout.dragmode) Plotly.relayout(element, { dragmode: false });
  });
}

// Scales the steps around one of them, and fits the other axis to what is left in view.
function zoom({ element, chart, part, ranges }, factor, step) {
  const [low, high] = element.layout.xaxis.range, centre = Number.isFinite(step) ? step : (low + high) / 2;
  const half = Math.max((high - low) * factor / 2, 1);
  const x = [Math.max(centre - half, ranges.x[0]), Math.min(centre + half, ranges.x[1])];
  if (2 * half >= ranges.x[1] - ranges.x[0]) return Plotly.relayout(element, { "xaxis.range": [...ranges.x], "yaxis.range": [...ranges.y] });
  const inView = shownCurves(chart, part).flatMap((curve) => (
    [curve.values, ...curve.band].flatMap((values) => values.filter((_, i) => x[0] <= curve.steps[i] && curve.steps[i] <= x[1]))
  )).map(heightOf(chart));
  return Plotly.relayout(element, { "xaxis.range": x, "yaxis.range": padded(chart.ticks ? inView.map(Math.log10) : inView) });
}

function readByKeyboard(plot) {
  const { element, chart, part, output } = plot;
  const ariaLabel = `${chart.metric}, ${part.title}. Arrow keys read its values, plus and minus zoom, and 0 goes back.`;
  Object.assign(element, { tabIndex: 0, role: "application", ariaLabel });
  let line = 0, step = -Infinity;
  element.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;  // The browser's own zoom, and its Back.
    const curves = shownCurves(chart, part), factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key];
    const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    const across = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!curves.length || !(along || across || factor || event.key === "Enter")) return;
    event.preventDefault();
    if (factor) return void zoom(plot, factor, step);
    line = (line + (across ?? 0) + curves.length) % curves.length;
    const curve = curves[line], reached = curve.steps.findLastIndex((each) => each <= step);
    const index = Math.min(Math.max(reached + (along ?? 0), 0), curve.steps.length - 1);
    step = curve.steps[index];
    output.textContent = describe(chart, curve, index).join(", ");
    const [low, high] = element.layout.xaxis.range;
    if (step < low || high < step) zoom(plot, 1, step);
    const drawnAs = curves.slice(0, line + 1).reduce((count, each) => count + 1 + each.band.length, -1);
    Plotly.Fx.hover(element, [{ curveNumber: drawnAs, pointNumber: index }]);
    if (event.key === "Enter" && chart.ticks) openWorst(runAt(curve, index), step);
  };
  element.onblur = () => Plotly.Fx.unhover(element);
}

const linesOf = ({ chart, part }) => shownCurves(chart, part).flatMap((curve) => traces(chart, curve));
const isZoomed = () => plots.some(({ element, ranges }) => (
  String([element.layout.xaxis.range, element.layout.yaxis.range]) !== String([ranges.x, ranges.y])
));

function drawCharts() {
  data.charts.forEach((chart, number) => {
    const ranges = rangesOf(chart);
    for (const part of chart.parts) {
      const holder = add(document.querySelector(`[data-chart="${number}"]`), "figure");
      const thinned = part.curves.some((curve) => curve.thinned);
      add(holder, "figcaption", "", part.title + (thinned ? " (thinned to the highest and lowest step of each stretch)" : ""));
      const element = add(holder, "div");
      element.style.height = `${HEIGHT}px`;  // Once it has been resized, Plotly goes by its element.
      plots.push({ element, chart, part, ranges, output: add(holder, "output", "hint") });
    }
  });
  // Only now, when the grid has settled each figure's width.
  for (const plot of plots) {
    Plotly.newPlot(plot.element, linesOf(plot), layoutOf(plot.chart, plot.ranges), OPTIONS);
    readByKeyboard(plot);
    if (plot.chart.ticks) followError(plot);
    if (IS_TOUCH) scrollAfterZoom(plot);
  }
}

function drawLegend() {
  const redraw = (changes) => {
    choose(changes);
    byId("dashes").hidden = !view.eachRun;
    plots.forEach((plot) => Plotly.react(plot.element, linesOf(plot), plot.element.layout, OPTIONS));
  };
  const addBox = (parent, text, look, list, item) => {
    const label = add(parent, "label");
    const box = Object.assign(add(label, "input"), { type: "checkbox", checked: !view[list].includes(item) });
    box.style.accentColor = colourOf(look);
    add(label, "span", "", ` ${text}`);
    box.onchange = () => redraw({ [list]: box.checked ? view[list].filter((each) => each !== item) : [...view[list], item] });
  };
  data.legend.forEach(([look, text]) => addBox(byId("lines"), text, look, "hiddenLooks", look));

  const curves = plots.flatMap(({ part }) => part.curves);
  byId("seeds").hidden = !curves.some((curve) => curve.seeds.length);
  Object.assign(byId("each"), { checked: view.eachRun, onchange: (event) => redraw({ eachRun: event.target.checked }) });
  data.runs.forEach((run, number) => {
    const curve = curves.find((each) => each.runs.includes(number));
    const text = run.state === "finished" ? run.name : `${run.name} (${run.state})`;
    // A large sweep's page holds only the means, from which no run can be taken out.
    if (curve && (curve.seeds.length || curve.runs.length === 1)) addBox(byId("single-runs"), text, curve.look, "hiddenRuns", number);
  });
  byId("hiding").hidden = !byId("single-runs").children.length;
  byId("dashes").hidden = !view.eachRun;
  seeds.forEach((seed, turn) => addKey(byId("dashes"), `seed ${seed}`, { stroke: "#1c1c1e", strokeWidth: 1.5, strokeDasharray: dashOf(turn) }));
}
