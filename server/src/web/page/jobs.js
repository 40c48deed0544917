// The search through running and past jobs.

import { call } from "./api.js";
import { h } from "./dom.js";
import { count, dateTime, duration, energy, NONE, number } from "./format.js";
import {
  badge,
  empty,
  offsetIn,
  pager,
  profileTags,
  runLink,
  searchBox,
  select,
  table,
} from "./parts.js";

/** @import { Context, JobRow, Page, RunReport } from "./types.js" */

const PAGE_SIZE = 50;
/** @type {[string, string][]} */
const STATES = [
  ["", "Any state"],
  ["running", "Running"],
  ["ended", "Ended"],
  ["refused", "Refused"],
];

/** @param {RunReport} job */
export function jobState({ state, starved, slowed, is_stale }) {
  const tone = /** @type {const} */ ({ running: "good", ended: "plain", refused: "bad" })[state];
  const hunger = slowed?.is_now ? badge("warn", "starved") : badge("plain", "was starved");
  return h(
    "span.tags",
    null,
    is_stale ? badge("warn", "not reporting") : badge(tone, state),
    starved && hunger,
  );
}

/** @param {RunReport} job */
export function jobEnergy({ energy_j, energy_at_least_j }) {
  if (energy_j !== null) return energy(energy_j);
  return energy_at_least_j > 0 ? `≥ ${energy(energy_at_least_j)}` : NONE;
}

/** @param {RunReport} job */
export function jobTime({ state, started_ms, ended_ms }) {
  return state === "refused" ? NONE : duration(((ended_ms ?? Date.now()) - started_ms) / 1000);
}

/** @type {import("./parts.js").Column<JobRow>[]} */
const COLUMNS = [
  [
    "Job",
    ({ job }) => [
      runLink(job),
      job.restart_count > 0 && [" ", badge("plain", `restart ${job.restart_count}`)],
    ],
  ],
  ["Name", ({ job }) => h("bdi.clipped", { title: job.name }, job.name ?? NONE)],
  ["User", ({ job }) => h("bdi", null, job.user)],
  ["Account", ({ job }) => h("bdi", null, job.account ?? NONE)],
  ["State", ({ job }) => jobState(job)],
  ["Profiles", ({ job }) => profileTags(job.requested_profiles)],
  ["GPUs", ({ gpus }) => number(gpus), "number"],
  ["Started", ({ job }) => dateTime(job.started_ms), "number"],
  ["Time", ({ job }) => jobTime(job), "number"],
  ["Energy", ({ job }) => jobEnergy(job), "number"],
];

/**
 * @param {Context} context
 * @returns {Page}
 */
export function jobsPage({ viewer, query, watch, remember, redraw }) {
  const state = STATES.find(([value]) => value === query.get("state"))?.[0] ?? "";
  let asked = { search: query.get("search") ?? "", state, offset: offsetIn(query) };
  const found = watch(async () => {
    const { search, state, offset } = asked;
    const request = { text: search, state: state || null, offset, limit: PAGE_SIZE };
    return { offset, ...(await call("web/jobs", request)) };
  });

  /** @param {Partial<typeof asked>} change */
  function ask(change) {
    asked = { ...asked, offset: 0, ...change };
    remember({ search: asked.search, state: asked.state, from: String(asked.offset || "") });
    found.refresh();
    redraw();
  }

  function results() {
    if (!found.value) return empty("Loading…");
    const { jobs, offset, has_more, searched_runs } = found.value;
    const reach = `Words are looked for in the newest ${count(searched_runs, "job")}, and an id in all.`;
    if (!jobs.length && !offset) {
      const isFiltered = asked.search || asked.state;
      return empty(isFiltered ? `No job matches. ${reach}` : "No job has used a GPU yet.");
    }
    const page = { offset, shown: jobs.length, size: PAGE_SIZE, hasMore: has_more };
    return [
      table("Jobs", COLUMNS, jobs, ({ job }) => ({ key: `${job.job_id} ${job.started_ms}` })),
      pager(page, (offset) => ask({ offset })),
      Boolean(asked.search) && !has_more && empty(reach),
    ];
  }

  const hint = "Id, name, user, account, pool or profile";
  const view = () => [
    h("div.heading", null, h("h1", null, viewer.is_admin ? "Jobs" : "Your jobs")),
    h(
      "section.card",
      null,
      h(
        "div.filters",
        null,
        searchBox("Search jobs", hint, asked.search, (search) => ask({ search })),
        select("State", STATES, asked.state, (state) => ask({ state })),
      ),
      results(),
    ),
  ];
  return { view };
}
