// The address: #ID/STEP, then those of these options that are not as usual, as in ?camera=top&element=action:3.

const KEYS = ["camera", "difference", "compare", "enlarge", "element", "page", "filter", "sort", "descending"];
const ELEMENT = /^(.*):(\d{1,15})$/s;
const WRITE_PAUSE_MS = 400; // browsers limit how often a page may change its address

export function readAddress(hash) {
  const parts = /^(?:(\d{1,15})(?:\/(-?\d{1,15}))?)?(?:\?(.*))?$/.exec(hash);
  const options = new URLSearchParams(parts?.[3]);
  const elements = [...options].filter(([key]) => key === "element" || key === "page");
  if (!parts || [...options.keys()].some((key) => !KEYS.includes(key)) || elements.some(([, text]) => !ELEMENT.test(text))) {
    throw new Error(`Cannot read the address #${hash}. Write #ID or #ID/STEP, as in #17/120, or choose an episode.`);
  }
  return {
    id: parts[1] === undefined ? null : Number(parts[1]),
    step: Number(parts[2] ?? 0),
    cameras: options.has("camera") ? options.getAll("camera").filter(Boolean) : null,
    difference: options.has("difference") ? options.get("difference") !== "0" : null,
    compared: options.has("compare") ? options.getAll("compare").slice(0, 2) : null,
    enlarged: /^\d+$/.test(options.get("enlarge")) ? Number(options.get("enlarge")) : null,
    elements: elements.map(([key, text]) => {
      const [, name, element] = ELEMENT.exec(text);
      return { name, element: Number(element), isAlone: key === "element" };
    }),
    filter: options.get("filter") ?? "",
    sort: options.get("sort") ?? "id",
    descending: options.has("descending"),
  };
}

function spelled({ id, step, cameras, difference, compared, enlarged, elements, filter, sort, descending }) {
  const options = new URLSearchParams();
  for (const name of cameras?.length === 0 ? [""] : (cameras ?? [])) options.append("camera", name);
  if (difference !== null) options.set("difference", Number(difference));
  for (const name of compared ?? []) options.append("compare", name);
  if (enlarged !== null) options.set("enlarge", enlarged);
  for (const { name, element, isAlone } of elements) options.append(isAlone ? "element" : "page", `${name}:${element}`);
  if (filter) options.set("filter", filter);
  if (sort !== "id") options.set("sort", sort);
  if (descending) options.set("descending", 1);
  return `#${id === null ? "" : `${id}/${step}`}${`${options}` && `?${options}`}`;
}

let waiting = null;
let timer = null;

export function flushAddress() {
  // If the address has changed meanwhile, the user went elsewhere.
  if (waiting?.from === location.hash && waiting.to !== location.hash) history.replaceState(null, "", waiting.to);
  waiting = null;
}

export function writeAddress(state) {
  waiting = { from: location.hash, to: spelled(state) };
  if (timer) return;
  flushAddress();
  timer = setTimeout(() => {
    timer = null;
    flushAddress();
  }, WRITE_PAUSE_MS);
}

// A new entry, so that Back returns to the episode before.
export function pushAddress(state) {
  flushAddress();
  history.pushState(null, "", spelled(state));
}
