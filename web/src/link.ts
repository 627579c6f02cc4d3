// Keeps the selection in the URL, so that a link leads to one box.

import type { Box } from "./model";
import type { State } from "./state";

export function linkedBox({ model }: State): Box | undefined {
  const typed = location.hash.slice(1);
  if (!typed) return undefined;
  try {
    return model.byKey.get(decodeURIComponent(typed)) ?? model.byKey.get(typed);
  } catch {
    return model.byKey.get(typed); // such as #%mul, with its percent sign unescaped
  }
}

export function keepLink(state: State): void {
  // In a notebook's frame the page has no URL of its own.
  if (location.protocol === "about:") return;
  addEventListener("hashchange", () => state.select(linkedBox(state)));
  state.listen(() => {
    const hash = encodeURIComponent(state.selected.key).replace(/%3A|%40|%2F/g, decodeURIComponent);
    if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
  });
}
