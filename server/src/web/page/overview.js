// The cluster at a glance.

import { call, completion } from "./api.js";
import { attentionItems, attentionList } from "./attention.js";
import { askToChange, outcomeOf } from "./change.js";
import { Cursor, chart } from "./chart.js";
import { h } from "./dom.js";
import { count, dateTime, number, percent, watts } from "./format.js";
import { metersCard } from "./meters.js";
import { badge, button, card, empty, prose, select, tile, track } from "./parts.js";
import { TopologyTree } from "./topology.js";

/** @import { Branch, Context, Page, PowerHistory, PowerPoint, StatusView, Summary } from "./types.js" */

/** @type {[string, string][]} */
const SPANS = [
  ["900", "15 minutes"],
  ["3600", "1 hour"],
  ["21600", "6 hours"],
  ["86400", "1 day"],
  ["604800", "7 days"],
];
const USUAL_SPAN = "3600";
/** No domain has this name. */
const ALL_GPUS = "*";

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
function headroomTile({ domains: [fullest] }) {
  if (!fullest) return tile("Least headroom", "No budget", "No domain has a limit.");
  const { name, headroom_w, charge_w, limit_w } = fullest;
  const isOver = (headroom_w ?? 0) < 0;
  return tile(
    "Least headroom",
    [h("span", { class: isOver && "bad" }, watts(headroom_w)), h("small", null, ` in ${name}`)],
    track([isOver ? "over" : "charge", charge_w / (limit_w ?? 1)]),
    `${watts(charge_w)} of ${watts(limit_w)} charged`,
  );
}

/**
 * @param {Context} context
 * @param {StatusView} status
 */
function steeringCard({ viewer, refresh }, { steering: { state, gpus, lowered_gpus, lent_w } }) {
  const isOn = state === "on";
  const plan = () => ({
    summary: h(
      "p",
      null,
      isOn
        ? "Every GPU goes back to its fitted share, whatever it draws."
        : "Watts that steered jobs leave unused go to the GPUs that are held at their limits.",
    ),
    verb: isOn ? "Turn off" : "Turn on",
    run: async () => outcomeOf(await completion(call("steering", { on: !isOn }))),
  });
  const ask = () =>
    askToChange({ title: `Turn steering ${isOn ? "off" : "on"}?`, plan, after: refresh });
  const disabled = !viewer.is_admin || state === "off_in_config";
  const props = { role: "switch", "aria-label": "Steering", "aria-checked": isOn, disabled };
  const text = {
    on: gpus
      ? `On for ${count(gpus, "GPU")}. It has taken ${watts(lent_w)} from ${number(lowered_gpus)} of them, for others.`
      : "On, but no GPU under a budget has a steered bundle, such as MaxLPS.",
    off: "Off. Every GPU has its fitted share, whatever it draws.",
    off_in_config: "Off in gpupowerd's config.",
  }[state];
  return card("Steering", button("", ask, { class: "switch", ...props }), h("p.muted", null, text));
}

/**
 * @param {PowerHistory & {domain: string}} history
 * @param {Cursor} cursor
 */
function charts({ domain, from_ms, until_ms, points }, cursor) {
  const [first] = points;
  if (!first)
    return empty("No samples yet. The first comes a few seconds after the server starts.");
  const series = (
    /** @type {string} */ label,
    /** @type {string} */ kind,
    /** @type {keyof PowerPoint} */ key,
  ) => ({
    label,
    kind,
    filled: kind === "draw" || kind === "assigned",
    stretches: points.map((it) => ({ from: it.from_ms, until: it.until_ms, value: it[key] })),
  });
  const time = { from: Math.max(from_ms, first.from_ms), until: until_ms };
  const power =
    domain === ALL_GPUS
      ? [series("Draw", "draw", "draw_w"), series("Sum of their limits", "limit", "limit_w")]
      : [
          series("Draw", "draw", "draw_w"),
          series("Charged", "charge", "charge_w"),
          series("Limit", "limit", "limit_w"),
        ];
  const use = [
    series("GPUs assigned", "assigned", "assigned"),
    series("Utilization", "busy", "utilization"),
  ];
  return [
    chart({ label: "Power", ...time, series: power, format: watts }, cursor),
    chart({ label: "Utilization", ...time, series: use, format: percent, top: 1 }, cursor),
  ];
}

