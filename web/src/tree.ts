// The module tree. It opens and closes with the graph.

import { classes, fill, html } from "./dom";
import { ancestors, type Box, toneOf } from "./model";
import type { State } from "./state";

export function treeView(state: State): HTMLElement {
  const element = html("nav", { class: "tree", role: "tree", "aria-label": "Modules" });
  const { root, boxes } = state.model;
  // Operators are left to the graph, unless there is nothing else to list.
  const hasModules = boxes.some((box) => box.parent && box.kind === "module");
  const isListed = (box: Box): boolean =>
    !hasModules || (box.kind === "run" ? box.children.some(isListed) : isBranch(box));

  state.listen(() => {
    const current = [...ancestors(state.selected), state.selected].findLast(
      (box) => box === root || isListed(box),
    );
    const rows = (box: Box, depth: number): HTMLElement[] => {
      const children = box.children.filter(isListed);
      const shown = state.open.has(box) ? children : [];
      const row = rowOf(state, box, box === current, box !== root && children.length > 0);
      row.style.paddingLeft = `${2 + Math.min(Math.max(depth - 1, 0), 12) * 11}px`;
      return [row, ...shown.flatMap((child) => rows(child, depth + 1))];
    };
    fill(element, ...rows(root, 0));
    const row = element.querySelector<HTMLElement>(".current");
    // scrollIntoView would also scroll the notebook around the page.
    const [top, height] = [row?.offsetTop ?? 0, element.clientHeight];
    if (top < element.scrollTop || top > element.scrollTop + height - 24) {
      element.scrollTop = top - height / 2;
    }
  });
  return element;
}

function isBranch(box: Box): boolean {
  return box.kind === "module" || box.children.length > 0;
}

function rowOf(state: State, box: Box, isCurrent: boolean, canOpen: boolean): HTMLElement {
  const mark = box.mark ?? box.markInside;
  const isOpen = state.open.has(box);
  return html(
    "div",
    {
      class: classes("row", isCurrent && "current", !box.parent && "root"),
      role: "treeitem",
      title: [box.label, box.type, box.mark].filter(Boolean).join("\n"),
      "data-key": box.key,
      "aria-selected": isCurrent,
      "aria-expanded": canOpen ? isOpen : undefined,
      click: () => state.select(box),
    },
    html("span", canOpen ? { class: "twisty", click: () => state.toggle(box) } : "spacer"),
    html("span", "label", box.label),
    html("span", "type", box.type),
    mark && html("i", classes("dot", toneOf(mark), !box.mark && "hollow")),
  );
}
