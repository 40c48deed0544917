// `gpupower set` and `gpupower unset`, for nodes or a running job.

import { call, completion } from "./api.js";
import { askToChange, field, input } from "./change.js";
import { h } from "./dom.js";
import { count, list } from "./format.js";
import { button, checkbox, empty, facts } from "./parts.js";
import { consequences, outcomeOf } from "./results.js";

/** @import { Context, Operation, PresentSetting, Setting, SettingsChange, Subject, Viewer } from "./types.js" */

/** They choose a bundle of limits, and so work on GPUs that offer no profiles. */
const ALWAYS_USEFUL = ["MAX_P", "MAX_Q"];
/** The profiles on offer are those of this many of the nodes. */
const NODES_ASKED = 50;

/**
 * @typedef {object} Target
 * @property {string} name
 * @property {Subject} subject
 * @property {string[]} nodes
 * @property {string} effect
 * @property {string} whenDropped
 * @property {(change: SettingsChange | null) => Promise<Operation>} apply
 */

/**
 * What is in force: a job that names no profiles has those of its site, pool or node.
 * @param {PresentSetting} present
 * @returns {Setting}
 */
function inForce(present, setting = present.setting) {
  return setting.profiles.length ? setting : { ...setting, profiles: present.default_profiles };
}

/**
 * @param {Viewer} viewer
 * @param {Setting} setting
 */
function describe(viewer, { profiles, cap }) {
  const names = viewer.profiles.filter(({ id }) => profiles.includes(id)).map((it) => it.name);
  return `${names.join(", ") || "no profiles"}, with ${cap ? `a cap of ${cap}` : "no cap"}`;
}

/** The form's fields. Each starts at what all the nodes have in common, and counts only once it is edited. */
class Fields {
  /** @param {PresentSetting[]} present */
  constructor(present) {
    const settings = present.map((it) => inForce(it));
    const common = (/** @type {keyof Setting} */ key) =>
      settings.every((it) => String(it[key]) === String(settings[0]?.[key]));
    this.present = present;
    this.profiles = new Set(common("profiles") ? settings[0]?.profiles : []);
    this.cap = (common("cap") && settings[0]?.cap) || "";
    this.capsDiffer = !common("cap");
    this.edited = { profiles: false, cap: false };
  }

  /** @returns {SettingsChange} */
  change() {
    const [cap, profiles] = [this.cap.trim(), [...this.profiles].sort((a, b) => a - b)];
    const differs = (/** @type {keyof Setting} */ key, /** @type {unknown} */ value) =>
      this.edited[key] &&
      this.present.some((it) => String(inForce(it)[key] ?? "") !== String(value));
    return {
      profiles: differs("profiles", profiles) ? { set: profiles } : "keep",
      cap: differs("cap", cap) ? (cap ? { set: cap } : "clear") : "keep",
    };
  }
}

/**
 * @param {Setting} setting
 * @param {SettingsChange} change
 */
function changed(setting, { profiles, cap }) {
  const newCap = typeof cap === "object" ? cap.set : null;
  return {
    profiles: profiles === "keep" ? setting.profiles : profiles.set,
    cap: cap === "keep" ? setting.cap : newCap,
  };
}

/**
 * @param {Context} context
 * @param {Target} target
 */
function askForSettings({ viewer, refresh }, { name, subject, nodes, effect, whenDropped, apply }) {
  /** @type {Fields | undefined} */
  let fields;
  let [offered, wantsDrop] = [new Set(), false];
  const present = () => call("web/settings", { subject });

  async function load() {
    const views = await call("nodes", { nodes: nodes.slice(0, NODES_ASKED) });
    const gpus = views.flatMap((view) => view.inventory?.gpus ?? []);
    fields = new Fields(await present());
    offered = new Set([
      ...gpus.flatMap((gpu) => gpu.profiles.map((it) => it.id)),
      ...fields.profiles,
    ]);
  }

  function form() {
    const own = fields;
    if (!own) return empty("Loading…");
    const shown = viewer.profiles.filter(
      (it) => offered.has(it.id) || ALWAYS_USEFUL.includes(it.name),
    );
    const boxes = shown.map(({ id, name }) => {
      const toggle = (/** @type {boolean} */ on) => {
        own.profiles[on ? "add" : "delete"](id);
        own.edited.profiles = true;
      };
      return h("label", { key: name }, checkbox(own.profiles.has(id), toggle), name);
    });
    const type = (/** @type {string} */ text) => {
      [own.cap, own.edited.cap] = [text, true];
    };
    const drop = () => {
      wantsDrop = true;
      document.querySelector("dialog")?.querySelector("form")?.requestSubmit();
    };
    const placeholder = own.capsDiffer ? "Each node keeps its own" : "None. Write 500W or 80%";
    return [
      h("p", null, "For ", h("b", null, name), `. ${effect} Only what you edit is changed.`),
      own.present.length > 1 &&
        facts(own.present.map((it) => [it.of, describe(viewer, it.setting)])),
      h("fieldset", null, h("legend", null, "Profiles"), h("div.choices", null, boxes)),
      field("Cap", input(own.cap, type, { placeholder })),
      own.present.some((it) => it.can_be_dropped) &&
        h("p", null, button("Drop the setting…", drop, { class: "link" }), ` Then ${whenDropped}.`),
    ];
  }

  async function plan() {
    const change = wantsDrop ? null : fields?.change();
    wantsDrop = false;
    if (change === undefined || (change?.profiles === "keep" && change.cap === "keep"))
      throw new Error("nothing has been edited");
    const preview = await call("web/preview", { planned: { set: { subject, change } } });
    const before = await present();
    const lines = before.map((it) => {
      const after =
        change && h("b", null, describe(viewer, inForce(it, changed(it.setting, change))));
      const text = after ? [" It will have ", after, "."] : ` That is dropped, and ${whenDropped}.`;
      return h("p", null, h("b", null, it.of), ` has ${describe(viewer, inForce(it))}.`, text);
    });
    async function run() {
      if (JSON.stringify(await present()) !== JSON.stringify(before))
        throw new Error(
          "someone else has just changed the setting, so yours was not made; review it again",
        );
      return outcomeOf(await completion(apply(change ?? null)));
    }
    return {
      summary: [lines, consequences(preview)],
      verb: change ? "Change the setting" : "Drop the setting",
      run,
    };
  }

  askToChange({ title: "Set profiles and cap", form, load, plan, after: refresh });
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
    subject: { nodes },
    nodes,
    effect: "The profiles go to jobs that ask for none, and the cap is a ceiling for all.",
    whenDropped: "jobs there get only their own options",
    apply: (change) => call("nodes/set", { nodes, change }),
  });
}

/**
 * @param {Context} context
 * @param {number} id
 * @param {string[]} nodes
 */
export function setJobProfiles(context, id, nodes) {
  const job = String(id);
  askForSettings(context, {
    name: `job ${job}`,
    subject: { job },
    nodes,
    effect: "It applies at once, within the rules of the job's pool.",
    whenDropped: "the job gets its own options back",
    apply: (change) => call("jobs/set", { job, change }),
  });
}
