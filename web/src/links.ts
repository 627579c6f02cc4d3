// The edges among one box's children, and those that cross its border.

import { type Box, holds, isStep, type Model } from "./model";

/** An end is a child, or else the number of a value that enters or leaves. */
export interface Link {
  from: Box | number;
  to: Box | number;
  values: number[];
}

export interface Links {
  drawn: Link[];
  /** For each child, the values that it reads with no edge drawn. */
  spared: Map<Box, number[]>;
}

const MOST_TARGETS = 4;
const MOST_PORTS = 8;
const MOST_SPAN = 320;

export function linksIn(model: Model, group: Box): Links {
  const links = new Map<string, Link>();
  const entries = new Set<number>();
  const exits = new Set<number>();
  const id = (end: Box | number) => (typeof end === "number" ? `v${end}` : end.index);
  const link = (from: Box | number, to: Box | number, value: number) => {
    const known = links.get(`${id(from)} ${id(to)}`);
    if (!known) links.set(`${id(from)} ${id(to)}`, { from, to, values: [value] });
    else if (!known.values.includes(value)) known.values.push(value);
  };
  // A size is read all over a graph, so only tensors get an edge across a border.
  const crosses = (ports: Set<number>, value: number) =>
    model.spec(value).shape && (ports.has(value) || (ports.size < MOST_PORTS && ports.add(value)));

  for (const child of group.children) {
    for (const step of model.boxes.slice(child.index, child.end).filter(isStep)) {
      for (const value of step.reads ?? []) {
        const maker = model.makers.get(value);
        if (!maker || holds(child, maker)) continue;
        const sibling = holds(group, maker) && group.children.find((box) => holds(box, maker));
        if (sibling) link(sibling, child, value);
        else if (crosses(entries, value)) link(value, child, value);
      }
      for (const value of step.makes ?? []) {
        const leaves = model.readers.get(value)?.some((box) => box === group || !holds(group, box));
        if (leaves && crosses(exits, value)) link(child, value, value);
      }
    }
  }
  const isTensor = (value: number) => Number(Boolean(model.spec(value).shape));
  for (const { values } of links.values()) values.sort((a, b) => isTensor(b) - isTensor(a));
  return thinned([...links.values()], group.children);
}

/** A mask that every layer reads would bury the picture in edges, and stall the layout. */
function thinned(links: Link[], children: Box[]): Links {
  const place = (end: Box | number, port: number) =>
    typeof end === "number" ? port : children.indexOf(end);
  const span = (link: Link) => Math.abs(place(link.to, children.length) - place(link.from, -1));
  const targets = new Map<Box | number, number>();
  for (const { from } of links) targets.set(from, (targets.get(from) ?? 0) + 1);

  const result: Links = { drawn: [], spared: new Map() };
  const sources = new Set<Box | number>();
  const reached = new Set<Box | number>();
  const kept = new Set<Link>();
  let total = 0;
  for (const link of [...links].sort((a, b) => span(a) - span(b))) {
    const { from, to } = link;
    const isNeeded = !sources.has(from) || !reached.has(to);
    const isCheap = (targets.get(from) ?? 0) <= MOST_TARGETS && total + span(link) <= MOST_SPAN;
    if (isNeeded || isCheap || typeof to === "number") {
      kept.add(link);
      sources.add(from);
      reached.add(to);
      total += span(link);
    } else result.spared.set(to, [...(result.spared.get(to) ?? []), ...link.values]);
  }
  result.drawn = links.filter((link) => kept.has(link));
  return result;
}
