// Draws the page, and has a running sweep's page load itself anew while nobody is using it.

drawCharts();
drawLegend();
drawPhases();
browsePrompts();
browseSamples();

if (data.live) {
  const IDLE_MS = 20_000;
  let lastUsed = Date.now();
  for (const kind of ["pointermove", "pointerdown", "keydown", "scroll"]) {
    addEventListener(kind, () => { lastUsed = Date.now(); }, { capture: true, passive: true });
  }
  setInterval(() => {
    if (Date.now() - lastUsed > IDLE_MS && !document.hidden && !isZoomed()) location.reload();
  }, 1000);
}
