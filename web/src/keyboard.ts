// The keys, and the card that lists them.

import type { Note } from "./data";
import { html } from "./dom";
import type { GraphView } from "./graph";
import type { State } from "./state";

const HELP = [
  ["↑ ↓", "Previous or next box"],
  ["→ ←", "Open and enter; close and leave"],
  ["Enter", "Open or close (or double-click)"],
  ["N P", "Next or previous result"],
  ["[ ]", "Previous or next step of a generation"],
  ["/", "Search"],
  ["C", "Copy the address"],
  ["Shift + arrows", "Pan (or drag, or scroll)"],
  ["+ −", "Zoom (or pinch, or Ctrl + scroll)"],
  ["F", "Show everything"],
  ["Esc", "Select the whole model"],
];
const PANS: Record<string, [number, number]> = {
  ArrowUp: [0, 80],
  ArrowDown: [0, -80],
  ArrowLeft: [80, 0],
  ArrowRight: [-80, 0],
};

/** A result to go to: a box, or one finding in it. */
interface Stop {
  key: string;
  note?: Note;
}

/** Goes to the next result in the list, or else to the nearest one that way from the selection. */
function visit(state: State, way: number): void {
  const { model, selected } = state;
  const keyed = new Set([...state.tensors, ...model.page.rows].map(([key]) => key));
  const stops: Stop[] = [
    ...[...keyed].map((key) => ({ key })),
    ...model.page.notes.flatMap((note) => note.items.map((key) => ({ key, note }))),
  ];
  const own = stops.filter(({ key }) => key === selected.key);
  const current = own.find(({ note }) => note === state.note) ?? own[0];
  const distance = ({ key }: Stop) => ((model.byKey.get(key)?.index ?? 0) - selected.index) * way;
  const next = current
    ? stops[stops.indexOf(current) + way]
    : stops.filter((stop) => distance(stop) > 0).sort((a, b) => distance(a) - distance(b))[0];
  if (next) state.selectKey(next.key, next.note);
}

/** Whether the element that has the focus has a use of its own for the key. */
function isTaken({ target, key }: KeyboardEvent): boolean {
  const takers = ["input", "select"];
  if (key === "Enter") takers.push("button", "summary", "figure");
  if (key.startsWith("Arrow")) takers.push(".attention", ".tiles");
  return target instanceof Element && target.closest(takers.join()) !== null;
}

export function keyboardView(
  state: State,
  graph: GraphView,
  search: HTMLInputElement,
): HTMLElement {
  const { root } = state.model;
  const lines = HELP.flatMap(([keys, text]) => [html("dt", {}, keys), html("dd", {}, text)]);
  const help = html("details", "help", html("summary", {}, "Keys"), html("dl", "card", ...lines));

  const walk = (step: number) => {
    const boxes = state.visible();
    state.select(boxes[boxes.indexOf(state.selected) + step]);
  };
  const isOpen = () => state.open.has(state.selected);
  const actions: Record<string, () => void> = {
    ArrowDown: () => walk(1),
    ArrowUp: () => walk(-1),
    ArrowRight: () =>
      isOpen() ? state.select(state.selected.children[0]) : state.toggle(state.selected),
    ArrowLeft: () =>
      isOpen() ? state.toggle(state.selected) : state.select(state.selected.parent),
    Enter: () => state.toggle(state.selected),
    Escape: () => (help.open ? help.removeAttribute("open") : state.select(root)),
    n: () => visit(state, 1),
    p: () => visit(state, -1),
    "]": () => state.showStep(state.step + 1),
    "[": () => state.showStep(state.step - 1),
    c: () => document.querySelector<HTMLElement>(".copy")?.click(),
    f: () => graph.fit(),
    "/": () => search.select(),
    "+": () => graph.camera.zoom(1.25),
    "=": () => graph.camera.zoom(1.25),
    "-": () => graph.camera.zoom(0.8),
    "?": () => help.toggleAttribute("open"),
  };
  addEventListener("keydown", (event) => {
    if (isTaken(event) || event.ctrlKey || event.metaKey || event.altKey) return;
    const pan = event.shiftKey && PANS[event.key];
    const action = actions[event.key] ?? actions[event.key.toLowerCase()];
    if (pan) graph.camera.pan(...pan);
    else action?.();
    if (action) event.preventDefault();
  });
  return help;
}
