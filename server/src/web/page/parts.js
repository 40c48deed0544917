// The pieces that pages are made of.

import { h, withInput } from "./dom.js";
import { number, sentence } from "./format.js";

/** @import { View } from "./dom.js" */
/** @typedef {"good" | "warn" | "bad" | "info" | "plain"} Tone */

const ICONS = {
  lock: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 8 0v4",
  unlocked: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 7.6-1.8",
  close: "M6 6l12 12M18 6 6 18",
  chevron: "m9 6 6 6-6 6",
};

/** @param {keyof typeof ICONS} name */
export function icon(name) {
  return h(
    "svg.icon",
    { viewBox: "0 0 24 24", "aria-hidden": true },
    h("path", { d: ICONS[name] }),
  );
}

/**
 * @param {string} title
 * @param {View} tools
 * @param {View[]} body
 */
export function card(title, tools, ...body) {
  const header = h("header", null, h("h2", null, title), h("div.tools", null, tools));
  return h("section.card", { "aria-label": title }, header, body);
}

/**
 * @param {string} label
 * @param {View} value
 * @param {View[]} detail
 */
export function tile(label, value, ...detail) {
  const body = [h("h2", null, label), h("p.figure", null, value), h("div.muted", null, detail)];
  return h("section.card.tile", { "aria-label": label }, body);
}

/**
 * @param {Tone} tone
 * @param {View[]} text
 */
export function badge(tone, ...text) {
  return h(`span.badge.${tone}`, null, text);
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {import("./dom.js").Props} [props]
 */
export function button(label, onclick, props) {
  return h("button", { type: "button", onclick, ...props }, label);
}

/**
 * Sets off the `commands` in a message.
 * @param {string} message
 */
export function codeSpans(message) {
  return message.split("`").map((piece, at) => (at % 2 ? h("code", null, piece) : piece));
}

/** @param {unknown} message */
export function prose(message) {
  return codeSpans(sentence(message));
}

/**
 * @param {Tone} tone
 * @param {View[]} text
 */
export function notice(tone, ...text) {
  return h(`p.notice.${tone}`, { role: tone === "bad" ? "alert" : null }, text);
}

/** @param {View[]} text */
export function empty(...text) {
  return h("p.empty", null, text);
}

/** @param {([string, View] | false)[]} pairs */
export function facts(pairs) {
  const row = (/** @type {[string, View]} */ [name, value]) => [
    h("dt", null, name),
    h("dd", null, value),
  ];
  return h("dl.facts", null, pairs.filter((pair) => pair !== false).map(row));
}

/**
 * Bars on one track, the first at the back. The figures must also stand in text beside it.
 * @param {[kind: string, share: number][]} bars
 */
export function track(...bars) {
  const width = (/** @type {number} */ share) => `${Math.min(100, (share || 0) * 100)}%`;
  const drawn = bars.map(([kind, share]) => h(`span.${kind}`, { style: { width: width(share) } }));
  return h("div.track", { "aria-hidden": true }, drawn);
}

/**
 * @template Row
 * @typedef {[heading: View, cell: (row: Row, at: number) => View, kind?: string]} Column
 */

/**
 * @template Row
 * @param {string} label
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {(row: Row, at: number) => import("./dom.js").Props} [propsOf]
 */
export function table(label, columns, rows, propsOf) {
  const heads = columns.map(([heading, , kind]) => h("th", { scope: "col", class: kind }, heading));
  const line = (/** @type {Row} */ row, /** @type {number} */ at) => {
    const cells = columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row, at)));
    return h("tr", propsOf?.(row, at), cells);
  };
  const body = [h("thead", null, h("tr", null, heads)), h("tbody", null, rows.map(line))];
  return h("div.scroll", null, h("table", { "aria-label": label }, body));
}

/**
 * @param {string} label
 * @param {string} placeholder
 * @param {string} value
 * @param {(text: string) => void} change
 */
export function searchBox(label, placeholder, value, change) {
  const oninput = withInput((input) => change(input.value));
  const typed = { value, oninput, spellcheck: "false", autocomplete: "off", maxlength: 2000 };
  return h("input", { type: "search", "aria-label": label, placeholder, ...typed });
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} value
 * @param {(value: string) => void} change
 */
export function select(label, options, value, change) {
  const onchange = withInput((input) => change(input.value));
  const choices = options.map(([value, text]) => h("option", { key: value, value }, text));
  return h("select", { "aria-label": label, value, onchange }, choices);
}

/**
 * @param {boolean} checked
 * @param {(checked: boolean) => void} change
 * @param {import("./dom.js").Props} [props]
 */
export function checkbox(checked, change, props) {
  const onchange = withInput((input) => change(input.checked));
  return h("input", { type: "checkbox", checked, onchange, ...props });
}

/**
 * @param {{offset: number, shown: number, size: number, total?: number, hasMore: boolean}} page
 * @param {(offset: number) => void} go
 */
export function pager({ offset, shown, size, total, hasMore }, go) {
  const range = shown ? `${number(offset + 1)}–${number(offset + shown)}` : "0";
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  const step = (
    /** @type {string} */ label,
    /** @type {boolean} */ can,
    /** @type {number} */ to,
  ) => button(label, () => can && go(to), { "aria-disabled": !can });
  return h(
    "div.pager",
    null,
    h(
      "span.muted",
      { role: "status" },
      total === undefined ? range : `${range} of ${number(total)}`,
    ),
    (offset > 0 || hasMore) && [
      step("Previous", offset > 0, Math.max(0, offset - size)),
      step("Next", hasMore, offset + size),
    ],
  );
}

/**
 * Where the address says that a list was left.
 * @param {URLSearchParams} query
 */
export function offsetIn(query) {
  return Number(query.get("from")?.match(/^\d{1,9}$/)?.[0] ?? 0);
}

/** @param {number | string} job */
export function jobLink(job) {
  return h("a", { href: `#/jobs/${job}` }, job);
}

/** @param {import("./types.js").RunReport} run */
export function runLink({ job_id, alias, run_id }) {
  return h("a", { href: `#/jobs/${alias ?? job_id}?run=${run_id}` }, alias ?? job_id);
}

/**
 * The first few at once, and the others on demand.
 * @param {string[]} names
 */
export function longList(names, most = 6) {
  const rest = names.slice(most);
  const more = h(
    "details",
    null,
    h("summary", null, `${number(rest.length)} more`),
    rest.join(", "),
  );
  return [names.slice(0, most).join(", "), rest.length > 0 && more];
}

/** @param {string} hostlist */
export function nodesLink(hostlist) {
  // A bare name would also find the nodes whose names hold it.
  const search = /[[,]/.test(hostlist) ? hostlist : `${hostlist}:`;
  return h("a.hostlist", { href: `#/gpus?${new URLSearchParams({ search })}` }, hostlist);
}

/** @param {string[]} names */
export function profileTags(names) {
  return names.length
    ? h(
        "span.tags",
        null,
        names.map((name) => h("span.tag", null, name)),
      )
    : "–";
}
