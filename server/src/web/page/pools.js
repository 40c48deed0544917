// The pools, and the accounts that each is bound to.

import { call, completion } from "./api.js";
import { askToChange } from "./change.js";
import { h } from "./dom.js";
import { count, list, number, watts } from "./format.js";
import {
  badge,
  button,
  checkbox,
  empty,
  facts,
  icon,
  longList,
  nodesLink,
  notice,
  profileTags,
  prose,
  searchBox,
  track,
} from "./parts.js";
import { outcomeOf } from "./results.js";

/** @import { Context, Page, PoolView } from "./types.js" */

const ACCOUNTS_SHOWN = 200;

/**
 * Only what was ticked and unticked is sent, so that another admin's bindings stay.
 * @param {PoolView} pool As it was when the form opened.
 * @param {Set<string>} chosen
 * @param {Set<string>} listed The accounts that Slurm or a binding has.
 * @returns {Promise<import("./change.js").Plan>}
 */
async function planBindings({ name, accounts: shown }, chosen, listed) {
  const [{ accounts: bound = [] } = {}] = await call("pools/list", { only: name });
  const added = [...chosen].filter((it) => !shown.includes(it) && !bound.includes(it)).sort();
  const removed = bound.filter((it) => shown.includes(it) && !chosen.has(it));
  if (!added.length && !removed.length) throw new Error("these are the pool's bindings already");
  const opens = !added.length && removed.length === bound.length;
  const unknown = added.filter((it) => !listed.has(it));
  const bind = (/** @type {string} */ change, /** @type {string[]} */ accounts) =>
    completion(
      call("pools/change", {
        change: { bind: { pool: name, change, accounts, confirmed: opens } },
      }),
    );
  async function run() {
    if (added.length && removed.length) await bind("add", added);
    const done = await (removed.length ? bind("remove", removed) : bind("add", added));
    return outcomeOf({ ...done, status: { ...done.status, is_partial: unknown.length > 0 } });
  }
  return {
    summary: [
      facts([
        added.length > 0 && ["Bind", list(added, 100)],
        removed.length > 0 && ["Unbind", list(removed, 100)],
      ]),
      unknown.length > 0 &&
        notice(
          "warn",
          `Slurm lists no account ${list(unknown)}. Check the spelling: a binding counts only once its account exists.`,
        ),
      opens && notice("warn", `With no binding left, pool ${name} is open to everyone.`),
      !bound.length &&
        notice("warn", `Pool ${name} is open to all now, and closes to every other account.`),
      h("p.muted", null, "Running jobs go on."),
    ],
    verb: opens ? "Open to everyone" : "Change bindings",
    isRisky: opens,
    run,
  };
}

/**
 * @param {Context} context
 * @param {PoolView} pool
 */
