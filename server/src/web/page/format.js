// Numbers, times and errors as people read them.

export const NONE = "–";

const COUNT = new Intl.NumberFormat("en");
const DECIMAL = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const FIGURE = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

/** @param {number} value */
export function number(value) {
  return COUNT.format(value);
}

/**
 * Two decimals, or as many as a small figure needs.
 * @param {number} value
 */
export function decimal(value) {
  return (value > 0 && value < 0.1 ? SMALL : DECIMAL).format(value);
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/**
 * @param {number} value
 * @param {string} unit
 * @param {number} size What chooses the prefix.
 */
function scaled(value, unit, size) {
  if (size >= 1e6) return `${FIGURE.format(value / 1e6)} M${unit}`;
  if (size >= 1e4) return `${FIGURE.format(value / 1e3)} k${unit}`;
  return `${FIGURE.format(value)} ${unit}`;
}

/**
 * @param {number | null | undefined} value
 * @param {number} [beside] A figure whose prefix it shares, as on an axis.
 */
export function watts(value, beside) {
  if (value === null || value === undefined) return NONE;
  return scaled(Math.round(value), "W", Math.abs(beside ?? value));
}

/** @param {number | null} joules */
export function energy(joules) {
  return joules === null ? NONE : scaled(Math.round(joules / 36) / 100, "Wh", joules / 3600);
}

/** @param {number | null} share */
export function percent(share) {
  return share === null ? NONE : `${Math.round(share * 100)}%`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return NONE;
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86_400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86_400)} d ${Math.floor(whole / 3600) % 24} h`;
}

/**
 * `2026-11-30 14:00:05`, in the browser's time zone.
 * @param {number} ms
 */
export function dateTime(ms) {
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * 60_000);
  return local.toISOString().slice(0, 19).replace("T", " ");
}

/** @param {string[]} names */
export function list(names, most = 20) {
  const more = names.length > most ? ` and ${number(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + more || NONE;
}

/**
 * The server's messages begin in lower case and have no full stop.
 * @param {unknown} message
 */
export function sentence(message) {
  const text = message instanceof Error ? message.message : String(message);
  const [first = ""] = text.split(" ", 1);
  // A node's or a command's name keeps its case.
  const isWord = /^[a-z]+$/.test(first) && !first.startsWith("gpupower");
  const begun = isWord ? text.charAt(0).toUpperCase() + text.slice(1) : text;
  return /[.!?]$/.test(begun) ? begun : `${begun}.`;
}
