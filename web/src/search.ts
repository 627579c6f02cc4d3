// Finds boxes by name, class or operator.

import { classes, fill, html } from "./dom";
import { count, shortened } from "./format";
import type { Box } from "./model";
import type { State } from "./state";

const MOST_SHOWN = 100;

const knownNames: string[] = [];

function namesOf({ index, key, label, type = "", mark = "" }: Box): string {
  knownNames[index] ??= `\n${key}\n${label}\n${type}\n${mark}\n`.toLowerCase();
  return knownNames[index];
}

/** Every word has to occur. Whole names come before parts of names, and modules before nodes. */
function matches(boxes: Box[], query: string): Box[] {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const ranks: Box[][] = [[], [], [], []];
  for (const box of words.length ? boxes : []) {
    if (box.kind === "run" || box.kind === "fold") continue;
    const names = namesOf(box);
    if (words.every((word) => names.includes(word))) {
      const isWhole = words.some((word) => names.includes(`\n${word}\n`));
      ranks[(isWhole ? 0 : 2) + (box.kind === "module" ? 0 : 1)]?.push(box);
    }
  }
  return ranks.flat();
}

export function searchView(state: State): { element: HTMLElement; input: HTMLInputElement } {
  const placeholder = "Search by name, class or operator";
  const input = html("input", { placeholder, "aria-label": placeholder, spellcheck: false });
  const list = html("div", { class: "matches card", role: "listbox" });
  let found: Box[] = [];
  let active = 0;

  const choose = (box: Box | undefined) => {
    input.blur();
    state.select(box);
  };
  const draw = () => {
    const rows = found.slice(0, MOST_SHOWN).map((box, i) =>
      html(
        "div",
        {
          class: classes("row", i === active && "current"),
          role: "option",
          click: () => choose(box),
        },
        html("span", "label", shortened(box.key || box.label, 64)),
        html("span", "type", box.type),
      ),
    );
    const total = `${count(found.length)} ${found.length === 1 ? "match" : "matches"}`;
    const rest = found.length > MOST_SHOWN ? `; these are the first ${MOST_SHOWN}` : "";
    fill(list, input.value.trim() && html("div", "total", total + rest), ...rows);
    list.scrollTop = (rows[active]?.offsetTop ?? 0) - list.clientHeight / 2;
  };
  input.addEventListener("input", () => {
    const exact = input.value.trim() ? state.locate(input.value.trim()) : undefined;
    found = [...new Set([...(exact ? [exact] : []), ...matches(state.model.boxes, input.value)])];
    active = 0;
    draw();
  });
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const shown = Math.min(found.length, MOST_SHOWN);
    if (event.key === "Enter" && shown) choose(found[active]);
    else if (event.key === "Escape") input.blur();
    else if (step && shown) {
      event.preventDefault();
      active = (active + step + shown) % shown;
      draw();
    }
  });
  // The list shows only while the input has the focus, so a click must not take that first.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  return { element: html("div", "search", input, html("kbd", {}, "/"), list), input };
}
