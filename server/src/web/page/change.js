// The dialog of every change: any form, then a confirmation, then what the nodes read back.

import { isInDoubt } from "./api.js";
import { draw, h, withInput } from "./dom.js";
import { button, notice, prose } from "./parts.js";

/** @import { View } from "./dom.js" */

const IN_DOUBT = "The change may have been made all the same, so look before you try again.";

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
 * @property {View} [outcome] Of a change that has been made already.
 */

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/** @param {Change} change */
export function askToChange({ title, form, load, next = "Review", plan, after, outcome }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  /** @type {{planned?: Plan, outcome?: View, error?: unknown, isBusy?: boolean}} */
  let state = {};

  function content() {
    const { planned, outcome, error, isBusy } = state;
    const close = (/** @type {string} */ label) =>
      button(label, () => dialog.close(), { key: label, class: "safe" });
    const submit = (/** @type {string} */ label, /** @type {string} */ kind) =>
      h(`button.${kind}`, { key: "submit", "aria-disabled": Boolean(isBusy) }, label);
    if (outcome) return [outcome, close("Close")];
    // A confirmation is good for one try, so that no retry acts twice.
    if (planned && error) {
      const back = form && !isInDoubt(error) && button("Back", () => enter({}));
      return [planned.summary, [back, close("Close")]];
    }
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
    const doubt = state.planned && isInDoubt(state.error) && ` ${IN_DOUBT}`;
    const problem = Boolean(state.error) && notice("bad", prose(state.error), doubt);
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
    if (!state.isBusy && !(state.planned && state.error)) advance();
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
  if (form || outcome) enter({ outcome });
  else advance();
  load?.().then(
    () => state.planned || state.error || enter(state),
    (error) => state.planned || enter({ error }),
  );
}

/**
 * @param {string} title
 * @param {View} outcome
 */
export function showOutcome(title, outcome) {
  askToChange({ title, outcome, plan: () => Promise.reject(), after() {} });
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

/**
 * @param {string} value
 * @param {(text: string) => void} change
 * @param {import("./dom.js").Props} [props]
 */
export function input(value, change, props) {
  return h("input", { value, oninput: withInput((it) => change(it.value)), ...props });
}

/**
 * Reads a field of hours. An empty one gives nothing.
 * @param {string} text
 */
export function millisecondsOf(text) {
  if (!text.trim()) return null;
  // 1,000 may be one hour or a thousand.
  const hours = Number(text.replace(/,(?!\d{3})/, "."));
  if (!(hours > 0 && hours < 1e5))
    throw new Error(`'${text}' is not a length; write hours, such as 2 or 0.5`);
  return Math.round(hours * 3_600_000);
}
