// Everything is built as nodes, never parsed as markup, so a model's or a layer's name stays text.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

export const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const section = (heading, ...children) => element("section", {}, element("h3", {}, heading), children);

export const note = (text) => element("p", { class: "quiet" }, text);

/** Each column is a heading and a class. A row has `cells`, whose first names it and whose last may span the rest. */
export function table(columns, rows) {
  const head = columns.map(([heading, kind]) => element("th", { scope: "col", class: kind }, heading));
  const body = rows.map(({ cells, isCurrent }) =>
    element("tr", { "aria-current": isCurrent && "true" }, cells.map((cell, at) => {
      if (!at) return element("th", { scope: "row" }, cell);
      const span = at === cells.length - 1 ? columns.length - at : 1;
      return element("td", span > 1 ? { colspan: span, class: "prose quiet" } : { class: columns[at][1] }, cell);
    })));
  const whole = element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, body));
  return element("div", { class: "wide" }, whole);
}

/** A value, and its interval if it has one, on a scale from 0 to `end`. */
export function bar({ value, low, high }, end, kind = "") {
  const at = (amount) => Math.min(100, (100 * amount) / end);
  const ends = { left: `${at(low)}%`, width: `${at(high) - at(low)}%` };
  return element("div", { class: `bar ${kind}`, "aria-hidden": "true" },
    element("span", { class: "value", style: { width: `${at(value)}%` } }),
    at(high) - at(low) > 1 && element("span", { class: "interval", style: ends }));
}
