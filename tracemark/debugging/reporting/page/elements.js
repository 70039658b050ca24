// Builds the page's elements. Whatever comes from the artifact goes in as text nodes.

const byId = (id) => document.getElementById(id);

/** Replaces invisible characters, which could reorder or hide text, one for one so that columns still hold. */
const visible = (text) => text.replace(/[^\P{C}\t]/gu, "\ufffd");

/** Makes an element, leaving out children that are null, undefined or false. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) {
    if (child || child === 0) made.append(child instanceof Node ? child : visible(String(child)));
  }
  return made;
}

const span = (className, ...children) => element("span", className, ...children);

/** Makes text that loses its start when it does not fit, as a path should. */
const tail = (className, text) => span(`cut tail ${className}`, element("bdi", "", text));

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { onclick });
}

/** Makes a button for one of several things, of which one may be the current. */
function choice(className, isCurrent, onclick, ...children) {
  return Object.assign(button(className, onclick, ...children), { ariaCurrent: String(isCurrent) });
}

function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Makes a picture that is stretched to its element, whose own coordinates go to `width` and `height`. */
const picture = (width, height, ...children) =>
  drawing("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true }, ...children);

/** Replaces the children of a view, and keeps the focus on the button at the same position, or else in the view. */
function refill(view, ...children) {
  const focused = [...view.querySelectorAll("button")].indexOf(document.activeElement);
  view.replaceChildren(...element("div", "", ...children).childNodes);
  if (focused >= 0) (view.querySelectorAll("button")[focused] ?? view).focus({ preventScroll: true });
}

const unfoldedLists = new Set();

/** Renders the first `most` items, and a button for the rest. `key` names the list, which stays open once it is. */
function folded(key, items, most, render, current) {
  const isWhole = unfoldedLists.has(key) || items.length <= most + 1 || items.indexOf(current) >= most;
  const more = button("link more", () => unfold(key), `and ${numeral(items.length - most)} more`);
  return isWhole ? items.map(render) : [...items.slice(0, most).map(render), more];
}

function unfold(key) {
  unfoldedLists.add(key);
  draw();
}

function fillSelect(select, labels, onchange) {
  select.replaceChildren(...labels.map((label) => element("option", "", label)));
  select.onchange = () => onchange(select.selectedIndex);
}

const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;
const numeral = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${numeral(count)} ${noun}${count === 1 ? "" : "s"}`;

function byteSize(count) {
  const [unit, size] = Object.entries({ GB: 1e9, MB: 1e6, kB: 1e3 }).find(([, least]) => count >= least) ?? [];
  return unit ? `${(count / size).toFixed(1)} ${unit}` : `${count} B`;
}

function errorText(error) {
  if (error === Infinity) return "∞";
  const isPlain = error === 0 || (error >= 1e-3 && error < 1e4);
  return isPlain ? String(Number(error.toPrecision(2))) : error.toExponential(1);
}

function figureText(heat, value) {
  if (heat.unit === "error") return errorText(value);
  if (heat.unit === "bytes") return byteSize(value);
  if (value >= 1) return `${value.toFixed(2)} s`;
  return value >= 0.9995e-3
    ? `${(value * 1e3).toPrecision(3)} ms`
    : `${(value * 1e6).toFixed(value < 1e-5 ? 1 : 0)} µs`;
}

/** Returns a figure with its share of the whole, if figures of its kind add up to one. */
function shareText(heat, value) {
  const whole = heat.unit === "bytes" ? "the peak" : "a run";
  return figureText(heat, value) + (heat.total ? `, ${((100 * value) / heat.total).toFixed(1)}% of ${whole}` : "");
}

/** Shades an element: by a figure against the largest of its kind, or by an error's digits, from 1e-7 to 1e-1. */
function shaded(made, heat, value, largest) {
  const level = heat?.unit === "error" ? (Math.log10(value) + 7) / 6 : value / largest;
  made.style.setProperty("--level", Math.min(Math.max(level || 0, 0), 1));
  return made;
}

function heatCell(heat, value, largest, className = "") {
  if (!heat) return null;
  return shaded(span(`heat ${className}`, value !== undefined && figureText(heat, value)), heat, value, largest);
}
