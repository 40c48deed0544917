// The grid of GPUs. The server searches and pages it, so the browser holds one page at any size.

import { call } from "./api.js";
import { detailsPane, stateBadge } from "./details.js";
import { focus, h } from "./dom.js";
import { count, NONE, number, watts } from "./format.js";
import { startMaintenance } from "./maintenance.js";
import { partitionGpus, watchLastChange } from "./mig.js";
import {
  button,
  checkbox,
  codeSpans,
  empty,
  notice,
  offsetIn,
  pager,
  profileTags,
  prose,
  searchBox,
  select,
  table,
  track,
} from "./parts.js";
import { setNodeProfiles } from "./profiles.js";

/** @import { Context, GpuView, Page } from "./types.js" */

const PAGE_SIZE = 50;
const MOST_NOTICES = 5;
/** @type {[string, string][]} */
const STATES = [
  ["", "Any state"],
  ["assigned", "Assigned"],
  ["unassigned", "Unassigned"],
  ["partitioned", "Partitioned"],
  ["down", "Down"],
  ["faulty", "Faulty"],
];

/**
 * Profiles and partitions belong to whole nodes, so nodes are what is selected. They stay so while other pages are visited.
 * @type {Set<string>}
 */
const selected = new Set();
const GPU_NAME = /^(.+):(\d+)$/;

const nameOf = (/** @type {GpuView} */ gpu) => `${gpu.node}:${gpu.index}`;

/** @param {GpuView} gpu */
function holders({ group, jobs, partitions }) {
  if (partitions.length) {
    const assigned = partitions.filter((partition) => partition.assigned).length;
    return `${assigned} of ${count(partitions.length, "partition")}`;
  }
  return jobs.length ? `job ${jobs.join(", ")}` : (group ?? NONE);
}

/**
 * @param {Context} context
 * @returns {Page}
 */
