// A picture with its tokens beside it. An attention map reads out the pair under the pointer.

import { bytesOf, type Picture } from "./data";
import { fill, html } from "./dom";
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
    ...shown.map((token) => html("span", { title: token }, token)),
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
  const { tokens } = picture;
  const weights = new DataView(bytesOf(picture.weights).buffer);
  const readout = html(
    "p",
    { class: "readout", "aria-live": "polite" },
    `Head ${picture.labels[head]}`,
  );
  let [query, key] = [0, 0];
  const point = (row: number, column: number) => {
    [query = 0, key = 0] = [row, column].map((place) => clamp(place, 0, tokens.length - 1));
    const place = (head * tokens.length + query) * tokens.length + key;
    const weight = weights.getUint16(2 * place, true) / 0xffff;
    fill(readout, `${tokens[query]?.trim()} → ${tokens[key]?.trim()} ${weight.toFixed(2)}`);
  };
  canvas.tabIndex = 0;
  canvas.setAttribute("aria-label", "Attention map. The arrow keys move between pairs of tokens.");
  canvas.addEventListener("focus", () => point(query, key));
  canvas.addEventListener("mousemove", (event) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    const cell = (offset: number, size: number) => Math.floor((offset / size) * tokens.length);
    point(cell(event.clientY - top, height), cell(event.clientX - left, width));
  });
  canvas.addEventListener("keydown", (event) => {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    point(query + move[0], key + move[1]);
  });
  const frame = withTokens(canvas, picture);
  frame.append(axis("columns", tokens));
  return html("div", "attention", readout, frame);
}
