// The charts of where a step's time goes, and of each side's idle time.

function drawPhases() {
  drawBars("time", "phases", "stack", "%{x:.3g} s", {});
  drawBars("idle", "idle", "group", "%{x:.0%}", { range: [0, 1], tickformat: ".0%" });
}

function drawBars(section, figures, barmode, hovertemplate, xaxis) {
  const runs = data.runs.filter((run) => Object.keys(run[figures]).length);
  byId(section).hidden = !runs.length;
  if (!runs.length) return;
  const places = runs.map((_, index) => index);
  const names = [...new Set(runs.flatMap((run) => Object.keys(run[figures])))], legend = add(byId(section), "div");
  const colour = (index) => data.colours[index] ?? "#bbbbbb";
  // Plotly's own legend covers the first bar once it has wrapped.
  names.forEach((name, index) => addKey(legend, name, { stroke: colour(index), strokeWidth: 12 }));
  const bars = names.map((name, index) => ({
    type: "bar", orientation: "h", name: plain(name), y: places,
    x: runs.map((run) => run[figures][name] ?? 0),
    marker: { color: colour(index) },
    hovertemplate,
  }));
  const short = (name) => plain(name.length > 32 ? `...${name.slice(-29)}` : name);
  const height = 80 + (barmode === "stack" ? 26 : 40) * runs.length;
  Plotly.newPlot(add(byId(section), "div"), bars, {
    ...FRAME, dragmode: false, barmode, height, showlegend: false, xaxis,
    yaxis: { tickvals: places, ticktext: runs.map((run) => short(run.name)), autorange: "reversed", automargin: true },
  }, { ...OPTIONS, displayModeBar: false });
}
