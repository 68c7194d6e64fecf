// Starts the viewer, and shows the page that the view calls for.

import { el } from "./dom.js";
import { showFirstScreen } from "./first_screen.js";
import { showHeader, showProblem, showWhenWritten } from "./header.js";
import { listenToKeys } from "./keys.js";
import { showLayer } from "./layer_page.js";
import { chosenRun, followRuns, isLive, onNewRows, runs } from "./source.js";
import { set, state, subscribe } from "./state.js";

const EXAMPLE = `import gradsight as gs

with gs.watch(model, dir="runs/a"):
    train(model)`;

const main = document.querySelector("main");
let hasContact = false;
let shown = { page: null, destroy() {} };

function showEmpty(parent) {
  const { name, closed, warnings = [] } = chosenRun() ?? {};
  const why = closed
    ? "The run ended without an optimizer step. Train inside the block that watches the model:"
    : `${name ? "Its" : "A run's"} first step has not been written yet.${isLive ? " This page will show it by itself." : ""} To record a run:`;
  const page = el(
    "section",
    { class: "card empty" },
    el("h2", null, name ? `No steps are recorded in ${name}` : "There is no run here yet"),
    warnings.map((warning) => el("p", null, warning)),
    el("p", null, why),
    el("pre", null, EXAMPLE),
    el("p", null, "Or leave the script as it is: ", el("code", null, "gradsight run train.py")),
  );
  parent.append(page);
  return () => page.remove();
}

/** An address may come from another set of runs, or give a run by its place. */
function settleRun() {
  const { run_name: wanted } = state;
  const run = state.run !== null ? runs[state.run] : (chosenRun() ?? runs.find(({ name }) => name.endsWith(`/${wanted}`)));
  const name = (run ?? runs[0])?.name;
  if (!run && wanted !== null && name) showProblem("address", `There is no run “${wanted}” here, so this is ${name}.`);
  if (name) set({ run_name: name, run: null }, { isCorrection: true });
}

function route() {
  if (!hasContact) return;
  settleRun();
  const run = chosenRun();
  const page = (run?.first_step ?? null) === null ? showEmpty : state.layer === null ? showFirstScreen : showLayer;
  document.title = [state.layer, run?.name, "gradsight"].filter(Boolean).join(" · ");
  if (page === shown.page && page !== showEmpty) return;
  shown.destroy();
  main.style.minHeight = "";
  shown = { page, destroy: page(main) };
  scrollTo(0, 0);
}

subscribe(["run_name", "run", "layer"], route);
onNewRows(() => {
  hasContact = true;
  route();
});
showHeader();
listenToKeys();
followRuns((error) => {
  showProblem("server", error && "The server does not answer. This page goes on by itself when it is back.");
  showWhenWritten(!error);
});
