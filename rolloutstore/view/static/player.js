// One episode: its facts, trouble, frames and plots. All that is shown belongs to the same step.

import { Cameras } from "./cameras.js";
import { Card, elementLabel, PlotCard } from "./cards.js";
import { byId, counted, grouped, html, resized, setText, showError } from "./page.js";
import { Playback } from "./playback.js";
import { ask, Latest } from "./server.js";

const SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 8];
const RATES = [5, 15, 30, 60, 240];
const FIRST_PLOTS = 8; // the others are read when they scroll into view

function drawPairs(list, pairs) {
  resized(list, pairs.length, () => html("div", {}, html("dt", {}), html("dd", {}))).forEach((pair, i) => {
    setText(pair.firstChild, pairs[i][0]);
    setText(pair.lastChild, pairs[i][1]);
  });
}

function describe({ measure, column, step, count, largest, more, error }, label) {
  const from = step === null ? "" : ` from step ${grouped(step)}`;
  const text = {
    nonfinite: `${column}${label}: ${step === null ? "" : `${grouped(count)} `}not finite${from}`,
    outliers: `${column}${label}: ${counted(count, "outlier")}, ${count > 1 ? "up to " : ""}${largest} at step ${grouped(step ?? 0)}`,
    late: `${column}: late at ${counted(count, "step")}, by up to ${largest} s at step ${grouped(step ?? 0)}`,
    frozen: `${column}: frozen for ${counted(count, "step")}${from}`,
    idle: `${column}: idle for ${counted(count, "step")}${from}`,
    damaged: `${column}: ${error}`,
  }[measure];
  return more ? `${text}, and ${counted(more, "more element")}` : text;
}

export class Player {
  playback = null;
  question = new Latest();
  remembered = new Map(); // by column, the elements that the user chose, which the next episode shows too
  cards = [];

  constructor(onChange) {
    this.onChange = onChange;
    this.cameras = new Cameras({ onChange: () => this.changeCameras(), onPixel: (pixel) => this.pickPixel(pixel) });
    byId("scrubber").oninput = (event) => this.playback?.seek(event.target.valueAsNumber);
    byId("play").onclick = () => this.playback?.toggle();
    byId("speed").onchange = () => this.playback?.update();
  }

  use(store) {
    if (store.fps !== this.store?.fps) {
      const option = (rate, text) => html("option", { value: rate }, text);
      const times = (speed) => option(speed * store.fps, `${speed}× · ${Number((speed * store.fps).toPrecision(4))} /s`);
      byId("speed").replaceChildren(...(store.fps ? SPEEDS.map(times) : RATES.map((rate) => option(rate, `${rate} /s`))));
      byId("speed").value = store.fps ?? 30;
    }
    this.store = store;
  }

  get elements() {
    return this.cards.map((card) => card.place).filter(Boolean);
  }

  // For the episode that is opened next.
  set elements(places) {
    this.remembered = new Map(places.map((place) => [place.name, place]));
  }

  // What was shown stays, dimmed, until the next episode has come.
  close(error = null) {
    this.playback?.stop();
    this.watcher?.disconnect();
    this.playback = null;
    this.signal = this.question.next();
    byId("player").classList.add("stale");
    if (error) byId("player").hidden = true;
    showError(error);
  }

  async open(id, step) {
    const wasPlaying = this.playback?.playing;
    this.close();
    const episode = await ask("overview", { id }, this.signal).catch((error) => error);
    if (episode instanceof Error) return this.close(episode);
    if (step < episode.first || step > episode.last) {
      return this.close(new Error(`Episode ${id} has no step ${step}: its last is ${episode.last}. Open #${id} for its start.`));
    }
    this.episode = episode;
    this.playback = new Playback(episode, {
      wanted: () => this.wanted(),
      draw: (shown) => this.draw(shown),
      onMove: this.onChange,
    });
    this.findings = null;
    Object.assign(byId("scrubber"), { min: episode.first, max: episode.last });
    this.makeCards();
    this.playback.seek(step);
    if (wasPlaying) this.playback.play();
    this.findTrouble();
  }

