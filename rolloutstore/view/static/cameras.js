// The frames of a step side by side, and the choice of which.

import { byId, clamped, html, resized, setPressed, setText } from "./page.js";

const SHARP_FROM_SCALE = 2; // pixels that grow this much stay square. Otherwise they are smoothed

// Such as "observation.images.", which the buttons leave out.
function sharedPrefix(names) {
  const prefixes = [...(names[0] ?? "").matchAll(/[./]/g)].map(({ index }) => names[0].slice(0, index + 1));
  return prefixes.findLast((prefix) => names.every((name) => name.startsWith(prefix) && name !== prefix)) ?? "";
}

export class Cameras {
  chosen = null; // null for the usual ones
  compares = null;
  compared = null; // the one or two that were picked while Difference was on. It leaves `chosen` as it is
  enlarged = null; // a position among the panels

  constructor({ onChange, onPixel }) {
    Object.assign(this, { onChange, onPixel });
    new ResizeObserver(() => this.sharpen()).observe(byId("panels"));
  }

  get state() {
    return { cameras: this.chosen, difference: this.compares, compared: this.compared, enlarged: this.enlarged };
  }

  // Those that are shown.
  get names() {
    const chosen = this.chosen ?? this.store.cameras;
    if (!this.difference) return chosen;
    return this.compared ?? ([1, 2].includes(chosen.length) ? chosen : [chosen[0] ?? this.store.images[0]]);
  }

  get difference() {
    return this.store.images.length > 0 && (this.compares ?? this.store.cameras.length === 1);
  }

  // The column of the enlarged panel, if that is a frame of this step.
  get inspected() {
    return this.names[this.enlarged] ?? null;
  }

  // Returns the names that the store lacks.
  use(store, { cameras, difference, compared, enlarged }) {
    const unknown = [...(cameras ?? []), ...(compared ?? [])].filter((name) => !store.images.includes(name));
    if (unknown.length) cameras = compared = enlarged = null;
    Object.assign(this, { store, chosen: cameras, compares: difference, compared });
    if (difference === null && this.difference && cameras && ![1, 2].includes(cameras.length)) this.compares = false;
    this.enlarged = enlarged < (this.difference ? 3 : this.names.length) ? enlarged : null;
    const names = store.images.length > 1 ? store.images : [];
    const skipped = sharedPrefix(names).length;
    this.buttons = names.map((name) => html("button", { title: name, onclick: () => this.toggle(name) }, name.slice(skipped)));
    const title = "Of two cameras, or of one and its next frame";
    this.compare = html("button", { id: "difference", title, onclick: () => this.toggleDifference() }, "Difference");
    byId("cameras").replaceChildren(...this.buttons, ...(store.images.length ? [this.compare] : []));
    this.press();
    return unknown;
  }

  toggle(name) {
    const names = this.store.images.filter((other) => this.names.includes(other) !== (other === name));
    if (!this.difference) Object.assign(this, { chosen: names, compared: null });
    else if (names.length) this.compared = names.length > 2 ? [this.names[0], name] : names;
    this.enlarge(null);
  }

  toggleDifference() {
    this.compares = !this.difference;
    this.enlarge(null);
  }

  // Enlarges that column's frame, which brings up its values.
  inspect(name) {
    if (!this.names.includes(name)) this.toggle(name);
    this.enlarge(this.names.indexOf(name));
  }

  enlarge(position) {
    this.enlarged = position;
    this.press();
    this.onChange();
  }

  press() {
    this.buttons.forEach((button, i) => setPressed(button, this.names.includes(this.store.images[i])));
    setPressed(this.compare, this.difference);
  }

  draw(panels) {
    const area = byId("panels");
    area.classList.toggle("enlarged", this.enlarged !== null);
    // In a single row, widths follow the frames' shapes, so that all are equally high.
    const widths = panels.map(({ picture }) => `minmax(0, ${clamped(shapeOf(picture ?? panels[0].picture), 0.5, 2) * 2}fr)`);
    const across = Math.ceil(Math.sqrt(panels.length * 1.5));
    area.style.setProperty("--columns", panels.length > 4 ? `repeat(${across}, minmax(0, 1fr))` : widths.join(" "));
    area.classList.toggle("many", panels.length > 4);
    resized(area, panels.length, (position) => this.emptyPanel(position)).forEach((figure, position) => {
      const { title, note, picture } = panels[position];
      const [screen, button, caption] = figure.children;
      const [heading, remark] = caption.children;
      screen.replaceChildren(picture ?? html("span", { class: "faint" }, note));
      screen.style.setProperty("--shape", shapeOf(picture ?? panels[0].picture));
      setText(heading, title);
      setText(remark, picture ? note : "");
      setText(button, position === this.enlarged ? "Shrink" : "Enlarge");
      figure.hidden = this.enlarged !== null && position !== this.enlarged;
    });
    this.sharpen();
  }

  emptyPanel(position) {
    const screen = html("div", { class: "screen" });
    screen.onclick = (event) => (this.enlarged === null ? this.enlarge(position) : this.pick(screen.firstChild, event));
    const button = html("button", { onclick: () => this.enlarge(this.enlarged === null ? position : null) });
    return html("figure", {}, screen, button, html("figcaption", {}, html("span", {}), html("span", { class: "faint" })));
  }

  pick(picture, { clientX, clientY }) {
    const { naturalWidth: width, naturalHeight: height } = picture;
    const box = picture.getBoundingClientRect();
    const x = Math.floor((clientX - box.left - box.width / 2) / scaleOf(picture) + width / 2);
    const y = Math.floor((clientY - box.top - box.height / 2) / scaleOf(picture) + height / 2);
    if (x >= 0 && x < width && y >= 0 && y < height) this.onPixel({ x, y, width, height });
  }

  sharpen() {
    for (const picture of byId("panels").querySelectorAll("img")) {
      picture.classList.toggle("sharp", scaleOf(picture) >= SHARP_FROM_SCALE);
    }
  }
}

const shapeOf = (picture) => (picture ? picture.naturalWidth / picture.naturalHeight : 4 / 3);

const scaleOf = (picture) => Math.min(picture.clientWidth / picture.naturalWidth, picture.clientHeight / picture.naturalHeight);
