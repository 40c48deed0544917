// One job: what it asked for, what its GPUs ran at, and their energy.

import { call } from "./api.js";
import { Cursor, chart } from "./chart.js";
import { h } from "./dom.js";
import { count, dateTime, decimal, duration, energy, NONE, number, watts } from "./format.js";
import { jobEnergy, jobState, jobTime } from "./jobs.js";
import {
  badge,
  button,
  card,
  empty,
  facts,
  nodesLink,
  notice,
  pager,
  profileTags,
  prose,
  table,
  tile,
} from "./parts.js";
import { setJobProfiles } from "./profiles.js";

/** @import { Stretch } from "./chart.js" */
/** @import { Context, DrawPoint, GpuReport, Page, Period, RunReport } from "./types.js" */

const PAGE_SIZE = 16;
const MOST_PERIODS = 50;

/**
 * The sum over all GPUs through time. It is unknown wherever one GPU's value is.
 * @param {GpuReport[]} gpus
 * @param {(period: Period) => number | null} measure
 * @returns {Stretch[]}
 */
function total(gpus, measure) {
  const edges = gpus.flatMap(({ timeline }) =>
    timeline.flatMap((period) => {
      const value = measure(period);
      const until = period.from_ms + Math.round(period.duration_s * 1000);
      return [
        { at: period.from_ms, value: value ?? 0, unknown: Number(value === null) },
        { at: until, value: -(value ?? 0), unknown: -Number(value === null) },
      ];
    }),
  );
  edges.sort((a, b) => a.at - b.at);
  let [sum, unknown] = [0, 0];
  return edges.flatMap((edge, at) => {
    [sum, unknown] = [sum + edge.value, unknown + edge.unknown];
    const until = edges[at + 1]?.at ?? edge.at;
    return until > edge.at ? [{ from: edge.at, until, value: unknown ? null : sum }] : [];
  });
}

/**
 * Nodes end one by one, and the legend should not show the last of them alone.
 * @param {Stretch[]} stretches
 * @param {GpuReport[]} gpus
 */
function withoutTail(stretches, gpus) {
  const ends = gpus.flatMap(({ timeline }) => timeline.slice(-1));
  const first = ends.reduce(
    (end, it) => Math.min(end, it.from_ms + it.duration_s * 1000),
    Infinity,
  );
  const last = stretches.at(-1)?.until ?? first;
  return last - first < 5000 ? stretches.filter(({ from }) => from < first - 1) : stretches;
}

/**
 * A sample stands until the next, but says nothing of the time after a lowering. From there it stays within the limit.
 * @param {Stretch} sample
 * @param {Stretch[]} limits
 * @returns {Stretch[]}
 */
function withinLaterLimits(sample, limits) {
  const parts = [{ ...sample }];
  for (const { from, value } of limits) {
    const last = parts.at(-1);
    if (!last || from <= sample.from || from >= sample.until) continue;
    if (value === null || last.value === null || value >= last.value) continue;
    last.until = from;
    parts.push({ from, until: sample.until, value });
  }
  return parts;
}

/** @param {Period} period */
function meanDraw({ energy_j, duration_s }) {
  return energy_j === null || duration_s <= 0 ? null : energy_j / duration_s;
}

/**
 * @param {RunReport} job
 * @param {DrawPoint[]} samples
 */
function seriesOf({ gpus, ended_ms, is_stale }, samples) {
  const summed = (/** @type {(period: Period) => number | null} */ measure) =>
    withoutTail(total(gpus, measure), gpus);
  const own = samples.filter((it) => it.from_ms < (ended_ms ?? Infinity));
  const sampled = own.map((it) => ({ from: it.from_ms, until: it.until_ms, value: it.draw_w }));
  const limits = summed((period) => period.limit_w);
  const isSampled = sampled.length > 1;
  const draw = isSampled
    ? sampled.flatMap((it) => withinLaterLimits(it, limits))
    : summed(meanDraw);
  const series = [
    { label: isSampled ? "Draw" : "Mean draw", kind: "draw", filled: true, stretches: draw },
    { label: "Limit", kind: "limit", stretches: limits },
  ];
  return series.map((it) => ({
    ...it,
    latest: is_stale ? null : (it.stretches.at(-1)?.value ?? null),
  }));
}

