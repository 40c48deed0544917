// Calls gpupowerd as the session's user.

/** @import { Calls, Operation } from "./types.js" */

const KEY = "gpupower-session";
const OPERATION_POLL_MS = 10_000;
const IN_DOUBT = "The request may have arrived, so the change may have been made";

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
 * @param {string} path
 * @param {unknown} body
 */
async function post(path, body) {
  const headers = { "content-type": "application/json", [KEY]: localStorage.getItem(KEY) ?? "" };
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(path, request).catch(() => {
    throw new CallError("cannot reach gpupowerd; check that it runs, and any tunnel to it", 0);
  });
  if (response.ok) return response.json();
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
    return await post(`v1/${path}`, request);
  } catch (error) {
    if (error instanceof CallError && error.status === 401) dispatchEvent(new Event("sessionend"));
    throw error;
  }
}

/**
 * Waits until the nodes have read a change back, or the server has given up on them.
 * @param {Promise<Operation>} started
 */
export async function completion(started) {
  let operation = await started.catch((error) => {
    throw error.status === 0 ? new CallError(`${error.message}. ${IN_DOUBT}`, 0) : error;
  });
  while (!operation.completed) {
    const request = { id: operation.operation_id, wait_ms: OPERATION_POLL_MS };
    operation = await call("operations/show", request).catch((error) => {
      const why = `the change is stored, but its result is not known: ${error.message}`;
      throw new CallError(why, error.status);
    });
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

export async function logOut() {
  try {
    await post("web/logout", null);
  } finally {
    localStorage.removeItem(KEY);
  }
}