function manageBindings({ refresh }, pool) {
  const chosen = new Set(pool.accounts);
  const known = new Set(pool.accounts);
  let [search, listed] = ["", new Set(known)];

  async function load() {
    listed = new Set(await call("web/accounts", {}));
    for (const account of listed) known.add(account);
  }

  /** @param {() => void} redraw */
  function form(redraw) {
    const typed = search.trim().toLowerCase();
    const words = typed.split(/[\s,]+/).filter(Boolean);
    const holding = (/** @type {string} */ word) => [...known].filter((it) => it.includes(word));
    const matches = [...new Set(typed ? words.flatMap((word) => [...holding(word), word]) : known)];
    const line = (/** @type {string} */ account) => {
      const toggle = (/** @type {boolean} */ on) => {
        if (on) chosen.add(account);
        else chosen.delete(account);
        known.add(account);
        redraw();
      };
      const hint = !known.has(account) && h("span.muted", null, "as typed");
      return h(
        "label",
        { key: account },
        checkbox(chosen.has(account), toggle),
        h("bdi", null, account),
        hint,
      );
    };
    const type = (/** @type {string} */ text) => {
      search = text;
      redraw();
    };
    const removeAll = () => {
      chosen.clear();
      redraw();
    };
    const onkeydown = (/** @type {KeyboardEvent} */ event) => {
      if (event.key !== "Enter" || !typed) return;
      event.preventDefault();
      // Text that is no account stays in the search, where it can be ticked on purpose.
      const unclear = words.filter((word) => {
        const [only, ...others] = known.has(word) ? [word] : holding(word);
        if (only && !others.length) chosen.add(only);
        return !only || others.length > 0;
      });
      type(unclear.join(" "));
    };
    const hidden = matches.length - ACCOUNTS_SHOWN;
    return [
      h(
        "p",
        null,
        "Bound accounts and their sub-accounts may use the pool. With no binding, it is open to everyone.",
      ),
      h(
        "div.filters",
        { onkeydown },
        searchBox("Search accounts", "Search, or type names and press Enter", search, type),
      ),
      h(
        "div.accounts",
        { role: "group", "aria-label": "Accounts" },
        matches.slice(0, ACCOUNTS_SHOWN).map(line),
        hidden > 0 && empty(`${number(hidden)} more; search to find them.`),
        !matches.length && empty("Slurm lists no accounts. Type a name above."),
      ),
      h(
        "div.spread",
        null,
        h("span", { role: "status" }, `${count(chosen.size, "account")} bound`),
        button("Remove all", removeAll, { "aria-disabled": !chosen.size }),
      ),
    ];
  }

  const plan = () => planBindings(pool, chosen, listed);
  askToChange({
    title: `Bindings of pool ${pool.name}`,
    form,
    load,
    next: "Apply",
    plan,
    after: refresh,
  });
}

/**
 * @param {Context} context
 * @param {PoolView} pool
 */
function poolCard(context, pool) {
  const { name, accounts, budget_w, limit_w, allowed_profiles, min_cap, max_cap } = pool;
  const access = accounts.length
    ? badge("info", icon("lock"), count(accounts.length, "account"))
    : badge("plain", icon("unlocked"), "Open to all");
  const manage = pool.is_cluster_default
    ? h("span.muted", null, "The default pool cannot be bound.")
    : context.mayAdminister && button("Manage bindings…", () => manageBindings(context, pool));
  return h(
    "section.card.pool",
    { key: name, "aria-label": `Pool ${name}` },
    h("header", null, h("h2", null, name), access),
    h(
      "p.figure",
      null,
      watts(limit_w),
      h("small", null, budget_w === null ? " with no budget" : ` of ${watts(budget_w)}`),
    ),
    track(["draw", budget_w ? limit_w / budget_w : 0]),
    facts([
      ["Running jobs", number(pool.running_jobs)],
      ["Nodes", pool.nodes === null ? "all" : nodesLink(pool.nodes)],
      ["Accounts", accounts.length ? longList(accounts) : "all"],
      pool.priority !== null && ["Priority", pool.priority],
      pool.default_bundle !== null && ["Default bundle", pool.default_bundle],
      pool.default_profiles.length > 0 && ["Default profiles", profileTags(pool.default_profiles)],
      allowed_profiles !== null && ["Allowed profiles", profileTags(allowed_profiles)],
      min_cap !== null && ["Lowest cap", min_cap],
      max_cap !== null && ["Highest cap", max_cap],
      pool.compute_default_of.length > 0 && ["Default of", longList(pool.compute_default_of)],
      pool.aux_default_of.length > 0 && ["Aux default of", longList(pool.aux_default_of)],
    ]),
    h("footer", null, manage),
  );
}

/**
 * @param {Context} context
 * @returns {Page}
 */
export function poolsPage(context) {
  const pools = context.watch(() => call("pools/list", { only: null }));
  const hint = "`gpupower pool create` makes a pool, with a budget and rules of its own";
  const view = () => [
    h("div.heading", null, h("h1", null, "Pools")),
    h("div.pools", null, pools.value?.map((pool) => poolCard(context, pool)) ?? empty("Loading…")),
    context.viewer.is_admin && h("p.muted", null, prose(hint)),
  ];
  return { view };
}
