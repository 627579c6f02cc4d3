// Numbers and names as short text.

import type { Float, Item, Metric } from "./data";

export function number(value: Float): string {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e5)) return value.toExponential(1).replace("+", "");
  return String(Number(value.toPrecision(3)));
}

export function count(value: number): string {
  return value.toLocaleString("en-US");
}

function scaled(value: number, units: string[]): string {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(value / 0.9995) / 3)));
  return number(value / 1000 ** power) + units[power];
}

const amount = (value: number) => scaled(value, ["", "K", "M", "G", "T", "P"]);

export const METRICS: Record<Metric, { name: string; text: (value: number) => string }> = {
  own: { name: "own error", text: number },
  error: { name: "error", text: number },
  change: { name: "weight change", text: number },
  time: { name: "time", text: (value) => scaled(value * 1000, [" µs", " ms", " s"]) },
  gradient: { name: "gradient norm", text: number },
  parameters: { name: "parameters", text: amount },
  flops: { name: "FLOPs at export", text: amount },
  size: {
    name: "activation size at export",
    text: (v) => scaled(v, [" B", " kB", " MB", " GB", " TB"]),
  },
};

export function figure(metric: Metric, value: Float | undefined): string {
  if (value === undefined) return "";
  return value === null ? "NaN/∞" : METRICS[metric].text(value);
}

/** A box's figure, which says so if it is only the largest of what the box holds. */
export function figureOn(item: Item, metric: Metric): string {
  return (item.largest?.includes(metric) ? "max " : "") + figure(metric, item.metrics?.[metric]);
}

/** A token that is only white space would otherwise be invisible. */
export function tokenText(token: string): string {
  return token.trim() || token.replace(/\n/g, "↵").replace(/\s/g, "␣") || "∅";
}

/** Cut in the middle, since both ends of a path tell more. */
export function shortened(text: string, most: number): string {
  const half = Math.floor(most / 2);
  return text.length > most ? `${text.slice(0, half)}…${text.slice(1 - half)}` : text;
}
