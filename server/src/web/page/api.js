// Calls gpupowerd as the session's user.

/** @import { Calls, Operation } from "./types.js" */

const KEY = "gpupower-session";
const OPERATION_POLL_MS = 10_000;
const RETRY_MS = 2000;
/** A server that hangs must not leave old figures standing as if they were new. */
const USUAL_PATIENCE_MS = 10_000;
const LONG_PATIENCE_MS = 90_000;
/** These ask Slurm, or read much of the history. */
const SLOW_CALLS =
  /^(report|jobs\/list|web\/(gres|jobs|accounts)|mig\/|pools\/change|gpus\/assign)/;

const NO_ANSWER = 0;

export class CallError extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Whether a call may have been carried out although it failed. A proxy's error says as little as silence.
 * @param {unknown} error
 */
export function isInDoubt(error) {
  return error instanceof CallError && (error.status === NO_ANSWER || error.status >= 500);
}

/**
 * @param {string} path
 * @param {unknown} body
 */
async function post(path, body, patienceMs = USUAL_PATIENCE_MS) {
  const headers = { "content-type": "application/json", [KEY]: localStorage.getItem(KEY) ?? "" };
  const signal = AbortSignal.timeout(patienceMs);
  const lost = () => {
    const what = signal.aborted ? "gpupowerd does not answer" : "cannot reach gpupowerd";
    throw new CallError(`${what}; check that it runs, and any tunnel to it`, NO_ANSWER);
  };
  const request = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(lost);
  if (response.ok) return response.json().catch(lost);
  const reply = await response.json().catch(() => null);
  const why = reply?.error ?? `the server answered with status ${response.status}`;
  throw new CallError(why, response.status);
}

/**
 * @template {keyof Calls} Path
 * @param {Path} path
 * @param {Calls[Path][0]} request
 * @returns {Promise<Calls[Path][1]>}
 */
export async function call(path, request) {
  try {
    const waitMs = "wait_ms" in request ? request.wait_ms : 0;
    const patienceMs = SLOW_CALLS.test(path) ? LONG_PATIENCE_MS : USUAL_PATIENCE_MS;
    return await post(`v1/${path}`, request, patienceMs + waitMs);
  } catch (error) {
    if (error instanceof CallError && error.status === 401) dispatchEvent(new Event("sessionend"));
    throw error;
  }
}

/**
 * Asks how a stored change has gone, again and again while there is no answer.
 * @template Reply
 * @param {() => Promise<Reply>} ask
 */
export async function persistently(ask) {
  for (;;) {
    try {
      return await ask();
    } catch (error) {
      if (!isInDoubt(error)) {
        const why = error instanceof Error ? error.message : error;
        throw new Error(`the change is stored, but its result is not known: ${why}`);
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

/**
 * Waits until the nodes have read a change back, or the server has given up on them.
 * @param {Promise<Operation>} started
 */
export async function completion(started) {
  let operation = await started;
  while (!operation.completed) {
    const request = { id: operation.operation_id, wait_ms: OPERATION_POLL_MS };
    operation = await persistently(() => call("operations/show", request));
  }
  return operation;
}

export function hasSession() {
  return localStorage.getItem(KEY) !== null;
}

/** @param {string} secret */
export async function logIn(secret) {
  localStorage.setItem(KEY, await post("web/login", secret));
}

/** This browser is logged out at once, even if the server does not answer. */
export function logOut() {
  const ended = post("web/logout", null);
  localStorage.removeItem(KEY);
  return ended;
}
