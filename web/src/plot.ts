// A comparison's own and inherited error along the depth of the model.

import type { Errors, Row } from "./data";
import { classes, fill, html, svg } from "./dom";
import { number } from "./format";
import { clamp } from "./route";
import type { State } from "./state";

const [LEFT, RIGHT, TOP, BOTTOM] = [52, 20, 16, 8];

const errorOf = (errors: Errors) => (errors.nan_count && !errors.ok ? null : errors.max_rel);

export function plotView(state: State): HTMLElement {
  const { rows } = state.model.page;
  const plot = svg("svg", { class: "plot", role: "img", "aria-label": "Error by depth" });
  const readout = html("p", "readout");
  const cursor = svg("path", { class: "cursor" });
  const step = () => (plot.clientWidth - LEFT - RIGHT) / rows.length;
  const xOf = (index: number) => LEFT + (index + 0.5) * step();
  const indexAt = (event: MouseEvent) => {
    const x = event.clientX - plot.getBoundingClientRect().left;
    return clamp(Math.floor((x - LEFT) / step()), 0, rows.length - 1);
  };
  const point = (index: number) => {
    const row = rows[index]?.[1];
    cursor.setAttribute("d", row ? `M${xOf(index)} ${TOP - 8}V${plot.clientHeight - BOTTOM}` : "");
    const own = row?.own ? `own ${number(errorOf(row.own))}, ` : "";
    const inside = row?.inside ? `; own ${number(errorOf(row.inside))} in ${row.inside_at}` : "";
    fill(readout, row && `${row.address}: ${own}with inherited ${number(errorOf(row))}${inside}`);
  };
  const pointAtSelection = () => point(rows.findIndex(([key]) => key === state.selected.key));

  plot.addEventListener("mousemove", (event) => point(indexAt(event)));
  plot.addEventListener("mouseleave", pointAtSelection);
  plot.addEventListener("click", (event) => state.selectKey(rows[indexAt(event)]?.[0] ?? ""));
  state.listen(pointAtSelection);
  new ResizeObserver(() => {
    const { focus } = state.model.page;
    const culprit = rows.findIndex(
      ([key, row]) => key === focus && !(row.inside ?? row.own ?? row).ok,
    );
    const bare = rows.map(([, row]) => row);
    fill(plot, cursor, ...marks(bare, culprit, xOf, plot.clientWidth, plot.clientHeight));
    pointAtSelection();
  }).observe(plot);

  const key = (name: string, text: string) =>
    html("span", "key", html("i", `swatch ${name}`), text);
  const keys = [
    key("own", "own"),
    key("failed", "own, too large"),
    key("inherited", "with inherited"),
  ];
  const kinds = [...new Set(rows.map(([, row]) => `${row.kind}s`))].join(", then ");
  const axis = html("p", "caption", `Largest relative error by depth: ${kinds} →`);
  return html("div", "chart", html("div", "keys", ...keys), plot, axis, readout);
}

function marks(rows: Row[], culprit: number, xOf: (i: number) => number, w: number, h: number) {
  const all = rows.flatMap((row) =>
    [row, row.own, row.inside].map((own) => (own ? errorOf(own) : 0)),
  );
  const powers = all.flatMap((error) => (error ? [Math.log10(error)] : []));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0));
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), high - 2));
  // Zero and NaN have no logarithm, so each gets a line of its own beyond the scale.
  const [floor, ceiling] = [h - BOTTOM, all.includes(null) ? TOP + 16 : TOP];
  const yOf = (error: number | null) => {
    if (!error) return error === null ? TOP : floor;
    return ceiling + ((high - Math.log10(error)) / (high - low)) * (floor - 16 - ceiling);
  };
  const ticks: [string, number | null][] = [["0", 0]];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 4)) {
    ticks.push([power ? `1e${power}` : "1", 10 ** power]);
  }
  if (all.includes(null)) ticks.push(["NaN", null]);

  const starts = (i: number) => rows[i]?.kind !== rows[i - 1]?.kind;
  const line = rows.map((row, i) => `${starts(i) ? "M" : "L"}${xOf(i)} ${yOf(errorOf(row))}h0`);
  const dots = (ok: boolean) =>
    rows.map((row, i) => {
      // A module's fault may show only in another tensor, which the readout names.
      const own = row.inside?.ok === false ? row.inside : row.own;
      if (own?.ok !== ok) return "";
      return `M${xOf(i)} ${yOf(errorOf(own))}${ok ? "h0" : "m-3 -3l6 6m0 -6l-6 6"}`;
    });
  const guilty = rows[culprit];
  const [cx, cy] = [xOf(culprit), guilty ? yOf(errorOf(guilty.inside ?? guilty.own ?? guilty)) : 0];
  return [
    ...ticks.flatMap(([text, error]) => [
      svg("path", { class: "grid", d: `M${LEFT} ${yOf(error)}H${w - RIGHT}` }),
      svg("text", { class: "tick", x: LEFT - 8, y: yOf(error) + 3.5 }, text),
    ]),
    svg("path", { class: "inherited", d: line.join("") }),
    svg("path", { class: "own", d: dots(true).join("") }),
    svg("path", { class: "failed", d: dots(false).join("") }),
    guilty && svg("circle", { class: "culprit", cx, cy, r: 8 }),
    guilty &&
      svg(
        "text",
        { class: classes("blame", cx < 120 && "after"), x: cx + (cx < 120 ? 13 : -13), y: cy + 4 },
        "culprit",
      ),
  ];
}
