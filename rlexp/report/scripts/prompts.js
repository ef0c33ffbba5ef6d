// The held-out prompts that a run never, always or newly solved, and each one's answers over time.

// Returns a sample's reward, with its parts if it has several.
function rewardText({ reward, rewards }) {
  const value = (each) => (each === null ? "none" : figure(each));
  const parts = Object.entries(rewards ?? {}).map(([name, each]) => `${name} ${value(each)}`);
  return `reward ${value(reward)}${parts.length > 1 ? ` (${parts.join(", ")})` : ""}`;
}

const rowText = ({ answer, row }) => [answer && `answer: ${answer}`, row].filter(Boolean).join(" · ");

function drawPrompt(parent, prompt) {
  const card = add(parent, "details"), summary = add(card, "summary");
  for (const { step, solved } of prompt.steps) {
    add(summary, "span", solved >= 0.5 ? "solved" : "hint", solved >= 0.5 ? "●" : "○").title = `step ${step}`;
  }
  summary.append(` ${prompt.number}. ${shortened(prompt.prompt ?? prompt.row, 120)}`);
  if (prompt.prompt?.length > 120) add(card, "div", "prompt text", prompt.prompt);
  addPictures(card, prompt.images);
  add(card, "div", "hint", rowText(prompt));
  for (const each of prompt.steps) {
    const sample = add(card, "div", "sample"), isSaved = each.completion !== null;
    const facts = [`step ${each.step}`, `${Math.round(100 * each.solved)}% solved`, isSaved && rewardText(each)];
    add(sample, "div", "hint", facts.filter(Boolean).join(" · "));
    if (isSaved) add(sample, "div", "completion text", each.completion);
  }
}

function showPrompts(changes) {
  choose(changes);
  const { kinds } = data.runs[view.promptsRun].prompts;
  const chosen = kinds.find((each) => each.kind === view.promptsKind) ?? kinds.find((each) => each.count);
  byId("prompts-kind").replaceChildren(...kinds.map(({ kind, count }) => new Option(`${kind}: ${count}`, kind)));
  byId("prompts-kind").value = chosen.kind;
  byId("prompts-run").value = view.promptsRun;
  byId("followed").replaceChildren();
  chosen.shown.forEach((prompt) => drawPrompt(byId("followed"), prompt));
  if (chosen.shown.length < chosen.count) add(byId("followed"), "p", "hint", `These are the first ${chosen.shown.length} of ${chosen.count}.`);
}

function browsePrompts() {
  const runs = data.runs.flatMap((run, number) => (run.prompts ? [number] : []));
  byId("prompts").hidden = !runs.length;
  if (!runs.length) return;
  byId("prompts-run").append(...runs.map((number) => new Option(shortened(data.runs[number].name, 90), number)));
  byId("prompts-run").onchange = ({ target }) => showPrompts({ promptsRun: +target.value });
  byId("prompts-kind").onchange = ({ target }) => showPrompts({ promptsKind: target.value });
  showPrompts(runs.includes(view.promptsRun) ? {} : { promptsRun: runs[0] });
}
