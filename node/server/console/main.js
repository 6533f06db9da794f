// Shows the screen that the URL's fragment names, as in `#logs?table=t&q=disk`.

import { token } from "./api.js";
import { card, fill, h, reportIn } from "./dom.js";
import { logs } from "./logs.js";
import { sql } from "./sql.js";
import { tables } from "./tables.js";

/**
 * @typedef {object} View
 * @property {URLSearchParams} state The part of the URL that belongs to the screen.
 * @property {(changes: Record<string, string | string[]>) => void} go Shows it again, changed. `""` removes a key.
 * @property {AbortSignal} signal Fires when the view is left.
 */

/** @type {Map<string, (view: View) => Promise<Node>>} */
const SCREENS = new Map(Object.entries({ logs, sql, tables }));
const [main, theme, signOut] = ["main", "#theme", "#sign-out"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);
let leaving = new AbortController();

function show() {
  leaving.abort();
  leaving = new AbortController();
  const [, named, parameters] = /^#?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  const [name, state, { signal }] = [SCREENS.has(named) ? named : "logs", new URLSearchParams(parameters), leaving];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${name}` ? "page" : null;
  }
  signOut.hidden = !token.get();

  /** @type {View["go"]} */
  const go = (changes) => {
    const next = new URLSearchParams(state);
    for (const [key, values] of Object.entries(changes)) {
      next.delete(key);
      for (const value of [values].flat().filter(Boolean)) next.append(key, value);
    }
    if (String(next) !== String(state)) history.pushState(null, "", `#${name}?${next}`);
    show();
  };
  /** @param {Node} screen */
  const place = (screen) => {
    // A control that is drawn anew keeps the focus.
    const focused = document.activeElement?.ariaLabel;
    fill(main, screen);
    if (focused) /** @type {HTMLElement?} */ (main.querySelector(`[aria-label="${CSS.escape(focused)}"]`))?.focus();
  };
  SCREENS.get(name)?.({ state, go, signal }).then(
    (screen) => signal.aborted || place(screen),
    (error) => signal.aborted || reportIn(main)(error),
  );
}

function askForToken() {
  leaving.abort();
  const input = h("input", {
    type: "password",
    autocomplete: "current-password",
    "aria-label": "Token",
    required: true,
    pattern: "[ -~]+",
  });
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    show();
  };
  const note = token.get()
    ? h("p", { class: "failure", role: "alert" }, "The server does not know that token.")
    : h("p", {}, "This server needs a token with the right to read. It is kept until this tab closes.");
  const form = h("form", { class: "bar", submit }, input, h("button", { class: "primary" }, "Sign in"));
  fill(main, h("div", { class: "narrow" }, card("Sign in", note, form)));
  input.focus();
}

function applyTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? preferred;
}

theme.addEventListener("click", () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
});
signOut.addEventListener("click", () => {
  token.clear();
  localStorage.removeItem("history");
  show();
});
addEventListener("unauthenticated", askForToken);
addEventListener("hashchange", show);
applyTheme();
show();
