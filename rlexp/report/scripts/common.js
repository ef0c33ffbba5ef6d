// What the page's scripts share. They are joined into one, in the order that page.py gives.
"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const IS_TOUCH = matchMedia("(pointer: coarse)").matches;
const OPTIONS = {
  responsive: true,
  displaylogo: false,
  doubleClick: "reset",
  displayModeBar: IS_TOUCH || "hover",
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};
const FRAME = {
  font: { family: "system-ui, sans-serif" },
  margin: { l: 50, r: 10, t: 24, b: 40 },
  // On a touch screen a drag must scroll the page. The chart's own buttons still zoom.
  dragmode: IS_TOUCH ? false : "zoom",
};

// What the reader has chosen. It is kept in the browser's history, so that it outlasts a reload.
const view = {
  eachRun: false, hiddenLooks: [], hiddenRuns: [],
  run: null, beside: null, kind: "training", step: null, order: "prompt", hasJumped: false,
  promptsRun: null, promptsKind: null,
  ...history.state,
};

function choose(changes) {
  history.replaceState(Object.assign(view, changes), "");
}

// Users' text goes into the page only through this, or through `plain`.
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Adds the pictures that a sample names. A click shows one at its full size.
function addPictures(parent, names = []) {
  const row = names.length ? add(parent, "div", "pictures") : null;
  for (const name of names) {
    if (!Object.hasOwn(data.thumbnails, name)) {
      add(row, "span", "hint text", `The page has no room for ${name}, or the run's folder lacks it.`);
      continue;
    }
    const picture = Object.assign(add(row, "img"), { src: data.thumbnails[name], alt: "A picture that the model saw", title: name });
    picture.onclick = () => picture.classList.toggle("large");
  }
}

// Adds an entry of a legend: a stroke, and its name.
function addKey(parent, text, stroke) {
  const key = add(parent, "span", "key hint");
  key.innerHTML = '<svg width="34" height="12"><path d="M0 6H34"/></svg>';
  Object.assign(key.querySelector("path").style, stroke);
  key.append(text);
}

// Plotly reads tags in its labels.
const plain = (text) => text.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const shortened = (text, width) => (text.length > width ? `${text.slice(0, width / 3)}…${text.slice(-2 * width / 3)}` : text);
const figure = (value, digits = 6) => (value === null ? "not finite" : String(+value.toPrecision(digits)));
