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
  const bars = [...new Set(runs.flatMap((run) => Object.keys(run[figures])))].map((name, index) => ({
    type: "bar", orientation: "h", name: plain(name), y: places,
    x: runs.map((run) => run[figures][name] ?? 0),
    marker: { color: data.colours[index] ?? "#bbbbbb" },
    hovertemplate,
  }));
  const short = (name) => plain(name.length > 32 ? `...${name.slice(-29)}` : name);
  const height = 120 + (barmode === "stack" ? 26 : 40) * runs.length;
  Plotly.newPlot(add(byId(section), "div"), bars, {
    ...FRAME, dragmode: false, barmode, height, showlegend: true, xaxis,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    yaxis: { tickvals: places, ticktext: runs.map((run) => short(run.name)), autorange: "reversed", automargin: true },
  }, { ...OPTIONS, displayModeBar: false });
}
