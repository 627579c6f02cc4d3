// The pieces that the side panel is made of.

import type { Source } from "./data";
import { type Child, html } from "./dom";
import { count } from "./format";

const MOST_ROWS = 60;

/** Nothing, if it would be empty. */
export function section(title: string, ...children: Child[]): Child {
  return children.some(Boolean) && html("section", {}, html("h3", {}, title), ...children);
}

export function pairs(entries: [string, string][], className = ""): Child {
  const cells = entries.flatMap(([name, text]) =>
    text ? [html("dt", {}, name), html("dd", className, text)] : [],
  );
  return cells.length > 0 && html("dl", {}, ...cells);
}

/** The first rows, and a button that adds the next. */
export function capped<T>(items: T[] | undefined, row: (item: T) => Child): Child[] {
  const rest = items?.slice(MOST_ROWS) ?? [];
  const click = (): void =>
    more.replaceWith(...capped(rest, row).filter((child) => child instanceof Node));
  const more = html("button", { class: "link more", click }, `${count(rest.length)} more`);
  return [...(items?.slice(0, MOST_ROWS).map(row) ?? []), rest.length > 0 && more];
}

export function sourceOf({ place, code }: Source): HTMLElement {
  return html("div", "source", html("small", {}, place), code && html("code", {}, code));
}
