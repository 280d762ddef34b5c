// Joins the table, the player and the keys.

import { ask, byId, showError } from "./page.js";
import { Player } from "./player.js";
import { Table } from "./table.js";

function bindKeys(table, player) {
  const stepTo = (step) => {
    player.pause();
    player.seek(step);
  };
  const actions = new Map([
    [" ", () => player.toggle()],
    ["ArrowLeft", (stride) => stepTo(player.step - stride)],
    ["ArrowRight", (stride) => stepTo(player.step + stride)],
    ["Home", () => stepTo(0)],
    ["End", () => stepTo(Infinity)],
    ["ArrowUp", () => table.move(-1)],
    ["ArrowDown", () => table.move(1)],
    ["/", () => byId("filter").focus()],
  ]);
  document.onkeydown = (event) => {
    if (event.target.matches("#filter, select")) {
      if (event.key === "Enter" && event.target.id === "filter") event.target.blur();
    } else if (actions.has(event.key) && !event.ctrlKey && !event.metaKey && !event.altKey) {
      event.preventDefault();
      actions.get(event.key)(event.shiftKey ? 10 : 1);
    }
  };
  // Space must not also press the button that was clicked last, and a menu hands the keys back.
  document.onkeyup = (event) => {
    if (event.key === " " && event.target.matches("button")) event.preventDefault();
  };
  document.onchange = (event) => {
    if (event.target.matches("select")) event.target.blur();
  };
}

async function start() {
  const store = await ask("store");
  document.title = `${store.name} · rolloutstore`;
  byId("name").textContent = store.name;
  byId("store-facts").textContent = store.facts.join(" · ");
  const player = new Player(store);
  const table = new Table(store, (id) => player.open(id));
  bindKeys(table, player);
  if (!(await table.load(0))) return;
  byId("empty").hidden = table.matches > 0;
  window.onhashchange = () => table.select(/^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : table.ids[0]);
  if (table.matches) window.onhashchange();
}

start().catch(showError);
