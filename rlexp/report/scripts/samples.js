// A step's worst token, and two runs' answers to the same prompts.

const PROMPTS_PER_PAGE = 8;
const sizeOf = (gap) => (gap === null ? Infinity : Math.abs(gap));
const contextsOf = (sample) => [sample, ...sample.later ?? []];  // Only an agent has several.
// The prompt's own pictures come first. Two prompts may differ only in those.
const askedOf = (sample) => (sample.images ?? []).slice(0, sample.asked);
const promptOf = (sample) => JSON.stringify([sample.prompt, askedOf(sample)]);
const sampled = data.runs.flatMap((run, number) => (
  run.training.length || run.held_out.length || Object.keys(run.worst).length ? [number] : []
));

// Returns a token in quotes, with all that cannot be seen written as an escape.
const quoted = (text) => JSON.stringify(text).replace(/[^\P{C}]|[^\S ]/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

// Shading is full at the step's largest gap, or at the threshold if that is larger.
function fullShade(run, samples) {
  const sizes = samples.flatMap(contextsOf).flatMap((sample) => sample.gaps.map(sizeOf)).filter(Number.isFinite);
  return sizes.reduce((a, b) => Math.max(a, b), Math.log(run.threshold));
}

function drawTokens(parent, sample, full) {
  const completion = add(parent, "div", "completion text");
  if (sample.first) completion.append("… ");
  let turn = completion, turns = 0;
  const spans = sample.tokens.map((text, index) => {
    const observed = sample.mask[index] === 0, gap = observed ? undefined : sample.gaps[index];
    if (sample.mask[index] !== sample.mask[index - 1]) {  // Only an episode has a mask.
      turn = add(completion, "div", observed ? "turn observed" : "turn");
      const number = sample.first || observed ? "" : `, turn ${++turns}`;
      add(turn, "div", "hint", observed ? "environment, not trained on" : `model${number}`);
    }
    const span = add(turn, "span", "", text.replaceAll("\n", "↵\n").replaceAll("\t", "→\t"));
    if (gap !== undefined) {
      span.style.background = `rgba(214, 48, 36, ${0.6 * Math.sqrt(Math.min(sizeOf(gap) / full, 1))})`;
      span.title = `trainer minus generator: ${gap ?? "not finite"} nats`;
    }
    return span;
  });
  if (sample.first + spans.length < sample.length) completion.append(" …");
  return spans;
}

function drawWorst() {
  const run = data.runs[view.run], sample = run.worst[view.step], card = byId("worst");
  card.replaceChildren();
  card.hidden = view.kind !== "training" || !view.step || !data.charts.some((chart) => chart.ticks);
  if (!sample) {
    add(card, "div", "hint", `The page has no worst token for step ${view.step} of this run. It holds those of the steps with the highest error, and worst_samples.jsonl has the rest.`);
    return;
  }
  const place = sample.worst - sample.first, among = sample.of_all ? "" : ", among its saved samples,";
  add(card, "div", "hint text", `${run.name}: token_mult_prob_error is ${sample.step_error} at step ${view.step}`);
  const line = add(card, "p", "text", `The step's worst token${among} is `);
  add(line, "code", "", quoted(sample.tokens[place]));
  // Enough digits to tell the two apart, and then two more.
  const sides = [sample.generator, sample.trainer], isApart = (digits) => figure(sides[0], digits - 2) !== figure(sides[1], digits - 2);
  const digits = [6, 7, 8, 9, 10, 11, 12, 17].find(isApart) ?? 6;
  line.append(
    `, number ${sample.worst + 1} of ${sample.length}, with a gap of ${figure(sample.gaps[place], 3)}${sample.gaps[place] === null ? "" : " nats"}. `,
    `Its log-probability is ${figure(sides[0], digits)} to the generator and ${figure(sides[1], digits)} to the trainer.`,
  );
  add(card, "div", "prompt text", sample.prompt);
  addPictures(card, sample.images);
  drawTokens(card, sample, fullShade(run, [sample]))[place].className = "marked";
}

function drawSample(parent, sample, full) {
  const card = add(parent, "div", "sample"), contexts = contextsOf(sample);
  const facts = [rewardText(sample)];
  if (sample.error) facts.push(`error ${sample.error}`);
  if (sample.count > 1) facts.push(`sampled ${sample.count} times`);
  add(card, "div", "hint", facts.join(" · "));
  if (sample.context === undefined) {
    drawTokens(card, sample, full);
    addPictures(card, sample.images?.slice(sample.asked));
    return;
  }
  for (const context of contexts.filter((each) => each.opening)) {
    const opening = add(card, "details", "opening"), cause = context.fork ? `, as ${context.fork}` : "";
    add(opening, "summary", "hint", `Context ${context.context + 1} of ${contexts.length}${cause}. Its prompt:`);
    add(opening, "div", "observed text", context.opening);
    drawTokens(card, context, full);
    addPictures(card, context.images?.filter((name) => !askedOf(sample).includes(name)));
  }
  if (sample.returned !== null) add(card, "div", "hint text", `The agent returned: ${sample.returned}`);
  if (sample.fault) add(card, "div", "hint text", `The agent ${sample.fault}.`);
}

function drawList() {
  const columns = [view.run, view.beside].filter((number) => number !== null).map((number) => {
    const run = data.runs[number], samples = run[view.kind].filter((sample) => sample.step === view.step);
    const worst = view.kind === "training" && run.worst[view.step];
    return { run, samples, full: fullShade(run, worst ? [worst, ...samples] : samples) };
  });
  const rank = {
    prompt: () => 0,
    mismatch: (sample) => -(sample.error === "not finite" ? Number.MAX_VALUE : +sample.error),
    reward: (sample) => -sample.reward,
  }[view.order];
  columns.forEach(({ samples }) => samples.sort((a, b) => rank(a) - rank(b)));
  const waiting = [...new Set(columns.flatMap(({ samples }) => samples.map(promptOf)))];
  byId("list").replaceChildren();
  if (!waiting.length) add(byId("list"), "p", "hint", "The page holds no further samples of this step. The run's folder has all that were saved.");
  byId("more").onclick = () => {
    for (const prompt of waiting.splice(0, PROMPTS_PER_PAGE)) {
      const group = add(byId("list"), "div", "group");
      const first = columns.flatMap(({ samples }) => samples).find((sample) => promptOf(sample) === prompt);
      add(group, "div", "prompt text", first.prompt);
      addPictures(group, askedOf(first));
      add(group, "div", "hint text", rowText(first));
      const row = add(group, "div", "columns");
      for (const { run, samples, full } of columns) {
        const column = add(row, "div"), own = samples.filter((sample) => promptOf(sample) === prompt);
        if (columns.length > 1) add(column, "div", "name", shortened(run.name, 60));
        own.forEach((sample) => drawSample(column, sample, full));
        if (!own.length) add(column, "div", "hint", "No answer to this prompt at this step is in the page.");
      }
    }
    byId("more").hidden = !waiting.length;
  };
  byId("more").onclick();
}

// The steps are those of all runs together, so that changing the run keeps the step.
const stepsOf = (kind) => [...new Set(data.runs.flatMap((run) => run[kind].map((sample) => sample.step)))];

function showSamples(changes) {
  choose(changes);
  const steps = [...new Set([...stepsOf(view.kind), view.step])].sort((a, b) => a - b);
  byId("step").replaceChildren(...steps.map((step) => new Option(step)));
  for (const name of ["run", "beside", "kind", "step", "order"]) byId(name).value = view[name] ?? "";
  byId("back").hidden = !view.hasJumped;
  drawWorst();
  drawList();
}

function openWorst(run, step) {
  if (!sampled.includes(run)) return;
  history.pushState(view, "");  // Back then returns to the chart.
  showSamples({ hasJumped: true, run, step, kind: "training", beside: view.beside === run ? view.run : view.beside });
  byId("samples").scrollIntoView();
  byId("worst").focus({ preventScroll: true });
}

function browseSamples() {
  for (const link of document.querySelectorAll("a[data-run]")) {
    link.hidden = !data.runs[link.dataset.run].worst[link.dataset.step];
    link.onclick = (event) => {
      event.preventDefault();
      openWorst(+link.dataset.run, +link.dataset.step);
    };
  }
  byId("samples").hidden = !sampled.length;
  if (!sampled.length) return;
  for (const name of ["run", "beside"]) {
    byId(name).append(...sampled.map((number) => new Option(shortened(data.runs[number].name, 90), number)));
    byId(name).onchange = ({ target }) => showSamples({ [name]: target.value ? +target.value : null });
  }
  const nearest = (kind, step) => stepsOf(kind).sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0] ?? step;
  byId("kind").parentNode.hidden = !stepsOf("held_out").length;
  byId("kind").onchange = ({ target }) => showSamples({ kind: target.value, step: nearest(target.value, view.step) });
  byId("step").onchange = ({ target }) => showSamples({ step: +target.value });
  byId("order").onchange = ({ target }) => showSamples({ order: target.value });
  byId("back").firstChild.onclick = () => history.back();
  addEventListener("popstate", ({ state }) => {
    const { run, beside, kind, step, order, hasJumped } = { ...view, ...state };
    showSamples({ run, beside, kind, step, order, hasJumped });
  });
  const first = { run: sampled[0], beside: sampled[1] ?? null, step: nearest("training", 1) };
  showSamples(sampled.includes(view.run) ? {} : first);
}
