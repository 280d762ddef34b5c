// One episode: its frames, plots and playback. All that is shown belongs to the same step.

import { Plot } from "./charts.js";
import { ask, byId, grouped, html, showError } from "./page.js";

const pairs = (items) =>
  items.map(([name, value]) => html("div", { title: `${name}: ${value}` }, html("dt", {}, name), html("dd", {}, value)));

async function panel({ title, note, image }) {
  const content = image ? html("img", { src: image, alt: title }) : html("span", { class: "faint" }, note);
  if (image) await content.decode(); // or it would flicker
  const notes = html("span", { class: "faint", title: note }, image ? note : "");
  const caption = html("figcaption", { class: "spread" }, html("span", { title }, title), notes);
  return html("figure", {}, html("div", { class: "screen" }, content), caption);
}

export class Player {
  episode = null;
  step = 0;
  playing = null;
  opened = 0;
  fetching = false;
  stale = false;

  constructor({ images }) {
    this.images = images;
    const options = () => images.map((name, i) => html("option", { value: i }, name));
    byId("left").append(...options());
    byId("right").append(html("option", { value: "" }, "its next frame"), ...options());
    byId("choices").hidden = images.length < 2;
    byId("left").onchange = byId("right").onchange = () => this.update();
    byId("scrubber").oninput = (event) => this.seek(event.target.valueAsNumber);
    byId("play").onclick = () => this.toggle();
  }

  async open(id) {
    const ticket = ++this.opened;
    const episode = await ask("episode", { id }).catch((error) => error);
    if (ticket !== this.opened) return;
    const failed = episode instanceof Error;
    showError(failed ? episode : null);
    byId("player").hidden = failed;
    this.episode = failed ? null : episode;
    if (failed) return this.pause();
    this.plots = episode.plots.map((plot) => new Plot(plot, episode.length, (step) => this.seek(step)));
    const unplotted = episode.unplotted.length ? [`Not plotted: ${episode.unplotted.join(", ")}`] : [];
    byId("plots").replaceChildren(...this.plots.map((plot) => plot.element), ...unplotted);
    byId("episode").textContent = `Episode ${episode.id}`;
    byId("facts").replaceChildren(...pairs(episode.facts));
    byId("scrubber").max = episode.length - 1;
    history.replaceState(null, "", `#${episode.id}`);
    this.seek(0);
  }

  seek(step) {
    if (!this.episode) return;
    this.step = Math.max(0, Math.min(step, this.episode.length - 1));
    byId("scrubber").value = this.step;
    this.update();
  }

  // One request at a time: steps that pass while it runs are skipped.
  async update() {
    this.stale = true;
    if (this.fetching) return;
    this.fetching = true;
    while (this.stale && this.episode) {
      this.stale = false;
      await this.draw(this.episode, this.step).catch((error) => {
        showError(error);
        this.pause();
        for (const id of ["panels", "texts", "position"]) byId(id).replaceChildren();
      });
    }
    this.fetching = false;
  }

  async draw(episode, step) {
    const query = { id: episode.id, step };
    for (const side of ["left", "right"]) if (byId(side).value) query[side] = this.images[byId(side).value];
    const answer = await ask("step", query);
    const panels = await Promise.all(answer.panels.map(panel));
    if (episode !== this.episode) return;
    showError(null);
    byId("panels").replaceChildren(...panels);
    byId("texts").replaceChildren(...pairs(answer.texts));
    this.plots.forEach((plot, i) => plot.show(step, answer.values[i]));
    byId("position").value = `step ${grouped(step)} / ${grouped(episode.length - 1)}`;
  }

  toggle() {
    if (this.playing || !this.episode) return this.pause();
    if (this.step === this.episode.length - 1) this.seek(0);
    byId("play").textContent = "Pause";
    let before = null;
    let due = 0;
    const tick = (now) => {
      due += (Math.min(now - (before ?? now), 250) / 1000) * byId("speed").value; // a hidden tab gets no ticks
      before = now;
      if (due >= 1) this.seek(this.step + Math.floor(due));
      due %= 1;
      if (this.step === this.episode.length - 1) this.pause();
      else this.playing = requestAnimationFrame(tick);
    };
    this.playing = requestAnimationFrame(tick);
  }

  pause() {
    cancelAnimationFrame(this.playing);
    this.playing = null;
    byId("play").textContent = "Play";
  }
}
