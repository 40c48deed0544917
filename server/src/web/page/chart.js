// A chart of values that each hold for a stretch of time.

import { h } from "./dom.js";
import { dateTime, NONE } from "./format.js";

/**
 * @typedef {{from: number, until: number, value: number | null}} Stretch
 * @typedef {{label: string, kind: string, stretches: Stretch[], latest: number | null, filled?: boolean}} Series
 * @typedef {object} Chart
 * @property {string} label
 * @property {number} from
 * @property {number} until
 * @property {Series[]} series
 * @property {string} latestIs The time of the series' `latest` values, which the legend shows without a cursor.
 * @property {(value: number, beside?: number) => string} format
 * @property {number} [top] The axis's end, if it is fixed.
 */

const SIZE = 1000;
const KEY_STEPS = 60;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].concat(
  [1, 2, 3, 6, 12, 24, 48, 168].map((hours) => hours * 3600),
);
/** A stretch may end this much before the next begins, and still join it. */
const SLACK_MS = 2000;

/** @param {number} highest */
function valueTicks(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const step = power * ([1, 2, 5].find((it) => it * power * 5 >= highest) ?? 10);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, at) => at * step);
}

/**
 * Round times in the browser's zone, each with its label.
 * @param {number} from
 * @param {number} until
 * @returns {[number, string][]}
 */
function timeTicks(from, until) {
  const span = (until - from) / 1000;
  const seconds =
    TICK_SECONDS.find((it) => it * 6 >= span) ?? Math.ceil(span / 6 / 86_400) * 86_400;
  const [step, zone] = [seconds * 1000, new Date(from).getTimezoneOffset() * 60_000];
  const [begin, end] =
    seconds >= 86_400 ? [5, 10] : [span > 86_400 ? 5 : 11, seconds < 60 ? 19 : 16];
  /** @type {[number, string][]} */
  const ticks = [];
  for (let at = Math.ceil((from - zone) / step) * step + zone; at <= until; at += step) {
    ticks.push([at, dateTime(at).slice(begin, end)]);
  }
  return ticks;
}

/**
 * Splits a series where nothing was measured.
 * @param {Stretch[]} stretches
 */
function unbroken(stretches) {
  /** @type {Stretch[][]} */
  const runs = [];
  for (const stretch of stretches.filter((it) => it.value !== null)) {
    const last = runs.at(-1)?.at(-1);
    if (last && stretch.from - last.until <= SLACK_MS) runs.at(-1)?.push(stretch);
    else runs.push([stretch]);
  }
  return runs;
}

/**
 * @param {Series} series
 * @param {(time: number) => number} x
 * @param {(value: number) => number} y
 */
function paths({ kind, stretches, filled }, x, y) {
  let [line, area] = ["", ""];
  for (const run of unbroken(stretches)) {
    const steps = run.map((it, at) => `V${y(it.value ?? 0)}H${x(run[at + 1]?.from ?? it.until)}`);
    const start = x(run[0]?.from ?? 0);
    line += `M${start} ${y(run[0]?.value ?? 0)}${steps.join("")}`;
    area += `M${start} ${SIZE}${steps.join("")}V${SIZE}Z`;
  }
  return [filled && h(`path.area.${kind}`, { d: area }), h(`path.line.${kind}`, { d: line })];
}

/**
 * @param {Stretch[]} stretches
 * @param {number} time
 */
function valueAt(stretches, time) {
  const found = stretches.findLast((it) => it.from <= time);
  return found && time <= found.until + SLACK_MS ? found.value : null;
}

/** Where the pointer or the arrow keys stand, which several charts may share. */
export class Cursor {
  /** From 0 to 1. @type {number | null} */
  share = null;

  /** @param {() => void} redraw */
  constructor(redraw) {
    this.redraw = redraw;
  }

  /** @param {number | null} share */
  move(share) {
    this.share = share === null ? null : Math.min(1, Math.max(0, share));
    this.redraw();
  }

  handlers() {
    return {
      onpointermove: (/** @type {PointerEvent} */ event) => {
        const box = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
        this.move((event.clientX - box.left) / box.width);
      },
      onpointerleave: () => this.move(null),
      onblur: () => this.move(null),
      onkeydown: (/** @type {KeyboardEvent} */ event) => {
        const steps = { ArrowLeft: -1, ArrowRight: 1, Home: -KEY_STEPS, End: KEY_STEPS }[event.key];
        if (!steps || event.altKey) return;
        event.preventDefault();
        this.move((this.share ?? 1) + steps / KEY_STEPS);
      },
    };
  }
}

/**
 * @param {Chart} chart
 * @param {Cursor} cursor
 */
export function chart({ label, from, until, latestIs, series, format, top }, cursor) {
  const values = series.flatMap((it) => it.stretches.map(({ value }) => value ?? 0));
  const highest = values.reduce((most, value) => Math.max(most, value), 10);
  const ticks = top ? [0, top / 2, top] : valueTicks(highest * 1.04);
  const [end, span] = [ticks.at(-1) ?? 1, Math.max(1, until - from)];
  const across = (/** @type {number} */ time) => Math.min(1, Math.max(0, (time - from) / span));
  const x = (/** @type {number} */ time) => Math.round(across(time) * SIZE);
  const y = (/** @type {number} */ value) => Math.round((1 - value / end) * SIZE);
  const time = cursor.share === null ? null : from + cursor.share * span;

  const legend = series.map(({ label, kind, stretches, latest }) => {
    const value = time === null ? latest : valueAt(stretches, time);
    const figure =
      (time !== null || kind !== "peak") && h("b", null, value === null ? NONE : format(value));
    return h("span", null, h(`i.swatch.${kind}`), `${label} `, figure);
  });
  const levels = ticks.map((tick) =>
    h("div.level", { style: { top: `${y(tick) / 10}%` } }, h("span", null, format(tick, end))),
  );
  const times = timeTicks(from, until).map(([at, text]) =>
    h("span.time", { style: { left: `${across(at) * 100}%` } }, text),
  );
  const picture = {
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  };
  const about = `${label}. The arrow keys move through time`;
  return h(
    "figure.chart",
    { "aria-label": label, class: top && "low" },
    h(
      "figcaption.legend",
      { "aria-live": time === null ? "off" : "polite" },
      legend,
      h("span.muted.when", null, time === null ? latestIs : `around ${dateTime(time)}`),
    ),
    h(
      "div.plot",
      { tabindex: 0, role: "img", "aria-label": about, ...cursor.handlers() },
      h("div", null, levels, times),
      h(
        "svg",
        picture,
        series.map((it) => paths(it, x, y)),
      ),
      time !== null && h("div.cursor", { style: { left: `${across(time) * 100}%` } }),
    ),
  );
}
