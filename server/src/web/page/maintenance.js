// `gpupower maintenance`: hands nodes to an engineer, and takes them back.

import { call, completion } from "./api.js";
import { askToChange, field, input, millisecondsOf } from "./change.js";
import { h } from "./dom.js";
import { dateTime } from "./format.js";
import { button, card, nodesLink, prose } from "./parts.js";
import { nameOf } from "./profiles.js";
import { consequences, outcomeOf } from "./results.js";

/** @import { Context, MaintenanceView } from "./types.js" */

/**
 * @param {Context} context
 * @param {string[]} nodes
 */
export function startMaintenance({ refresh }, nodes) {
  let hours = "";
  const type = (/** @type {string} */ text) => {
    hours = text;
  };
  const what = () =>
    h(
      "p",
      null,
      "gpupower leaves the GPUs of ",
      h("b", null, nameOf(nodes)),
      " alone, and the budget counts them at full power. Slurm still starts jobs there unless you drain them.",
    );
  const form = () => [
    what(),
    field("Hours", input(hours, type, { placeholder: "Until it is ended" })),
  ];
  async function plan() {
    const request = { nodes, length_ms: millisecondsOf(hours) };
    const { losses } = await call("maintenance/start", { ...request, dry_run: true });
    return {
      summary: [what(), consequences({ losses, doubts: [] })],
      verb: "Start maintenance",
      run: async () =>
        outcomeOf(await completion(call("maintenance/start", { ...request, dry_run: false }))),
    };
  }
  askToChange({ title: "Maintenance", form, plan, after: refresh });
}

/**
 * @param {Context} context
 * @param {MaintenanceView} maintenance
 */
function endMaintenance({ refresh }, { nodes, who }) {
  const request = async () => {
    const found = await call("gpus/find", {
      filter: { search: `${nodes},` },
      offset: 0,
      limit: 0,
      with_node_names: true,
    });
    return call("maintenance/end", { nodes: found.node_names });
  };
  const plan = () => ({
    summary: h(
      "p",
      null,
      "Take ",
      h("b", null, nodes),
      ` back from ${who}? gpupower then sets the GPUs' limits again.`,
    ),
    verb: "End maintenance",
    run: async () => outcomeOf(await completion(request())),
  });
  askToChange({ title: "End maintenance", plan, after: refresh });
}

/**
 * @param {Context} context
 * @param {MaintenanceView[]} all
 */
export function maintenanceCard(context, all) {
  const line = (/** @type {MaintenanceView} */ it) => {
    const end = it.until_ms === null ? "until it is ended" : `until ${dateTime(it.until_ms)}`;
    const text = [
      nodesLink(it.nodes),
      ": ",
      prose(it.message),
      h("p.muted", null, `For ${it.who}, ${end}`),
    ];
    return h(
      "li",
      null,
      h("div", null, text),
      context.mayAdminister && button("End…", () => endMaintenance(context, it)),
    );
  };
  return all.length > 0 && card("Maintenance", null, h("ul.rows", null, all.map(line)));
}
