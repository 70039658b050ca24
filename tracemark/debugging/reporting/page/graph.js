// Draws the selected op under the ops and inputs that it reads, and over the ops that read it.

const MOST_NEIGHBOURS = 4;

const listKey = (op, name) => `${name} ${op.position}`;

function opNode(op, isCurrent) {
  const { heat } = state;
  const value = heat?.ops.get(op);
  const caption = value === undefined ? op.precision : figureText(heat, value);
  const className = `node ${heat?.faults.has(op) ? "alarm" : ""}`;
  const node = choice(className, isCurrent, () => selectOp(op), span("cut kind", op.kind), span("cut", caption));
  node.title = visible(op.name);
  return shaded(node, heat, value, heat?.largest.op);
}

const findReaders = (input) => go({ ...NO_FILTERS, query: input.name });

function inputNode(input) {
  return button("node input", () => findReaders(input), span("cut", input.name), span("faint", "input"));
}

/** Makes a row of nodes. Where there are too many, the last one opens the list called `key`. */
function nodeRow(neighbours, key) {
  const count = neighbours.length > MOST_NEIGHBOURS ? MOST_NEIGHBOURS - 1 : neighbours.length;
  const nodes = neighbours.slice(0, count).map((one) => (isOp(one) ? opNode(one, false) : inputNode(one)));
  const showRest = () => {
    unfold(key);
    byId("details").querySelectorAll(`[data-list="${key}"] button`)[count].focus();
  };
  const more = button("node more", showRest, `and ${numeral(neighbours.length - count)} more`);
  return element("div", "nodes", ...nodes, count < neighbours.length && more);
}

/** Joins the middle of one edge to `count` nodes that are spread evenly along the other. */
function edges(count, isFanningOut) {
  const curves = Array.from({ length: count }, (_, index) => {
    const spread = (100 * (index + 0.5)) / count;
    const [from, to] = isFanningOut ? [50, spread] : [spread, 50];
    return drawing("path", { d: `M${from} 0C${from} 7 ${to} 3 ${to} 10` });
  });
  return picture(100, 10, ...curves);
}

/** Returns null for an op without neighbours, as in an engine, which keeps no graph. */
function neighbourGraph(op) {
  const computed = op.operands.filter((one) => isOp(one) || one.isInput);
  const makers = new Map(computed.map((one) => [one.position ?? one.name, one]));
  if (!makers.size && !op.readers.length) return null;
  const above = nodeRow([...makers.values()], listKey(op, "reads"));
  const below = nodeRow(op.readers, listKey(op, "readers"));
  const graph = element(
    "div",
    "graph",
    ...(makers.size ? [above, edges(above.childElementCount, false)] : []),
    element("div", "nodes", opNode(op, true)),
    ...(op.readers.length ? [edges(below.childElementCount, true), below] : []),
  );
  return Object.assign(graph, { role: "group", ariaLabel: "The op, after what it reads and before what reads it" });
}
