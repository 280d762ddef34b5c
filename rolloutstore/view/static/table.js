// The episode table. The server filters, sorts and pages it, so its size does not matter here.

import { histogram } from "./charts.js";
import { ask, byId, grouped, html } from "./page.js";

const TYPING_PAUSE_MS = 150;

export class Table {
  sort = "id";
  descending = false;
  offset = 0;
  matches = 0;
  ids = [];
  selected = null;
  asked = 0;

  constructor({ columns, pageRows }, open) {
    Object.assign(this, { columns, pageRows, open });
    this.heads = columns.map(({ name, sortable, numeric }) => {
      const button = html("button", sortable ? {} : { disabled: "" }, name);
      button.onclick = () => {
        this.descending = this.sort === name && !this.descending;
        this.sort = name;
        this.load(0);
      };
      return html("th", { class: numeric ? "numeric" : "", title: name }, button);
    });
    byId("heads").append(...this.heads);
    let timer;
    byId("filter").oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.load(0), TYPING_PAUSE_MS);
    };
    byId("previous-page").onclick = () => this.load(this.offset - pageRows);
    byId("next-page").onclick = () => this.load(this.offset + pageRows);
  }

  async load(offset) {
    const ticket = ++this.asked;
    const query = { filter: byId("filter").value, sort: this.sort, offset, ...(this.descending && { descending: 1 }) };
    const page = await ask("episodes", query).catch((error) => error);
    if (ticket !== this.asked) return false;
    byId("filter-error").textContent = page instanceof Error ? page.message : "";
    if (page instanceof Error) return false;
    Object.assign(this, { offset, ids: page.ids, matches: page.matches });
    this.draw(page);
    return true;
  }

  draw({ rows, histograms }) {
    const cell = (text, i) => html("td", { class: this.columns[i].numeric ? "numeric" : "", title: text }, text);
    const lines = rows.map((cells) => html("tr", {}, ...cells.map(cell)));
    lines.forEach((line, row) => (line.onclick = () => this.select(this.ids[row])));
    byId("rows").replaceChildren(...lines);
    byId("table").scrollTop = 0;
    byId("histograms").replaceChildren(...histograms.map(histogram));
    const direction = this.descending ? "descending" : "ascending";
    this.heads.forEach((head, i) => (head.ariaSort = this.columns[i].name === this.sort ? direction : null));
    const end = this.offset + rows.length;
    const shown = `${grouped(this.offset + 1)}–${grouped(end)} of ${grouped(this.matches)}`;
    byId("matches").textContent = rows.length ? shown : "No episodes";
    byId("previous-page").disabled = this.offset === 0;
    byId("next-page").disabled = end >= this.matches;
    this.mark();
  }

  mark() {
    [...byId("rows").children].forEach((line, row) => {
      line.ariaCurrent = this.ids[row] === this.selected ? "true" : null;
    });
  }

  select(id) {
    this.selected = id;
    this.mark();
    byId("rows").children[this.ids.indexOf(id)]?.scrollIntoView({ block: "nearest", inline: "nearest" });
    this.open(id);
  }

  // To the row above (-1) or below (1), across pages.
  async move(by) {
    const current = this.ids.indexOf(this.selected);
    const row = current < 0 ? 0 : current + by;
    if (this.offset + row < 0 || this.offset + row >= this.matches) return;
    if (row in this.ids) this.select(this.ids[row]);
    else if (await this.load(this.offset + by * this.pageRows)) this.select(this.ids.at(by > 0 ? 0 : -1));
  }
}