/**
 * @param {GpuReport[]} gpus
 * @param {(gpu: GpuReport) => number | null} measure
 */
function sum(gpus, measure) {
  const values = gpus.map(measure).filter((value) => value !== null);
  return gpus.length && values.length === gpus.length ? values.reduce((a, b) => a + b) : null;
}

/** @param {RunReport} job */
function tiles(job) {
  const { gpus } = job;
  const joules =
    job.energy_j === null ? "not all measured" : `${number(Math.round(job.energy_j))} J`;
  const throttled = sum(gpus, (gpu) => gpu.throttled_s);
  const target = sum(gpus, (gpu) => gpu.target_w);
  return h(
    "div.tiles",
    null,
    tile(
      "Energy",
      jobEnergy(job),
      joules,
      gpus.some((gpu) => gpu.shared) && ", shared with other jobs",
    ),
    tile(
      "Mean draw",
      watts(sum(gpus, (gpu) => gpu.mean_power_w)),
      `of ${count(gpus.length, "GPU")}`,
    ),
    tile(
      "Last limit",
      watts(sum(gpus, (gpu) => gpu.limit_w)),
      target !== null && `target ${watts(target)}`,
    ),
    tile(
      "Time",
      jobTime(job),
      throttled !== null && `${duration(throttled / gpus.length)} at the limit`,
    ),
  );
}

/** @param {RunReport} job */
function options({
  requested_profiles,
  requested_bundle,
  requested_cap,
  requested_slowdown,
  strict,
}) {
  const others = [
    requested_bundle && `bundle ${requested_bundle}`,
    requested_cap && `cap ${requested_cap}`,
    requested_slowdown && `slowdown ${requested_slowdown}`,
    strict && "strict",
  ];
  return [...requested_profiles, ...others].filter(Boolean).join(", ") || "none";
}

/** @param {NonNullable<RunReport["saving"]>} saved */
function saving({ ceiling_mhz, estimated_saving_pct, estimated_slowdown_pct }) {
  if (ceiling_mhz === null) return "none so far";
  return `about ${Math.round(estimated_saving_pct)}% of energy for ${Math.round(estimated_slowdown_pct)}% more time, at ${ceiling_mhz} MHz`;
}

/** @type {import("./parts.js").Column<Period>[]} */
const PERIOD_COLUMNS = [
  ["From", (it) => dateTime(it.from_ms)],
  ["For", (it) => duration(it.duration_s), "number"],
  ["Limit", (it) => watts(it.limit_w), "number"],
  ["Profiles", (it) => profileTags(it.enforced_profiles)],
  ["Step", (it) => it.step ?? NONE, "number"],
  ["Why", (it) => it.reason, "muted"],
];

/** @param {GpuReport} gpu */
function timelineCard({ node, index, timeline }) {
  const shown = timeline.slice(-MOST_PERIODS).reverse();
  const part =
    timeline.length > MOST_PERIODS
      ? `The last ${MOST_PERIODS} of ${number(timeline.length)}, on`
      : "On";
  return card(
    "Limits over time",
    h("span.muted", null, `${part} GPU ${node}:${index}`),
    table("Limits over time", PERIOD_COLUMNS, shown),
  );
}

/** @param {RunReport} job */
function details(job) {
  const enforced = new Set(job.gpus.flatMap((gpu) => gpu.enforced_profiles));
  return facts([
    job.changed_to !== null && ["Setting in force", job.changed_to],
    [job.changed_to === null ? "Options" : "Submitted with", options(job)],
    ["Enforced profiles", profileTags([...enforced])],
    job.saving !== null && ["Saving", saving(job.saving)],
    job.cost !== null && ["Cost", `${decimal(job.cost)} ${job.currency ?? ""}`],
    ["Bundle", `${job.bundle}, priority ${job.priority}`],
    ["Pool", job.pool ?? NONE],
    job.dps !== null && [
      "DPS group",
      [`${job.dps.group}: ${job.dps.result}`, h("p.muted", null, job.dps.reason)],
    ],
    ["User", h("bdi", null, job.user)],
    ["Account", h("bdi", null, job.account ?? NONE)],
    ["Partition", h("bdi", null, job.partition ?? NONE)],
    ["Nodes", job.nodes ? nodesLink(job.nodes) : NONE],
    ["Started", dateTime(job.started_ms)],
    job.ended_ms !== null && ["Ended", dateTime(job.ended_ms)],
    [
      "Runs",
      [
        job.restart_count > 0 && `This is restart ${job.restart_count}. `,
        h("a", { href: `#/jobs?search=${job.job_id}` }, "List all"),
      ],
    ],
  ]);
}

