// Starts the viewer, and shows the page that the view calls for.

import { el } from "./dom.js";
import { showFirstScreen } from "./first_screen.js";
import { showHeader, showProblem } from "./header.js";
import { listenToKeys } from "./keys.js";
import { showLayer } from "./layer_page.js";
import { followRuns, isLive, onNewRows, runs } from "./source.js";
import { state, subscribe } from "./state.js";

const EXAMPLE = `import gradsight as gs

with gs.watch(model, dir="runs/a"):
    train(model)`;

const main = document.querySelector("main");
let shown = { page: null, destroy() {} };

function showEmpty(parent) {
  const { name, closed, warnings } = runs[state.run];
  const why = closed
    ? "The run ended without an optimizer step. Train inside the block that watches the model:"
    : `Its first step has not been written yet.${isLive ? " This page will show it by itself." : ""} To record a run:`;
  const page = el(
    "section",
    { class: "card empty" },
    el("h2", null, `No steps are recorded in ${name}`),
    warnings.map((warning) => el("p", null, warning)),
    el("p", null, why),
    el("pre", null, EXAMPLE),
    el("p", null, "Or leave the script as it is: ", el("code", null, "gradsight run train.py")),
  );
  parent.append(page);
  return () => page.remove();
}

function route() {
  if (!runs.length) return;
  // A URL may come from another set of runs.
  if (!runs[state.run]) state.run = 0;
  if (!runs[state.run].optimizers.includes(state.optimizer)) state.optimizer = null;

  const page = runs[state.run].first_step === null ? showEmpty : state.layer === null ? showFirstScreen : showLayer;
  document.title = [state.layer, runs[state.run].name, "gradsight"].filter(Boolean).join(" · ");
  if (page === shown.page && page !== showEmpty) return;
  shown.destroy();
  shown = { page, destroy: page(main) };
  scrollTo(0, 0);
}

subscribe(["run", "optimizer", "layer"], route);
onNewRows(route);
showHeader();
listenToKeys();
followRuns((error) => showProblem("server", error && `The server does not answer, so this page is not being updated: ${error.message}`));
