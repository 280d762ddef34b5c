// Histograms, and line plots with a cursor.

import { grouped, html, svg } from "./page.js";

export function histogram({ name, counts, edges, note }) {
  const tallest = Math.max(...counts);
  const bars = counts.map((count, bin) => {
    const height = count && Math.max(0.03, count / tallest);
    const title = svg("title", {}, `${edges[bin]} to ${edges[bin + 1]}: ${grouped(count)}`);
    return svg("rect", { x: bin + 0.08, width: 0.84, y: 1 - height, height, "data-count": count }, title);
  });
  const room = Math.max(8, counts.length);
  return html(
    "figure",
    { class: "histogram" },
    html("figcaption", { class: "spread" }, html("span", { class: "name" }, name), html("span", { class: "faint" }, note)),
    svg("svg", { viewBox: `${(counts.length - room) / 2} 0 ${room} 1`, preserveAspectRatio: "none" }, ...bars),
    html("div", { class: "spread faint" }, html("span", {}, edges[0] ?? ""), html("span", {}, edges.at(-1) ?? "")),
  );
}

// A value between two gaps is drawn as a dot: a stroke of no length.
function outline(steps, heights) {
  const point = (height, i) => `${steps[i]} ${1 - height}`;
  const opens = (i) => (heights[i - 1] ?? null) === null;
  return heights.map((y, i) => (y === null ? "" : opens(i) ? `M${point(y, i)}h0` : `L${point(y, i)}`)).join("");
}

export class Plot {
  constructor({ name, note, range, steps, lines, flag }, length, seek) {
    const last = Math.max(1, length - 1);
    this.cursor = svg("line", { y1: 0, y2: 1 });
    this.values = html("span", { class: "values" });
    const paths = lines.map((heights, i) => svg("path", { class: `line-${i}`, d: outline(steps, heights) }));
    const chart = html(
      "div",
      { class: "chart" },
      html("div", { class: "range faint" }, ...range.map((end) => html("span", {}, end))),
      svg("svg", { viewBox: `0 0 ${last} 1`, preserveAspectRatio: "none" }, ...paths, this.cursor),
    );
    const follow = (event) => {
      const box = chart.getBoundingClientRect();
      seek(Math.round(((event.clientX - box.left) / box.width) * last));
    };
    chart.onpointerdown = (event) => {
      event.preventDefault();
      chart.setPointerCapture(event.pointerId);
      follow(event);
    };
    chart.onpointermove = (event) => chart.hasPointerCapture(event.pointerId) && follow(event);
    const titles = [html("span", { class: "name", title: name }, name), html("span", { class: "faint" }, note)];
    const caption = html("figcaption", {}, ...titles, this.values);
    this.element = html("figure", { class: flag ? "plot flag" : "plot" }, caption, chart);
  }

  show(step, values) {
    this.cursor.setAttribute("x1", step);
    this.cursor.setAttribute("x2", step);
    this.values.replaceChildren(...values.map((value, i) => html("span", { class: `line-${i}` }, value)));
  }
}
