// Joins the table, the player, the address and the keys, and follows the store as it changes.

import { flushAddress, pushAddress, readAddress, writeAddress } from "./address.js";
import { listenToKeys } from "./keys.js";
import { hasEpisode, Marks } from "./marks.js";
import { byId, html, setPressed, setText, showError, sleep } from "./page.js";
import { Player } from "./player.js";
import { ask, server } from "./server.js";
import { Survey } from "./survey.js";
import { Table } from "./table.js";

const POLL_MS = 1500;
const NOTICE_MS = 15000;

let store = null;
let news = null;
let isRefused = false; // whether a question got no answer because the store had changed
let pollNow = () => {};
const marks = new Marks(drawMarks);
const table = new Table(marks, { onChoose: choose, onChange: remember });
const player = new Player(remember);
const survey = new Survey({
  urgent: () => [table.selected, ...table.ids].filter((id) => id !== null),
  isBusy: () => player.playback?.playing,
  onProgress() {
    table.update();
    player.findTrouble();
  },
});

function state(step) {
  return { id: table.selected, step, ...player.cameras.state, elements: player.elements, ...table.state };
}

function remember() {
  if (player.playback) writeAddress(state(player.playback.step));
}

function choose(id) {
  if (id === table.selected && player.playback) return;
  table.select(id);
  pushAddress(state(0));
  player.open(id, 0);
  drawMarks();
}

// `isUnasked` if it is read again because the store has changed.
async function followAddress(isUnasked = false) {
  let address = readAddress("");
  let error = null;
  try {
    address = readAddress(location.hash.slice(1));
  } catch (malformed) {
    error = malformed;
  }
  const unknown = player.cameras.use(store, address);
  if (unknown.length) tell(`There is no camera named ${unknown.join(", ")}, so the usual ones are shown.`);
  player.elements = address.elements;
  table.state = address;
  table.select(address.id);
  drawMarks();
  if (address.id !== null) {
    player.open(address.id, address.step);
    return table.load(isUnasked ? { offset: table.offset } : { around: address.id }, isUnasked);
  }
  player.close(error);
  await table.load({ offset: 0 });
  if (error || table.selected !== null) return;
  byId("player").hidden = !table.ids.length;
  if (!table.ids.length) return;
  table.select(table.ids[0]);
  player.open(table.selected, 0);
  drawMarks();
}

function drawMarks() {
  table.highlight();
  setPressed(byId("mark"), marks.has(table.selected));
  setText(byId("mark"), marks.has(table.selected) ? "Marked" : "Mark");
}

function toggleMark() {
  if (table.ids.includes(table.selected) || player.playback) marks.set([table.selected], !marks.has(table.selected));
}

function drawNotices() {
  byId("notices").replaceChildren(...[...store.notices, ...(news ? [news] : [])].map((text) => html("p", {}, text)));
}

async function tell(text) {
  news = text;
  drawNotices();
  await sleep(NOTICE_MS);
  if (news === text) news = null;
  drawNotices();
}

// New episodes only update the table. If names or values may have changed, or `anew`, everything is read again.
async function followStore(anew) {
  const before = store;
  store = await ask("store");
  isRefused = false;
  server.version = store.version;
  table.pageRows = store.pageRows;
  document.title = `${store.name} · rolloutstore`;
  setText(byId("name"), store.name);
  setText(byId("store-facts"), store.facts.join(" · "));
  byId("empty").hidden = store.ids.length > 0;
  drawNotices();
  marks.use(store);
  flushAddress();
  const isSame = before?.identity === store.identity;
  if (before && !isSame) {
    tell(`This address now serves another store, in place of ${before.name}.`);
    history.replaceState(null, "", location.pathname + location.search);
    survey.asked.clear();
    byId("player").hidden = true;
  } else if (before?.ids.length && before.version !== store.version) {
    tell("The store was edited, and the page shows it as it is now.");
  }
  if (anew || !before?.ids.length || before.version !== store.version) {
    player.use(store);
    followAddress(isSame && table.ids.length > 0);
  } else {
    table.update();
    if (player.playback && !hasEpisode(store, table.selected)) player.open(table.selected, 0);
  }
  survey.run();
}

function nextPoll() {
  return new Promise((resolve) => {
    setTimeout(resolve, POLL_MS);
    pollNow = resolve;
  });
}

// It also notices a server that has stopped or hangs, while the user does nothing.
async function watch() {
  for (let failed = false; ; await nextPoll()) {
    if (document.hidden && store && !isRefused) continue;
    try {
      const { version, generation } = await ask("status");
      if (failed || isRefused || version !== store?.version || generation !== store.generation) {
        await followStore(failed || isRefused);
      }
      failed = false;
    } catch (error) {
      showError(error);
      failed = true;
    }
  }
}

function stepTo(step) {
  player.playback?.pause();
  player.playback?.seek(step);
}

const KEYS = new Map([
  [" ", () => player.playback?.toggle()],
  ["ArrowLeft", (stride) => stepTo(player.playback?.step - stride)],
  ["ArrowRight", (stride) => stepTo(player.playback?.step + stride)],
  ["Home", () => stepTo(0)],
  ["End", () => stepTo(player.episode?.length - 1)],
  ["ArrowUp", () => table.move(-1)],
  ["ArrowDown", () => table.move(1)],
  ["Escape", () => player.cameras.enlarged === null || player.cameras.enlarge(null)],
  ["m", toggleMark],
  ["M", toggleMark],
  ["/", () => byId("filter").focus()],
]);

listenToKeys(KEYS);
byId("mark").onclick = toggleMark;
window.onhashchange = () => store && followAddress();
server.onChange = () => {
  isRefused = true;
  pollNow();
};
watch();
