// `gpupower assign` and `gpupower unassign`.

import { call, completion } from "./api.js";
import { askToChange, field } from "./change.js";
import { h } from "./dom.js";
import { select } from "./parts.js";
import { consequences, outcomeOf } from "./results.js";

/** @import { Context, Share } from "./types.js" */

/** @param {Omit<Share, "group">} share */
function describe({ node, gpu, partition_index }) {
  const whole = `GPU ${node}:${gpu}`;
  return partition_index === undefined ? whole : `partition ${partition_index} of ${whole}`;
}

/**
 * @param {"gpus/assign" | "gpus/unassign"} path
 * @param {Share} share
 */
async function perform(path, share) {
  return outcomeOf(await completion(call(path, { share }).then((done) => done.operation)));
}

/**
 * @param {Context} context
 * @param {Omit<Share, "group">} share
 */
export function assignGpu({ refresh }, share) {
  let group = "";
  /** @type {[string, string][]} */
  let groups = [];

  async function load() {
    const all = await call("groups/list", { only_active: false });
    const ofAdmins = all.filter((it) => it.job_id === null);
    groups = ofAdmins.map((it) => [
      it.group_name,
      `${it.group_name} (${it.activation_status.toLowerCase()})`,
    ]);
    if (!groups.length)
      throw new Error("there is no resource group; `gpupower resource-group create` makes one");
  }

  function form() {
    const choice = select("Resource group", [["", "Choose…"], ...groups], group, (name) => {
      group = name;
    });
    return [
      h("p", null, "Give ", h("b", null, describe(share)), " to a resource group."),
      field("Resource group", choice),
    ];
  }

  async function plan() {
    if (!group) throw new Error("choose a resource group");
    const preview = await call("web/preview", { planned: { assign: { ...share, group } } });
    const what = h("b", null, describe(share));
    return {
      summary: [
        h("p", null, "Assign ", what, " to ", h("b", null, group), "?"),
        consequences(preview),
      ],
      verb: "Assign",
      run: () => perform("gpus/assign", { ...share, group }),
    };
  }

  askToChange({ title: "Assign", form, load, plan, after: refresh });
}

/**
 * @param {Context} context
 * @param {Share} share
 */
export function unassignGpu({ refresh }, share) {
  const plan = () => ({
    summary: h(
      "p",
      null,
      "Take ",
      h("b", null, describe(share)),
      " back from ",
      h("b", null, share.group),
      "?",
    ),
    verb: "Unassign",
    isRisky: true,
    run: () => perform("gpus/unassign", share),
  });
  askToChange({ title: "Unassign", plan, after: refresh });
}
