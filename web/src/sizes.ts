// How much room a box and its text take.

import type { Metric } from "./data";
import { figureOn, shortened } from "./format";
import type { Box } from "./model";

export const HEADER = 28;
export const TOGGLE = 26;
// Setting a font is slow, so each has a context of its own.
const contexts = new Map<string, CanvasRenderingContext2D>();

export function textWidth(text: string, font: string): number {
  let context = contexts.get(font);
  if (!context) {
    context = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
    context.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
    contexts.set(font, context);
  }
  return Math.ceil(context.measureText(text).width);
}

export const titleOf = (box: Box) => shortened(box.label, 40);

export function subtitleOf(box: Box): string {
  return box.kind === "node" ? "" : shortened(box.type ?? "", 36);
}

export function isTall(box: Box): boolean {
  return box.kind === "module" || box.kind === "fold" || box.kind === "run";
}

export const titleWidth = (box: Box) => textWidth(titleOf(box), "600 12.5px");
export const badgeWidth = (mark: string) => textWidth(mark, "600 10px") + 12;

export function closedSize(box: Box): { width: number; height: number } {
  const subtitle = textWidth(subtitleOf(box), "11px");
  const toggle = box.children.length ? TOGGLE : 0;
  const least = box.mark ? badgeWidth(box.mark) + 40 : 0;
  if (!isTall(box)) {
    const width = titleWidth(box) + (subtitle && subtitle + 8) + 24 + toggle;
    return { width: Math.max(width, least), height: 26 };
  }
  const metrics = Object.keys(box.metrics ?? {}) as Metric[];
  const figures = metrics.map((name) => textWidth(figureOn(box, name), "11px"));
  const inner = Math.max(titleWidth(box), subtitle + Math.max(0, ...figures) + 10);
  return { width: Math.max(inner + 22 + toggle, 150, least), height: 42 };
}

export function headerWidth(box: Box): number {
  return titleWidth(box) + textWidth(subtitleOf(box), "11px") + TOGGLE + 24;
}
