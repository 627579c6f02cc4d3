// Builds elements. A string only ever becomes a text node or an attribute, and never markup.

export type Child = Node | string | false | null | undefined;
type Attributes = Record<string, string | number | boolean | undefined | (() => void)>;

function filled<T extends Element>(element: T, attributes: Attributes, children: Child[]): T {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, (event) => {
        event.stopPropagation();
        value();
      });
    } else if (value !== undefined) element.setAttribute(name, String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/** An attribute whose value is a function listens for the event of that name. */
export function html<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  attributes: Attributes | string = {},
  ...children: Child[]
): HTMLElementTagNameMap[K] {
  const named = typeof attributes === "string" ? { class: attributes } : attributes;
  return filled(document.createElement(tag), named, children);
}

export function svg<K extends keyof SVGElementTagNameMap>(
  tag: K,
  attributes: Attributes = {},
  ...children: Child[]
): SVGElementTagNameMap[K] {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren();
  filled(element, {}, children);
}

export function classes(...names: (string | false | undefined)[]): string {
  return names.filter(Boolean).join(" ");
}

/** A long name, which may wrap after each dot. */
export function breakable(name: string): HTMLElement {
  const parts = name.match(/[^.]*\.?/g) ?? [];
  return html("span", {}, ...parts.flatMap((part) => [part, html("wbr")]));
}
