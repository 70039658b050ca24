// Draws the pane with all that is known of the selected op.

const MOST_LINKS = 12;
const POSITION_NOTES = { line: "known only to the line", derived: "that of the op which this one serves" };

function fact(name, ...values) {
  const lines = values.filter(Boolean).map((value) => (value instanceof Node ? value : element("div", "", value)));
  return lines.length ? [element("dt", "", name), element("dd", "", ...lines)] : [];
}

function opLinks(operands, withTypes) {
  const links = operands.slice(0, MOST_LINKS).map((operand) => {
    if (typeof operand === "string") return operand;
    const type = withTypes && operand.results.length === 1 && operand.results[0].match(/: (\w+\[.*)/)?.[1];
    return button("link", () => selectOp(operand), operand.name, type && span("faint", ` ${type}`));
  });
  return [...links, operands.length > MOST_LINKS && `and ${operands.length - MOST_LINKS} more`];
}

function heatFacts(op) {
  return heats.flatMap((heat) => {
    const value = heat.ops.get(op);
    const share = heat.unit === "seconds" && heat.total ? `, ${((100 * value) / heat.total).toFixed(1)}% of a run` : "";
    const figure =
      value !== undefined && element("div", heat.faults.has(op) ? "alarm" : "", figureText(heat, value) + share);
    return fact(heat.name, figure, ...(heat.remarks.get(op) ?? []));
  });
}

function choice(isCurrent, onclick, ...children) {
  return Object.assign(button("choice", onclick, ...children), { ariaCurrent: String(isCurrent) });
}

function frameChoice(frame) {
  const line = frame.start;
  const code = line.text && codeOf(line, frame, [], Math.max(line.text.search(/\S/), 0));
  if (code) code.className = "cut";
  const title = span("cut", frame.function, " ", span("faint", framePlace(frame)));
  const made = choice(frame === state.frame, () => selectFrame(frame), title, code);
  made.title = visible(frame.file.name);
  return made;
}

function originChoice(origin) {
  const where = [origin.frame && framePlace(origin.frame), origin.module.path].filter(Boolean).join(" in ");
  const title = span("cut", origin.torchOp, " ", span("faint", where));
  return choice(origin === state.origin, () => selectFrame(origin.frame, origin), title);
}

function detailsOf(op, origin) {
  const module = origin?.module;
  const precision = POSITION_NOTES[origin?.position];
  const facts = [
    ...heatFacts(op),
    ...fact(
      "Module",
      module && button("link", () => pickModule(module), module.path || "(root)", " ", span("faint", module.className)),
    ),
    ...fact("From", origin && element("div", "", origin.torchOp, " ", span("faint", `%${origin.fxNode}`))),
    ...fact("Part", data.parts.length > data.entryPoints.length && data.parts[op.part]),
    ...fact("Reads", ...opLinks(op.operands, true)),
    ...fact("Gives", ...op.results),
    ...fact("Read by", ...opLinks(op.readers, false)),
    ...fact("Attributes", op.attributes.map((pair) => pair.join("=")).join(", ")),
    ...op.notes.flatMap(([name, text]) => fact(name[0].toUpperCase() + name.slice(1).replaceAll("_", " "), text)),
  ];
  const stack = origin?.stack ?? [];
  return [
    element("h3", "", op.kind, span("faint", op.name)),
    element("dl", "", ...facts),
    stack.length > 0 && element("h4", "", "Call stack", precision && span("faint", `, ${precision}`)),
    stack.length > 0 && element("div", "stack", ...stack.map(frameChoice)),
    op.origins.length > 1 && element("h4", "", `Made from ${op.origins.length} torch ops`),
    op.origins.length > 1 && element("div", "origins", ...op.origins.map(originChoice)),
  ].filter(Boolean);
}

panes.push((before) => {
  const view = byId("details");
  const focused = [...view.querySelectorAll("button")].indexOf(document.activeElement);
  view.replaceChildren(...(state.op ? detailsOf(state.op, state.origin) : []));
  if (state.op !== before.op) view.scrollTop = 0;
  else if (state.frame !== before.frame)
    view.querySelector('.stack [aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  if (focused >= 0)
    (state.op === before.op ? view.querySelectorAll("button")[focused] : opList.view)?.focus({ preventScroll: true });
});
