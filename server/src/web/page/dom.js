// Draws descriptions of elements by changing only what differs, so that focus, selection and
// scrolling survive a refresh. A string always becomes a text node, and never markup.

/**
 * @typedef {Record<string, unknown>} Props
 * @typedef {{tag: string, props: Props, children: Part[]}} Described
 * @typedef {Described | string} Part
 * @typedef {Part | number | boolean | null | undefined | Views} View
 * @typedef {View[]} Views
 */

const SVG_TAGS = new Set(["svg", "path"]);
/** What the user changes, and an attribute therefore cannot set. */
const STATES = new Set(["value", "checked", "indeterminate"]);

/** @type {WeakMap<Node, {slot: unknown, tag: string, props: Props}>} */
const drawn = new WeakMap();
let isDrawing = false;

/**
 * An absent part keeps its place, so that its siblings keep theirs.
 * @param {View} view
 * @returns {Part[]}
 */
function parts(view) {
  if (Array.isArray(view)) return view.flatMap(parts);
  if (view === null || view === undefined || typeof view === "boolean") return [""];
  return [typeof view === "number" ? String(view) : view];
}

/**
 * `props` are attributes, apart from `on…` handlers, `style` as an object, and a `key` that
 * identifies an element among its siblings.
 * @param {string} selector A tag with any classes: `p.muted`.
 * @param {Props | null} [props]
 * @param {View[]} children
 * @returns {Described}
 */
export function h(selector, props, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children: parts(children) };
}

/** @param {Event} event */
function dispatch(event) {
  // Removing a focused element blurs it at once, and its handler would draw into a half-drawn page.
  if (isDrawing) return;
  const handler = drawn.get(/** @type {Node} */ (event.currentTarget))?.props[`on${event.type}`];
  if (typeof handler === "function") handler(event);
}

/**
 * @param {HTMLElement | SVGElement} element
 * @param {string} name
 * @param {unknown} value
 */
function setProp(element, name, value) {
  if (name.startsWith("on")) {
    element.addEventListener(name.slice(2), dispatch);
  } else if (STATES.has(name)) {
    if (Reflect.get(element, name) !== value) Reflect.set(element, name, value);
  } else if (name === "style") {
    Object.assign(element.style, value);
  } else if (name.startsWith("aria-") && typeof value === "boolean") {
    element.setAttribute(name, String(value));
  } else if (value === null || value === undefined || value === false) {
    element.removeAttribute(name);
  } else if (name !== "key") {
    element.setAttribute(name, value === true ? "" : String(value));
  }
}

/**
 * @param {Node | undefined} old
 * @param {Part} part
 * @param {unknown} slot
 * @returns {Node}
 */
function update(old, part, slot) {
  if (typeof part === "string") {
    const text = old instanceof Text ? old : new Text();
    if (text.data !== part) text.data = part;
    drawn.set(text, { slot, tag: "", props: {} });
    return text;
  }
  const { tag, props, children } = part;
  const before = old && drawn.get(old)?.tag === tag ? drawn.get(old)?.props : undefined;
  const create = () =>
    SVG_TAGS.has(tag)
      ? document.createElementNS("http://www.w3.org/2000/svg", tag)
      : document.createElement(tag);
  const element = /** @type {HTMLElement | SVGElement} */ (before ? old : create());
  drawChildren(element, children);
  for (const name of Object.keys({ ...before, ...props })) {
    if (STATES.has(name) || props[name] !== before?.[name]) setProp(element, name, props[name]);
  }
  drawn.set(element, { slot, tag, props });
  return element;
}

/**
 * @param {Element} parent
 * @param {View} view
 */
export function draw(parent, view) {
  isDrawing = true;
  try {
    drawChildren(parent, view);
  } finally {
    isDrawing = false;
  }
}

/**
 * @param {Element} parent
 * @param {View} view
 */
function drawChildren(parent, view) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.slot, node]));
  const nodes = parts(view).map((part, at) => {
    const slot = typeof part === "string" ? at : (part.props.key ?? at);
    const node = update(old.get(slot), part, slot);
    old.delete(slot);
    return node;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Runs `act`. If that removes the focused control, the focus goes to the part of the page that held it.
 * @param {() => void} act
 */
export function keepingFocus(act) {
  const focused = document.activeElement;
  const holder = focused?.parentElement?.closest("[tabindex]");
  act();
  if (!focused?.isConnected && holder instanceof HTMLElement) holder.focus({ preventScroll: true });
}

/** @param {string} selector */
export function focus(selector) {
  const element = document.querySelector(selector);
  if (element instanceof HTMLElement) element.focus();
}

/**
 * A handler that is given the input or select that changed.
 * @param {(input: HTMLInputElement) => void} handle
 * @returns {(event: Event) => void}
 */
export function withInput(handle) {
  return (event) => handle(/** @type {HTMLInputElement} */ (event.currentTarget));
}