/** @type {import("./parts.js").Column<GpuReport>[]} */
const COLUMNS = [
  ["GPU", (gpu) => [`${gpu.node}:${gpu.index} `, gpu.shared && badge("plain", "shared")]],
  ["Model", (gpu) => gpu.model],
  ["Enforced profiles", (gpu) => profileTags(gpu.enforced_profiles)],
  ["Target", (gpu) => watts(gpu.target_w), "number"],
  ["Limit", (gpu) => watts(gpu.limit_w), "number"],
  ["Mean draw", (gpu) => watts(gpu.mean_power_w), "number"],
  ["Energy", (gpu) => energy(gpu.energy_j), "number"],
  ["Why this limit", (gpu) => gpu.timeline.at(-1)?.reason ?? NONE, "muted"],
];

/**
 * @param {Context} context
 * @returns {Page}
 */
export function jobPage(context) {
  const { subject, query, viewer, watch, redraw } = context;
  const cursor = new Cursor(redraw);
  let offset = 0;
  const shown = watch(async () => {
    const job = await call("jobs/show", { job: subject, run_id: Number(query.get("run")) || null });
    if (!job) return null;
    const samples = await call("web/job-draw", { job_id: job.job_id, since_ms: job.started_ms });
    return { job, series: seriesOf(job, samples) };
  });

  /** @param {RunReport} job */
  function gpuTable({ gpus }) {
    const rows = gpus.slice(offset, offset + PAGE_SIZE);
    const hasMore = offset + PAGE_SIZE < gpus.length;
    const page = { offset, shown: rows.length, size: PAGE_SIZE, total: gpus.length, hasMore };
    const go = (/** @type {number} */ to) => {
      offset = to;
      redraw();
    };
    return card("GPUs", null, table("The job's GPUs", COLUMNS, rows), pager(page, go));
  }

  function view() {
    const { job, series = [] } = shown.value ?? {};
    const nodes = [...new Set(job?.gpus.map((gpu) => gpu.node))];
    const heading = h(
      "div.heading",
      null,
      h("h1", null, `Job ${job?.alias ?? subject} `, h("bdi.muted", null, job?.name)),
      job && jobState(job),
      job?.state === "running" &&
        viewer.may_change &&
        button("Set profiles and cap…", () => setJobProfiles(context, job.job_id, nodes)),
    );
    if (!job) {
      const isUnknown = shown.value === null;
      return [
        heading,
        !shown.error && empty(isUnknown ? "gpupower has no record of this job." : "Loading…"),
      ];
    }
    const limits = series.at(-1)?.stretches ?? [];
    const [from, until] = [limits[0]?.from ?? 0, limits.at(-1)?.until ?? 0];
    const latestIs = job.ended_ms === null ? "latest" : "at the end";
    const eventful = job.gpus.reduce(
      (a, b) => (b.timeline.length > (a?.timeline.length ?? 1) ? b : a),
      /** @type {GpuReport | null} */ (null),
    );
    const picture = limits.length
      ? chart(
          { label: "The job's limit and draw", from, until, latestIs, series, format: watts },
          cursor,
        )
      : empty("No GPU has reported for this job.");
    return [
      heading,
      job.refusal !== null && notice("bad", h("b", null, "Refused. "), prose(job.refusal)),
      job.notices.map((text) => notice("warn", text)),
      tiles(job),
      h(
        "div.columns",
        { key: "columns" },
        card("Limit and draw", h("span.muted", null, "All its GPUs together"), picture),
        card("Settings", null, details(job)),
      ),
      job.gpus.length > 0 && gpuTable(job),
      eventful && timelineCard(eventful),
    ];
  }
  return { view };
}
