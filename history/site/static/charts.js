// One series of a case as a Chart.js chart. Its x is a commit's index in the branch.
"use strict";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const STATUS_COLOURS = { open: "bad", accepted: "warn", upgrade: "peer" };
// Faults differ in shape and peers in dash, so colour alone never tells them apart.
const FAULT_MARKS = {
  "gives NaN": { shape: "triangle", sign: "△" },
  "out of tolerance": { shape: "rect", sign: "□" },
};
const faultMark = (fault) => FAULT_MARKS[fault] ?? { shape: "crossRot", sign: "✕" };
const PEER_DASHES = [[8, 4], [2, 3], [10, 3, 2, 3], [4, 4], [14, 4], [8, 3, 2, 3, 2, 3]];
const REFERENCE_COLOURS = { peer: "peer", floor: "faint", limit: "bad", accepted: "warn" };
// A line further off than this factor would flatten the series.
const NEAR = 1.6;

/** The y axis' range. Its margin keeps a constant off the frame, and noise from looking like a change. */
function yRange(values, references, isLog) {
  const low = Math.min(...values), high = Math.max(...values);
  const isNear = ({ kind, value }) => isLog || kind === "limit" || (value <= NEAR * high && value >= low / NEAR);
  const all = [low, high, ...references.filter(isNear).map((each) => each.value)];
  const min = Math.min(...all), max = Math.max(...all);
  if (isLog) return { min: min / 1.5, max: max * 1.5 };
  const margin = Math.max(0.15 * (max - min), 0.08 * Math.abs(max));
  return { min: min - (min || max ? margin : 0.15), max: max + (min || max ? margin : 1.15) };
}

/** The largest round number up to `most`. Chart.js' own choice can leave an axis with one tick. */
function roundStep(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * ([5, 2].find((digit) => digit * power <= most) ?? 1);
}

/** Evenly spread over the axis, and each at a measured commit. */
function commitTicks(indices, most) {
  const gap = (indices.at(-1) - indices[0]) / most, ticks = [];
  for (const value of indices.toReversed()) {
    if (!ticks.length || ticks[0].value - value >= gap) ticks.unshift({ value });
  }
  return ticks;
}

function rangeBox({ good, bad, status, label }, { first, last }) {
  const tint = colour(STATUS_COLOURS[status]);
  const box = {
    type: "box", xMin: good + 0.5, xMax: bad + 0.5, backgroundColor: `${tint}22`, borderColor: tint,
    borderWidth: 1, borderDash: status === "open" ? [] : [4, 3], drawTime: "beforeDatasetsDraw",
  };
  // The label stands within a wide band, and else on the side that has more room.
  const isRight = good - first > last - bad;
  const isWide = bad - good > (last - first) / 3;
  const text = {
    type: "label", content: label, color: tint, font: { size: 11 }, padding: 3,
    xValue: Math.min(Math.max(isRight ? box.xMin : box.xMax, first), last), yScaleID: "marks", yValue: status === "open" ? 0 : 0.1,
    position: { x: isRight === isWide ? "start" : "end", y: "end" },
  };
  return bad >= first && good < last ? [box, text] : [];
}

function legendEntry({ name, value, tint, dash }, unit, { min, max }) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  line.setAttribute("d", "M0 4H32");
  Object.assign(line.style, { stroke: tint, strokeWidth: 2, strokeDasharray: dash.join(" ") });
  const place = value > max ? " (above the chart)" : value < min ? " (below the chart)" : "";
  return el("li", {}, svg, `${name}: ${shown(value, unit)}`, el("small", {}, place));
}

/**
 * Draws `series` between the commits `first` and `last`, and fills `legend`.
 * `series.values` and `series.faults` go by the rows of `machine.measured`.
 */
