// A card shows one array a page of elements at a time: a step column with its plot, a frame or a per-episode array.

import { Chart, legend } from "./charts.js";
import { counted, grouped, html, resized, setPressed, setText } from "./page.js";

const NOT_FINITE = ["nan", "inf", "-inf"];
const WIDEST_VALUE = { float64: 23, float32: 14, int64: 19, uint64: 20, int32: 11, uint32: 10, float16: 10 };

// "[20]", "[2, 5]", or with its name "[20] wrist_roll". A scalar has none.
export function elementLabel({ shape, names }, element) {
  const index = [];
  shape.reduceRight((rest, size) => (index.unshift(rest % size), Math.floor(rest / size)), element);
  return shape.length ? `[${index.join(", ")}]${names ? ` ${names[element]}` : ""}` : "";
}

// The element that a name, an index for each axis or a flat index means, or -1.
function findElement({ shape, names }, size, text) {
  if (!/^\[?\d+([\s,]+\d+)*\]?$/.test(text)) {
    const exact = names?.indexOf(text) ?? -1;
    return exact >= 0 ? exact : (names?.findIndex((name) => name.toLowerCase().includes(text.toLowerCase())) ?? -1);
  }
  const index = text.match(/\d+/g).map(Number);
  if (index.length === 1) return index[0] < size ? index[0] : -1;
  if (index.length > shape.length || index.some((at, axis) => at >= shape[axis])) return -1;
  return shape.reduce((flat, length, axis) => flat * length + (index[axis] ?? 0), 0);
}

export class Card {
  offset = 0;
  chosen = null;
  touched = false;

  // `onChange` is told when other elements are wanted.
  constructor(column, pageSize, onChange) {
    Object.assign(this, { column, pageSize, onChange, name: column.name });
    this.size = column.shape.reduce((product, length) => product * length, 1);
    this.summary = html("span", { class: "summary" });
    this.values = html("div", { class: "values" });
    this.remarks = html("div", { class: "chips" });
    const kind = `${column.dtype}${column.shape.length ? `[${column.shape.join(", ")}]` : ""}`;
    const titles = [html("span", { class: "name" }, column.name), html("span", { class: "faint" }, kind), this.summary];
    this.caption = html("figcaption", {}, ...titles, ...(this.size > pageSize ? [this.pager()] : []));
    this.element = html("figure", { class: "card" }, this.caption, this.remarks);
    (this.size === 1 ? this.caption : this.element).append(this.values);
    const label = elementLabel(column, column.names ? 0 : this.size - 1).length;
    const longest = (column.names ?? []).reduce((most, name) => Math.max(most, name.length + 5), label);
    this.values.style.setProperty("--cell", `${longest + (WIDEST_VALUE[column.dtype] ?? 6) + 3}ch`);
  }

  pager() {
    const turn = (by) => this.turnTo(this.offset + by * this.pageSize, null);
    this.earlier = html("button", { "aria-label": "Earlier elements", onclick: () => turn(-1) }, "‹");
    this.later = html("button", { "aria-label": "Later elements", onclick: () => turn(1) }, "›");
    this.page = html("span", { class: "faint" });
    const placeholder = this.column.names ? "index or name" : "index";
    const search = html("input", { type: "text", placeholder, "aria-label": `Element of ${this.name}` });
    search.oninput = () => {
      const text = search.value.trim();
      const element = text ? findElement(this.column, this.size, text) : this.offset;
      search.setAttribute("aria-invalid", element < 0);
      if (element >= 0) this.turnTo(element, text ? element : null);
    };
    return html("span", { class: "pager" }, this.page, this.earlier, this.later, search);
  }

  // What the user has turned to, as the address has it. Null on the first page of all elements.
  get place() {
    const isTurned = this.chosen !== null || (this.touched && this.offset > 0);
    return isTurned ? { name: this.name, element: this.chosen ?? this.offset, isAlone: this.chosen !== null } : null;
  }

  set place({ element, isAlone }) {
    if (element >= this.size) return;
    Object.assign(this, { offset: element - (element % this.pageSize), chosen: isAlone ? element : null, touched: true });
  }

  // To the page of an element. The `chosen` one is plotted alone.
  turnTo(element, chosen, touched = true) {
    if (element < 0 || element >= this.size) return;
    Object.assign(this, { offset: element - (element % this.pageSize), chosen, touched });
    this.onChange(this);
  }

  show({ values = [], elsewhere = [], more = 0, error }, offset) {
    const empty = () => html("button", {}, html("span", { class: "label" }), html("span", { class: "value" }));
    resized(this.values, values.length, empty).forEach((button, i) => {
      const element = offset + i;
      setText(button.firstChild, elementLabel(this.column, element));
      setText(button.lastChild, values[i]);
      button.className = `line-${i} ${NOT_FINITE.includes(values[i]) ? "bad" : ""}`;
      button.disabled = this.size === 1;
      button.onclick = () => this.turnTo(element, this.chosen === element ? null : element);
      setPressed(button, this.chosen === element);
    });
    resized(this.remarks, elsewhere.length, () => html("button", { class: "bad" })).forEach((button, i) => {
      const rest = more && i === elsewhere.length - 1 ? `, and ${counted(more, "more element")}` : "";
      setText(button, `${elementLabel(this.column, elsewhere[i])} is not finite${rest}`);
      button.onclick = () => this.turnTo(elsewhere[i], elsewhere[i]);
    });
    if (error) this.fail(error);
    if (!this.page) return;
    const stop = Math.min(offset + this.pageSize, this.size);
    setText(this.page, `${grouped(offset)}–${grouped(stop - 1)} of ${grouped(this.size)}`);
    this.earlier.disabled = offset === 0;
    this.later.disabled = stop === this.size;
  }

  fail(message) {
    this.summary.replaceChildren(html("span", { class: "error" }, message));
  }
}

export class PlotCard extends Card {
  constructor(column, pageSize, onChange, episode, seek) {
    super(column, pageSize, onChange);
    this.chart = new Chart(episode, seek);
    this.caption.after(this.chart.element);
    this.element.classList.add("plot");
    this.element.classList.toggle("flag", column.dtype === "bool");
  }

  get plotted() {
    const length = Math.min(this.pageSize, this.size - this.offset);
    return this.chosen === null ? Array.from({ length }, (_, i) => this.offset + i) : [this.chosen];
  }

  draw(plot, elements) {
    this.chart.draw(plot, elements.map((element) => `line-${element % this.pageSize}`));
    const range = plot.flag ? "" : [...new Set(plot.range.filter(Boolean))].join(" to ");
    const note = this.chosen === elements[0] && elements.length === 1 ? `${elementLabel(this.column, elements[0])} alone` : "";
    const notes = html("span", { class: "faint" }, [note, plot.note].filter(Boolean).join(", "));
    this.summary.replaceChildren(html("span", { class: "range" }, range), notes, ...legend(plot.marks));
  }
}