export function gpusPage(context) {
  const { mayAdminister, query, watch, remember, redraw } = context;
  const state = STATES.find(([value]) => value === query.get("state"))?.[0] ?? "";
  const named = query.get("gpu") ?? "";
  const isGpu = GPU_NAME.test(named);
  let asked = {
    search: query.get("search") ?? (isGpu ? "" : named),
    model: query.get("model") ?? "",
    state,
  };
  let [offset, opened, activeRow] = [offsetIn(query), isGpu ? named : "", 0];
  const lastChange = watchLastChange(context);
  const models = new Set(asked.model ? [asked.model] : []);
  /** @type {unknown} */
  let selectionError = null;

  const isFiltered = () => Object.values(asked).some(Boolean);
  const filter = () => ({
    search: asked.search,
    models: asked.model ? [asked.model] : [],
    states: asked.state ? [asked.state] : [],
  });
  const find = () => call("gpus/find", { filter: filter(), offset, limit: PAGE_SIZE });
  const found = watch(async () => {
    let page = await find();
    if (!page.gpus.length && offset > 0) {
      offset = 0;
      page = await find();
    }
    for (const model of Object.keys(page.summary.models)) models.add(model);
    return { ...page, offset };
  });
  const details = watch(async () => {
    const [, node, index] = opened.match(GPU_NAME) ?? [];
    return node ? call("gpus/show", { node, index: Number(index) }) : undefined;
  });

  /** @param {Partial<typeof asked>} change */
  function ask(change, from = 0) {
    [asked, offset, activeRow] = [{ ...asked, ...change }, from, 0];
    remember({ ...asked, gpu: opened, from: String(offset || "") });
    found.refresh();
    redraw();
  }

  /** @param {string} name */
  function open(name) {
    [opened, details.value] = [name, undefined];
    remember({ ...asked, gpu: opened, from: String(offset || "") });
    details.refresh();
    redraw();
    focus(name ? ".pane" : ".grid tbody button[tabindex='0']");
  }

  /**
   * @param {Iterable<string>} nodes
   * @param {boolean} on
   */
  function pick(nodes, on) {
    for (const node of nodes) on ? selected.add(node) : selected.delete(node);
    selectionError = null;
    redraw();
  }

  async function pickAllMatches() {
    try {
      const request = { filter: filter(), offset: 0, limit: 0, with_node_names: true };
      pick((await call("gpus/find", request)).node_names, true);
      focus(".selection button");
    } catch (error) {
      selectionError = error;
      redraw();
    }
  }

  /**
   * Tab stops at one row only, and the arrows move among the rows.
   * @param {KeyboardEvent} event
   */
  function onkeydown(event) {
    const last = (found.value?.gpus.length ?? 0) - 1;
    const to = { ArrowUp: activeRow - 1, ArrowDown: activeRow + 1, Home: 0, End: last }[event.key];
    if (to === undefined || !(event.target instanceof Element)) return;
    event.preventDefault();
    focus(`.grid tbody tr:nth-child(${to + 1}) ${event.target.localName}`);
  }

  /** @param {GpuView[]} gpus */
  function grid(gpus) {
    const tabindex = (/** @type {number} */ at) =>
      at === Math.min(activeRow, gpus.length - 1) ? 0 : -1;
    const nodes = gpus.map((gpu) => gpu.node);
    const picked = nodes.filter((node) => selected.has(node)).length;
    const all = {
      "aria-label": "Select this page's nodes",
      indeterminate: picked > 0 && picked < nodes.length,
    };
    /** @type {import("./parts.js").Column<GpuView>[]} */
    const columns = [
      [
        checkbox(picked === nodes.length, (on) => pick(nodes, on), all),
        ({ node }, at) =>
          checkbox(selected.has(node), (on) => pick([node], on), {
            "aria-label": `Select node ${node}`,
            tabindex: tabindex(at),
          }),
        "pick",
      ],
      [
        "GPU",
        (gpu, at) =>
          button(nameOf(gpu), () => open(nameOf(gpu)), { class: "link", tabindex: tabindex(at) }),
      ],
      ["Model", (gpu) => gpu.model.replace(/^NVIDIA /, "")],
      ["State", stateBadge],
      ["Assigned to", holders],
      [
        "Profiles",
        (gpu) => [
          profileTags(gpu.enforced_profiles),
          gpu.node_setting && h("p.muted", null, `set to ${gpu.node_setting}`),
        ],
      ],
      [
        "Busy",
        (gpu) => (gpu.utilization_pct === null ? NONE : `${gpu.utilization_pct}%`),
        "number",
      ],
      ["Draw", (gpu) => watts(gpu.draw_w), "number"],
      ["Limit", (gpu) => watts(gpu.limit_w), "number"],
      [
        "Of its maximum",
        ({ draw_w, limit_w, max_w }) =>
          max_w !== null &&
          track(["charge", (limit_w ?? 0) / max_w], ["draw", (draw_w ?? 0) / max_w]),
        "load spare",
      ],
    ];
    const rowProps = (/** @type {GpuView} */ gpu, /** @type {number} */ at) => ({
      key: nameOf(gpu),
      class: nameOf(gpu) === opened ? "opened" : selected.has(gpu.node) && "picked",
      onkeydown,
      onclick: (/** @type {Event} */ { target }) => {
        const isControl = target instanceof Element && target.closest("button, .pick");
        if (isControl || !getSelection()?.isCollapsed) return;
        activeRow = at;
        open(nameOf(gpu));
      },
    });
    const onfocusin = (/** @type {Event} */ { target }) => {
      const row = target instanceof Element && target.closest("tbody tr");
      if (!(row instanceof HTMLTableRowElement)) return;
      activeRow = row.sectionRowIndex;
      redraw();
    };
    return h(
      "div.grid",
      { onfocusin },
      table("GPUs", columns.slice(mayAdminister ? 0 : 1), gpus, rowProps),
    );
  }

  /** @param {number} matching */
  function selection(matching) {
    const nodes = () => [...selected];
    const disabled = !selected.size;
    return h(
      "div.selection",
      null,
      h("span", { role: "status" }, `${count(selected.size, "node")} selected`),
      button("Set profiles and cap…", () => setNodeProfiles(context, nodes()), { disabled }),
      disabled && !isFiltered()
        ? button("Partition all…", () => partitionGpus(context, null))
        : button("Partition…", () => partitionGpus(context, nodes()), { disabled }),
      button("Maintenance…", () => startMaintenance(context, nodes()), { disabled }),
      matching > 0 &&
        button(`Select all ${count(matching, "matching node")}`, pickAllMatches, { class: "link" }),
      !disabled && button("Clear", () => pick(nodes(), false), { class: "link" }),
    );
  }

  function results() {
    if (!found.value) return empty("Loading…");
    const { gpus, summary, offset, nodes } = found.value;
    const total = summary.gpus.total;
    const page = {
      offset,
      shown: gpus.length,
      size: PAGE_SIZE,
      total,
      hasMore: offset + PAGE_SIZE < total,
    };

    return [
      h(
        "div.spread",
        null,
        mayAdminister && selection(nodes),
        pager(page, (from) => ask({}, from)),
      ),
      gpus.length
        ? grid(gpus)
        : empty(isFiltered() ? "No GPU matches." : "No node has reported a GPU yet."),
    ];
  }

  function view() {
    const tally = found.value?.summary.gpus;
    const hint = "Node, hostlist, model, job, group, profile or UUID";
    /** @type {[string, string][]} */
    const known = [...models].sort().map((model) => [model, model]);
    const filters = [
      searchBox("Search GPUs", hint, asked.search, (search) => ask({ search })),
      select("Model", [["", "Any model"], ...known], asked.model, (model) => ask({ model })),
      select("State", STATES, asked.state, (state) => ask({ state })),
    ];
    const counts =
      tally && `${number(tally.assigned)} assigned, ${number(tally.unassigned)} unassigned`;
    return [
      h("div.heading", null, h("h1", null, "GPUs"), h("span.muted", null, counts)),
      h(
        "div.notices",
        null,
        lastChange(),
        Boolean(selectionError) && notice("bad", prose(selectionError)),
        shortened(found.value?.notices ?? []).map((text) => notice("warn", codeSpans(text))),
      ),
      h(
        "div",
        { class: opened && "columns" },
        h("section.card", null, h("div.filters", null, filters), results()),
        opened && detailsPane(context, opened, details, () => open("")),
      ),
    ];
  }
  return { view, escape: () => opened && open("") };
}

/** @param {string[]} notices */
function shortened(notices) {
  const more = notices.length - MOST_NOTICES;
  if (more <= 0) return notices;
  return [...notices.slice(0, MOST_NOTICES), `And ${more} more, which \`gpupower gpus\` lists.`];
}