function drawChart(canvas, legend, series, { site, machine, first, last, isLog, onPick }) {
  const points = machine.measured
    .map((x, row) => ({ x, row, y: series.values[row], fault: series.faults[row] }))
    .filter(({ x, y, fault }) => x >= first && x <= last && (y !== null || fault));
  const values = points.map(({ y }) => y).filter((y) => y !== null);
  let peers = 0;
  const references = series.references.map((each) => ({
    ...each,
    tint: colour(REFERENCE_COLOURS[each.kind]),
    dash: each.kind === "peer" ? PEER_DASHES[peers++ % PEER_DASHES.length] : each.kind === "floor" ? [] : [6, 2],
  }));
  isLog &&= values.length > 0 && [...values, ...references.map((each) => each.value)].every((y) => y > 0);
  const range = yRange(values.length ? values : [0], references, isLog);
  const [size, unitName] = scaledUnit(Math.max(...values.map(Math.abs), 0), series.unit);
  const faults = points.filter((point) => point.fault);
  const isNewHost = (point) => series.newHosts.includes(point.row);

  const line = {
    // A null breaks the line, so a commit that failed never looks healthy.
    data: points, borderColor: colour("link"), backgroundColor: colour("link"), borderWidth: 1.5,
    pointRadius: points.length > 80 ? 1 : 3,
    segment: { borderColor: ({ p1DataIndex }) => (isNewHost(points[p1DataIndex]) ? "transparent" : undefined) },
  };
  const marks = {
    data: faults.map((point) => ({ ...point, y: 0.92 })), yAxisID: "marks", showLine: false,
    pointStyle: faults.map((point) => faultMark(point.fault).shape), pointRadius: 5, pointHoverRadius: 7,
    borderColor: colour("bad"), backgroundColor: "transparent", borderWidth: 2,
  };
  const annotations = [
    { id: "cursor", type: "line", scaleID: "x", value: last, borderColor: colour("ink"), borderWidth: 1, borderDash: [2, 2] },
    ...references.map(({ value, tint, dash }) => (
      { type: "line", scaleID: "y", value, borderColor: tint, borderDash: dash, borderWidth: 1.5, drawTime: "beforeDatasetsDraw" }
    )),
    ...[...series.ranges, ...machine.upgrades].flatMap((each) => rangeBox(each, { first, last })),
  ];
  legend.replaceChildren(
    ...references.map((each) => legendEntry(each, series.unit, range)),
    ...(points.slice(1).some(isNewHost) ? [el("li", {}, "The line breaks where the host changes.")] : []),
    ...[...new Set(faults.map((point) => point.fault))].map((fault) => el("li", { class: "bad" }, `${faultMark(fault).sign} ${fault}`)),
  );

  const axis = { grid: { color: colour("rule") }, border: { color: colour("faint") } };
  const ticks = { color: colour("faint"), font: { size: 11 } };
  const margin = Math.max(0.5, 0.02 * (last - first));
  const x = {
    ...axis, type: "linear", min: first - margin, max: last + margin,
    afterBuildTicks(scale) {
      const indices = machine.measured.filter((index) => index >= first && index <= last);
      scale.ticks = commitTicks(indices, Math.max(1, (scale.chart.width - 110) / 85));
    },
    ticks: { ...ticks, autoSkip: false, maxRotation: 0, callback: (index) => [shortHash(site.commits[index]), site.commits[index].date] },
    afterFit(scale) { scale.paddingRight = 34; },
  };
  const y = {
    ...axis, ...range, type: isLog ? "logarithmic" : "linear",
    title: { display: true, text: unitName === "×" ? "ratio" : unitName, color: colour("faint") },
    ticks: {
      ...ticks, stepSize: roundStep((range.max - range.min) / 3), includeBounds: false,
      callback(value) {
        const isMargin = value === range.min || value === range.max || (value < 0 && values.every((each) => each >= 0));
        return isMargin ? null : shown(value / size, "");
      },
    },
    // With one width, the charts' commit axes line up.
    afterFit(scale) { scale.width = 68; },
  };
  const tooltip = {
    displayColors: false,
    callbacks: {
      title: ([{ raw }]) => `${shortHash(site.commits[raw.x])} ${site.commits[raw.x].date}`,
      label: ({ raw }) => [site.commits[raw.x].subject, reading(series, raw.row)],
    },
    filter: (_, index) => index === 0,
  };
  return new Chart(canvas, {
    type: "line",
    data: { datasets: [line, marks] },
    options: {
      animation: false, maintainAspectRatio: false,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      onClick: (_, [hit]) => hit && onPick(hit.element.$context.raw.row),
      scales: { x, y, marks: { axis: "y", display: false, min: 0, max: 1 } },
      plugins: { legend: { display: false }, tooltip, annotation: { annotations } },
    },
  });
}

function moveCursor(chart, index) {
  chart.options.plugins.annotation.annotations[0].value = index;
  chart.update();
}

/** A series at one row of `machine.measured`, in words. */
function reading(series, row) {
  const value = series.values[row], fault = series.faults[row];
  const parts = [value !== null && shown(value, series.unit), fault && `${faultMark(fault).sign} ${fault}`];
  return parts.filter(Boolean).join(" ") || "not measured";
}
