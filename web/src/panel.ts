// The side panel: all that is known of the selection.

import { darkMode } from "./colour";
import type { Metric } from "./data";
import { breakable, type Child, fill, html } from "./dom";
import { figure, METRICS } from "./format";
import { addressOf, type Box, toneOf } from "./model";
import { resultSections } from "./results";
import { capped, pairs, section, sourceOf } from "./sections";
import type { State } from "./state";

const SUMS: Metric[] = ["parameters", "flops", "time"];

export function panelView(state: State): HTMLElement {
  const element = html("aside", { class: "panel", "aria-label": "Selection" });
  let shown: unknown[] = [];
  const wanted = () => [state.selected, state.step, state.note];
  const draw = () => {
    const top = shown[0] === state.selected ? element.scrollTop : 0;
    shown = wanted();
    fill(element, ...contents(state, state.selected));
    // scrollIntoView would also scroll the notebook around the page.
    const note = element.querySelector<HTMLElement>(".note + .note.current");
    element.scrollTop = note ? note.offsetTop - element.clientHeight / 3 : top;
  };
  state.listen(() => wanted().some((part, i) => part !== shown[i]) && draw());
  darkMode.addEventListener("change", draw);
  return element;
}

function contents(state: State, box: Box): Child[] {
  const { page } = state.model;
  const address = addressOf(box);
  const figures = (Object.keys(METRICS) as Metric[]).map((name): [string, string] => [
    box.largest?.includes(name) ? `largest ${METRICS[name].name} inside` : METRICS[name].name,
    box.parent || SUMS.includes(name) ? figure(name, box.metrics?.[name]) : "",
  ]);
  const source = page.sources[box.source ?? -1];
  const kind = box.parent ? box.kind.replace("node", "operator") : "model";
  return [
    html(
      "header",
      {},
      html("h2", {}, breakable(box.label)),
      box.mark && html("span", `badge ${toneOf(box.mark)}`, box.mark),
      html("div", "type", box.type || kind),
      address && copyable(address),
    ),
    ...resultSections(state, box),
    section("Figures", pairs([...figures, ...(box.parent ? [] : page.facts)])),
    section("Inputs", ...capped(box.reads, (value) => valueRow(state, box, value))),
    section("Outputs", ...capped(box.makes, (value) => valueRow(state, box, value))),
    section("Weights", ...capped(weightsIn(state, box), (index) => weightRow(state, box, index))),
    section("Arguments", pairs(box.arguments ?? [], "mono")),
    section("Source", source && sourceOf(source)),
  ];
}

function copyable(address: string): HTMLElement {
  const text = html("code", "address", breakable(address));
  const click = async () => {
    // A notebook's frame may be denied the clipboard, but can still copy a selection.
    const copied = await navigator.clipboard?.writeText(address).then(
      () => true,
      () => false,
    );
    if (!copied) getSelection()?.selectAllChildren(text);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => fill(button, "Copy"), 1200);
  };
  const button = html("button", { class: "copy", title: "Copy the address", click }, "Copy");
  return html("div", "copyable", text, button);
}

function valueRow(state: State, box: Box, value: number): HTMLElement {
  const { model } = state;
  const maker = model.makers.get(value);
  const outlet = model.readers
    .get(value)
    ?.find((reader) => !box.parent && reader.kind === "output");
  const target = outlet ?? maker;
  const isPort = target && target.kind !== "node";
  const name = isPort ? target.key : (model.page.values[value]?.[0] ?? "");
  const click = () => state.select(target);
  const { text, layout } = model.spec(value);
  return html(
    "div",
    "entry",
    target && target !== box
      ? html("button", { class: "link", click }, name)
      : html("span", {}, name),
    html("span", "mono", text),
    layout && html("small", {}, layout),
  );
}

/** A module's own weights, and then those of all that it holds. */
function weightsIn({ model }: State, box: Box): number[] {
  const held = model.boxes
    .slice(box.index, box.end)
    .filter((own) => own === box || own.kind === "module");
  return [...new Set(held.flatMap((own) => own.weights ?? []))];
}

function weightRow({ model }: State, box: Box, index: number): Child {
  const weight = model.page.weights[index];
  if (!weight) return undefined;
  const path = weight.address.replace("weight:", "");
  const name = path.startsWith(`${box.key}.`) ? path.slice(box.key.length + 1) : path;
  return html(
    "div",
    { class: "entry", title: weight.address },
    breakable(name),
    html("span", "mono", model.page.specs[weight.spec]?.text),
    html("small", {}, weight.role, weight.tied_to && `, tied to ${weight.tied_to}`),
  );
}
