// What needs attention: the faults of `gpupower status`, and the findings of `gpupower gres check`.

import { h } from "./dom.js";
import { count, number, watts } from "./format.js";
import { badge, jobLink, nodesLink, prose } from "./parts.js";

/** @import { View } from "./dom.js" */
/** @import { Tone } from "./parts.js" */
/** @import { GresCheck, GresFinding, GroupTrouble, StatusView, Viewer } from "./types.js" */
/** @typedef {{tone: Tone, kind: string, text: View}} Item */

const MOST_OF_A_KIND = 8;
const MOST_UNFOLDED = 200;
const URGENCY = ["bad", "warn", "info"];

/**
 * @template Fault
 * @param {Tone} tone
 * @param {string} kind
 * @param {Fault[]} faults
 * @param {(fault: Fault) => View} describe
 * @returns {Item[]}
 */
function items(tone, kind, faults, describe) {
  const texts = faults.slice(0, MOST_OF_A_KIND).map(describe);
  const rest = faults
    .slice(MOST_OF_A_KIND, MOST_UNFOLDED)
    .map((it) => h("div", null, describe(it)));
  const more = h("summary", null, `${number(faults.length - MOST_OF_A_KIND)} more`);
  const beyond =
    faults.length > MOST_UNFOLDED &&
    h("p.muted", null, prose("the commands list all with `--json`"));
  if (rest.length) texts.push(h("details", null, more, rest, beyond));
  return texts.map((text) => ({ tone, kind, text }));
}

/**
 * A user may open only their own jobs, and the status does not say whose a job is.
 * @param {Viewer} viewer
 */
function shortfallFor({ is_admin }) {
  return (/** @type {GroupTrouble} */ { group, gpus, granted_w, target_w, reason }) => {
    const job = group.match(/^slurm-(\d+)/)?.[1];
    return [
      job ? ["Job ", is_admin ? jobLink(job) : job] : h("b", null, group),
      ` has ${watts(granted_w)} of ${watts(target_w)} on ${count(gpus, "GPU")}. `,
      h("span.muted", null, prose(reason.replace(/^(throttled|starved): /, ""))),
    ];
  };
}

/** @param {GresFinding} finding */
function gresText({ nodes, file, line, text, message, fix }) {
  return [
    nodes && [nodesLink(nodes), ": "],
    prose(message),
    h(
      "details",
      null,
      h("summary", null, "How to fix it"),
      file &&
        h("p.muted", null, `${file}${line ? `:${line}` : ""} `, text && h("code", null, text)),
      h("p", null, prose(fix)),
    ),
  ];
}

/** @param {GresCheck} gres */
function gresItems({ findings, notes }) {
  const of = (/** @type {Tone} */ tone, /** @type {string} */ severity) => {
    const alike = findings.filter((finding) => finding.severity === severity);
    return items(tone, `gres ${severity}`, alike, gresText);
  };
  return [
    ...of("bad", "error"),
    ...of("warn", "warning"),
    ...of("info", "advice"),
    ...items("info", "gres note", notes, prose),
  ];
}

/**
 * The most urgent first.
 * @param {StatusView} status
 * @param {GresCheck | undefined} gres
 * @param {Viewer} viewer
 */
export function attentionItems(status, gres, viewer) {
  const shortfall = shortfallFor(viewer);
  const onNodes = (/** @type {{nodes: string, message: string}} */ { nodes, message }) => [
    nodesLink(nodes),
    ": ",
    prose(message),
  ];
  const modes = [[status.mode, ""], ...Object.entries(status.node_modes)];
  const all = [
    ...items("bad", "Over limit", status.over_limit, ({ name, headroom_w, limit_w }) => [
      h("b", null, name),
      ` is ${watts(-(headroom_w ?? 0))} over its limit of ${watts(limit_w)}.`,
    ]),
    ...items("bad", "Starved", status.starved, shortfall),
    ...items("bad", "Fault", status.faults, onNodes),
    ...items(
      "bad",
      "Meter",
      status.meters.filter((meter) => meter.fault !== null || meter.is_over_limit),
      ({ domain, fault }) => [
        h("b", null, domain),
        ": ",
        fault === null ? "Its meter has just read more than its limit." : prose(fault),
      ],
    ),
    ...items("info", "Topology", status.warnings, onNodes),
    ...items("warn", "Silent", status.silent, onNodes),
    ...items(
      "warn",
      "Mode",
      modes.filter(([mode]) => mode !== "enforce"),
      ([mode, nodes]) => [
        nodes ? nodesLink(nodes) : "The cluster",
        prose(`: in ${mode} mode, so no limit is enforced until \`gpupower mode enforce\``),
      ],
    ),
    ...items("info", "Throttled", status.throttled, shortfall),
    ...(gres ? gresItems(gres) : []),
  ];
  return all.sort((a, b) => URGENCY.indexOf(a.tone) - URGENCY.indexOf(b.tone));
}

/** @param {Item[]} all */
export function attentionList(all) {
  const line = (/** @type {Item} */ { tone, kind, text }) =>
    h("li", null, badge(tone, kind), h("div", null, text));
  return h("ul.attention", null, all.map(line));
}
