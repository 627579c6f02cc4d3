// What is open, selected and coloured. Each part of the page redraws itself when told.

import { isAttention, type Metric, type Note, type Page, type Preview } from "./data";
import { ancestors, type Box, holds, type Model } from "./model";

/** `anchor` should stay where it is on screen, and `reveal` should come into view. */
export interface Change {
  anchor?: Box;
  reveal?: Box;
}

const BOXES_AT_FIRST = 22;
const FIRST_METRICS: Record<Page["kind"], Metric[]> = {
  program: ["parameters", "flops"],
  capture: ["gradient", "size"],
  profile: ["time"],
  compare: ["error"],
  diff: ["change"],
  generate: [],
  nan: [],
  check: [],
  lower: [],
};

export class State {
  readonly open = new Set<Box>();
  selected: Box;
  metric: Metric | undefined;
  /** The finding that was gone to, among the selection's. */
  note: Note | undefined;
  /** Which step of a generation is shown. */
  step = 0;
  private readonly listeners: ((change: Change) => void)[] = [];

  constructor(readonly model: Model) {
    this.selected = model.root;
    const { kind, ok } = model.page;
    // In a capture with NaNs, their marks should be all the colour there is.
    const wanted = kind === "capture" && ok === false ? [] : FIRST_METRICS[kind];
    this.metric = wanted.find((name) => model.metrics.has(name));
    this.open.add(model.root);
    this.openWrappers();
  }

  listen(listener: (change: Change) => void): void {
    this.listeners.push(listener);
  }

  /** What was captured, each with the key of its box. */
  get tensors(): [string, Preview][] {
    const { steps, tensors } = this.model.page;
    return steps[this.step]?.tensors ?? tensors;
  }

  select(box: Box | undefined, reveal = true, note?: Note): void {
    if (!box) return;
    for (const outer of ancestors(box)) this.open.add(outer);
    this.selected = box;
    this.note = note;
    this.tell(reveal ? { reveal: box } : {});
  }

  selectKey(key: string, note?: Note): void {
    this.select(this.model.byKey.get(key), true, note);
  }

  /** Go to the step of an address such as `3/attn#probs`, if it has one, and give its box. */
  locate(address: string): Box | undefined {
    const [, step, rest] = address.match(/^(\d+)\/(.*)/s) ?? [];
    if (rest === undefined || !this.model.page.steps[Number(step)]) return this.boxOf(address);
    this.showStep(Number(step));
    return rest ? this.boxOf(rest) : this.model.root;
  }

  hasMap(box: Box): boolean {
    return this.tensors.some(([key, preview]) => key === box.key && isAttention(preview));
  }

  /** Every module around an attention has its map, but the page keeps only the innermost one's. */
  private boxOf(address: string): Box | undefined {
    const box = this.model.locate(address);
    if (!box || !address.endsWith("#probs")) return box;
    return this.model.boxes.slice(box.index, box.end).find((own) => this.hasMap(own)) ?? box;
  }

  showStep(step: number): void {
    if (!this.model.page.steps[step]) return;
    this.step = step;
    this.tell({});
  }

  toggle(box: Box): void {
    if (!box.parent || !box.children.length) return;
    if (!this.open.delete(box)) this.open.add(box);
    this.selected = box;
    this.tell({ anchor: box, reveal: box });
  }

  closeAll(): void {
    this.open.clear();
    this.open.add(this.model.root);
    this.select(this.model.root.children.find((box) => holds(box, this.selected)) ?? this.selected);
  }

  colourBy(metric: Metric | undefined): void {
    this.metric = metric;
    this.tell({});
  }

  /** The boxes that are drawn, in order of execution. */
  visible(outer = this.model.root): Box[] {
    if (!this.open.has(outer)) return [];
    return outer.children.flatMap((box) => [box, ...this.visible(box)]);
  }

  private tell(change: Change): void {
    for (const listener of this.listeners) listener(change);
  }

  /** Most models are one big module and a head, which would make a dull first picture. */
  private openWrappers(): void {
    const share = (box: Box) => (box.end - box.index) / this.model.boxes.length;
    for (;;) {
      const shown = this.visible();
      const [next] = shown
        .filter((box) => box.kind === "module" && !this.open.has(box) && share(box) > 0.3)
        .filter((box) => box.children.some((child) => child.children.length))
        .filter((box) => !box.parent?.children.some((b) => b !== box && b.type === box.type))
        .sort((a, b) => share(b) - share(a));
      if (!next || shown.length + next.children.length > BOXES_AT_FIRST) return;
      this.open.add(next);
    }
  }
}