/**
 * @param {Context} context
 * @returns {Page}
 */
export function overviewPage(context) {
  const { viewer, query, watch, remember, redraw } = context;
  const [cursor, tree] = [new Cursor(redraw), new TopologyTree(redraw)];
  const span = SPANS.find(([seconds]) => seconds === query.get("span"))?.[0] ?? "";
  let chosen = { of: query.get("of") ?? "", span };
  let checkAgain = false;

  const status = watch(() => call("status", {}));
  const totals = watch(() => call("gpus/find", { filter: {}, offset: 0, limit: 0 }));
  const branches = watch(async () => {
    const all = await call("web/domains", {});
    if (!branches.value) setTimeout(() => power.refresh());
    return all;
  });
  const charted = () => (branches.value ?? []).filter((it) => it.is_charted).map((it) => it.domain);
  const power = watch(async () => {
    if (!branches.value) return undefined;
    // A domain has no draw while a node beneath it is silent, and the sum over the GPUs still has.
    const usual = charted().find((domain) => domain.draw_w !== null)?.name ?? ALL_GPUS;
    const isKnown = chosen.of === ALL_GPUS || charted().some(({ name }) => name === chosen.of);
    const domain = isKnown ? chosen.of : usual;
    const span_s = Number(chosen.span || USUAL_SPAN);
    return {
      domain,
      ...(await call("web/power", { domain: domain === ALL_GPUS ? null : domain, span_s })),
    };
  });
  const gres = watch(async () => {
    const again = checkAgain;
    const check = viewer.is_admin ? await call("web/gres", { again }) : undefined;
    checkAgain &&= !again;
    return check;
  });

  /** @param {Partial<typeof chosen>} change */
  function choose(change) {
    chosen = { ...chosen, ...change };
    remember(chosen);
    power.refresh();
  }

  function powerCard() {
    /** @type {[string, string][]} */
    const domains = charted().map(({ name }) => [name, name]);
    const tools = [
      select(
        "Power of",
        [...domains, [ALL_GPUS, "All GPUs"]],
        power.value?.domain ?? ALL_GPUS,
        (of) => choose({ of }),
      ),
      select("Time span", SPANS, chosen.span || USUAL_SPAN, (span) => choose({ span })),
    ];
    return card(
      "Power and utilization",
      tools,
      power.value ? charts(power.value, cursor) : empty("Loading…"),
    );
  }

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
    const items = attentionItems(status, gres.value);
    const fine = empty("Nothing is over its limit, starved, silent or faulty.");
    return card("Needs attention", null, items.length ? attentionList(items) : fine, gresFooter());
  }

  /** @param {Branch[]} all */
  function topologyCard(all) {
    const none = "there is no budget yet; `gpupower budget set` makes one";
    const key = ["draw", "charge"].map((kind) =>
      h("span", null, h(`i.swatch.${kind}`), kind === "draw" ? "Draw" : "Charged"),
    );
    return card(
      "Topology",
      all.length > 0 && h("div.legend", null, key),
      all.length ? tree.view(all) : empty(prose(none)),
    );
  }

  function view() {
    const now = status.value;
    const heading = h(
      "div.heading",
      null,
      h("h1", null, "Overview"),
      now && (now.healthy ? badge("good", "Healthy") : badge("bad", "Needs attention")),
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
          powerCard(),
          branches.value && topologyCard(branches.value),
          metersCard(now.meters),
        ),
        h("div.stack", null, steeringCard(context, now), attentionCard(now)),
      ),
    ];
  }
  return { view };
}
