// Draws a layout: its boxes, its edges, and the same again inside each open box.

import { css, inkOn, type Scale } from "./colour";
import { classes, svg } from "./dom";
import { figureOn } from "./format";
import type { Edge, Layout } from "./layout";
import { type Box, holds, toneOf } from "./model";
import type { Rect } from "./route";
import { badgeWidth, HEADER, isTall, subtitleOf, TOGGLE, titleOf } from "./sizes";
import type { State } from "./state";

export function drawLayout(state: State, layout: Layout, scale: Scale): SVGElement[] {
  const boxes = [...layout.children].map(([box, rect]) => {
    const group = drawBox(state, box, rect, scale, rect.inner);
    const spared = layout.spared.get(box);
    if (spared) group.append(stub(state, spared));
    return group;
  });
  const labels = layout.edges.flatMap(({ label }) => {
    if (!label) return [];
    const { text, ...rect } = label;
    const middle = { x: rect.x + rect.width / 2, y: rect.y + 8.5 };
    return [svg("g", { class: "shape" }, svg("rect", rect), svg("text", middle, text))];
  });
  const ports = [
    ...[...layout.entries].map(([value, x]) => port(state, value, x, HEADER)),
    ...[...layout.exits].map(([value, x]) => port(state, value, x, layout.height)),
  ];
  return [...layout.edges.map((edge) => drawEdge(state, edge)), ...labels, ...boxes, ...ports];
}

function drawEdge({ model, selected }: State, { link, path }: Edge): SVGElement {
  const touches = (value: number) =>
    [model.makers.get(value), ...(model.readers.get(value) ?? [])]
      .map((box) => box && holds(selected, box))
      .some((isInside, _, all) => isInside !== all[0]);
  const isNear = (end: Box | number) => typeof end !== "number" && holds(end, selected);
  const isLit = (isNear(link.from) || isNear(link.to)) && link.values.some(touches);
  const isScalar = !model.spec(link.values[0] ?? -1).shape;
  return svg("path", { class: classes("edge", isLit && "lit", isScalar && "scalar"), d: path });
}

function describe({ model }: State, value: number): string {
  return `${model.page.values[value]?.[0]}: ${model.spec(value).text}`;
}

function port(state: State, value: number, cx: number, cy: number): SVGElement {
  const click = () => state.select(state.model.makers.get(value));
  const title = svg("title", {}, describe(state, value));
  return svg("circle", { class: "port", cx, cy, r: 3, click }, title);
}

function stub(state: State, values: number[]): SVGElement {
  const lines = ["Also reads", ...values.slice(0, 12).map((value) => describe(state, value))];
  const d = "M0 13h-7a2.5 2.5 0 1 0 -5 0a2.5 2.5 0 1 0 5 0";
  return svg("path", { class: "stub", d }, svg("title", {}, lines.join("\n")));
}

function drawBox(state: State, box: Box, rect: Rect, scale: Scale, inner?: Layout): SVGElement {
  const { width, height } = rect;
  const value = state.metric && box.metrics?.[state.metric];
  const isPort = box.kind === "input" || box.kind === "output";
  const isTwoLines = !inner && isTall(box);
  const group = svg("g", {
    class: classes(
      "box",
      box.kind,
      inner ? "open" : "closed",
      box === state.selected && "selected",
      box.mark && `marked ${toneOf(box.mark)}`,
      box.mark === "removed" && "removed",
      box.kind === "node" && !box.makes && !box.mark && "idle",
    ),
    "data-key": box.key,
    transform: `translate(${rect.x} ${rect.y})`,
  });
  // The second click of a double click lands on a redrawn box, so there is no dblclick event.
  group.addEventListener("click", (event) => {
    event.stopPropagation();
    if (event.detail === 2) state.toggle(box);
    else state.select(box, false);
  });
  const colour = inner || isPort ? undefined : scale.colour(value);
  if (colour) {
    group.style.setProperty("--fill", css(colour));
    group.style.setProperty("--ink", inkOn(colour));
  }
  const rx = isPort ? 13 : box.kind === "node" ? 5 : 8;
  if (box.kind === "fold" && !inner) {
    for (const x of [6, 3])
      group.append(svg("rect", { class: "body", x, y: -x, width, height, rx }));
  }
  const figureText = state.metric ? figureOn(box, state.metric) : "";
  const tip = [box.kind === "node" ? box.key : box.label, box.type, figureText].filter(Boolean);
  group.append(svg("rect", { class: "body", width, height, rx }, svg("title", {}, tip.join("\n"))));
  if (inner) {
    const d = `M.5 ${HEADER}V8.5a8 8 0 0 1 8 -8H${width - 8.5}a8 8 0 0 1 8 8V${HEADER}z`;
    group.append(svg("path", { class: "header", d }));
  }
  if (box === state.selected) {
    const around = { x: -3, y: -3, width: width + 6, height: height + 6, rx: rx + 3 };
    group.append(svg("rect", { class: "ring", ...around }));
  }
  const x = box.children.length ? TOGGLE : 12;
  const second = isTwoLines ? { x, y: 33 } : { dx: 8 };
  const subtitle = subtitleOf(box) && svg("tspan", { class: "type", ...second }, subtitleOf(box));
  group.append(svg("text", { class: "name", x, y: inner ? 18.5 : 17.5 }, titleOf(box), subtitle));
  if (isTwoLines) group.append(svg("text", { class: "figure", x: width - 10, y: 33 }, figureText));
  if (box.children.length) group.append(toggle(state, box, inner !== undefined));
  if (inner) group.append(svg("g", { class: "inside" }, ...drawLayout(state, inner, scale)));
  if (box.mark) group.append(badge(box.mark, width));
  else if (box.markInside && !inner) {
    const dot = { class: `dot ${toneOf(box.markInside)}`, cx: width - 2, cy: 2, r: 5.5 };
    group.append(svg("circle", dot, svg("title", {}, `Inside: ${box.markInside}`)));
  }
  return group;
}

function toggle(state: State, box: Box, isOpen: boolean): SVGElement {
  return svg(
    "g",
    { class: "toggle", click: () => state.toggle(box) },
    svg("rect", { x: 3, y: 3, width: 21, height: 21, rx: 5 }),
    svg("path", { d: isOpen ? "M9.5 12l4 4l4 -4" : "M12 9.5l4 4l-4 4" }),
  );
}

function badge(mark: string, right: number): SVGElement {
  const width = badgeWidth(mark);
  return svg(
    "g",
    { class: `flag ${toneOf(mark)}`, transform: `translate(${right - width + 4} -9)` },
    svg("rect", { width, height: 15, rx: 7.5 }),
    svg("text", { x: width / 2, y: 11 }, mark),
  );
}
