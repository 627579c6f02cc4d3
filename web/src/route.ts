// The curve of one edge.

export interface Point {
  x: number;
  y: number;
}

export interface Rect extends Point {
  width: number;
  height: number;
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}

/** Runs straight down beside each rank of boxes, and bends only in the gaps between ranks. */
export function route(from: Rect, bends: Point[], to: Rect, boxes: Rect[]): string {
  const reach = (y: number) =>
    Math.max(0, ...boxes.map((b) => (Math.abs(b.y + b.height / 2 - y) < 1 ? b.height / 2 : 0)));
  const facing = (rect: Rect, toward?: Point) => {
    const [middle, room] = [rect.x + rect.width / 2, Math.max(0, rect.width / 2 - 14)];
    return clamp(toward?.x ?? middle, middle - room, middle + room);
  };
  const [start, end] = [facing(from, bends[0]), facing(to, bends.at(-1))];
  const [above, below] = [from.y + from.height / 2, to.y + to.height / 2];
  const points: Point[] = [
    { x: start, y: from.y + from.height },
    { x: start, y: above + reach(above) },
    ...bends.flatMap(({ x, y }) => [-1, 1].map((side) => ({ x, y: y + side * reach(y) }))),
    { x: end, y: below - reach(below) - (to.height ? 4 : 0) },
    { x: end, y: to.y },
  ];
  const parts = points.map(({ x, y }, i) => {
    const last = points[i - 1];
    if (!last) return `M${x} ${y}`;
    const middle = (last.y + y) / 2;
    if (last.x !== x) return `C${last.x} ${middle} ${x} ${middle} ${x} ${y}`;
    return last.y === y ? "" : `V${y}`;
  });
  return parts.join("") + (to.height ? `m-3 -4.5l3 4l3 -4` : "");
}
