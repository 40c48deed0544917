// `gpupower mig set`: the plan, then each node's result and Slurm's new lines.

import { call } from "./api.js";
import { askToChange, field, nodeResults, verdict } from "./change.js";
import { h } from "./dom.js";
import { count, list } from "./format.js";
import { checkbox, notice, prose, select } from "./parts.js";
import { nameOf } from "./profiles.js";

/** @import { Context, MigChangeView, MigPlan, MigRequest } from "./types.js" */

const POLL_MS = 10_000;
const MOST_PARTITIONS = 7;

/**
 * Nodes with the same plan share a line.
 * @param {MigPlan} plan
 */
function planLines({ nodes }) {
  /** @type {Map<string, string[]>} */
  const alike = new Map();
  for (const { node, gpus, from, to, obstacle } of nodes) {
    const text = obstacle
      ? `left out, because ${obstacle}`
      : `${count(gpus, "GPU")}, from ${from} to ${to}`;
    const names = alike.get(text) ?? [];
    names.push(node);
    alike.set(text, names);
  }
  return h(
    "ul.results",
    null,
    [...alike].map(([text, names]) => h("li", null, h("b", null, list(names)), `: ${text}`)),
  );
}

/** @param {MigChangeView} change */
function outcome({ status, slurm_trouble, nodes, lines }) {
  const file = (/** @type {string} */ name, /** @type {string[]} */ text) =>
    text.length > 0 && [h("h3", null, name), h("pre", { tabindex: 0 }, text.join("\n"))];
  return [
    verdict(status),
    slurm_trouble !== null && notice("warn", prose(slurm_trouble)),
    nodeResults(
      nodes.map(({ node, result, message }) => [
        node,
        { ok: result === "done", diag_msg: message },
      ]),
    ),
    file("slurm.conf", lines.slurm_conf),
    file("gres.conf", lines.gres_conf),
    lines.replaces.length > 0 && h("p", null, `They take the place of ${list(lines.replaces)}.`),
    lines.notes.map((note) => h("p.muted", null, prose(note))),
  ];
}

/** @param {MigRequest} request */
async function perform(request) {
  const id = await call("mig/set", { request });
  for (;;) {
    const change = await call("mig/show", { id, wait_ms: POLL_MS });
    if (change.completed) return outcome(change);
  }
}

/**
 * @param {Context} context
 * @param {string[] | null} nodes Without them, the whole cluster.
 */
export function partitionGpus({ refresh }, nodes) {
  /** @type {MigRequest} */
  const request = { count: 2, nodes, keep_drained: false };
  /** @type {[string, string][]} */
  const counts = Array.from({ length: MOST_PARTITIONS + 1 }, (_, n) => [
    String(n),
    n ? String(n) : "0 (MIG off)",
  ]);
  const choose = (/** @type {string} */ value) => {
    request.count = Number(value);
  };
  const keep = (/** @type {boolean} */ on) => {
    request.keep_drained = on;
  };
  const form = () => [
    h(
      "p",
      null,
      "Split every GPU of ",
      h("b", null, nodes ? nameOf(nodes) : "the whole cluster"),
      " into equal MIG partitions.",
    ),
    field(
      "Partitions on each GPU",
      select("Partitions on each GPU", counts, String(request.count), choose),
    ),
    h(
      "label",
      null,
      checkbox(request.keep_drained, keep),
      "Leave the nodes drained, to update Slurm's files first",
    ),
  ];

  async function plan() {
    const planned = await call("mig/plan", { request });
    if (planned.refusal !== null) throw new Error(planned.refusal);
    return {
      summary: [
        planLines(planned),
        notice(
          "warn",
          "Any present partitions are destroyed. Slurm starts no job on these nodes meanwhile.",
        ),
      ],
      verb: request.count ? "Partition" : "Turn MIG off",
      isRisky: true,
      run: () => perform(request),
    };
  }

  askToChange({ title: "Partition GPUs", form, next: "Show the plan", plan, after: refresh });
}
