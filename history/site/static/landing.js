// The landing page's table of cases: search, filters and sorting.
"use strict";

const blank = (why) => el("small", {}, why);
const figure = (text, kind = "") => el("span", { class: `figure ${kind}` }, text);
const loses = (row) => [row.gpu, row.wall].some((best) => best && best.ratio < 1);
const STATUS = { open: "▲ regressed", accepted: "◆ accepted", upgrade: "● moved at an upgrade" };

const FILTERS = {
  "": () => true,
  losing: loses,
  ...Object.fromEntries(Object.keys(STATUS).map((status) => [status, (row) => row.status.includes(status)])),
  timed: (row) => row.time,
};

function speedUp(row, best) {
  if (!best) return blank(row.compared ? "no peer" : "not compared");
  const text = best.ratio < 1 ? figure(`▼ ${best.ratio.toFixed(3)}×`, "bad") : figure(times(best.ratio));
  return [text, " ", blank(best.peer)];
}

function measured(entry, why) {
  if (!entry) return blank(why);
  return [entry.fault ? figure(`✕ ${entry.fault}`, "bad") : figure(shown(entry.value, entry.unit)), " ", entry.title !== "error" && blank(entry.title)];
}

// Values in different units are not comparable, so each unit sorts on its own. A fault is the worst.
const byUnit = (entry) => entry && [Number(Boolean(entry.fault)), entry.unit, entry.value ?? 0];

const COLUMNS = {
  case: {
    title: "case",
    key: (row) => [row.name],
    cell: (row, machine) => [
      el("a", { href: caseUrl(machine.id, row.name) }, row.title), " ",
      el("small", {}, row.family, row.status.map((status) => [" ", figure(STATUS[status], status)])),
    ],
  },
  time: { title: "time", key: (row) => byUnit(row.time), cell: (row) => measured(row.time, "not timed") },
  gpu: { title: "GPU speed-up", key: (row) => row.gpu && [row.gpu.ratio], cell: (row) => speedUp(row, row.gpu) },
  wall: { title: "wall speed-up", key: (row) => row.wall && [row.wall.ratio], cell: (row) => speedUp(row, row.wall) },
  floor: {
    title: "over the floor",
    key: (row) => row.floor && [row.floor],
    cell: (row) => (row.floor ? figure(times(row.floor)) : blank(row.compared ? "no floor" : "not compared")),
  },
  error: { title: "error", key: (row) => byUnit(row.error), cell: (row) => measured(row.error, "not checked") },
  share: {
    title: "tolerance used",
    key: (row) => byUnit(row.share),
    cell: (row) => measured(row.share && { ...row.share, title: row.tolerance && `limit: ${row.tolerance}` }, "no tolerance"),
  },
};

/** Blank cells come last in either direction. */
function sorted(rows, { key }, sign) {
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  return rows.toSorted((first, second) => {
    const a = key(first), b = key(second);
    if (!a || !b) return !a - !b;
    return sign * (a.map((part, i) => compare(part, b[i])).find(Boolean) ?? 0);
  });
}

const titles = Object.values(COLUMNS).map((column) => column.title);
const headers = Object.entries(COLUMNS).map(([name, { title }]) => {
  const button = el("button", {}, title);
  button.onclick = () => view.set({ sort: view.get("sort") === name ? `-${name}` : name });
  return el("th", { scope: "col", "data-name": name }, button);
});
byId("case-titles").append(...headers);
bindSearch(byId("search"));

view.start(async () => {
  const machines = [...byId("machine").options].map(({ value }) => ({ id: value }));
  const machine = findMachine(machines, view.get("machine"));
  const every = await load(`${machine.id}/cases`);
  const [query, family, show, sort] = ["q", "family", "show", "sort"].map(view.get);
  const families = [...new Set([...every.map((row) => row.family), family])].filter(Boolean);
  fill(byId("family"), [["", "all"], ...families.map((name) => [name, name])], family);
  byId("machine").value = machine.id;
  byId("show").value = show;
  byId("search").value = query;

  let rows = every.filter(FILTERS[show] ?? FILTERS[""]);
  rows = rows.filter((row) => (!family || row.family === family) && hasWords(row.name, query));
  const name = sort.replace(/^-/, ""), direction = name === sort ? "ascending" : "descending";
  if (Object.hasOwn(COLUMNS, name)) rows = sorted(rows, COLUMNS[name], name === sort ? 1 : -1);
  for (const header of headers) header.ariaSort = header.dataset.name === name ? direction : null;

  byId("count").textContent = `${rows.length} of ${every.length} cases`;
  const cells = (row) => Object.values(COLUMNS).map((column) => column.cell(row, machine));
  fillRows(byId("case-rows"), byId("more"), rows, (row) => tableRow(titles, cells(row)));
});
