// `gpupower report` and `gpupower jobs --idle`: energy, cost and waste.

import { call } from "./api.js";
import { h } from "./dom.js";
import { dateTime, decimal, energy, NONE, number, watts } from "./format.js";
import { card, empty, notice, pager, prose, runLink, select, table, tile } from "./parts.js";

/** @import { Column } from "./parts.js" */
/** @import { Context, Page, RunReport, UsageReport, UsageRow } from "./types.js" */

/** @type {[string, string][]} */
const PERIODS = [
  ["", "This month"],
  ["last", "Last month"],
  ["week", "The last 7 days"],
  ["year", "This year"],
];
/** @type {[string, string][]} */
const KEYS = [
  ["", "Account"],
  ["user", "User"],
  ["pool", "Pool"],
  ["qos", "QOS"],
  ["partition", "Partition"],
  ["model", "GPU model"],
];
const PAGE_SIZE = 50;
const IDLE_JOBS = 10;
const PAUSE_MS = 60_000;

/**
 * In the browser's time zone.
 * @param {string} period
 */
function windowOf(period) {
  const now = new Date();
  const month = (/** @type {number} */ at) => new Date(now.getFullYear(), at, 1).getTime();
  if (period === "last") return { from: month(now.getMonth() - 1), until: month(now.getMonth()) };
  const from =
    period === "week"
      ? now.getTime() - 7 * 86_400_000
      : month(period === "year" ? 0 : now.getMonth());
  return { from, until: now.getTime() };
}

/**
 * @param {number | null} value
 * @param {boolean} isComplete
 * @param {(value: number) => string} format
 */
function atLeast(value, isComplete, format) {
  return value === null ? NONE : `${isComplete ? "" : "≥ "}${format(value)}`;
}

/** @param {UsageReport} report */
function figures({ currency }) {
  const money = (/** @type {number} */ value) => `${decimal(value)} ${currency ?? ""}`.trim();
  /** @type {Record<"energy" | "cost" | "co2" | "waste", (row: UsageRow) => string>} */
  const of = {
    energy: (row) => atLeast(row.energy_kwh, row.energy_complete, (kwh) => energy(kwh * 3.6e6)),
    cost: (row) => atLeast(row.cost, row.bill_complete, money),
    co2: (row) => atLeast(row.co2_kg, row.bill_complete, (kg) => `${decimal(kg)} kg`),
    waste: (row) => decimal(row.wasted_gpu_hours ?? 0),
  };
  return of;
}

/** @param {UsageReport} report */
function tiles(report) {
  const [{ total, idle }, of] = [report, figures(report)];
  return h(
    "div.tiles",
    null,
    tile(
      "Energy of jobs",
      of.energy(total),
      idle ? `GPUs only. Those without a job used ${of.energy(idle)} more` : "GPUs only",
    ),
    tile(
      "Cost",
      of.cost(total),
      total.cost === null
        ? prose("no price is set under `[energy]`")
        : total.co2_kg !== null && `and ${of.co2(total)} of CO2`,
    ),
    tile("Wasted GPU-hours", of.waste(total), `of ${decimal(total.gpu_hours)} that jobs held`),
  );
}

/** @type {Column<RunReport>[]} */
const IDLE_COLUMNS = [
  ["Job", runLink],
  ["Name", (job) => h("bdi.clipped", null, job.name ?? NONE)],
  ["User", (job) => h("bdi", null, job.user)],
  ["Account", (job) => h("bdi", null, job.account ?? NONE), "wide"],
  ["Idle GPUs", (job) => number(job.idle_gpus), "number wide"],
  ["Wasted GPU-hours", (job) => decimal(job.wasted_gpu_hours), "number"],
];

/**
 * @param {Context} context
 * @returns {Page}
 */
export function reportsPage({ viewer, query, watch, remember, redraw }) {
  const known = (/** @type {[string, string][]} */ all, /** @type {string} */ key) =>
    all.find(([value]) => value === query.get(key))?.[0] ?? "";
  let [asked, offset] = [{ period: known(PERIODS, "period"), by: known(KEYS, "by") }, 0];

  const shown = watch(async () => {
    const window = windowOf(asked.period);
    const report = await call("report", { by: asked.by || "account", window, with_waste: true });
    const filter = {
      since_ms: window.from,
      until_ms: window.until,
      only_idle: true,
      order: "wasted",
    };
    return { report, idleJobs: await call("jobs/list", { filter, limit: IDLE_JOBS }) };
  }, PAUSE_MS);

  /** @param {Partial<typeof asked>} change */
  function ask(change) {
    [asked, offset, shown.value] = [{ ...asked, ...change }, 0, undefined];
    remember(asked);
    shown.refresh();
    redraw();
  }

  /** @param {UsageReport} report */
  function rowsCard(report) {
    const [{ rows, total }, of] = [report, figures(report)];
    const key = KEYS.find(([value]) => value === asked.by)?.[1] ?? "";
    /** @type {(Column<UsageRow> | false)[]} */
    const columns = [
      [key, (row) => h("bdi.clipped", null, row.name ?? "(none)")],
      ["Jobs", (row) => number(row.jobs), "number wide"],
      ["GPU-hours", (row) => decimal(row.gpu_hours), "number wide"],
      ["Energy", of.energy, "number"],
      ["Mean power", (row) => watts(row.mean_power_w), "number wide"],
      total.cost !== null && ["Cost", of.cost, "number"],
      total.co2_kg !== null && ["CO2", of.co2, "number wide"],
      ["Wasted GPU-hours", of.waste, "number"],
    ];
    const own = rows.slice(offset, offset + PAGE_SIZE);
    const page = {
      offset,
      shown: own.length,
      size: PAGE_SIZE,
      total: rows.length,
      hasMore: offset + PAGE_SIZE < rows.length,
    };
    const go = (/** @type {number} */ to) => {
      offset = to;
      redraw();
    };
    return card(
      "Usage",
      h("span.muted", null, `${dateTime(report.since_ms)} to ${dateTime(report.until_ms)}`),
      rows.length
        ? table(
            "Usage",
            columns.filter((it) => it !== false),
            own,
          )
        : empty("No job used a GPU in this time."),
      rows.length > PAGE_SIZE && pager(page, go),
      report.bill_includes !== null &&
        h("p.muted", null, `The bill counts ${report.bill_includes}.`),
    );
  }

  function view() {
    const tools = [
      select("Period", PERIODS, asked.period, (period) => ask({ period })),
      select("Group by", KEYS, asked.by, (by) => ask({ by })),
    ];
    const heading = h(
      "div.heading",
      null,
      h("h1", null, viewer.is_admin ? "Reports" : "Your usage"),
      tools,
    );
    if (!shown.value) return [heading, !shown.error && empty("Loading…")];
    const { report, idleJobs } = shown.value;
    const waste = idleJobs.length
      ? table("Idle jobs", IDLE_COLUMNS, idleJobs)
      : empty("No job held GPUs that it hardly used.");
    return [
      heading,
      tiles(report),
      rowsCard(report),
      card("The jobs that wasted most", null, waste),
      h(
        "div.notices",
        null,
        report.notices.map((text) => notice("plain", prose(text))),
      ),
    ];
  }

  return { view };
}
