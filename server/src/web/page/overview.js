// The cluster at a glance.

import { call, completion } from "./api.js";
import { attentionItems, attentionList } from "./attention.js";
import { askToChange } from "./change.js";
import { cutsCard } from "./cuts.js";
import { h } from "./dom.js";
import { count, dateTime, number, watts } from "./format.js";
import { maintenanceCard } from "./maintenance.js";
import { metersCard } from "./meters.js";
import { badge, button, card, empty, prose, tile, track } from "./parts.js";
import { watchPower } from "./power.js";
import { consequences, outcomeOf } from "./results.js";
import { TopologyTree } from "./topology.js";

/** @import { Branch, Context, Page, StatusView, Summary } from "./types.js" */

/** @param {Summary} summary */
function inventoryTiles({ gpus, partitions, assignments, partitioned_gpus }) {
  const split = (/** @type {import("./types.js").Tally} */ { total, assigned, unassigned }) => [
    track(["draw", assigned / total]),
    `${number(assigned)} assigned, ${number(unassigned)} unassigned`,
  ];
  const { whole_gpu, partition, shared_gpu } = assignments;
  const all = whole_gpu + partition + shared_gpu;
  const onGpus = partitioned_gpus > 0 && h("small", null, ` on ${count(partitioned_gpus, "GPU")}`);
  return [
    tile("GPUs", number(gpus.total), split(gpus)),
    tile("MIG partitions", [number(partitions.total), onGpus], split(partitions)),
    tile(
      "Assignments",
      number(all),
      track(["charge", all && 1], ["draw", whole_gpu / all]),
      `${count(whole_gpu, "whole GPU")}, ${count(partition, "partition")}`,
      shared_gpu > 0 && `, ${number(shared_gpu)} shared`,
    ),
  ];
}

/** @param {StatusView} status */
function headroomTile({ domains }) {
  const [fullest] = domains.toSorted((a, b) => (a.headroom_w ?? 0) - (b.headroom_w ?? 0));
  if (!fullest) return tile("Least headroom", "No budget", "No domain has a limit.");
  const { name, headroom_w, charge_w, limit_w } = fullest;
  const isOver = (headroom_w ?? 0) < 0;
  return tile(
    "Least headroom",
    [h("span", { class: isOver && "bad" }, watts(headroom_w)), h("small", null, ` in ${name}`)],
    track([isOver ? "over" : "charge", charge_w / (limit_w ?? 1)]),
    `${watts(charge_w)} of ${watts(limit_w)} allotted`,
  );
}

/**
 * @param {Context} context
 * @param {StatusView} status
 */
function steeringCard(
  { mayAdminister, refresh },
  { steering: { state, gpus, lowered_gpus, lent_w } },
) {
  const isOn = state === "on";
  const plan = async () => ({
    summary: isOn
      ? [
          h("p", null, "Every GPU goes back to its fitted share, whatever it draws."),
          consequences(await call("web/preview", { planned: "steering_off" })),
        ]
      : h(
          "p",
          null,
          "Watts that steered jobs leave unused go to the GPUs that are held at their limits.",
        ),
    verb: isOn ? "Turn off" : "Turn on",
    run: async () => outcomeOf(await completion(call("steering", { on: !isOn }))),
  });
  const ask = () =>
    askToChange({ title: `Turn steering ${isOn ? "off" : "on"}?`, plan, after: refresh });
  const disabled = !mayAdminister || state === "off_in_config";
  const props = { role: "switch", "aria-label": "Steering", "aria-checked": isOn, disabled };
  const text = {
    on: gpus
      ? `On for ${count(gpus, "GPU")}. It has taken ${watts(lent_w)} from ${number(lowered_gpus)} of them, for others.`
      : "On, but no GPU is steered now. That takes a budget, a running agent, and a steered bundle such as MaxLPS.",
    off: "Off. Every GPU has its fitted share, whatever it draws.",
    off_in_config: "Off in gpupowerd's config.",
  }[state];
  return card("Steering", button("", ask, { class: "switch", ...props }), h("p.muted", null, text));
}

/**
 * @param {Context} context
 * @returns {Page}
 */
export function overviewPage(context) {
  const { viewer, watch, redraw } = context;
  const tree = new TopologyTree(redraw);
  let checkAgain = false;

  const status = watch(() => call("status", {}));
  const totals = watch(() => call("gpus/find", { filter: {}, offset: 0, limit: 0 }));
  const branches = watch(() => call("web/domains", {}));
  const powerCard = watchPower(context, branches);
  const gres = watch(async () => {
    const again = checkAgain;
    const check = viewer.is_admin ? await call("web/gres", { again }) : undefined;
    checkAgain &&= !again;
    return check;
  });

  function gresFooter() {
    if (!viewer.is_admin)
      return h(
        "footer.muted",
        null,
        h("p", null, prose("`gpupower gres check` checks Slurm's GPU configuration")),
      );
    const again = () => {
      checkAgain = true;
      gres.refresh();
      redraw();
    };
    const when =
      gres.value && !checkAgain
        ? `gres checked at ${dateTime(gres.value.checked_ms).slice(11)}`
        : "Checking gres…";
    return h(
      "footer",
      null,
      h("span.muted", null, when),
      button("Check again", again, { class: "quiet" }),
    );
  }

  /** @param {StatusView} status */
  function attentionCard(status) {
    const items = attentionItems(status, gres.value, viewer);
    const fine = empty("Nothing is over its limit, starved, silent or faulty.");
    return card("Needs attention", null, items.length ? attentionList(items) : fine, gresFooter());
  }

  /** @param {Branch[]} all */
  function topologyCard(all) {
    const none = "there is no budget yet; `gpupower budget set` makes one";
    const key = ["draw", "charge"].map((kind) =>
      h("span", null, h(`i.swatch.${kind}`), kind === "draw" ? "Draw" : "Allotted"),
    );
    return card(
      "Topology",
      all.length > 0 && h("div.legend", null, key),
      all.length ? tree.view(all) : empty(prose(none)),
    );
  }

  /** @param {StatusView} now */
  function health(now) {
    if (status.error) return badge("warn", "Not known");
    const findings = gres.value?.findings ?? [];
    const isSound = !findings.some((it) => it.severity === "error" || it.kind === "left-drained");
    return now.healthy && isSound ? badge("good", "Healthy") : badge("bad", "Needs attention");
  }

  function view() {
    const now = status.value;
    const heading = h(
      "div.heading",
      null,
      h("h1", null, "Overview"),
      now && health(now),
      now && h("span.muted", null, `${count(now.nodes, "node")}, ${count(now.groups, "group")}`),
    );
    if (!now) return [heading, empty("Loading…")];
    return [
      heading,
      h("div.tiles", null, totals.value && inventoryTiles(totals.value.summary), headroomTile(now)),
      h(
        "div.columns",
        null,
        h(
          "div.stack",
          null,
          powerCard(now),
          branches.value && topologyCard(branches.value),
          metersCard(now.meters),
        ),
        h(
          "div.stack.first",
          null,
          attentionCard(now),
          maintenanceCard(context, now.maintenance),
          cutsCard(context, now.cuts, now.domains),
          steeringCard(context, now),
        ),
      ),
    ];
  }
  return { view };
}
