// Two measured commits side by side, each on a machine of its own choice.
"use strict";

const TITLES = ["case", "series", "A", "B", "change"];

async function side(site, name, machineId, hash) {
  const machine = findMachine(site.machines, machineId);
  fill(byId(name), site.machines.map((each) => [each.id, each.label]), machine.id);
  const commits = machine.measured.map((index) => site.commits[index]);
  const options = commits.toReversed().map((each) => [shortHash(each), `${shortHash(each)} ${each.date} ${each.subject}`]);
  fill(byId(`${name}_at`), options, "");
  const row = findRow(site, machine, hash(commits)), commit = commits[row];
  byId(`${name}_at`).value = shortHash(commit);
  byId(`${name}-about`).replaceChildren(el("span", {}, commitLine(site, commit)));
  return { machine, commit, host: machine.hosts[row], values: await load(`${machine.id}/at/${commit.hash}`) };
}

/** A value is a number, the name of a fault, or absent. `size` sorts the worst first. */
function change(a, b, threshold, isByHost) {
  if (a == null || b == null) return { kind: "alone", size: 1, text: `only on ${a == null ? "B" : "A"}` };
  if (a === b) return { kind: "same", size: 1, text: "the same" };
  if (typeof b === "string") return { kind: "worse", size: Infinity, text: "▲ fails" };
  if (typeof a === "string") return { kind: "better", size: 0, text: "▼ mended" };
  if (isByHost) return { kind: "hosts", size: 1, text: "from two hosts" };
  const isRatio = a > 0 && b > 0, size = isRatio ? b / a : b > a ? Number.MAX_VALUE : 0;
  const factor = isRatio ? `${times(Math.max(size, 1 / size))} ` : "";
  if (size > 1 + threshold) return { kind: "worse", size, text: `▲ ${factor}worse` };
  if (size < 1 / (1 + threshold)) return { kind: "better", size, text: `▼ ${factor}better` };
  return { kind: "same", size, text: `${times(size)} A` };
}

const SHOWN = { "": ["worse", "better"], both: ["worse", "better", "same", "hosts"] };
SHOWN.every = [...SHOWN.both, "alone"];

function toRow({ series, a, b, kind, text, link }) {
  const cell = (value) =>
    value == null ? el("small", {}, "not measured")
    : typeof value === "string" ? el("span", { class: "bad" }, `✕ ${value}`)
    : el("span", { class: "figure" }, shown(value, series.unit));
  const verdict = el("span", { class: `figure ${{ worse: "bad", better: "good" }[kind] ?? ""}` }, text);
  const name = [el("a", { href: link }, series.caseTitle), " ", el("small", {}, series.family)];
  return tableRow(TITLES, [name, series.title, cell(a), cell(b), verdict]);
}

byId("titles").append(...TITLES.map((title) => el("th", { scope: "col" }, title)));
bindSearch(byId("search"));

view.start(async () => {
  byId("rows").replaceChildren();
  const [site, { cases, benchmarks, series }] = await Promise.all([load("site"), load("series")]);
  const b = await side(site, "b", view.get("b"), () => view.get("b_at"));
  // By default A is B's commit on another machine, or the one measured before it on the same.
  const a = await side(site, "a", view.get("a") || b.machine.id, (commits) => {
    const at = commits.indexOf(b.commit), isSame = (view.get("a") || b.machine.id) === b.machine.id;
    return view.get("a_at") || (at < 0 ? "" : commits[isSame ? Math.max(at - 1, 0) : at].hash);
  });
  byId("show").value = view.get("show");
  byId("search").value = view.get("q");

  // Between two machines, their hosts are what is being compared.
  const isNewHost = a.machine === b.machine && a.host !== b.host;
  const rows = series.map(([caseIndex, benchmarkIndex], i) => {
    const about = { ...cases[caseIndex], ...benchmarks[benchmarkIndex] }, pair = { a: a.values[i], b: b.values[i] };
    const { machine, commit } = pair.b == null ? a : b;
    const link = caseUrl(machine.id, about.name, { at: shortHash(commit) });
    return { series: about, link, ...pair, ...change(pair.a, pair.b, about.threshold, isNewHost && about.isRawWallTime) };
  }).filter((row) => (row.a ?? row.b) != null && hasWords(`${row.series.name} ${row.series.title}`, view.get("q")));

  const count = (kind) => rows.filter((row) => row.kind === kind).length;
  byId("count").textContent = `B against A: ${count("worse")} worse, ${count("better")} better, `
    + `${count("same")} within their threshold, ${count("alone")} measured on one side only.`
    + (count("hosts") ? ` Wall times from two hosts are not judged: ${count("hosts")}.` : "");
  const kinds = SHOWN[view.get("show")] ?? SHOWN[""];
  const chosen = rows.filter((row) => kinds.includes(row.kind)).sort((x, y) => (y.size > x.size) - (y.size < x.size));
  fillRows(byId("rows"), byId("more"), chosen, toRow);
});

for (const name of ["a", "b"]) {
  // Choosing for one side leaves the other side's machine as it is.
  byId(name).onchange = () => view.set({ a: byId("a").value, b: byId("b").value, [`${name}_at`]: "" });
}
