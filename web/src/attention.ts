// A picture with its tokens beside it. An attention map reads out the pair under the pointer.

import { bytesOf, type Picture } from "./data";
import { fill, html } from "./dom";
import { tokenText } from "./format";
import { clamp } from "./route";

const MOST_LABELS = 40;
const MOVES: Record<string, [number, number]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

function axis(name: string, tokens: string[]): HTMLElement {
  const shown = tokens.length > MOST_LABELS ? [] : tokens;
  return html(
    "div",
    `axis ${name}`,
    ...shown.map((token) => html("span", { title: token }, tokenText(token))),
  );
}

export function withTokens(canvas: HTMLCanvasElement, picture: Picture): HTMLElement {
  canvas.style.aspectRatio = "";
  canvas.style.minHeight = `${Math.min(picture.tokens.length, MOST_LABELS) * 12}px`;
  return html("div", "labelled", axis("rows", picture.tokens), canvas);
}

/** `head` is the place among the picture's tiles. */
export function attentionOf(
  canvas: HTMLCanvasElement,
  picture: Picture,
  head: number,
): HTMLElement {
  const { tokens, keys } = picture;
  const weights = new DataView(bytesOf(picture.weights).buffer);
  const readout = html(
    "p",
    { class: "readout", "aria-live": "polite" },
    `Head ${picture.labels[head]}: point at a pair`,
  );
  const cursor = html("i", { hidden: "" });
  const cells = html("div", "cells", cursor);
  cells.style.gridTemplate = `repeat(${tokens.length}, 1fr) / repeat(${keys.length}, 1fr)`;
  let [query, key] = [0, 0];
  const point = (row: number, column: number) => {
    [query, key] = [clamp(row, 0, tokens.length - 1), clamp(column, 0, keys.length - 1)];
    const place = (head * tokens.length + query) * keys.length + key;
    const weight = weights.getFloat32(4 * place, true);
    const [from, to] = [tokens[query] ?? "", keys[key] ?? ""].map(tokenText);
    fill(readout, `${from} → ${to} ${weight.toFixed(2)}`);
    cursor.style.gridArea = `${query + 1} / ${key + 1}`;
    cursor.hidden = false;
  };
  canvas.tabIndex = 0;
  canvas.setAttribute("aria-label", "Attention map. The arrow keys move between pairs of tokens.");
  canvas.addEventListener("focus", () => point(query, key));
  canvas.addEventListener("mousemove", (event) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    point(
      Math.floor(((event.clientY - top) / height) * tokens.length),
      Math.floor(((event.clientX - left) / width) * keys.length),
    );
  });
  canvas.addEventListener("keydown", (event) => {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    point(query + move[0], key + move[1]);
  });
  const frame = withTokens(canvas, picture);
  frame.append(cells, axis("columns", keys));
  return html("div", "attention", readout, frame);
}
