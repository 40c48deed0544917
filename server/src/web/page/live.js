// Keeps what the server says fresh while a page is open.

const USUAL_PAUSE_MS = 3000;
/** A slow answer is asked for less often, so that open tabs cost a large site little. */
const PAUSE_PER_ANSWER = 20;
const LONGEST_PAUSE_MS = 60_000;

/** @template Value */
export class Live {
  /** The last answer, which stays through later failures. @type {Value | undefined} */
  value;
  /** @type {unknown} */
  error = null;
  isLoading = false;
  #isOutdated = false;
  #isStopped = false;
  #timer = 0;

  /**
   * @param {() => Promise<Value>} load
   * @param {() => void} redraw
   */
  constructor(load, redraw, pauseMs = USUAL_PAUSE_MS) {
    this.pauseMs = pauseMs;
    this.load = load;
    this.redraw = redraw;
  }

  /** Asks now. Only one request is under way at a time, however fast the user types. */
  async refresh() {
    clearTimeout(this.#timer);
    this.#isOutdated = this.isLoading;
    if (this.isLoading || this.#isStopped) return;
    this.isLoading = true;
    const started = performance.now();
    const [answer] = await Promise.allSettled([this.load()]);
    this.isLoading = false;
    if (this.#isStopped) return;
    if (this.#isOutdated) {
      this.refresh();
      return;
    }
    if (answer.status === "fulfilled") this.value = answer.value;
    this.error = answer.status === "rejected" ? answer.reason : null;
    const pause = Math.min(LONGEST_PAUSE_MS, (performance.now() - started) * PAUSE_PER_ANSWER);
    this.#timer = setTimeout(
      () => document.hidden || this.refresh(),
      this.error ? USUAL_PAUSE_MS : Math.max(this.pauseMs, pause),
    );
    this.redraw();
  }

  stop() {
    this.#isStopped = true;
    clearTimeout(this.#timer);
  }
}
