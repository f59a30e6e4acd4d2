// The case view: all of one case's series on one machine, over one axis of commits.
"use strict";

const STATUS = { open: "▲ Open", accepted: "◆ Accepted", upgrade: "● Upgrade" };
const links = (pairs) => pairs.map(([text, href], i) => [i ? " · " : "", el("a", { href }, text)]);

function suspects(site, { good, bad }) {
  const commits = site.commits.slice(good + 1, bad + 1);
  if (commits.length === 1) return el("p", { class: "facts" }, "At ", commitLine(site, commits[0]));
  const range = `${site.commits[good].hash}...${site.commits[bad].hash}`;
  return el("details", { open: commits.length <= 8 },
    el("summary", {}, `In one of ${commits.length} commits`),
    el("ul", {}, commits.map((commit) => el("li", {}, commitLine(site, commit)))),
    site.compareUrl && el("a", { href: site.compareUrl + range }, "Their diff"));
}

const finding = (site, { status, text, series, note, ranges }) =>
  el("div", { class: "sheet finding" },
    el("b", { class: status }, `${STATUS[status]}: `), text, " ", el("small", {}, el("code", {}, series)),
    note && el("p", { class: "facts" }, note),
    status !== "upgrade" && ranges.map((range) => suspects(site, range)));

function showPeers(site, peers) {
  byId("peers").hidden = !peers;
  if (!peers) return;
  const titles = ["implementation", ...peers.clocks];
  const cell = (value) => (value ? shown(value, "s") : el("small", {}, "not on this clock"));
  byId("peers-commit").replaceChildren(...commitLine(site, peers.commit));
  byId("peers-titles").replaceChildren(...titles.map((title) => el("th", { scope: "col" }, title)));
  byId("peers-rows").replaceChildren(...peers.rows.map(([name, ...values]) => tableRow(titles, [name, ...values.map(cell)])));
}

function showCase(site, machine, data) {
  document.title = `${data.title} on ${machine.label}`;
  byId("title").textContent = data.title;
  const family = `index.html?${new URLSearchParams({ machine: machine.id, family: data.family })}#cases`;
  byId("about").replaceChildren(el("span", {},
    links([[`${data.family} cases`, family], ...data.links]), el("br"), machine.facts,
    data.tolerance && [el("br"), `Tolerance: ${data.tolerance}.`]));
  byId("findings").replaceChildren(...data.findings.map((each) => finding(site, each)));
  const others = site.machines.filter((each) => data.machines.includes(each.id));
  fill(byId("machine"), others.map((each) => [each.id, each.label]), machine.id);
  showPeers(site, data.peers);
}

function panel(series) {
  const parts = {
    output: el("span", { class: "reading" }),
    canvas: el("canvas", { role: "img", "aria-label": `${series.title} over commits. The slider reads out each value.` }),
    legend: el("ul", { class: "legend" }),
  };
  const node = el("section", { class: "sheet", "data-series": series.benchmark },
    el("h2", {}, series.title, parts.output),
    el("p", { class: "facts" }, series.about, " ", links(series.links)),
    el("div", { class: "plot" }, parts.canvas), parts.legend);
  return { series, node, ...parts };
}

/** The first and last commit to show: `span` measured ones around `row`, or all that have the case. */
function commitsShown(machine, data, row, span) {
  const has = (_, i) => i === row || data.series.some((each) => each.values[i] !== null || each.faults[i]);
  const rows = machine.measured, oldest = rows.findIndex(has);
  if (!(span > 1)) return { first: rows[oldest], last: rows.at(-1) };
  const start = Math.max(oldest, Math.min(row - Math.floor(span / 2), rows.length - span));
  return { first: rows[start], last: rows[Math.min(start + span, rows.length) - 1] };
}

let panels = [], drawn = {};
const darkMode = matchMedia("(prefers-color-scheme: dark)");

async function render() {
  const site = await load("site"), name = view.get("case");
  const machine = findMachine(site.machines, view.get("machine"));
  const entry = (await load(`${machine.id}/cases`)).find((row) => row.name === name);
  byId("story").hidden = !entry;
  if (!entry) throw new Error(`${machine.label} has no results for the case “${name}”.`);
  const data = await load(`${machine.id}/${entry.file}`);
  // A link to a commit that is gone still shows the case, and then says so.
  const known = machine.measured.some((index) => site.commits[index].hash.startsWith(view.get("at")));
  const row = findRow(site, machine, known ? view.get("at") : "");
  const hashAt = (at) => shortHash(site.commits[machine.measured[at]]);

  if (drawn.data !== data) showCase(site, machine, data);
  const settings = { ...commitsShown(machine, data, row, Math.floor(view.get("span"))), isLog: view.get("scale") === "log" };
  const key = JSON.stringify([settings, darkMode.matches]);
  if (drawn.data !== data || drawn.key !== key) {
    for (const each of panels) each.chart.destroy();
    if (drawn.data !== data) {
      panels = data.series.map(panel);
      byId("charts").replaceChildren(...panels.map((each) => each.node));
    }
    const onPick = (at) => view.set({ at: hashAt(at) });
    for (const each of panels) each.chart = drawChart(each.canvas, each.legend, each.series, { ...settings, site, machine, onPick });
  }
  drawn = { data, key };

  for (const { series, chart, output } of panels) {
    moveCursor(chart, machine.measured[row]);
    output.textContent = reading(series, row);
    output.classList.toggle("bad", Boolean(series.faults[row]));
  }
  const commit = site.commits[machine.measured[row]], slider = byId("slider");
  byId("selected").replaceChildren(...commitLine(site, commit));
  Object.assign(slider, { max: machine.measured.length - 1, value: row, ariaValueText: `${shortHash(commit)} ${commit.subject}` });
  slider.oninput = () => {
    view.set({ at: hashAt(slider.valueAsNumber) }, { replace: slider.isMoving });
    slider.isMoving = true;
  };
  slider.onchange = () => { slider.isMoving = false; };
  const sides = { a: machine.id, a_at: hashAt(Math.max(row - 1, 0)), b: machine.id, b_at: hashAt(row) };
  byId("compare").href = `compare.html?${new URLSearchParams(sides)}`;
  for (const id of ["span", "scale"]) byId(id).value = view.get(id);
  if (!known) findRow(site, machine, view.get("at"));
}

view.start(render);
// Another machine has measured other commits.
byId("machine").onchange = ({ target }) => view.set({ machine: target.value, at: "" });
darkMode.onchange = view.refresh;
