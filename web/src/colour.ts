// Colour scales. Each runs evenly in lightness between blue and yellow or orange, so that it reads
// the same to an eye that can't tell red from green.

import type { Float } from "./data";
import { clamp } from "./route";

export type Rgb = [number, number, number];
export type Ramp = string[];

export const darkMode = matchMedia("(prefers-color-scheme: dark)");
export const NAN_COLOUR: Rgb = [255, 0, 200];
export const INFINITE_COLOUR: Rgb = [0, 255, 110];
export const MAGNITUDES: Ramp = ["101430", "27437f", "2584a0", "6fc59c", "f7f0a0"];

export function boxRamp(): Ramp {
  return darkMode.matches
    ? ["222c42", "24487a", "22809c", "62bda0", "e6e9a0"]
    : ["f7f9e2", "c8e9cf", "7cc7d0", "3a82bd", "27408b"];
}

export function signedRamp(): Ramp {
  return darkMode.matches
    ? ["a6d6ff", "3778c2", "14171d", "c06f22", "ffd699"]
    : ["1b4796", "74a9de", "f8f7f4", "f0a458", "9c4108"];
}

export function colourAt(ramp: Ramp, position: number): Rgb {
  const place = clamp(position, 0, 1) * (ramp.length - 1);
  const index = Math.min(Math.floor(place), ramp.length - 2);
  const channel = (at: number) => {
    const [a = 0, b = 0] = [index, index + 1].map((i) =>
      Number.parseInt(ramp[i]?.slice(at, at + 2) ?? "", 16),
    );
    return Math.round(a + (b - a) * (place - index));
  };
  return [channel(0), channel(2), channel(4)];
}

export const css = (rgb: Rgb) => `rgb(${rgb.join(" ")})`;
export const gradient = (ramp: Ramp) => `linear-gradient(90deg, #${ramp.join(", #")})`;
export const inkOn = ([r, g, b]: Rgb) => (0.3 * r + 0.59 * g + 0.11 * b > 135 ? "#10151f" : "#fff");

/** A scale over some figures. Zero is left uncoloured. */
export class Scale {
  readonly low: number;
  readonly high: number;
  readonly hasNonFinite: boolean;

  constructor(
    values: (Float | undefined)[],
    readonly isLinear: boolean,
  ) {
    const positive = values.filter((value): value is number => Boolean(value));
    this.high = positive.reduce((a, b) => Math.max(a, b), 0);
    this.low = isLinear ? 0 : positive.reduce((a, b) => Math.min(a, b), this.high);
    this.hasNonFinite = values.includes(null);
  }

  colour(value: Float | undefined): Rgb | undefined {
    if (value === null) return NAN_COLOUR;
    if (!value) return undefined;
    if (this.isLinear) return colourAt(boxRamp(), value / this.high);
    const span = Math.log(this.high / this.low);
    return colourAt(boxRamp(), span ? Math.log(value / this.low) / span : 0.5);
  }
}
