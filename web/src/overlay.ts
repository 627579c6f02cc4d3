// A map laid over the photo that it was made from.

import { bytesOf, INFINITE, type Photo, type Picture } from "./data";
import { type Child, html } from "./dom";

const TINT = [255, 72, 0];
const MOST_OPAQUE = 190;

function canvasOf(width: number, height: number, pixel: (index: number) => Iterable<number>) {
  const image = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) image.data.set([...pixel(i)], 4 * i);
  const canvas = html("canvas", { width, height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

export function overlayOf(map: Picture, photo: Photo): Child[] {
  const [colours, levels] = [bytesOf(photo.pixels), bytesOf(map.pixels)];
  // In grey, since the photo's own colours would pass for the map's.
  const canvas = canvasOf(photo.width, photo.height, (i) => {
    const grey = colours.subarray(3 * i, 3 * i + 3).reduce((sum, own) => sum + own) / 3;
    return [grey, grey, grey, 255];
  });
  const tint = canvasOf(map.width, map.height, (i) => [
    ...TINT,
    ((levels[i] ?? 0) / (INFINITE - 1)) * MOST_OPAQUE,
  ]);
  canvas.getContext("2d")?.drawImage(tint, 0, 0, photo.width, photo.height);
  canvas.className = "overlay";
  return [
    canvas,
    html("p", "caption", map.caption + (map.is_clipped ? " The top 1% are clipped." : "")),
  ];
}
