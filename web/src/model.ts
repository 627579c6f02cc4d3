// The page's items as a tree of boxes that know their parents, and who makes and reads each value.

import type { Item, Metric, Page, Spec } from "./data";

export interface Box extends Item {
  children: Box[];
  parent?: Box;
  /** Its place in `Model.boxes`. All that it holds follows it, up to `end`. */
  index: number;
  end: number;
  /** The first mark on anything inside it. */
  markInside?: string | undefined;
}

const TONES: Record<string, string> = {
  added: "good",
  fixed: "good",
  changed: "warn",
  "not delegated": "quiet",
  "own error": "warn",
  "fails through a child": "warn",
  "never called": "quiet",
  "not judged": "quiet",
};

export function toneOf(mark: string): string {
  return TONES[mark] ?? "bad";
}

export function holds(outer: Box, inner: Box): boolean {
  return outer.index <= inner.index && inner.index < outer.end;
}

/** The boxes around one, outermost first. */
export function ancestors(box: Box): Box[] {
  const found = [];
  for (let outer = box.parent; outer; outer = outer.parent) found.unshift(outer);
  return found;
}

/** Whether values flow through the box itself, and not through what it holds. */
export function isStep(box: Box): boolean {
  return box.kind === "node" || box.kind === "input" || box.kind === "output";
}

/** What a selector would call it, or "" for a box that only the page has. */
export function addressOf(box: Box): string {
  const isNamed = !["fold", "run", "subgraph"].includes(box.kind) && box.mark !== "removed";
  const isUnselectable = box.kind === "output" ? box.type : box.kind === "node" && !box.makes;
  return isNamed && !isUnselectable ? box.key.replace(/~\d+$/, "") : "";
}

export class Model {
  readonly root: Box;
  readonly boxes: Box[] = [];
  readonly byKey = new Map<string, Box>();
  readonly makers = new Map<number, Box>();
  readonly readers = new Map<number, Box[]>();
  readonly metrics = new Set<Metric>();

  constructor(readonly page: Page) {
    this.root = this.add(page.root as Box);
    for (const name in this.root.metrics) this.metrics.add(name as Metric);
  }

  /** The box that has an address as the commands print it, such as `attn#probs` or `weight:w`. */
  locate(address: string): Box | undefined {
    const bare = address.replace(/^grad\//, "").replace(/(?<!\\)#[^#]*$/, "");
    if (!bare) return undefined;
    const found =
      this.byKey.get(address) ?? this.byKey.get(bare) ?? this.byKey.get(bare.replace(/@0$/, ""));
    if (found) return found;
    const weight = this.page.weights.findIndex((own) => own.address === bare);
    if (weight >= 0)
      return this.boxes.find((box) => box.kind === "module" && box.weights?.includes(weight));
    // A list of modules has no call, and so no box. Its first member stands for it.
    return (
      this.makers.get(this.page.values.findIndex(([own]) => own === bare)) ??
      this.boxes.find((box) => box.key.startsWith(`${bare}.`))
    );
  }

  spec(value: number): Spec {
    return this.page.specs[this.page.values[value]?.[1] ?? -1] ?? { text: "" };
  }

  private add(box: Box): Box {
    box.index = this.boxes.push(box) - 1;
    box.children ??= [];
    this.byKey.set(box.key, box);
    if (isStep(box)) {
      for (const value of box.makes ?? []) this.makers.set(value, box);
      for (const value of box.reads ?? []) {
        if (!this.readers.get(value)?.push(box)) this.readers.set(value, [box]);
      }
    }
    for (const child of box.children) {
      this.add(child).parent = box;
      const mark = child.markInside ?? child.mark;
      if (mark && toneOf(mark) !== "quiet") box.markInside ??= mark;
    }
    box.end = this.boxes.length;
    return box;
  }
}
