// Asks dagre where one box's children, its ports and the bends of its edges go.

import { type EdgeLabel, Graph, type GraphLabel, layout, type NodeLabel } from "@dagrejs/dagre";
import type { Link } from "./links";
import type { Box } from "./model";
import type { Point, Rect } from "./route";
import { textWidth } from "./sizes";

/** One edge: the rectangles at its ends (a port's has no size), and what lies between. */
export interface Course {
  link: Link;
  from: Rect;
  to: Rect;
  bends: Point[];
  label: (Rect & { text: string }) | undefined;
}

export interface Ranking {
  rects: Map<Box, Rect>;
  courses: Course[];
}

type Size = Pick<Rect, "width" | "height">;

const id = (end: Box | number, side = "") =>
  typeof end === "number" ? `${side}${end}` : `box${end.index}`;

export function rank(sizes: Map<Box, Size>, links: Link[], labels: Map<Link, string>): Ranking {
  const graph = new Graph<GraphLabel, NodeLabel, EdgeLabel>();
  graph.setGraph({ ranksep: 24, nodesep: 24, edgesep: 14 });
  graph.setDefaultNodeLabel(() => ({ width: 0, height: 0 }));
  for (const link of links) {
    const [from, to, text] = [id(link.from, "in"), id(link.to, "out"), labels.get(link)];
    // A heavy edge to a common end keeps all the ports of one side in one rank.
    if (typeof link.from === "number") graph.setEdge("top", from, { weight: 50 });
    if (typeof link.to === "number") graph.setEdge(to, "bottom", { weight: 50 });
    const room = text ? { width: textWidth(text, "10px") + 4, height: 10 } : {};
    graph.setEdge(from, to, { ...room, labelpos: "c" });
  }
  for (const [box, { width, height }] of sizes) graph.setNode(id(box), { width, height });
  // What was removed has no edges, so unseen ones hold it between its neighbours.
  const boxes = [...sizes.keys()];
  for (const [i, box] of boxes.entries()) {
    const next = boxes[i + 1];
    if (next && [box.mark, next.mark].includes("removed")) graph.setEdge(id(box), id(next), {});
  }
  for (const name of graph.hasNode("top") ? [...sizes.keys()].map((box) => id(box)) : []) {
    if (!graph.inEdges(name)?.length) graph.setEdge("top", name, { minlen: 2 });
  }
  // Dagre would otherwise start from the previous graph that it laid out.
  layout(graph, { useDynamic: false });

  const cornered = ({ x = 0, y = 0, width = 0, height = 0 }: NodeLabel | EdgeLabel): Rect => ({
    x: x - width / 2,
    y: y - height / 2,
    width,
    height,
  });
  const courses = links.map((link) => {
    const [from, to, text] = [id(link.from, "in"), id(link.to, "out"), labels.get(link)];
    const edge = graph.edge(from, to);
    return {
      link,
      from: cornered(graph.node(from)),
      to: cornered(graph.node(to)),
      bends: (edge.points ?? []).slice(1, -1).map(({ x, y }) => ({ x, y })),
      label: text ? { ...cornered(edge), text } : undefined,
    };
  });
  const rects = new Map([...sizes.keys()].map((box) => [box, cornered(graph.node(id(box)))]));
  return { rects, courses };
}

/** Everything that has a place, to be measured or moved. */
export function partsOf({ rects, courses }: Ranking): (Point & Partial<Size>)[] {
  const inCourses = courses.flatMap((c) => [
    c.from,
    c.to,
    ...c.bends,
    ...(c.label ? [c.label] : []),
  ]);
  return [...rects.values(), ...inCourses];
}
