// What the pages share. Data and code are plain scripts, so the site also opens from disk.
"use strict";

const byId = (id) => document.getElementById(id);

/** Children are nodes or text, never markup. Attributes and children that are absent are left out. */
function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const loaded = new Map();

/** Each file in data/ sets `data` on its own script element. */
function load(path) {
  if (!loaded.has(path)) {
    const script = el("script", { src: `data/${path}.js?${document.body.dataset.build}` });
    loaded.set(path, new Promise((resolve, reject) => {
      script.onload = () => resolve(script.data);
      script.onerror = () => reject(new Error(`Could not load data/${path}.js. Try reloading the page.`));
    }));
    document.head.append(script);
  }
  return loaded.get(path);
}

/** The query string is a page's only state, so reload, Back and sharing restore the view. */
const view = {
  get: (name) => new URLSearchParams(location.search).get(name) ?? "",

  set(changes, { replace = false } = {}) {
    const url = new URL(location);
    for (const [name, value] of Object.entries(changes)) {
      if (value) url.searchParams.set(name, value);
      else url.searchParams.delete(name);
    }
    history[replace ? "replaceState" : "pushState"](null, "", url);
    this.refresh();
  },

  /** Calls `render` now and after each change, one call at a time. */
  start(render) {
    const main = document.querySelector("main"), problem = byId("problem");
    let queue = Promise.resolve(), waiting = 0;
    this.refresh = () => {
      waiting += 1;
      main.ariaBusy = "true";
      queue = queue.then(render).then(() => "", (error) => error.message).then((message) => {
        problem.textContent = message;
        problem.hidden = !message;
        main.ariaBusy = String(--waiting > 0);
      });
    };
    addEventListener("popstate", this.refresh);
    for (const select of document.querySelectorAll("select[name]")) {
      select.onchange = () => this.set({ [select.name]: select.value });
    }
    this.refresh();
  },
};

const caseUrl = (machine, name, more = {}) =>
  `case.html?${new URLSearchParams({ machine, case: name, ...more })}`;

/** `options` holds pairs of a value and its text. */
function fill(select, options, chosen) {
  const key = JSON.stringify(options);
  if (select.filledWith !== key) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.filledWith = key;
  select.value = chosen;
}

function findMachine(machines, id) {
  const found = id ? machines.find((machine) => machine.id === id) : machines[0];
  if (!found) throw new Error(`This site has no results from the machine “${id}”.`);
  return found;
}

/** The row of `machine.measured` that has this commit, or with no hash the newest. */
function findRow(site, machine, hash) {
  const row = machine.measured.findLastIndex((index) => site.commits[index].hash.startsWith(hash));
  if (row < 0) throw new Error(`The commit “${hash}” was not measured on ${machine.label}.`);
  return row;
}

const shortHash = (commit) => commit.hash.slice(0, 8);

function commitLine(site, commit) {
  const hash = el("code", {}, shortHash(commit));
  const link = site.commitUrl ? el("a", { href: site.commitUrl + commit.hash }, hash) : hash;
  return [link, " ", el("small", { class: "figure" }, commit.date), " ", commit.subject];
}

const PREFIXES = {
  s: [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]],
  bytes: [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "bytes"]],
};

/** The size and the name of the unit in which `value` reads best. */
const scaledUnit = (value, unit) =>
  PREFIXES[unit]?.find(([size]) => Math.abs(value) >= size) ?? PREFIXES[unit]?.at(-1) ?? [1, unit];

function shown(value, unit) {
  const [size, name] = scaledUnit(value, unit), number = Number((value / size).toPrecision(4));
  const text = number && Math.abs(number) < 1e-3 ? number.toExponential() : String(number);
  return /^[%×]/.test(name) ? text + name : `${text} ${name}`.trim();
}

const times = (ratio) => `${ratio.toFixed(ratio < 10 ? 2 : ratio < 100 ? 1 : 0)}×`;

/** The first cell names the row. The others carry their column's title, for narrow screens. */
const tableRow = (titles, cells) =>
  el("tr", {}, cells.map((cell, i) => el("td", { "data-label": i > 0 && titles[i] }, cell)));

const hasWords = (text, query) =>
  query.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));

/** Typing adds one entry to the browser's history, not one for each letter. */
function bindSearch(input) {
  input.oninput = () => view.set({ q: input.value }, { replace: Boolean(view.get("q") && input.value) });
}

/** Long tables start with this many rows. */
const FIRST_ROWS = 40;

function fillRows(body, moreButton, items, toRow) {
  const visible = view.get("all") ? items : items.slice(0, FIRST_ROWS);
  body.replaceChildren(...visible.map(toRow));
  moreButton.hidden = visible.length === items.length;
  moreButton.textContent = `Show all ${items.length}`;
  moreButton.onclick = () => view.set({ all: "1" });
}
