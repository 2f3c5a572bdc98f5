// Talks to the service, and asks for its token if it has one.

import { byId } from "./dom.js";

const KEY = "forerun_token";
let asking = null;

export function askForToken() {
  const dialog = byId("token");
  asking ??= new Promise((resolve, reject) => {
    byId("token-wrong").hidden = !sessionStorage.getItem(KEY);
    dialog.addEventListener("close", () => {
      const form = dialog.querySelector("form");
      const token = form.token.value.trim().replace(/[^!-~]/g, "?"); // a header takes nothing else
      form.reset();
      asking = null;
      if (!token) return reject(new Error("This server needs its token. Reload the page to enter it."));
      sessionStorage.setItem(KEY, token);
      const path = new URL("leaderboard", location.href).pathname;
      document.cookie = `${KEY}=${encodeURIComponent(token)}; path=${path}; SameSite=Strict`;
      resolve();
    }, { once: true });
    dialog.showModal();
  });
  return asking;
}

/** A GET, or a POST of an object or a form. A refusal is thrown, with the server's message. */
export async function call(path, body, signal) {
  const token = sessionStorage.getItem(KEY);
  const request = { signal, headers: token ? { Authorization: `Bearer ${token}` } : {} };
  if (body) Object.assign(request, { method: "POST", body: body instanceof FormData ? body : JSON.stringify(body) });
  const response = await fetch(path, request).catch((error) => {
    throw signal?.aborted ? error : new Error("The server does not answer. Check that it is running, and try again.");
  });
  if (response.status === 401) {
    if (token === sessionStorage.getItem(KEY)) await askForToken();
    return call(path, body, signal);
  }
  const record = await response.json().catch(() => null);
  if (response.ok && record) return record;
  throw new Error(record?.error ?? `The server's answer cannot be read (HTTP ${response.status}). Try again.`);
}
