// `gpupower set` and `gpupower unset`, for nodes or a running job.

import { call, completion } from "./api.js";
import { askToChange, field, outcomeOf } from "./change.js";
import { h, withInput } from "./dom.js";
import { count, list } from "./format.js";
import { checkbox } from "./parts.js";

/** @import { Context, Operation, SettingsChange } from "./types.js" */

/** They choose a bundle of limits, and so work on GPUs that offer no profiles. */
const ALWAYS_USEFUL = ["MAX_P", "MAX_Q"];
/** The profiles on offer are those of this many of the nodes. */
const NODES_ASKED = 50;

/**
 * @typedef {object} Target
 * @property {string} name
 * @property {string[]} nodes
 * @property {string} effect
 * @property {string} whenDropped
 * @property {(change: SettingsChange | null) => Promise<Operation>} apply
 */

/**
 * @param {Context} context
 * @param {Target} target
 */
function askForSettings({ viewer, refresh }, { name, nodes, effect, whenDropped, apply }) {
  /** @type {Set<number>} */
  const chosen = new Set();
  let [cap, offered] = ["", new Set()];

  async function load() {
    const views = await call("nodes", { nodes: nodes.slice(0, NODES_ASKED) });
    const gpus = views.flatMap((view) => view.inventory?.gpus ?? []);
    offered = new Set(gpus.flatMap((gpu) => gpu.profiles.map((profile) => profile.id)));
  }

  function form() {
    const shown = viewer.profiles.filter(
      (it) => offered.has(it.id) || ALWAYS_USEFUL.includes(it.name),
    );
    const boxes = shown.map(({ id, name }) => {
      const toggle = (/** @type {boolean} */ on) => (on ? chosen.add(id) : chosen.delete(id));
      return h("label", { key: name }, checkbox(chosen.has(id), toggle), name);
    });
    const oninput = withInput((input) => {
      cap = input.value;
    });
    return [
      h("p", null, "For ", h("b", null, name), `. ${effect}`),
      h("fieldset", null, h("legend", null, "Profiles"), h("div.choices", null, boxes)),
      field("Cap", h("input", { value: cap, oninput, placeholder: "500W or 80%" })),
      h("p.muted", null, `These replace the present setting. With neither, ${whenDropped}.`),
    ];
  }

  function plan() {
    const names = viewer.profiles.filter(({ id }) => chosen.has(id)).map((it) => it.name);
    const limit = cap.trim();
    /** @type {SettingsChange | null} */
    const change =
      names.length || limit
        ? { profiles: { set: [...chosen] }, cap: limit ? { set: limit } : "clear" }
        : null;
    const settings = `${names.join(", ") || "no profiles"}, with ${limit ? `a cap of ${limit}` : "no cap"}`;
    return {
      summary: change
        ? h("p", null, "Set ", h("b", null, name), " to ", h("b", null, settings), `? ${effect}`)
        : h("p", null, "Drop the setting of ", h("b", null, name), `, so that ${whenDropped}?`),
      verb: change ? "Set profiles" : "Drop the setting",
      run: async () => outcomeOf(await completion(apply(change))),
    };
  }

  askToChange({ title: "Set profiles", form, load, plan, after: refresh });
}

/** @param {string[]} nodes */
export function nameOf(nodes) {
  return nodes.length > 1 ? `${count(nodes.length, "node")} (${list(nodes, 8)})` : list(nodes);
}

/**
 * @param {Context} context
 * @param {string[]} nodes
 */
export function setNodeProfiles(context, nodes) {
  askForSettings(context, {
    name: nameOf(nodes),
    nodes,
    effect: "The profiles go to jobs that ask for none, and the cap is a ceiling for all.",
    whenDropped: "jobs there get only their own options",
    apply: (change) => call("nodes/set", { nodes, change }),
  });
}

/**
 * @param {Context} context
 * @param {number} job
 * @param {string[]} nodes
 */
export function setJobProfiles(context, job, nodes) {
  askForSettings(context, {
    name: `job ${job}`,
    nodes,
    effect: "It applies at once, within the rules of the job's pool.",
    whenDropped: "the job gets its own options back",
    apply: (change) => call("jobs/set", { job: String(job), change }),
  });
}