  makeCards() {
    const { episode, store, signal } = this;
    const seek = (step) => this.playback?.seek(step);
    const changed = (show) => (card) => {
      if (card.touched) this.remembered.set(card.name, card.place ?? { element: 0, isAlone: false });
      this.onChange();
      show(card);
    };
    const load = async (card) => {
      const { name, offset } = card;
      const page = await ask("array", { id: episode.id, name, offset }, signal).catch(({ message }) => ({ error: message }));
      if (offset === card.offset) card.show(page, offset);
    };
    const [plot, update] = [changed((card) => this.activate(card)), changed(() => this.playback?.update())];
    this.plots = episode.plots.map((column) => new PlotCard(column, store.pageElements, plot, episode, seek));
    this.frames = episode.images.map((column) => new Card(column, store.pageElements, update));
    this.arrays = episode.arrays.map((column) => new Card(column, store.pageElements, changed(load)));
    // A small matrix has a plot and a frame, and its plot stands for both.
    const framesAlone = this.frames.filter(({ name }) => !this.plots.some((card) => card.name === name));
    this.cards = [...this.plots, ...framesAlone, ...this.arrays];
    for (const card of this.cards) if (this.remembered.has(card.name)) card.place = this.remembered.get(card.name);
    this.arrays.forEach(load);
    this.active = new Set();
    this.reading = Promise.resolve();
    this.isLaidOut = false;
    this.watcher = new IntersectionObserver((entries) => {
      const seen = entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target);
      for (const card of this.plots) if (seen.includes(card.element) && !this.active.has(card)) this.activate(card);
    });
    this.plots.forEach((card, i) => {
      if (i < FIRST_PLOTS) this.readPlot(card);
      else this.watcher.observe(card.element);
    });
  }

  activate(card) {
    this.readPlot(card);
    this.playback?.update();
  }

  // One after another, which leaves the browser's few connections to the frames.
  readPlot(card) {
    const { episode, signal } = this;
    this.active.add(card);
    if (card.isQueued) return;
    card.isQueued = true;
    this.reading = this.reading.then(async () => {
      card.isQueued = false;
      const elements = card.plotted;
      await ask("plot", { id: episode.id, name: card.name, elements: JSON.stringify(elements) }, signal).then(
        (plot) => card.draw(plot, elements),
        (error) => card.fail(error.message),
      );
    });
  }

  get inspector() {
    return this.frames.find((card) => card.name === this.cameras.inspected);
  }

  wanted() {
    const cards = [...this.active, ...(this.inspector ? [this.inspector] : [])];
    const values = cards.map(({ name, offset }) => [name, offset]);
    return { cameras: this.cameras.names, difference: this.cameras.difference, values };
  }

  // With the first step, so that nothing of one episode ever stands beside another's frames.
  layOut() {
    const { id, facts } = this.episode;
    this.isLaidOut = true;
    Object.assign(byId("player"), { hidden: false, className: "" });
    setText(byId("episode"), `Episode ${id}`);
    drawPairs(byId("facts"), facts.filter(([name]) => name !== "task"));
    byId("plots").replaceChildren(...[...this.plots, ...this.arrays].map((card) => card.element));
    this.drawFindings();
  }

  draw({ step, panels, values, texts, wanted }) {
    const { length, facts } = this.episode;
    if (!this.isLaidOut) this.layOut();
    this.cameras.draw(panels);
    for (const card of this.frames) if (card !== this.inspector) card.element.remove();
    if (this.inspector?.element.isConnected === false) byId("plots").prepend(this.inspector.element);
    const said = texts.map(([name, { values, error }]) => [name, error ?? values[0] ?? ""]);
    setText(byId("task"), [...said, ...facts].find(([name]) => name === "task")?.[1] ?? "");
    drawPairs(byId("texts"), said.filter(([name]) => name !== "task"));
    for (const card of [...this.plots, ...this.frames]) {
      const at = wanted.values.findIndex(([name]) => name === card.name);
      if (at >= 0) card.show(values[at], wanted.values[at][1]);
      card.chart?.show(step);
    }
    const where = step < 0 ? `history ${step}` : `step ${grouped(step)} / ${grouped(length - 1)}`;
    byId("position").value = step === length ? "final row" : where;
  }

  changeCameras() {
    this.onChange();
    this.playback?.update();
  }

  // Only where the picture is the row itself, and not a mosaic of its channels.
  pickPixel({ x, y, width, height }) {
    const card = this.inspector;
    const shape = card?.column.shape ?? [];
    const isPlain = (axis) => shape[axis] === height && shape[axis + 1] === width;
    if (!isPlain(0) && !isPlain(1)) return;
    const element = (y * width + x) * (isPlain(0) ? (shape[2] ?? 1) : 1);
    card.turnTo(element, element);
    card.element.scrollIntoView({ block: "nearest" });
  }

  // Asked again as the survey goes on, until it has seen this episode's frames.
  async findTrouble() {
    const { playback, signal } = this;
    this.findsAgain = this.finding === playback;
    if (!playback || this.findings?.complete || this.findsAgain) return;
    this.finding = playback;
    const failed = ({ message }) => ({ findings: [{ measure: "damaged", column: "Not checked", step: null, error: message }] });
    this.findings = await ask("findings", { id: this.episode.id }, signal).catch(failed);
    this.finding = null;
    if (this.isLaidOut) this.drawFindings();
    for (const card of this.plots.filter(({ touched, chosen }) => !touched && chosen === null)) {
      const first = this.findings.findings.find(({ column, element }) => column === card.name && element !== null);
      if (first && !card.plotted.includes(first.element)) card.turnTo(first.element, null, false);
    }
    if (this.findsAgain) this.findTrouble();
  }

  drawFindings() {
    const findings = this.findings?.findings ?? [];
    resized(byId("findings"), findings.length, () => html("button", { class: "bad" })).forEach((button, i) => {
      const { column, element, step } = findings[i];
      const card = this.cards.find(({ name }) => name === column);
      const hasElement = card && element !== null;
      setText(button, describe(findings[i], hasElement ? elementLabel(card.column, element) : ""));
      button.onclick = () => {
        this.playback?.pause();
        if (step !== null) this.playback?.seek(step);
        if (hasElement && this.frames.includes(card)) this.cameras.inspect(column);
        if (hasElement) card.turnTo(element, card.size > 1 ? element : null, false);
        card?.element.scrollIntoView({ block: "nearest" });
      };
    });
  }
}
