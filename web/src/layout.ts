// Places the children of each open box. Dagre is slow on large graphs, so it gets one box at a time.

import { shortened } from "./format";
import { type Link, type Links, linksIn } from "./links";
import type { Box } from "./model";
import { type Course, partsOf, rank } from "./ranking";
import { type Rect, route } from "./route";
import { closedSize, HEADER, headerWidth } from "./sizes";
import type { State } from "./state";

export interface Edge {
  link: Link;
  path: string;
  label: Course["label"];
}

/** Everything is measured from the box's own top left corner. */
export interface Layout {
  width: number;
  height: number;
  children: Map<Box, Rect & { inner?: Layout | undefined }>;
  edges: Edge[];
  spared: Links["spared"];
  /** Where on its top and bottom border each value crosses. */
  entries: Map<number, number>;
  exits: Map<number, number>;
}

const MARGIN = 18;
const knownLinks = new Map<Box, Links>();
const knownLayouts = new Map<Box, Layout>();

/** Only the boxes around one that opened or closed are laid out again. */
export function layoutOf(state: State, group: Box): Layout {
  const inners = group.children.map((box) =>
    state.open.has(box) ? layoutOf(state, box) : undefined,
  );
  const known = knownLayouts.get(group);
  if (known && group.children.every((box, i) => known.children.get(box)?.inner === inners[i])) {
    return known;
  }
  const links = knownLinks.get(group) ?? linksIn(state.model, group);
  const fresh = links.drawn.length ? ranked(state, group, links, inners) : stacked(group, inners);
  knownLinks.set(group, links);
  knownLayouts.set(group, fresh);
  return fresh;
}

function empty(width: number, height: number, spared = new Map()): Layout {
  const ports = { entries: new Map(), exits: new Map() };
  return { width, height, children: new Map(), edges: [], spared, ...ports };
}

/** With no edges, as in a model that didn't export, the children make a column. */
function stacked(group: Box, inners: (Layout | undefined)[]): Layout {
  const sizes = group.children.map((box, i) => inners[i] ?? closedSize(box));
  const widest = Math.max(headerWidth(group) - 2 * MARGIN, ...sizes.map((size) => size.width));
  const result = empty(widest + 2 * MARGIN, HEADER + MARGIN);
  group.children.forEach((box, i) => {
    const { height } = sizes[i] as Rect;
    const width = inners[i]?.width ?? widest;
    const x = MARGIN + (widest - width) / 2;
    result.children.set(box, { x, y: result.height, width, height, inner: inners[i] });
    result.height += height + MARGIN;
  });
  return result;
}

function ranked(state: State, group: Box, links: Links, inners: (Layout | undefined)[]): Layout {
  const innerOf = new Map(group.children.map((box, i) => [box, inners[i]]));
  const sizes = new Map(group.children.map((box, i) => [box, inners[i] ?? closedSize(box)]));
  const portOf = (link: Link, end: "from" | "to") => {
    const ports = innerOf.get(link[end] as Box)?.[end === "from" ? "exits" : "entries"];
    return link.values.map((value) => ports?.get(value)).find((x) => x !== undefined);
  };
  // Dagre breaks its ties by the order that it is given, so give it that of the ports.
  const side = (link: Link) => portOf(link, "to") ?? portOf(link, "from") ?? 0;
  const inOrder = [...links.drawn].sort((a, b) => side(a) - side(b));
  const ranking = rank(sizes, inOrder, labelsOf(state, links.drawn));
  const { rects, courses } = ranking;
  const parts = partsOf(ranking);

  /** An edge meets an open box at the port of its value. */
  const endOf = ({ link, ...ends }: Course, end: "from" | "to"): Rect => {
    const port = portOf(link, end);
    return port === undefined ? ends[end] : { ...ends[end], x: ends[end].x + port, width: 0 };
  };
  const mirror = () => {
    for (const part of parts) part.x = -part.x - (part.width ?? 0);
  };
  const crossings = () => {
    let total = 0;
    for (const [end, at] of [
      ["from", 0],
      ["to", -1],
    ] as const) {
      const arrivals = courses
        .filter(({ link }) => innerOf.get(link[end] as Box))
        .map((c) => ({ box: c.link[end], port: endOf(c, end).x, x: c.bends.at(at)?.x ?? 0 }));
      for (const a of arrivals) {
        total += arrivals.filter((b) => a.box === b.box && a.port < b.port && a.x > b.x).length;
      }
    }
    return total;
  };
  // It may reverse that order, and then the mirror image is the better one.
  const asRanked = crossings();
  mirror();
  if (crossings() >= asRanked) mirror();

  const left = Math.min(...parts.map((part) => part.x));
  const right = Math.max(...parts.map((part) => part.x + (part.width ?? 0)));
  const top = Math.min(...parts.map(({ y, height }) => y - (height ? MARGIN : 0)));
  const bottom = Math.max(...parts.map(({ y, height }) => y + (height ? height + MARGIN : 0)));
  const width = Math.max(right - left + 2 * MARGIN, headerWidth(group));
  for (const part of parts) {
    part.x += (width - right - left) / 2;
    part.y += HEADER - top;
  }
  const result = empty(width, bottom - top + HEADER, links.spared);
  for (const [box, rect] of rects) result.children.set(box, { ...rect, inner: innerOf.get(box) });
  for (const course of courses) {
    const { link, from, to, bends, label } = course;
    if (typeof link.from === "number") {
      result.entries.set(link.from, from.x);
      from.y = HEADER;
    }
    if (typeof link.to === "number") {
      result.exits.set(link.to, to.x);
      to.y = result.height;
    }
    const path = route(endOf(course, "from"), bends, endOf(course, "to"), [...rects.values()]);
    result.edges.push({ link, path, label });
  }
  return result;
}

/** A value's shape goes on the first of its edges. An edge to or from a port has it outside. */
function labelsOf(state: State, links: Link[]): Map<Link, string> {
  const labels = new Map<Link, string>();
  const labelled = new Set<number>();
  for (const link of links) {
    const [value = -1, ...others] = link.values.filter((v) => state.model.spec(v).shape);
    const { shape } = state.model.spec(value);
    const isInner = typeof link.from !== "number" && typeof link.to !== "number";
    if (shape && isInner && !labelled.has(value)) {
      labelled.add(value);
      labels.set(link, shortened(shape, 32) + (others.length ? ` +${others.length}` : ""));
    }
  }
  return labels;
}
