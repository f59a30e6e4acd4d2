// What asv_pages.py makes asv's own scripts call.
"use strict";

const asvExtras = {
  escaped: (text) => $("<span/>").text(text).html(),

  /** jQuery leaves out an attribute that is null. */
  commitLink: (url) => ($.asv.main_json.show_commit_url ? url : null),

  /** The machines whose environment is among `state`, which has one value or a list for each parameter. */
  machines(state) {
    const fits = ({ params }) => Object.entries(params).every(([key, value]) => [state[key]].flat().includes(value));
    return [...new Map($.asv.main_json.case_views.filter(fits).map((each) => [each.id, each])).values()];
  },

  caseAnchor(benchmark, index, machine) {
    const query = new URLSearchParams({ machine: machine.id, case: $.asv.main_json.benchmarks[benchmark].cases[index ?? 0] });
    return $("<a class='case-link'/>").attr("href", `case.html?${query}`);
  },

  caseLink(benchmark, index, state) {
    return this.machines(state).slice(0, 1).map((each) => this.caseAnchor(benchmark, index, each).text("case view"));
  },

  /** Beside the graph, a link to the view of each case that it draws. */
  listCases(benchmark, state, selection) {
    const { params, cases, measured_on: measuredOn } = $.asv.main_json.benchmarks[benchmark];
    let indices = [0];
    params.forEach((values, axis) => {
      indices = indices.flatMap((index) => selection[axis + 1].map((chosen) => index * values.length + chosen));
    });
    $("#case-views").remove();
    const box = $("<div id='case-views'/>").insertAfter("#graphdisplay-navigation-params");
    const body = $.asv.ui.make_panel(box, "case views");
    const machines = this.machines(state).filter((each) => measuredOn.includes(each.id));
    for (const machine of machines) {
      for (const index of indices) {
        const title = cases[index].replace(/^[^/]*\//, "");
        body.append(this.caseAnchor(benchmark, index, machine).text(machines[1] ? `${title} on ${machine.label}` : title));
      }
    }
  },

  /** asv fits the y axis tightly to all but times and bytes, with three digits, and names no commit. */
  fixAxes({ xaxis, yaxis }, graphs) {
    if (!yaxis.transform && graphs.length) {
      const margin = Math.max(0.1 * (yaxis.max - yaxis.min), 0.05 * Math.abs(yaxis.max)) || 1;
      const isFromZero = yaxis.min === 0 && yaxis.max > 0 && /seconds|bytes/.test(yaxis.axisLabel);
      if (!isFromZero) Object.assign(yaxis, { min: yaxis.min - margin, max: yaxis.max + margin });
    }
    if (xaxis.axisLabel === "commits") {
      const { revision_to_date: dates } = $.asv.main_json;
      const measured = [...new Set(graphs.flatMap(({ data }) => data.map(([revision]) => revision)))].sort((a, b) => a - b);
      xaxis.ticks = ({ min, max }) => {
        const gap = (max - min) / Math.max(1, Math.floor($("#main-graph").width() / 130)), ticks = [];
        for (const revision of measured.filter((each) => each >= min && each <= max)) {
          const label = `${$.asv.get_commit_hash(revision)}<br>${$.asv.format_date_yyyymmdd(new Date(dates[revision]))}`;
          if (!ticks.length || revision - ticks.at(-1)[0] >= gap) ticks.push([revision, label]);
        }
        return ticks;
      };
      xaxis.autoscaleMargin = 0.02;
    }
  },
};
