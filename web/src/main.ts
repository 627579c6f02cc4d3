// Puts the page together.

import { type Page, readPage } from "./data";
import { html } from "./dom";
import { drawerView } from "./drawer";
import { GraphView } from "./graph";
import { keyboardView } from "./keyboard";
import { keepLink, linkedBox } from "./link";
import { Model } from "./model";
import { panelView } from "./panel";
import { searchView } from "./search";
import { State } from "./state";
import { treeView } from "./tree";

function show(page: Page): void {
  const state = new State(new Model(page));
  const graph = new GraphView(state);
  const search = searchView(state);
  const title = html("h1", {}, html("span", "brand", "pt2"), html("span", {}, page.title));
  document.body.append(
    html("header", "top", title, search.element, keyboardView(state, graph, search.input)),
    treeView(state),
    html("main", {}, graph.element, drawerView(state)),
    panelView(state),
  );
  state.select(linkedBox(state) ?? state.model.byKey.get(page.focus ?? ""));
  graph.frame();
  // A notebook may load the page in a cell that is still hidden, where nothing can be measured.
  if (!innerWidth) addEventListener("resize", () => graph.frame(), { once: true });
  keepLink(state);
}

readPage()
  .then(show)
  .catch((error) => {
    document.body.replaceChildren(html("p", "failure", `This page can't be drawn: ${error}`));
    throw error;
  });
