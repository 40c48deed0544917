// The pools, and the accounts that each is bound to.

import { call, completion } from "./api.js";
import { askToChange, outcomeOf } from "./change.js";
import { h } from "./dom.js";
import { count, list, NONE, number, watts } from "./format.js";
import {
  badge,
  button,
  checkbox,
  empty,
  facts,
  icon,
  nodesLink,
  notice,
  profileTags,
  prose,
  searchBox,
  track,
} from "./parts.js";

/** @import { Context, Page, PoolView } from "./types.js" */

const ACCOUNTS_SHOWN = 200;

/**
 * @param {PoolView} pool
 * @param {Set<string>} chosen
 * @returns {Promise<import("./change.js").Plan>}
 */
async function planBindings({ name }, chosen) {
  // Someone else may have changed them since the form opened, and the summary must show that.
  const [{ accounts: bound = [] } = {}] = await call("pools/list", { only: name });
  const accounts = [...chosen].sort();
  const added = accounts.filter((account) => !bound.includes(account));
  const removed = bound.filter((account) => !chosen.has(account));
  if (!added.length && !removed.length) throw new Error("these are the pool's bindings already");
  const opens = accounts.length === 0;
  const change = { bind: { pool: name, change: "replace", accounts, confirmed: opens } };
  return {
    summary: [
      facts([
        added.length > 0 && ["Bind", list(added, 100)],
        removed.length > 0 && ["Unbind", list(removed, 100)],
      ]),
      opens && notice("warn", `With no binding left, pool ${name} is open to everyone.`),
      !bound.length &&
        notice("warn", `Pool ${name} is open to all now, and closes to every other account.`),
      h("p.muted", null, "Running jobs go on."),
    ],
    verb: opens ? "Open to everyone" : "Change bindings",
    isRisky: opens,
    run: async () => outcomeOf(await completion(call("pools/change", { change }))),
  };
}

/**
 * @param {Context} context
 * @param {PoolView} pool
 */
function manageBindings({ refresh }, pool) {
  const chosen = new Set(pool.accounts);
  const known = new Set(pool.accounts);
  let search = "";

  async function load() {
    for (const account of await call("web/accounts", {})) known.add(account);
  }

  /** @param {() => void} redraw */
  function form(redraw) {
    const typed = search.trim().toLowerCase();
    const matches = [...known].filter((account) => account.includes(typed));
    if (typed && !known.has(typed)) matches.push(typed);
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
      // The only known match, or else the name as typed.
      const [only, ...others] = matches.filter((account) => known.has(account));
      const account = only && !others.length ? only : typed;
      chosen.add(account);
      known.add(account);
      type("");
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
        searchBox("Search accounts", "Search, or type a name and press Enter", search, type),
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

  const plan = () => planBindings(pool, chosen);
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
    : context.viewer.is_admin && button("Manage bindings…", () => manageBindings(context, pool));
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
      ["Accounts", accounts.length ? list(accounts, 6) : "all"],
      pool.priority !== null && ["Priority", pool.priority],
      pool.default_bundle !== null && ["Default bundle", pool.default_bundle],
      pool.default_profiles.length > 0 && ["Default profiles", profileTags(pool.default_profiles)],
      allowed_profiles !== null && ["Allowed profiles", profileTags(allowed_profiles)],
      (min_cap ?? max_cap) !== null && ["Caps", `${min_cap ?? NONE} to ${max_cap ?? NONE}`],
      pool.compute_default_of.length > 0 && ["Default of", list(pool.compute_default_of, 6)],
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
