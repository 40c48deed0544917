// `gpupower domain`: the cuts of domains' limits, now, later or every week.

import { call, completion } from "./api.js";
import { askToChange, field, input, millisecondsOf } from "./change.js";
import { h } from "./dom.js";
import { dateTime, duration, watts } from "./format.js";
import { badge, button, card, checkbox, notice, prose, select } from "./parts.js";
import { consequences, outcomeOf } from "./results.js";

/** @import { Context, Cut, CutView, DomainView } from "./types.js" */

const DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/** @typedef {{domain: string, limit: string, start: string, hours: string, days: Set<string>}} CutForm */

/**
 * @param {CutForm} form
 * @returns {Cut}
 */
function cutOf({ domain, limit, start, hours, days }) {
  const length_ms = millisecondsOf(hours);
  const from_ms = start ? new Date(start).getTime() : 0;
  if (!limit.trim()) throw new Error("give a limit, such as 30kW or 70%");
  if (!days.size) {
    const until_ms = start && length_ms ? from_ms + length_ms : null;
    return { domain, limit, from_ms, until_ms, length_ms: start ? null : length_ms };
  }
  if (!start || !length_ms) throw new Error("a cut that repeats needs a start and a length");
  const time_zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const every = { days: [...days], at: start.slice(11, 16), length_ms, time_zone };
  return { domain, limit, from_ms, until_ms: null, every };
}

/**
 * @param {Context} context
 * @param {DomainView[]} domains
 */
function makeCut({ refresh }, domains) {
  /** @type {CutForm} */
  const typed = {
    domain: domains[0]?.name ?? "",
    limit: "",
    start: "",
    hours: "",
    days: new Set(),
  };
  const keep =
    (/** @type {Exclude<keyof CutForm, "days">} */ key) => (/** @type {string} */ text) => {
      typed[key] = text;
    };
  /** @type {[string, string][]} */
  const names = domains.map(({ name, rated_w }) => [name, `${name} (${watts(rated_w)})`]);
  const day = (/** @type {string} */ name) =>
    h(
      "label",
      null,
      checkbox(typed.days.has(name), (on) => typed.days[on ? "add" : "delete"](name)),
      name,
    );
  const form = () => [
    field("Domain", select("Domain", names, typed.domain, keep("domain"))),
    field(
      "Limit",
      input(typed.limit, keep("limit"), { placeholder: "30kW, or 70% of its rating" }),
    ),
    field(
      "Start",
      input(typed.start, keep("start"), { type: "datetime-local" }),
      "In your time zone. Leave it empty to start now.",
    ),
    field("Hours", input(typed.hours, keep("hours"), { placeholder: "Until it is dropped" })),
    h("fieldset", null, h("legend", null, "Repeat every"), h("div.tools", null, DAYS.map(day))),
  ];
  async function plan() {
    const cut = cutOf(typed);
    const { status, losses, from_ms } = await call("domains/set", { cut, dry_run: true });
    const effect = prose(`you will have ${status.diag_msg}`);
    const verb = from_ms === undefined ? "will lose" : "will lose, if it still runs,";
    return {
      summary: [
        status.ok ? h("p", null, effect) : notice("warn", effect),
        consequences({ losses, doubts: [] }, verb),
      ],
      verb: "Cut the limit",
      isRisky: true,
      run: async () => outcomeOf(await completion(call("domains/set", { cut, dry_run: false }))),
    };
  }
  askToChange({ title: "Cut a domain's limit", form, plan, after: refresh });
}

/** @param {CutView} cut */
function describe({ domain, limit, limit_w, from_ms, until_ms, in_force, every }) {
  const share = limit.endsWith("%") ? ` (${limit})` : "";
  const end = until_ms === null ? "it is dropped" : dateTime(until_ms);
  return [
    h("b", null, domain),
    ` to ${watts(limit_w)}${share}${in_force ? "" : ` from ${dateTime(from_ms)}`} until ${end}`,
    every &&
      h(
        "p.muted",
        null,
        `Every ${every.days.join(", ")} at ${every.at} (${every.time_zone ?? "the server's time"}) for ${duration(every.length_ms / 1000)}`,
      ),
  ];
}

/**
 * @param {Context} context
 * @param {CutView} cut
 */
function dropCut({ refresh }, cut) {
  const request = { domain: cut.domain, cut: cut.id, dry_run: false };
  const plan = () => ({
    summary: [
      h("div", null, "Drop the cut of ", describe(cut)),
      h("p.muted", null, "Any other cut of the domain stays."),
    ],
    verb: "Drop the cut",
    isRisky: true,
    run: async () => outcomeOf(await completion(call("domains/reset", request))),
  });
  askToChange({ title: "Drop a cut", plan, after: refresh });
}

/**
 * @param {Context} context
 * @param {CutView[]} cuts
 * @param {DomainView[]} domains Those that have a limit.
 */
export function cutsCard(context, cuts, domains) {
  if (!cuts.length && !(domains.length && context.mayAdminister)) return null;
  const line = (/** @type {CutView} */ cut) => {
    const begun = cut.is_lowest ? badge("warn", "in force") : badge("plain", "a lower limit holds");
    const drop = button("Drop…", () => dropCut(context, cut), {
      "aria-label": `Drop cut ${cut.id}`,
    });
    const state = cut.in_force ? begun : badge("info", "scheduled");
    return h(
      "li",
      { key: cut.id },
      h("div", null, state, " ", describe(cut)),
      context.mayAdminister && drop,
    );
  };
  return card(
    "Cuts",
    context.mayAdminister && button("Make a cut…", () => makeCut(context, domains)),
    cuts.length
      ? h("ul.rows", null, cuts.map(line))
      : h("p.muted", null, "None is in force or scheduled."),
  );
}
