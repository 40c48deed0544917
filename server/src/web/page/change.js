// The dialog of every change: any form, then a confirmation, then what the nodes read back.

import { draw, h } from "./dom.js";
import { count, list, watts } from "./format.js";
import { badge, button, codeSpans, notice, prose } from "./parts.js";

/** @import { View } from "./dom.js" */
/** @import { Operation } from "./types.js" */

/**
 * @typedef {object} Plan
 * @property {View} summary What is about to happen.
 * @property {string} verb The button that makes it happen.
 * @property {boolean} [isRisky]
 * @property {() => Promise<View>} run Gives the outcome.
 *
 * @typedef {object} Change
 * @property {string} title
 * @property {(redraw: () => void) => View} [form]
 * @property {() => Promise<void>} [load] Fetches the form's choices.
 * @property {string} [next] The button that leaves the form.
 * @property {() => Plan | Promise<Plan>} plan Changes nothing, and throws if the form is faulty.
 * @property {() => void} after
 */

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/** @param {Change} change */
export function askToChange({ title, form, load, next = "Review", plan, after }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  /** @type {{planned?: Plan, outcome?: View, error?: unknown, isBusy?: boolean}} */
  let state = {};

  function content() {
    const { planned, outcome, isBusy } = state;
    const close = (/** @type {string} */ label) =>
      button(label, () => dialog.close(), { key: label, class: "safe" });
    const submit = (/** @type {string} */ label, /** @type {string} */ kind) =>
      h(`button.${kind}`, { key: "submit", "aria-disabled": Boolean(isBusy) }, label);
    if (outcome) return [outcome, close("Close")];
    if (planned && isBusy) {
      const waiting = h(
        "p.muted",
        { role: "status" },
        "Waiting for the nodes. Closing this stops nothing.",
      );
      return [[planned.summary, waiting], close("Close")];
    }
    if (planned) {
      const back = form && button("Back", () => enter({}));
      const confirm = submit(planned.verb, planned.isRisky ? "danger" : "primary");
      return [planned.summary, [back, close("Cancel"), confirm]];
    }
    return [form?.(redraw), [close("Cancel"), form && submit(next, "primary")]];
  }

  function redraw() {
    const [body, buttons] = content();
    const stage = state.outcome ? "outcome" : state.planned ? "plan" : "form";
    const problem = Boolean(state.error) && notice("bad", prose(state.error));
    const parts = [h("div.body", { key: stage }, body), problem, h("footer", null, buttons)];
    draw(dialog, h("form", { onsubmit }, h("h2", null, title), parts));
  }

  /**
   * Focus never lands on the confirming button, so that a repeated Enter changes nothing.
   * @param {typeof state} entered
   */
  function enter(entered) {
    state = entered;
    redraw();
    const first = dialog.querySelector(".body :is(input, select)") ?? dialog.querySelector(".safe");
    if (first instanceof HTMLElement) first.focus();
  }

  async function advance() {
    const { planned } = state;
    enter({ planned, isBusy: true });
    try {
      enter(planned ? { outcome: await planned.run() } : { planned: await plan() });
    } catch (error) {
      enter({ planned, error });
    }
    if (planned) after();
  }

  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    if (!state.isBusy) advance();
  }

  dialog.setAttribute("aria-label", title);
  // The change may remove the button that opened the dialog, to which the focus would return.
  const holder = document.activeElement?.closest("[tabindex]");
  dialog.onclose = () => {
    dialog.remove();
    if (document.activeElement === document.body && holder instanceof HTMLElement)
      holder.focus({ preventScroll: true });
  };
  // The second click of a double click would land on the next step's button.
  dialog.onclick = (event) => {
    if (event.detail > 1 && event.target instanceof HTMLButtonElement) event.preventDefault();
  };
  redraw();
  dialog.showModal();
  if (form) enter({});
  else advance();
  load?.().then(redraw, (error) => state.planned || enter({ error }));
}

/**
 * Nodes with the same result share a line.
 * @param {[node: string, status: import("./types.js").Status][]} results
 */
export function nodeResults(results) {
  /** @type {Map<string, {ok: boolean, nodes: string[]}>} */
  const alike = new Map();
  for (const [node, { ok, diag_msg }] of results) {
    const group = alike.get(diag_msg) ?? { ok, nodes: [] };
    group.nodes.push(node);
    alike.set(diag_msg, group);
  }
  const failedFirst = [...alike].sort(([, a], [, b]) => Number(a.ok) - Number(b.ok));
  const lines = failedFirst.map(([message, { ok, nodes }]) =>
    h(
      "li",
      null,
      !ok && [badge("bad", "not done"), " "],
      h("b", null, list(nodes)),
      ": ",
      codeSpans(message),
    ),
  );
  return h("ul.results", null, lines);
}

/** @param {import("./types.js").Status} status */
export function verdict({ ok, diag_msg }) {
  const text = [h("b", null, ok ? "Done: " : "Failed: "), codeSpans(diag_msg)];
  return h(`p.notice.${ok ? "good" : "bad"}`, { role: "alert" }, text);
}

/** @param {Operation} operation */
export function outcomeOf({ status, node_statuses, losses }) {
  const lost = losses.map(({ group, gpus, lost_w }) =>
    h("li", null, `${group} loses ${watts(lost_w)} on ${count(gpus, "GPU")}`),
  );
  return [verdict(status), nodeResults(Object.entries(node_statuses)), h("ul.results", null, lost)];
}

/**
 * @param {string} label
 * @param {View} control
 * @param {View} [hint]
 */
export function field(label, control, hint) {
  const named = h("label", null, h("span", null, label), control);
  return h("div.field", null, named, hint && h("p.muted", null, hint));
}
