// The topology as a tree that unfolds, with each domain's headroom.

import { h } from "./dom.js";
import { count, NONE, watts } from "./format.js";
import { badge, button, icon, nodesLink, table, track } from "./parts.js";

/** @import { Branch } from "./types.js" */
/** @typedef {{branch: Branch, depth: number, path: string, isOpen: boolean | null}} Row */

/** Levels start unfolded as long as they fit in this many rows. */
const FIRST_ROWS = 16;
const ROWS_AT_ONCE = 100;

/** @param {Branch} branch */
function headroom({ domain: { headroom_w, limit_w } }) {
  if (headroom_w === null) return NONE;
  if (headroom_w < 0) return badge("bad", `${watts(-headroom_w)} over`);
  return headroom_w < (limit_w ?? 0) * 0.02 ? badge("warn", watts(headroom_w)) : watts(headroom_w);
}

/** @param {Branch} branch */
function load({ domain: { limit_w, charge_w, draw_w } }) {
  if (limit_w === null) return h("span.muted", null, "no limit");
  const charge = charge_w > limit_w ? "over" : "charge";
  return track([charge, charge_w / limit_w], ["draw", (draw_w ?? 0) / limit_w]);
}

/** @param {Branch} branch */
function limit({ domain: { limit_w, rated_w } }) {
  return [watts(limit_w), limit_w !== rated_w && h("p.muted", null, `cut from ${watts(rated_w)}`)];
}

export class TopologyTree {
  /** What the user has folded or unfolded, by path. @type {Map<string, boolean>} */
  #toggled = new Map();
  #most = ROWS_AT_ONCE;

  /** @param {() => void} redraw */
  constructor(redraw) {
    this.redraw = redraw;
  }

  /**
   * A domain with several parents stands under each. One row more than fits tells that there are more.
   * @param {Branch[]} branches
   */
  #rows(branches) {
    const childrenOf = (/** @type {Branch} */ it) =>
      it.children.flatMap((at) => branches[at] ?? []);
    const inner = new Set(branches.flatMap((branch) => branch.children));
    const roots = branches.filter((_, at) => !inner.has(at));
    let [openLevels, level, shown] = [0, roots.flatMap(childrenOf), roots.length];
    while (level.length && shown + level.length <= FIRST_ROWS) {
      [openLevels, shown, level] = [
        openLevels + 1,
        shown + level.length,
        level.flatMap(childrenOf),
      ];
    }
    /** @type {Row[]} */
    const rows = [];
    const visit = (/** @type {Branch} */ branch, /** @type {number} */ depth, above = "") => {
      if (rows.length > this.#most) return;
      const path = `${above}/${branch.domain.name}`;
      const isOpen = branch.children.length
        ? (this.#toggled.get(path) ?? depth < openLevels)
        : null;
      rows.push({ branch, depth, path, isOpen });
      if (isOpen) for (const child of childrenOf(branch)) visit(child, depth + 1, path);
    };
    for (const root of roots) visit(root, 0);
    return rows;
  }

  /** @param {Row} row */
  #name({ branch, depth, path, isOpen }) {
    const onclick = () => {
      this.#toggled.set(path, !isOpen);
      this.redraw();
    };
    const { name } = branch.domain;
    const label =
      isOpen === null
        ? h("span.leaf", null, name)
        : h(
            "button.fold",
            { type: "button", "aria-expanded": isOpen, onclick },
            icon("chevron"),
            name,
          );
    const beneath = branch.nodes
      ? nodesLink(branch.nodes)
      : isOpen === false && h("span.muted", null, count(branch.children.length, "domain"));
    return h("div.branch", { style: { paddingLeft: `${depth * 1.1}rem` } }, label, beneath);
  }

  /** @param {Branch[]} branches */
  view(branches) {
    const rows = this.#rows(branches);
    const showMore = () => {
      this.#most += ROWS_AT_ONCE;
      this.redraw();
    };
    /** @type {import("./parts.js").Column<Row>[]} */
    const columns = [
      ["Domain", (row) => this.#name(row)],
      ["Load", ({ branch }) => load(branch), "load wide"],
      ["Draw", ({ branch }) => watts(branch.domain.draw_w), "number wide"],
      ["Allotted", ({ branch }) => watts(branch.domain.charge_w), "number wide"],
      ["Limit", ({ branch }) => limit(branch), "number"],
      ["Headroom", ({ branch }) => headroom(branch), "number"],
    ];
    return [
      table("Domains", columns, rows.slice(0, this.#most), ({ path }) => ({ key: path })),
      rows.length > this.#most && h("div.pager", null, button("Show more", showMore)),
    ];
  }
}
