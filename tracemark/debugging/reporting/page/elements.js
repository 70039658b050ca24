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

function fillSelect(select, labels, onchange) {
  select.replaceChildren(...labels.map((label) => element("option", "", label)));
  select.onchange = () => onchange(select.selectedIndex);
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function figureText(heat, value) {
  if (heat.unit === "error") return value === Infinity ? "∞" : value ? value.toExponential(1) : "0";
  if (value >= 1) return `${value.toFixed(2)} s`;
  return value >= 0.9995e-3
    ? `${(value * 1e3).toPrecision(3)} ms`
    : `${(value * 1e6).toFixed(value < 1e-5 ? 1 : 0)} µs`;
}

/** Makes a shaded figure: a time against the largest of its kind, and an error by its digits, from 1e-7 to 1e-1. */
function heatCell(heat, value, largest, className = "") {
  if (!heat) return null;
  const cell = span(`heat ${className}`, value !== undefined && figureText(heat, value));
  const level = heat.unit === "error" ? (Math.log10(value) + 7) / 6 : (value / largest) ** 0.7;
  cell.style.setProperty("--level", Math.min(Math.max(level || 0, 0), 1));
  return cell;
}
