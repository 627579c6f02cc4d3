// The strip under the graph: a result's verdict, and its plot, pictures or list.

import { darkMode } from "./colour";
import type { Note, Preview } from "./data";
import { type Child, classes, fill, html } from "./dom";
import { tokenText } from "./format";
import { toneOf } from "./model";
import { plotView } from "./plot";
import { capped } from "./sections";
import { textWidth } from "./sizes";
import type { State } from "./state";
import { histogramOf, tilesOf } from "./tensors";

export function drawerView(state: State): HTMLElement | undefined {
  const { page } = state.model;
  if (page.kind === "program") return undefined;
  const body = bodyOf(state);
  const tone = page.ok === null ? "plain" : page.ok ? "good" : "bad";
  const heading = html(
    "summary",
    {},
    html("span", `badge ${tone}`, page.kind),
    html("span", "verdict", page.verdict),
  );
  return html("details", { class: classes("drawer", !body && "bare"), open: "" }, heading, body);
}

function bodyOf(state: State): HTMLElement | undefined {
  const { rows, tensors, notes, steps } = state.model.page;
  if (rows.length) return plotView(state);
  if (steps.length) return stepsView(state);
  if (tensors.length) return filmstrip(state);
  return notes.length ? notesView(state) : undefined;
}

/** A row of buttons, of which one is pressed. It is brought into sight when it changes. */
function tabs(state: State, labels: Child[], pressed: () => number, press: (i: number) => void) {
  const buttons = labels.map((label, i) => html("button", { click: () => press(i) }, label));
  const row = html("div", "tabs", ...buttons);
  const draw = () => {
    for (const [i, button] of buttons.entries()) {
      button.setAttribute("aria-pressed", String(i === pressed()));
    }
    scrollTo(row, buttons[pressed()]);
  };
  state.listen(draw);
  return { row, draw };
}

function stepsView(state: State): HTMLElement {
  const labels = state.model.page.steps.map(({ token }, step) =>
    html("span", {}, html("small", {}, String(step)), tokenText(token)),
  );
  const { row } = tabs(
    state,
    labels,
    () => state.step,
    (step) => state.showStep(step),
  );
  return html("div", {}, row, filmstrip(state));
}

function notesView(state: State): HTMLElement {
  const { notes } = state.model.page;
  const groups = [...new Set(notes.map((note) => note.group ?? ""))];
  const list = html("div", "notes");
  const rows = new Map<Element, Note>();
  let shown = -1;
  const show = (group: number) => {
    if (group === shown) return;
    shown = group;
    const own = notes.filter((note) => (note.group ?? "") === groups[group]);
    const rowOf = (note: Note) => {
      const row = noteRow(state, note);
      rows.set(row, note);
      return row;
    };
    fill(list, ...capped(own, rowOf));
    heads.draw();
  };
  const heads = tabs(state, groups, () => shown, show);
  show(0);
  state.listen(() => {
    if (state.note) show(groups.indexOf(state.note.group ?? ""));
    highlight(list, (entry) =>
      state.note ? rows.get(entry) === state.note : entry.dataset.key === state.selected.key,
    );
  });
  return html("div", {}, groups.length > 1 && heads.row, list);
}

/** Marks some of a list's entries, and keeps the first of them in sight. */
function highlight(list: HTMLElement, isCurrent: (entry: HTMLElement) => boolean): void {
  const entries = [...list.children] as HTMLElement[];
  scrollTo(list, entries.filter((entry) => entry.classList.toggle("current", isCurrent(entry)))[0]);
}

function scrollTo(list: HTMLElement, entry: HTMLElement | undefined): void {
  if (!entry) return;
  const [x, y] = [entry.offsetLeft - list.scrollLeft, entry.offsetTop - list.scrollTop];
  if (x < 0 || x + entry.offsetWidth > list.clientWidth)
    list.scrollLeft += x - list.clientWidth / 2.5;
  if (y < 0 || y + entry.offsetHeight > list.clientHeight) list.scrollTop += y;
}

function noteRow(state: State, note: Note): HTMLElement {
  const [key = ""] = note.items;
  const meter = note.share !== undefined && html("i", "meter");
  if (meter) meter.style.setProperty("--share", String(note.share));
  return html(
    "button",
    { class: "row", "data-key": key, click: () => state.selectKey(key, note) },
    html("span", meter ? "cost" : `badge ${toneOf(note.mark)}`, note.mark),
    meter,
    html("span", "label", note.title),
    html("span", "type", note.text),
    note.source && html("code", {}, note.source.place),
  );
}

function filmstrip(state: State): HTMLElement {
  const previews = new Map<Element, Preview>();
  const strip = html("div", "filmstrip");
  // There may be thousands, so each is painted only as it scrolls into sight.
  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      const preview = previews.get(target);
      if (!preview || !isIntersecting) continue;
      fill(target, preview.picture ? tilesOf(preview.picture, 1)[0] : histogramOf(preview));
      watcher.unobserve(target);
    }
  });
  const watch = () => {
    for (const thumbnail of previews.keys()) watcher.observe(thumbnail);
  };
  let shown: unknown;
  state.listen(() => {
    if (shown !== state.tensors) {
      shown = state.tensors;
      watcher.disconnect();
      previews.clear();
      fill(strip);
      for (const [key, preview] of state.tensors) {
        const thumbnail = html("div", "thumbnail");
        previews.set(thumbnail, preview);
        strip.append(frameOf(state, key, preview, thumbnail));
      }
      watch();
    }
    highlight(strip, (entry) => entry.dataset.key === state.selected.key);
  });
  darkMode.addEventListener("change", watch);
  const wheel = (event: WheelEvent) => strip.scrollBy(event.deltaY, 0);
  strip.addEventListener("wheel", wheel, { passive: true });
  return strip;
}

function frameOf(state: State, key: string, preview: Preview, thumbnail: HTMLElement): HTMLElement {
  const { address, nan_count } = preview.summary;
  const cut = address.search(/[^.]*(\.\d+(#.*)?)*$/);
  const frame = html(
    "button",
    { title: address, "data-key": key, click: () => state.selectKey(key) },
    thumbnail,
    nan_count > 0 && html("span", "badge bad", "NaN"),
    html("span", "leaf", address.slice(cut)),
    html("span", "place", html("bdi", {}, address.slice(0, Math.max(cut - 1, 0)))),
  );
  // The module's own name is never cut. The path to it may be, since the side panel has it.
  frame.style.minWidth = `${textWidth(address.slice(cut), "10.5px") + 12}px`;
  return frame;
}
