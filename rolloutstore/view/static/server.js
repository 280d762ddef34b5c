// Asking the server. A question is repeated until it is answered, and the page says so while it waits.

import { byId, setText, sleep } from "./page.js";

const PATIENCE_MS = 3000;
const FIRST_TIMEOUT_MS = 8000;
const RETRY_MS = 1000;
const SLOW = "Waiting for the viewer. It is busy, or the connection has stalled.";
const GONE = "The viewer does not answer. If it has stopped, start `rolloutstore view` again and open its address.";
const REPLACED = "Another viewer now runs on this port. Open the address that it printed, which has a new token.";
const AUTHORIZATION = `token ${new URLSearchParams(location.search).get("token")}`;
const never = () => new Promise(() => {});

// Every question names the version of the store that the page shows. The server refuses it if that has passed.
export const server = { version: null, onChange() {} };

const complaints = new Map();

function complain(question, message) {
  if (message) complaints.set(question, message);
  else complaints.delete(question);
  const messages = [...complaints.values()];
  setText(byId("connection"), [REPLACED, GONE, SLOW].find((worst) => messages.includes(worst)) ?? "");
}

// Null if there was no answer. A slow store gets twice as long at each try.
async function attempt(url, signal, question) {
  const request = new AbortController();
  const abort = () => request.abort();
  const timers = [setTimeout(() => complain(question, SLOW), PATIENCE_MS), setTimeout(abort, question.timeout)];
  signal?.addEventListener("abort", abort);
  try {
    const response = await fetch(url, { signal: request.signal, headers: { Authorization: AUTHORIZATION } });
    const answer = await response.json();
    if (response.status !== 403) return { status: response.status, answer };
    complain(question, REPLACED);
    return never();
  } catch {
    if (request.signal.aborted && question.mayBeSlow) question.timeout *= 2;
    complain(question, request.signal.aborted ? SLOW : GONE);
    return null;
  } finally {
    timers.forEach(clearTimeout);
    signal?.removeEventListener("abort", abort);
  }
}

// It throws the server's reason for a refusal. It never returns if it is aborted or the store has changed.
export async function ask(route, query = {}, signal = null) {
  const version = ["store", "status"].includes(route) ? {} : { version: server.version };
  const url = `api/${route}?${new URLSearchParams({ ...query, ...version })}`;
  const question = { timeout: FIRST_TIMEOUT_MS, mayBeSlow: route !== "status" };
  let reply = null;
  while (!signal?.aborted && !(reply = await attempt(url, signal, question)) && !signal?.aborted) await sleep(RETRY_MS);
  complain(question, null);
  if (signal?.aborted) return never();
  if (reply.status === 409) {
    if (version.version === server.version) server.onChange();
    return never();
  }
  if (reply.status !== 200) throw new Error(reply.answer.error);
  return reply.answer;
}

// For questions of which only the newest matters.
export class Latest {
  controller = new AbortController();

  // Aborts the earlier ones.
  next() {
    this.controller.abort();
    this.controller = new AbortController();
    return this.controller.signal;
  }
}
