// Building elements and asking the server. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const grouped = (count) => count.toLocaleString("en-US");

export async function ask(route, query = {}) {
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The viewer does not answer. Start `rolloutstore view` again and open the address it prints.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function showError(error) {
  byId("error").textContent = error?.message ?? "";
}
