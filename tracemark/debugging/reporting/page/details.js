// Draws the pane with all that is known of the selected op.

const MOST_LINKS = 6;
const MOST_ORIGINS = 8;
const POSITION_NOTES = { line: "known only to the line", derived: "that of the op which this one serves" };

function fact(name, ...values) {
  const lines = values.filter(Boolean).map((value) => (value instanceof Node ? value : element("div", "", value)));
  return lines.length ? [element("dt", "", name), element("dd", "", ...lines)] : [];
}

const typed = (name, type) => [name, type && " ", type && span("faint type", type)];
const opLink = (op, type) => button("link", () => selectOp(op), ...typed(shortName(op), type));

function operandLink(operand) {
  if (isOp(operand)) return opLink(operand, operand.types.length === 1 && operand.types[0]);
  if (operand.isInput) return button("link", () => findReaders(operand), operand.name);
  return element("div", "", ...typed(operand.name, operand.type));
}

function links(key, items, render) {
  const list = element("div", "", ...folded(key, items, MOST_LINKS, render));
  list.dataset.list = key;
  return items.length > 0 && list;
}

function heatFacts(op) {
  return heats
    .filter((heat) => heat.entry === state.entry)
    .flatMap((heat) => {
      const value = heat.ops.get(op);
      const figure = value !== undefined && element("div", heat.faults.has(op) ? "alarm" : "", shareText(heat, value));
      return fact(heat.name, figure, ...(heat.remarks.get(op) ?? []).map((remark) => element("div", "faint", remark)));
    });
}

function frameChoice(frame) {
  const line = frame.start;
  const code = line.text && codeOf(line, frame, [], Math.max(line.text.search(/\S/), 0));
  if (code) code.className = "cut";
  const title = span("cut", frame.function, " ", span("faint", framePlace(frame)));
  const pick = (event) => go({ frame, ...turnTo("source", event) });
  const made = choice("choice", frame === state.frame, pick, title, code);
  made.title = visible(frame.file.name);
  return made;
}

function originChoice(origin) {
  const where = [origin.frame && framePlace(origin.frame), origin.module.path].filter(Boolean).join(" in ");
  const title = span("", origin.torchOp, " ", span("faint", where));
  return choice("choice", origin === state.origin, () => go({ origin, frame: origin.frame }), title);
}

function detailsOf(op, origin) {
  const module = origin?.module;
  const position = POSITION_NOTES[origin?.position];
  const moduleLabel = typed(module?.path || "(root)", module?.className);
  const result = (name, at) => name && element("div", "", ...typed(name, op.types[at]));
  const facts = [
    ...heatFacts(op),
    ...fact("Module", module && button("link", (event) => pickModule(module, event), ...moduleLabel)),
    ...fact("From", origin && element("div", "", origin.torchOp, " ", span("faint", `%${origin.fxNode}`))),
    ...fact("Part", data.parts.length > entryPoints.length && data.parts[op.part]),
    ...fact("Reads", links(listKey(op, "reads"), op.operands, operandLink)),
    ...fact("Gives", ...op.outputs.map(result)),
    ...fact(
      "Read by",
      links(listKey(op, "readers"), op.readers, (reader) => opLink(reader)),
    ),
    ...fact("Attributes", op.attributes.map((pair) => pair.join("=")).join(", ")),
    ...op.notes.flatMap(([name, text]) => fact(name[0].toUpperCase() + name.slice(1).replaceAll("_", " "), text)),
  ];
  const stack = origin?.stack ?? [];
  const fused = folded(listKey(op, "origins"), op.origins, MOST_ORIGINS, originChoice, origin);
  return [
    element("h3", "", span("kind", op.kind), span("faint", op.name)),
    neighbourGraph(op),
    element("dl", "", ...facts),
    stack.length > 0 && element("h4", "", "Call stack", position && span("faint", `, ${position}`)),
    stack.length > 0 && element("div", "stack", ...stack.map(frameChoice)),
    op.origins.length > 1 && element("h4", "", `Made from ${op.origins.length} torch ops`),
    op.origins.length > 1 && element("div", "origins", ...fused),
  ];
}

panes.push((before) => {
  const view = byId("details");
  const hadFocus = view.contains(document.activeElement);
  refill(view, ...(state.op ? detailsOf(state.op, state.origin) : [element("p", "faint", "No op is selected.")]));
  if (state.op !== before.op) {
    view.scrollTop = 0;
    if (hadFocus) (view.querySelector('.node[aria-current="true"]') ?? view).focus({ preventScroll: true });
  } else if (state.origin === before.origin && state.frame !== before.frame) {
    view.querySelector('.stack [aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  }
});
