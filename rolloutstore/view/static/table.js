// The episode table. The server filters, sorts and pages it, so its size does not matter here.

import { histogram } from "./charts.js";
import { byId, counted, grouped, html, resized, setPressed, setText } from "./page.js";
import { ask, Latest } from "./server.js";

const TYPING_PAUSE_MS = 150;
const HELD = "The rows hold still while you point at them. Move off the table to update it.";

export class Table {
  sort = "id";
  descending = false;
  offset = 0;
  matches = 0;
  ids = [];
  columns = [];
  selected = null;
  loading = false;
  isRefused = false; // whether the rows are those of an earlier filter, because this one has an error
  question = new Latest();

  constructor(marks, { onChoose, onChange }) {
    Object.assign(this, { marks, onChoose, onChange });
    let timer;
    byId("filter").oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.arrange({}), TYPING_PAUSE_MS);
    };
    byId("previous-page").onclick = () => this.load({ offset: this.offset - this.pageRows });
    byId("next-page").onclick = () => this.load({ offset: this.offset + this.pageRows });
    byId("table").onmouseleave = () => this.release();
    byId("table").addEventListener("focusout", () => this.release());
  }

  get state() {
    return { filter: byId("filter").value, sort: this.sort, descending: this.descending };
  }

  set state({ filter, sort, descending }) {
    if (byId("filter").value !== filter) byId("filter").value = filter;
    Object.assign(this, { sort, descending });
  }

  arrange(changes) {
    this.state = { ...this.state, ...changes };
    this.onChange();
    this.load({ offset: 0 });
  }

  // The same page with newer values, once the one that the user is waiting for has come.
  update() {
    this.isOutdated = this.loading;
    if (!this.loading) this.load({ offset: this.offset }, true);
  }

  // The user may be aiming at a row, so newer rows wait if they would take its place.
  mustHold(ids) {
    const isAimedAt = byId("table").matches(":hover") || byId("table").querySelector("input:focus-visible");
    return isAimedAt && this.ids.some((id, row) => id !== ids[row]);
  }

  release() {
    if (byId("held").textContent) this.update();
  }

  // `place` is an offset, or the id `around` which to show. Returns whether the server understood the filter.
  // `isUnasked` if the store changed or more of it was checked, while the user did nothing.
  async load(place, isUnasked = false) {
    const { filter, sort, descending } = this.state;
    const query = { ...place, filter, sort, ...(descending && { descending: 1 }), trouble: 1 };
    this.loading = true;
    const page = await ask("episodes", query, this.question.next()).catch((error) => error);
    this.loading = false;
    const failed = page instanceof Error;
    const isHeld = isUnasked && !failed && this.mustHold(page.ids);
    setText(byId("held"), isHeld ? HELD : "");
    if (isHeld) {
      if (this.isOutdated) this.update();
      return true;
    }
    this.isRefused = failed;
    setText(byId("filter-error"), failed ? page.message : "");
    byId("table").classList.toggle("stale", failed);
    if (failed) {
      setText(byId("filter-note"), "");
      setText(byId("matches"), "The filter is not applied");
      this.highlight();
      return false;
    }
    if (page.sort !== sort) Object.assign(this, { sort: page.sort, descending: false });
    if (page.matches && !page.ids.length) return this.load({ offset: 0 });
    Object.assign(this, { offset: page.offset, ids: page.ids, matches: page.matches, columns: page.columns });
    this.draw(page);
    if (!isUnasked) byId("table").scrollTop = 0;
    if ("around" in place) this.reveal();
    if (this.isOutdated) this.update();
    return true;
  }

  draw({ rows, histograms, measures, doubts, undecided }) {
    const measureOf = new Map(measures.map((measure) => [measure.name, measure]));
    const shown = this.columns
      .map((column, at) => ({ ...column, at, ...measureOf.get(column.name) }))
      .filter(({ name, hidden }) => !hidden || name === this.sort);
    this.drawHeads(shown);
    resized(byId("rows"), rows.length, (row) => this.emptyRow(row)).forEach((line, row) => {
      line.firstChild.firstChild.setAttribute("aria-label", `Mark episode ${this.ids[row]}`);
      const [, ...cells] = resized(line, shown.length + 1, () => html("td", {}));
      shown.forEach(({ at, numeric, least }, i) => {
        const text = rows[row][at];
        const level = !least ? "" : text === "True" || Number(text) >= least ? "bad" : "faint";
        setText(cells[i], text);
        cells[i].className = `${numeric ? "numeric" : "text"} ${level}`;
      });
      cells[0].classList.toggle("bad", line.querySelector(".bad") !== null);
    });
    byId("histograms").replaceChildren(...histograms.map(histogram));
    this.drawTrouble(measures.filter(({ count, filter }) => count && filter));
    const unknown = `${counted(undecided, "episode")} left out: a value is missing or not checked yet.`;
    setText(byId("filter-note"), [...doubts, ...(undecided ? [unknown] : [])].join("\n"));
    const end = this.offset + rows.length;
    const range = `${grouped(this.offset + 1)}–${grouped(end)} of ${grouped(this.matches)}`;
    setText(byId("matches"), rows.length ? range : "No episodes");
    byId("previous-page").disabled = this.offset === 0;
    byId("next-page").disabled = end >= this.matches;
    this.highlight();
  }

  drawHeads(shown) {
    const markPage = (event) => this.marks.setPage(this.ids, event.target.checked);
    const box = () => html("input", { type: "checkbox", "aria-label": "Mark this page", onchange: markPage });
    const [, ...heads] = resized(byId("heads"), shown.length + 1, (i) => html("th", {}, i ? html("button", {}) : box()));
    shown.forEach(({ name, sortable, numeric, meaning, least }, i) => {
      const isSorted = name === this.sort;
      const onclick = () => this.arrange({ sort: name, descending: isSorted ? !this.descending : Boolean(least) });
      setText(Object.assign(heads[i].firstChild, { disabled: !sortable, title: meaning ?? "", onclick }), name);
      heads[i].className = numeric ? "numeric" : "text";
      heads[i].setAttribute("aria-sort", !isSorted ? "none" : this.descending ? "descending" : "ascending");
    });
  }

  drawTrouble(found) {
    resized(byId("trouble"), found.length, () => html("button", { class: "bad" })).forEach((button, i) => {
      const { name, filter, sort, count, meaning } = found[i];
      const isShown = this.state.filter === filter;
      button.onclick = () => this.arrange({ filter: isShown ? "" : filter, sort: isShown ? "id" : sort, descending: !isShown });
      button.title = `${meaning}: ${filter}`;
      setText(button, `${name} in ${grouped(count)}`);
      setPressed(button, isShown);
    });
  }

  emptyRow(row) {
    // Tab passes over these boxes: ↑, ↓ and M do their work.
    const onchange = () => this.marks.set([this.ids[row]], box.checked);
    const box = html("input", { type: "checkbox", tabindex: -1, onchange });
    const onclick = (event) => event.target === box || this.onChoose(this.ids[row]);
    return html("tr", { onclick }, html("td", {}, box));
  }

  highlight() {
    [...byId("rows").children].forEach((line, row) => {
      line.setAttribute("aria-current", this.ids[row] === this.selected);
      line.firstChild.firstChild.checked = this.marks.has(this.ids[row]);
    });
    const all = byId("heads").querySelector("input");
    if (!all) return;
    all.checked = this.ids.length > 0 && this.ids.every((id) => this.marks.has(id));
    all.disabled = this.isRefused || (all.checked && !this.ids.some((id) => this.marks.paged.has(id)));
  }

  select(id) {
    this.selected = id;
    this.highlight();
    this.reveal();
  }

  // Scrolls the table alone: on a narrow screen, the page should stay at the frames.
  reveal() {
    const line = byId("rows").children[this.ids.indexOf(this.selected)]?.getBoundingClientRect();
    if (!line) return;
    const table = byId("table");
    const top = table.getBoundingClientRect().top;
    const above = line.top - top - byId("heads").offsetHeight;
    table.scrollTop += above < 0 ? above : Math.max(0, line.bottom - top - table.clientHeight);
  }

  // To the row above (-1) or below (1), across pages.
  async move(by) {
    const current = this.ids.indexOf(this.selected);
    const row = current < 0 ? 0 : current + by;
    if (this.offset + row < 0 || this.offset + row >= this.matches) return;
    if (row in this.ids) this.onChoose(this.ids[row]);
    else if (await this.load({ offset: this.offset + by * this.pageRows })) this.onChoose(this.ids.at(by > 0 ? 0 : -1));
  }
}
