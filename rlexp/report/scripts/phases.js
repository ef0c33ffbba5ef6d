// The chart of where a step's time goes.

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
    ...FRAME, dragmode: false, barmode: "stack", height: 120 + 26 * runs.length, showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    yaxis: { tickvals: places, ticktext: runs.map((run) => short(run.name)), autorange: "reversed", automargin: true },
  }, { ...OPTIONS, displayModeBar: false });
}
