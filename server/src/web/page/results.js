// How a change went, and who loses power by it. Only what has wholly happened is green.

import { h } from "./dom.js";
import { count, list, watts } from "./format.js";
import { badge, codeSpans, notice, prose } from "./parts.js";

/** @import { Loss, Operation, Preview, Status } from "./types.js" */

/**
 * @param {Status} status
 * @returns {["good" | "warn" | "bad", string]}
 */
function rating({ ok, is_partial }) {
  if (!ok) return ["bad", "Failed"];
  return is_partial ? ["warn", "Not fully in effect"] : ["good", "Done"];
}

/**
 * Nodes with the same result share a line.
 * @param {[node: string, status: Status][]} results
 */
export function nodeResults(results) {
  const alike = Map.groupBy(results, ([, status]) => status.diag_msg);
  const lines = [...alike].map(([message, own]) => {
    const [tone] = rating(own[0]?.[1] ?? { ok: true, diag_msg: "" });
    const mark = { bad: "not done", warn: "not as asked", good: "" }[tone];
    const names = h("b", null, list(own.map(([node]) => node)));
    const line = h("li", null, mark && [badge(tone, mark), " "], names, ": ", codeSpans(message));
    return { line, rank: ["bad", "warn", "good"].indexOf(tone) };
  });
  lines.sort((a, b) => a.rank - b.rank);
  return h(
    "ul.results",
    null,
    lines.map((it) => it.line),
  );
}

/** @param {Status} status */
export function verdict(status) {
  const [tone, word] = rating(status);
  const text = [h("b", null, `${word}: `), codeSpans(status.diag_msg)];
  return h(`p.notice.${tone}`, { role: "alert" }, text);
}

/**
 * @param {Loss[]} losses
 * @param {string} verb
 */
function lossLines(losses, verb) {
  const line = (/** @type {Loss} */ { group, gpus, lost_w }) =>
    h(
      "li",
      null,
      h("b", null, group.replace(/^slurm-/, "Job ")),
      ` ${verb} ${watts(lost_w)} on ${count(gpus, "GPU")}`,
    );
  return h("ul.results", null, losses.map(line));
}

/**
 * For a confirmation.
 * @param {Preview} preview
 */
export function consequences({ losses, doubts }, verb = "will lose") {
  return [
    doubts.map((text) => notice("warn", prose(text))),
    losses.length ? lossLines(losses, verb) : h("p.muted", null, "No job or group loses power."),
  ];
}

/** @param {Operation} operation */
export function outcomeOf({ status, node_statuses, losses, from_ms }) {
  const verb = from_ms === undefined ? "loses" : "will lose, if it still runs,";
  return [verdict(status), nodeResults(Object.entries(node_statuses)), lossLines(losses, verb)];
}
