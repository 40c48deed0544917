// The overview's charts of power and utilization.

import { call } from "./api.js";
import { Cursor, chart } from "./chart.js";
import { h } from "./dom.js";
import { list, percent, watts } from "./format.js";
import { card, empty, select } from "./parts.js";

/** @import { Live } from "./live.js" */
/** @import { Branch, Context, PowerHistory, PowerPoint, StatusView } from "./types.js" */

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

/** A sample that is overdue by this much says nothing of the present. */
const OVERDUE_MS = 10_000;

/**
 * @param {PowerHistory & {domain: string}} history
 * @param {Cursor} cursor
 */
function charts({ domain, from_ms, until_ms, points, latest }, cursor) {
  const [first] = points;
  if (!first)
    return empty("No samples yet. The first comes a few seconds after the server starts.");
  const fresh = latest && until_ms - latest.until_ms < OVERDUE_MS ? latest : null;
  const series = (
    /** @type {string} */ label,
    /** @type {string} */ kind,
    /** @type {keyof PowerPoint} */ key,
  ) => ({
    label,
    kind,
    filled: kind === "draw" || kind === "assigned",
    latest: fresh?.[key] ?? null,
    stretches: points.map((it) => ({ from: it.from_ms, until: it.until_ms, value: it[key] })),
  });
  const time = { from: Math.max(from_ms, first.from_ms), until: until_ms, latestIs: "now" };
  const draw = [series("Draw", "draw", "draw_w")];
  if (points.some((it) => it.peak_draw_w !== it.draw_w))
    draw.push({ ...series("Its peaks", "peak", "peak_draw_w"), latest: null });
  const limits =
    domain === ALL_GPUS
      ? [series("Sum of their limits", "limit", "limit_w")]
      : [series("Allotted", "charge", "charge_w"), series("Limit", "limit", "limit_w")];
  const use = [
    series("GPUs assigned", "assigned", "assigned"),
    series("Utilization", "busy", "utilization"),
  ];
  return [
    chart({ label: "Power", ...time, series: [...draw, ...limits], format: watts }, cursor),
    chart({ label: "Utilization", ...time, series: use, format: percent, top: 1 }, cursor),
  ];
}

/**
 * @param {Context} context
 * @param {Live<Branch[]>} branches
 */
export function watchPower({ query, watch, remember, redraw }, branches) {
  const cursor = new Cursor(redraw);
  const span = SPANS.find(([seconds]) => seconds === query.get("span"))?.[0] ?? "";
  let chosen = { of: query.get("of") ?? "", span };
  const charted = (all = branches.value ?? []) =>
    all.filter((it) => it.is_charted).map((it) => it.domain.name);
  const power = watch(async () => {
    const known = [...charted(branches.value ?? (await call("web/domains", {}))), ALL_GPUS];
    const domain = known.find((name) => name === chosen.of) ?? known[0] ?? ALL_GPUS;
    const span_s = Number(chosen.span || USUAL_SPAN);
    return {
      domain,
      ...(await call("web/power", { domain: domain === ALL_GPUS ? null : domain, span_s })),
    };
  });

  /** @param {Partial<typeof chosen>} change */
  function choose(change) {
    chosen = { ...chosen, ...change };
    remember(chosen);
    power.refresh();
  }

  return (/** @type {StatusView} */ { silent }) => {
    /** @type {[string, string][]} */
    const domains = charted().map((name) => [name, name]);
    const shown = power.value?.domain ?? ALL_GPUS;
    const tools = [
      select("Power of", [...domains, [ALL_GPUS, "All GPUs"]], shown, (of) => choose({ of })),
      select("Time span", SPANS, chosen.span || USUAL_SPAN, (span) => choose({ span })),
    ];
    const gap =
      shown === ALL_GPUS ? "these sums leave those GPUs out" : "no domain above has a draw";
    return card(
      "Power and utilization",
      tools,
      power.value ? charts(power.value, cursor) : empty("Loading…"),
      silent.length > 0 &&
        h(
          "p.muted",
          null,
          `No agent reports from ${list(
            silent.map((it) => it.nodes),
            3,
          )}, so ${gap}.`,
        ),
    );
  };
}
