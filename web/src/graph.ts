// The middle of the page: the drawing, its legend and its buttons.

import { drawLayout } from "./boxes";
import { Camera } from "./camera";
import { boxRamp, css, darkMode, gradient, NAN_COLOUR, Scale } from "./colour";
import type { Metric } from "./data";
import { type Child, fill, html, svg } from "./dom";
import { figure, METRICS } from "./format";
import { type Layout, layoutOf } from "./layout";
import { ancestors, type Box } from "./model";
import type { Rect } from "./route";
import { HEADER } from "./sizes";
import type { Change, State } from "./state";

export class GraphView {
  readonly element: HTMLElement;
  readonly camera: Camera;
  private readonly scene = svg("g", { class: "scene" });
  private readonly legend = html("div", "scale");
  private layout: Layout | undefined;

  constructor(private readonly state: State) {
    const frame = svg("svg", { class: "graph", role: "img", "aria-label": "Graph" }, this.scene);
    this.camera = new Camera(frame, this.scene);
    const button = (text: string, title: string, click: () => void) =>
      html("button", { title, "aria-label": title, click }, text);
    const buttons = html(
      "div",
      "buttons card",
      button("+", "Zoom in", () => this.camera.zoom(1.25)),
      button("−", "Zoom out", () => this.camera.zoom(0.8)),
      button("Fit", "Show everything", () => this.fit()),
      button("Fold", "Close every box", () => state.closeAll()),
    );
    const legend =
      state.model.metrics.size > 0 && html("div", "legend card", this.picker(), this.legend);
    this.element = html("div", "stage", frame, legend, buttons);
    state.listen((change) => this.draw(change));
    darkMode.addEventListener("change", () => this.draw({}));
  }

  fit(): void {
    this.camera.fit(this.rectOf(this.state.model.root), 0.02);
  }

  /** The first picture: as much as can be read, with the selection in sight. */
  frame(): void {
    const { model, selected } = this.state;
    if (!this.camera.fit(this.rectOf(model.root)) && selected.parent) {
      this.camera.centre(this.rectOf(selected));
    }
  }

  private draw({ anchor, reveal }: Change): void {
    const { state } = this;
    const before = anchor && this.rectOf(anchor);
    this.layout = layoutOf(state, state.model.root);
    const coloured = state
      .visible()
      .filter((box) => !state.open.has(box) && box.kind !== "input" && box.kind !== "output");
    const figures = coloured.map((box) => state.metric && box.metrics?.[state.metric]);
    // A logarithm would hide which box takes most of the time.
    const scale = new Scale(figures, state.metric === "time");
    fill(this.scene, ...drawLayout(state, this.layout, scale));
    fill(this.legend, ...(state.metric ? legendOf(state.metric, scale) : []));
    if (anchor && before) this.camera.follow(before, this.rectOf(anchor));
    if (reveal?.parent) this.camera.reveal(this.rectOf(reveal));
  }

  private rectOf(box: Box): Rect {
    let layout = this.layout;
    const { width = 0, height = 0 } = layout ?? {};
    if (!box.parent) return { x: 0, y: HEADER, width, height: height - HEADER };
    let rect = { x: 0, y: 0, width, height };
    for (const outer of [...ancestors(box).slice(1), box]) {
      const place = layout?.children.get(outer);
      if (place) rect = { ...place, x: rect.x + place.x, y: rect.y + place.y };
      layout = place?.inner;
    }
    return rect;
  }

  private picker(): HTMLElement {
    const { state } = this;
    const names = (Object.keys(METRICS) as Metric[]).filter((name) =>
      state.model.metrics.has(name),
    );
    const options = names.map((name) => html("option", { value: name }, METRICS[name].name));
    // After a click the keys go back to the graph. From the keyboard, the menu keeps them.
    let isClicked = false;
    const change = () => {
      state.colourBy(names[select.selectedIndex]);
      if (isClicked) select.blur();
    };
    const select = html("select", { change }, ...options, html("option", { value: "" }, "nothing"));
    for (const type of ["pointerdown", "keydown"]) {
      select.addEventListener(type, () => {
        isClicked = type === "pointerdown";
      });
    }
    select.value = state.metric ?? "";
    return html("label", {}, "Colour by", select);
  }
}

function legendOf(metric: Metric, scale: Scale): Child[] {
  const bar = html("div", "bar");
  bar.style.background = gradient(boxRamp());
  const swatch = html("i", "swatch");
  swatch.style.background = css(NAN_COLOUR);
  const [low, high] = [figure(metric, scale.low), figure(metric, scale.high)];
  const texts = !scale.high
    ? ["none in these boxes"]
    : low === high
      ? ["", low, ""]
      : [low, scale.isLinear ? "" : "log", high];
  return [
    scale.high > 0 && bar,
    html("div", "ends", ...texts.map((text) => html("span", {}, text))),
    scale.hasNonFinite && html("div", "key", swatch, "NaN or infinite"),
  ];
}
