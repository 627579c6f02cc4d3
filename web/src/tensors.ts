// A captured tensor: its figures, its histogram and its pictures.

import { attentionOf, withTokens } from "./attention";
import {
  colourAt,
  css,
  gradient,
  INFINITE_COLOUR,
  MAGNITUDES,
  NAN_COLOUR,
  type Rgb,
  signedRamp,
} from "./colour";
import { bytesOf, INFINITE, NAN, type Picture, type Preview } from "./data";
import { type Child, classes, fill, html, svg } from "./dom";
import { count, number } from "./format";
import { clamp } from "./route";

const rampOf = (picture: Picture) => (picture.low < 0 ? signedRamp() : MAGNITUDES);

/** The head that was last picked, which stays so in another step or layer. */
let pickedHead: number | undefined;

/** One canvas for each of the first `most` channels or heads. */
export function tilesOf(picture: Picture, most = Infinity): HTMLCanvasElement[] {
  const { width, height } = picture;
  const pixels = bytesOf(picture.pixels);
  const ramp = rampOf(picture);
  const palette = Array.from({ length: INFINITE }, (_, i) => colourAt(ramp, i / (INFINITE - 1)));
  palette[INFINITE] = INFINITE_COLOUR;
  palette[NAN] = NAN_COLOUR;
  return picture.labels.slice(0, most).map((_, tile) => {
    const image = new ImageData(width, height);
    image.data.fill(255);
    pixels.subarray(tile * width * height, (tile + 1) * width * height).forEach((level, i) => {
      image.data.set(palette[level] as Rgb, 4 * i);
    });
    const canvas = html("canvas", { width, height });
    canvas.getContext("2d")?.putImageData(image, 0, 0);
    return canvas;
  });
}

/** Heights go by square root, or the tails would vanish beside the peak. */
export function histogramOf({ histogram }: Preview): SVGElement {
  const most = Math.max(...histogram);
  const bars = histogram.map((amount, i) => {
    const height = amount && Math.max(1, 40 * Math.sqrt(amount / most));
    return `M${i + 0.08} 40v${-height}h.84v${height}z`;
  });
  const frame = { viewBox: `0 0 ${histogram.length} 40`, preserveAspectRatio: "none" };
  return svg("svg", { class: "histogram", ...frame }, svg("path", { d: bars.join("") }));
}

export function previewOf(preview: Preview): Child[] {
  const { summary, picture, histogram } = preview;
  if (!summary.shape) return [html("code", {}, summary.value)];
  const ends = [number(preview.low), `mean ${number(summary.mean)}`, number(preview.high)];
  return [
    html("div", "mono", `${summary.dtype}[${summary.shape.join(", ")}]`),
    summary.ambiguous && html("p", "caption", "The file doesn't settle which tensor this is."),
    summary.nan_count > 0 && warning(NAN_COLOUR, `${count(summary.nan_count)} NaN`),
    preview.infinite > 0 && warning(INFINITE_COLOUR, `${count(preview.infinite)} infinite`),
    ...(picture ? pictureOf(picture) : []),
    histogram.length > 0 && histogramOf(preview),
    histogram.length > 0 && html("div", "ends", ...ends.map((text) => html("span", {}, text))),
  ];
}

function warning(colour: Rgb, text: string): HTMLElement {
  const swatch = html("i", "swatch");
  swatch.style.background = css(colour);
  return html("div", "key alarm", swatch, text);
}

function pictureOf(picture: Picture): Child[] {
  const { kind, labels } = picture;
  const grid = html("div", `tiles ${kind}`);
  const chosen = html("div");
  const showHead = (head: number) => {
    fill(chosen, attentionOf(tilesOf(picture)[head] as HTMLCanvasElement, picture, head));
    for (const [i, tile] of [...grid.children].entries())
      tile.classList.toggle("current", i === head);
  };
  tilesOf(picture).forEach((canvas, i) => {
    const [least, most] = kind === "features" ? [1.6, 6] : [0.6, 3];
    canvas.style.aspectRatio = String(clamp(picture.width / picture.height, least, most));
    const label = kind !== "features" && html("figcaption", {}, String(labels[i]));
    const click = () => {
      if (picture.weights) showHead(i);
      else tile.className = classes(!tile.className && "large");
      if (kind === "heads") pickedHead = tile.className ? labels[i] : undefined;
    };
    const isLabelled = kind === "features" && picture.tokens.length > 0;
    const tile = html(
      "figure",
      { click },
      isLabelled ? withTokens(canvas, picture) : canvas,
      label,
    );
    if (kind !== "features") tile.tabIndex = 0;
    tile.addEventListener("keydown", (event) => {
      if (event.key === "Enter" || event.key === " ") click();
      else if (/^Arrow(Left|Up)/.test(event.key)) (grid.children[i - 1] as HTMLElement)?.focus();
      else if (event.key.startsWith("Arrow")) (grid.children[i + 1] as HTMLElement)?.focus();
      else return;
      event.preventDefault();
    });
    grid.append(tile);
  });
  const picked = kind === "heads" ? labels.indexOf(pickedHead ?? -1) : -1;
  if (picture.weights) showHead(Math.max(picked, 0));
  else grid.children[picked]?.classList.add("large");
  grid.style.setProperty(
    "--columns",
    String(
      Math.min(picture.width > 2 * picture.height ? 2 : 4, Math.ceil(Math.sqrt(labels.length))),
    ),
  );
  const bar = html("div", "bar");
  bar.style.background = gradient(rampOf(picture));
  const axes = {
    heads: "; queries down, keys across",
    features: "; features across",
    channels: "",
  };
  return [
    chosen,
    grid,
    html("div", "ramp", number(picture.low), bar, number(picture.high)),
    html(
      "p",
      "caption",
      picture.caption + axes[kind] + (picture.is_clipped ? "; larger values are clipped" : ""),
    ),
  ];
}
