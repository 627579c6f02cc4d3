// What a result says about the selection, as sections of the side panel.

import { type Errors, isAttention, type Note, type Photo, type Preview, type Row } from "./data";
import { type Child, classes, html } from "./dom";
import { count, number } from "./format";
import { type Box, toneOf } from "./model";
import { overlayOf } from "./overlay";
import { capped, section, sourceOf } from "./sections";
import type { State } from "./state";
import { previewOf } from "./tensors";

const MEASURES: [string, (errors: Errors) => string][] = [
  ["tolerance", (e) => (e.ok ? "within" : "exceeded")],
  ["max absolute", (e) => number(e.max_abs)],
  ["max relative", (e) => number(e.max_rel)],
  ["cosine", (e) => e.cosine?.toFixed(6) ?? "–"],
  ["SQNR", (e) => (e.sqnr === null ? (e.max_abs === 0 ? "exact" : "–") : `${number(e.sqnr)} dB`)],
  ["mismatched", (e) => `${number((100 * e.mismatched) / (e.elements || 1))}%`],
  ["NaNs", (e) => count(e.nan_count)],
];

export function resultSections(state: State, box: Box): Child[] {
  const { page } = state.model;
  const own = <T>(entries: [string, T][]) =>
    entries.flatMap(([key, entry]) => (key === box.key ? [entry] : []));
  const notes = page.notes.filter((note) => !("share" in note) && note.items.includes(box.key));
  const tensors = own(state.tensors).sort(
    (a, b) => Number(isAttention(b)) - Number(isAttention(a)),
  );
  return [
    section(
      page.kind === "diff" ? "Changes" : "Findings",
      ...capped(notes, (note) =>
        noteOf(note, notes.length > 1 && note === (state.note ?? notes[0])),
      ),
    ),
    ...capped(own(page.rows), (row) => errorsOf(row, box)),
    ...capped(tensors, (preview) => tensorSections(preview, box, page.photo)),
  ];
}

/** What an address adds to the box's own, such as `#in0`. */
function suffixOf(address: string, box: Box): string {
  return box.key && address.startsWith(box.key) ? address.slice(box.key.length) : address;
}

function tensorSections(preview: Preview, box: Box, photo: Photo | null): Child {
  const suffix = html("code", {}, suffixOf(preview.summary.address, box));
  const titled = (title: string, shown: Preview) =>
    html("section", {}, html("h3", {}, title, suffix.cloneNode(true)), ...previewOf(shown));
  return html(
    "div",
    {},
    photo &&
      preview.overlay &&
      section(
        "Over the input",
        preview.doubt && html("p", "doubt", preview.doubt),
        ...overlayOf(preview.overlay, photo),
      ),
    titled(isAttention(preview) ? "Attention" : "Activation", preview),
    preview.gradient && titled("Gradient", preview.gradient),
  );
}

function errorsOf(row: Row, box: Box): Child {
  const sides: [string, Errors][] = [["with inherited", row]];
  if (row.own) sides.unshift(["own", row.own]);
  const title = `${row.kind} error${row.step ? ` at step ${row.step}` : ""}`;
  const heading = (text: string, address: string) =>
    html("h3", {}, text, html("code", {}, suffixOf(address, box)));
  return html(
    "div",
    {},
    html(
      "section",
      {},
      heading(title, row.address),
      tableOf(sides),
      row.candidate !== row.address && html("p", "caption", `Paired with ${row.candidate}`),
    ),
    row.inside &&
      html(
        "section",
        "inside",
        heading("its own code's error in", row.inside_at),
        tableOf([["own", row.inside]]),
      ),
  );
}

function tableOf(sides: [string, Errors][]): HTMLElement {
  const lines = MEASURES.map(([name, text], i) => {
    const cells = sides.map(([, side]) => html("td", !i && !side.ok ? "alarm" : "", text(side)));
    return html("tr", {}, html("th", {}, name), ...cells);
  });
  const heads = sides.map(([head]) => html("th", {}, head));
  return html("table", {}, html("tr", {}, html("th"), ...heads), ...lines);
}

function noteOf(note: Note, isCurrent: boolean): HTMLElement {
  return html(
    "div",
    classes("note", isCurrent && "current"),
    html("div", {}, html("span", `badge ${toneOf(note.mark)}`, note.mark), " ", note.title),
    note.text && html("p", {}, note.text),
    note.source && sourceOf(note.source),
    note.hint && html("p", "hint", note.hint),
    note.error && html("p", "caption mono", note.error),
  );
}
