// The keys, and the card that lists them.

import { html } from "./dom";
import type { GraphView } from "./graph";
import type { State } from "./state";

const HELP = [
  ["↑ ↓", "Previous or next box"],
  ["→ ←", "Open and enter; close and leave"],
  ["Enter", "Open or close (or double-click)"],
  ["N P", "Next or previous result"],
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

/** Moves among the selection's own findings, if there is another that way. */
function stepThroughNotes(step: number): boolean {
  const notes = [...document.querySelectorAll(".panel .note")];
  const place = Math.max(
    0,
    notes.findIndex((note) => note.classList.contains("current")),
  );
  const next = notes[place + step];
  for (const note of next ? notes : []) note.classList.toggle("current", note === next);
  next?.scrollIntoView({ block: "nearest" });
  return Boolean(next);
}

export function keyboardView(
  state: State,
  graph: GraphView,
  search: HTMLInputElement,
): HTMLElement {
  const { page, root } = state.model;
  const lines = HELP.flatMap(([keys, text]) => [html("dt", {}, keys), html("dd", {}, text)]);
  const help = html("details", "help", html("summary", {}, "Keys"), html("dl", "card", ...lines));
  const keyed = [...page.tensors, ...page.rows].map(([key]) => key);
  const results = [...new Set([...keyed, ...page.notes.flatMap((note) => note.items)])];

  const walk = (step: number) => {
    const boxes = state.visible();
    state.select(boxes[boxes.indexOf(state.selected) + step]);
  };
  const visit = (step: number) => {
    if (stepThroughNotes(step)) return;
    const place = results.indexOf(state.selected.key);
    const ahead = results
      .flatMap((key) => state.model.byKey.get(key) ?? [])
      .filter((box) => (box.index - state.selected.index) * step > 0)
      .sort((a, b) => (a.index - b.index) * step);
    const key = place < 0 ? ahead[0]?.key : results[place + step];
    if (key !== undefined) state.selectKey(key);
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
    n: () => visit(1),
    p: () => visit(-1),
    c: () => document.querySelector<HTMLElement>(".copy")?.click(),
    f: () => graph.fit(),
    "/": () => search.select(),
    "+": () => graph.camera.zoom(1.25),
    "=": () => graph.camera.zoom(1.25),
    "-": () => graph.camera.zoom(0.8),
    "?": () => help.toggleAttribute("open"),
  };
  addEventListener("keydown", (event) => {
    const own =
      event.key === "Enter"
        ? "input, select, button, summary, figure"
        : "input, select, .attention";
    const isTaken = event.target instanceof Element && event.target.closest(own);
    if (isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
    const pan = event.shiftKey && PANS[event.key];
    const action = actions[event.key] ?? actions[event.key.toLowerCase()];
    if (pan) graph.camera.pan(...pan);
    else action?.();
    if (action) event.preventDefault();
  });
  return help;
}
