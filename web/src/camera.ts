// Pans and zooms a scene inside its frame.

import { clamp, type Point, type Rect } from "./route";

const PADDING = 24;
const LEAST_READABLE = 0.7;

export class Camera {
  private x = 0;
  private y = 0;
  private scale = 1;

  constructor(
    private readonly frame: SVGSVGElement,
    private readonly scene: SVGGElement,
  ) {
    frame.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => this.drag(event));
  }

  pan(dx: number, dy: number): void {
    this.x += dx;
    this.y += dy;
    this.scene.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  /** Make up for something in the scene having moved, so that it seems to stay. */
  follow(before: Point, after: Point): void {
    this.pan((before.x - after.x) * this.scale, (before.y - after.y) * this.scale);
  }

  zoom(factor: number, about?: Point): void {
    const { width, height } = this.frame.getBoundingClientRect();
    const { x, y } = about ?? { x: width / 2, y: height / 2 };
    const change = clamp(this.scale * factor, 0.02, 3) / this.scale;
    this.scale *= change;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  /** Show all of a rectangle; or, if that would be too small to read, its top, and return false. */
  fit(rect: Rect, least = LEAST_READABLE): boolean {
    const { width, height } = this.frame.getBoundingClientRect();
    const whole = Math.min((width - PADDING) / rect.width, (height - PADDING) / rect.height);
    this.scale = whole >= least ? Math.min(whole, 1.1) : 0.9;
    this.x = width / 2 - (rect.x + rect.width / 2) * this.scale;
    this.y = Math.max((height - rect.height * this.scale) / 2, 0) - rect.y * this.scale;
    this.pan(0, 0);
    return whole >= least;
  }

  /** Move just enough to show a box, or centre it if it was out of sight. */
  reveal(rect: Rect): void {
    const frame = this.frame.getBoundingClientRect();
    const shift = (start: number, length: number, room: number, isTall: boolean) => {
      const centred = (room - length) / 2 - start;
      if (length > room - 2 * PADDING) return isTall ? 2 * PADDING - start : centred;
      if (start + length < 0 || start > room) return centred;
      return clamp(start, PADDING, room - PADDING - length) - start;
    };
    this.pan(
      shift(this.x + rect.x * this.scale, rect.width * this.scale, frame.width, false),
      shift(this.y + rect.y * this.scale, rect.height * this.scale, frame.height, true),
    );
  }

  centre(rect: Rect): void {
    const { width, height } = this.frame.getBoundingClientRect();
    this.x = width / 2 - (rect.x + rect.width / 2) * this.scale;
    this.y = height / 2 - (rect.y + rect.height / 2) * this.scale;
    this.reveal(rect);
  }

  private wheel(event: WheelEvent): void {
    event.preventDefault();
    const unit = event.deltaMode ? 16 : 1;
    if (event.ctrlKey || event.metaKey) {
      const { left, top } = this.frame.getBoundingClientRect();
      const factor = Math.exp(-clamp(event.deltaY * unit, -25, 25) / 100);
      this.zoom(factor, { x: event.clientX - left, y: event.clientY - top });
    } else this.pan(-event.deltaX * unit, -event.deltaY * unit);
  }

  private drag(down: PointerEvent): void {
    if (down.button || !down.isPrimary) return;
    const done = new AbortController();
    let last = down;
    const move = (event: PointerEvent) => {
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (!event.isPrimary || (last === down && Math.hypot(dx, dy) < 4)) return;
      // Capturing also keeps the drag from ending as a click on a box.
      this.frame.setPointerCapture(event.pointerId);
      this.pan(dx, dy);
      last = event;
    };
    addEventListener("pointermove", move, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) {
      addEventListener(end, () => done.abort(), { signal: done.signal });
    }
  }
}
