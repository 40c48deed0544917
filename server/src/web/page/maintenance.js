// `gpupower maintenance`: hands nodes to an engineer, and takes them back.

import { call, completion } from "./api.js";
import { askToChange, field, input, millisecondsOf } from "./change.js";
import { h } from "./dom.js";
import { dateTime } from "./format.js";
import { button, card, nodesLink, notice, prose } from "./parts.js";
import { nameOf } from "./profiles.js";
import { consequences, outcomeOf } from "./results.js";

/** @import { Context, MaintenanceView } from "./types.js" */

/** @param {string} hostlist */
async function namesIn(hostlist) {
  const filter = { search: `${hostlist},` };
  const found = await call("gpus/find", { filter, offset: 0, limit: 0, with_node_names: true });
  return found.node_names;
}

/** @param {MaintenanceView} maintenance */
function terms({ who, until_ms }) {
  return `${who}, ${until_ms === null ? "until it is ended" : `until ${dateTime(until_ms)}`}`;
}

/** @param {string[]} nodes */
async function maintenanceOf(nodes) {
  const { maintenance } = await call("status", {});
  const names = await Promise.all(maintenance.map((it) => namesIn(it.nodes)));
  const wanted = new Set(nodes);
  return maintenance.filter((_, at) => names[at]?.some((name) => wanted.has(name)));
}

/**
 * Throws unless these nodes' maintenance is still the one that was confirmed.
 * @param {string[]} nodes
 * @param {MaintenanceView[]} confirmed
 */
async function checkUnchanged(nodes, confirmed) {
  const marks = (/** @type {MaintenanceView[]} */ all) =>
    [...new Set(all.map((it) => `${it.who} ${it.since_ms} ${it.until_ms}`))].sort().join();
  if (marks(await maintenanceOf(nodes)) !== marks(confirmed))
    throw new Error(
      "someone else has just changed this maintenance, so your change was not made; review it again",
    );
}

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
    const present = await maintenanceOf(nodes);
    const replaced = present.map((it) =>
      notice("warn", `This replaces the maintenance of ${it.nodes} for ${terms(it)}.`),
    );
    async function run() {
      await checkUnchanged(nodes, present);
      return outcomeOf(await completion(call("maintenance/start", { ...request, dry_run: false })));
    }
    return {
      summary: [what(), replaced, consequences({ losses, doubts: [] })],
      verb: "Start maintenance",
      run,
    };
  }
  askToChange({ title: "Maintenance", form, plan, after: refresh });
}

/**
 * @param {Context} context
 * @param {MaintenanceView} maintenance
 */
function endMaintenance({ refresh }, maintenance) {
  const { nodes, who } = maintenance;
  const request = async () => {
    const names = await namesIn(nodes);
    await checkUnchanged(names, [maintenance]);
    return call("maintenance/end", { nodes: names });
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
    const text = [
      nodesLink(it.nodes),
      ": ",
      prose(it.message),
      h("p.muted", null, `For ${terms(it)}`),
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
