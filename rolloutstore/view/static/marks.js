// Marked episodes, and the command that deletes them. The browser remembers them, and the server never learns of them.

import { byId, counted, setText } from "./page.js";

export class Marks {
  ids = new Set();
  paged = new Set(); // those that were marked along with their whole page

  constructor(onChange) {
    this.onChange = onChange;
    byId("unmark").onclick = () => this.set([...this.ids], false);
    byId("copy").onclick = async () => {
      getSelection().selectAllChildren(byId("command"));
      const copied = await navigator.clipboard.writeText(byId("command").textContent).then(() => true, () => false);
      setText(byId("copy"), copied ? "Copied" : "Press Ctrl-C");
    };
    addEventListener("storage", () => this.store && this.use(this.store)); // from another tab
  }

  get key() {
    return `marks of ${this.store.identity}`;
  }

  use(store) {
    let kept = store.identity === this.store?.identity ? this : { ids: [], paged: [] };
    this.store = store;
    try {
      kept = JSON.parse(localStorage.getItem(this.key)) ?? kept;
    } catch {} // storage may be switched off
    this.ids = new Set([...kept.ids].filter((id) => hasEpisode(store, id)));
    this.paged = new Set(kept.paged);
    this.draw();
  }

  has(id) {
    return this.ids.has(id);
  }

  // Unmarking a page takes back only what marking it added.
  setPage(ids, marked) {
    this.set(ids.filter((id) => (marked ? !this.ids.has(id) : this.paged.has(id))), marked, true);
  }

  set(ids, marked, withPage = false) {
    for (const id of ids) {
      this.ids[marked ? "add" : "delete"](id);
      this.paged[marked && withPage ? "add" : "delete"](id);
    }
    try {
      localStorage.setItem(this.key, JSON.stringify({ ids: [...this.ids], paged: [...this.paged] }));
    } catch {}
    this.draw();
  }

  draw() {
    const command = [this.store.deleteCommand, ...[...this.ids].sort((a, b) => a - b)].join(" ");
    if (command !== byId("command").textContent) setText(byId("copy"), "Copy");
    const where = this.store.local ? "To delete:" : "This store is read-only. To delete from a pulled copy:";
    setText(byId("marked"), `${counted(this.ids.size, "episode")} marked. ${where}`);
    setText(byId("command"), command);
    byId("marks").hidden = !this.ids.size;
    this.onChange();
  }
}

export const hasEpisode = (store, id) => store.ids.some(([start, stop]) => start <= id && id < stop);
