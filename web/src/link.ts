// Keeps the selection in the URL, so that a link leads to one box.

import { html } from "./dom";
import type { Box } from "./model";
import type { State } from "./state";

/** If the link leads nowhere, the page says so until it is clicked or the link changes. */
export function linkedBox(state: State): Box | undefined {
  document.querySelector(".stray")?.remove();
  const typed = location.hash.slice(1);
  if (!typed) return undefined;
  const box = state.locate(decoded(typed)) ?? state.locate(typed);
  const lacksMap = decoded(typed).endsWith("#probs") && !(box && state.hasMap(box));
  if (!box || lacksMap) {
    const problem = box ? "This page has no attention map" : "Nothing here is called";
    const attributes = { class: "stray card", role: "alert", click: () => notice.remove() };
    const notice: HTMLElement = html("div", attributes, `${problem} ${decoded(typed)}`);
    document.body.append(notice);
  }
  return box;
}

function decoded(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // such as #%mul, with its percent sign unescaped
  }
}

export function keepLink(state: State): void {
  // In a notebook's frame the page has no URL of its own.
  if (location.protocol === "about:") return;
  addEventListener("hashchange", () => state.select(linkedBox(state)));
  state.listen(() => {
    const step = state.model.page.steps.length ? `${state.step}/` : "";
    const hash = encodeURIComponent(step + state.selected.key).replace(
      /%3A|%40|%2F/g,
      decodeURIComponent,
    );
    if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
  });
}
