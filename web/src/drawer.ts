// The strip under the graph: a result's verdict, and its plot, pictures or list.

import { darkMode } from "./colour";
import type { Note, Preview } from "./data";
import { classes, fill, html } from "./dom";
import { toneOf } from "./model";
import { plotView } from "./plot";
import { capped } from "./sections";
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
    html("span", { class: "verdict", title: page.verdict }, page.verdict),
  );
  return html("details", { class: classes("drawer", !body && "bare"), open: "" }, heading, body);
}

function bodyOf(state: State): HTMLElement | undefined {
  const { rows, tensors, notes } = state.model.page;
  if (rows.length) return plotView(state);
  if (tensors.length) return filmstrip(state);
  if (!notes.length) return undefined;
  const list = html("div", "notes", ...capped(notes, (note) => noteRow(state, note)));
  return following(state, list);
}

/** Keeps the selection's entries highlighted, and the first of them in sight. */
function following(state: State, list: HTMLElement): HTMLElement {
  state.listen(() => {
    const entries = [...list.children] as HTMLElement[];
    const [first] = entries.filter((entry) =>
      entry.classList.toggle("current", entry.dataset.key === state.selected.key),
    );
    if (!first) return;
    const [x, y] = [first.offsetLeft - list.scrollLeft, first.offsetTop - list.scrollTop];
    if (x < 0 || x + first.offsetWidth > list.clientWidth)
      list.scrollLeft += x - list.clientWidth / 2.5;
    if (y < 0 || y + first.offsetHeight > list.clientHeight) list.scrollTop += y;
  });
  return list;
}

function noteRow(state: State, note: Note): HTMLElement {
  const [key = ""] = note.items;
  const meter = note.share !== undefined && html("i", "meter");
  if (meter) meter.style.setProperty("--share", String(note.share));
  return html(
    "button",
    { class: "row", "data-key": key, click: () => state.selectKey(key) },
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
  for (const [key, preview] of state.model.page.tensors) {
    const { address, nan_count } = preview.summary;
    const thumbnail = html("div", "thumbnail");
    const click = () => state.selectKey(key);
    const cut = address.search(/[^.]*(\.\d+(#.*)?)*$/);
    const name = html("span", "leaf", address.slice(cut));
    const place = html("span", "place", html("bdi", {}, address.slice(0, Math.max(cut - 1, 0))));
    const flag = nan_count > 0 && html("span", "badge bad", "NaN");
    const attributes = { title: address, "data-key": key, click };
    strip.append(html("button", attributes, thumbnail, flag, name, place));
    previews.set(thumbnail, preview);
  }
  const watch = () => {
    for (const thumbnail of previews.keys()) watcher.observe(thumbnail);
  };
  watch();
  darkMode.addEventListener("change", watch);
  const wheel = (event: WheelEvent) => strip.scrollBy(event.deltaY, 0);
  strip.addEventListener("wheel", wheel, { passive: true });
  return following(state, strip);
}
