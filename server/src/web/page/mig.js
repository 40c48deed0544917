// `gpupower mig set`: the plan, then each node's result and Slurm's new lines.

import { call, persistently } from "./api.js";
import { askToChange, field, showOutcome } from "./change.js";
import { h } from "./dom.js";
import { count, dateTime, list } from "./format.js";
import { button, checkbox, notice, prose, select } from "./parts.js";
import { nameOf } from "./profiles.js";
import { nodeResults, verdict } from "./results.js";

/** @import { Context, MigChangeView, MigPlan, MigRequest } from "./types.js" */

const POLL_MS = 10_000;
const MOST_PARTITIONS = 7;
const RECENT_MS = 24 * 3_600_000;
const LAST_CHANGE_PAUSE_MS = 15_000;

/**
 * Nodes with the same plan share a line.
 * @param {MigPlan} plan
 */
function planLines({ nodes }) {
  const alike = Map.groupBy(nodes, ({ from, to, obstacle }) =>
    obstacle ? `left out, because ${obstacle}` : `each from ${from} to ${to}`,
  );
  const lines = [...alike].map(([text, own]) => {
    const gpus = own.reduce((sum, node) => sum + (node.obstacle ? 0 : node.gpus), 0);
    const names = h("b", null, list(own.map((it) => it.node)));
    return h("li", null, names, ": ", gpus > 0 && `${count(gpus, "GPU")}, `, text);
  });
  return h("ul.results", null, lines);
}

/** @param {MigChangeView} change */
function outcome({ status, slurm_trouble, nodes, lines, next_steps }) {
  const file = (/** @type {string} */ name, /** @type {string[]} */ text) =>
    text.length > 0 && [h("h3", null, name), h("pre", { tabindex: 0 }, text.join("\n"))];
  return [
    status.ok
      ? h(
          "p.notice.warn",
          { role: "alert" },
          h("b", null, "The GPUs are changed. "),
          "Slurm has yet to learn of it.",
        )
      : verdict(status),
    next_steps.length > 0 &&
      h(
        "ol",
        null,
        next_steps.map((step) => h("li", null, prose(step))),
      ),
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
    const change = await persistently(() => call("mig/show", { id, wait_ms: POLL_MS }));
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
    if (!request.count && planned.nodes.every((it) => !it.obstacle && it.from === it.to))
      throw new Error("these GPUs are whole already, so there is nothing to change");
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
      // A node that first reports meanwhile was not in the plan.
      run: () => perform({ ...request, nodes: planned.nodes.map((it) => it.node) }),
    };
  }

  askToChange({ title: "Partition GPUs", form, next: "Show the plan", plan, after: refresh });
}

/**
 * Keeps the last change in sight, since its dialog may have been closed.
 * @param {Context} context
 */
export function watchLastChange({ viewer, watch }) {
  const ask = () => call("mig/show", { id: null, wait_ms: 0 }).catch(() => null);
  const last = watch(async () => (viewer.is_admin ? ask() : null), LAST_CHANGE_PAUSE_MS);
  return () => {
    const change = last.value;
    if (!change || change.started_ms < Date.now() - RECENT_MS) return null;
    const what = `The partitioning that ${change.who} began at ${dateTime(change.started_ms)}`;
    if (!change.completed) return notice("info", `${what} is ${change.status.diag_msg}.`);
    const show = () => showOutcome("The last partitioning", outcome(change));
    return notice(
      "info",
      `${what} has ended. `,
      button("Show its result", show, { class: "link" }),
    );
  };
}
