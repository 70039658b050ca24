// Draws the list of the ops that pass the filters.

const opList = new VirtualList(byId("ops"), { render: opRow, pick: selectOp });

function opRow(op) {
  const { heat } = state;
  const { origin } = selection(op);
  const row = element(
    "div",
    heat?.faults.has(op) ? "alarm" : "",
    span("cut kind", op.kind),
    tail("grow", origin?.module.path || origin?.module.className),
    origin?.frame && tail("faint place", linePlace(origin.frame.start)),
    heatCell(heat, heat?.ops.get(op), heat?.largest.op),
  );
  row.title = visible(op.name);
  return row;
}

function filterChip(label, cleared) {
  const chip = button("", () => update(cleared), tail("", label), "×");
  chip.title = "Remove this filter";
  return chip;
}

function toggleOrder() {
  if (state.heat) update({ hottestFirst: !state.hottestFirst });
}

byId("sort").onclick = toggleOrder;

panes.push((before) => {
  const { shown, module, line } = state;
  const total = ops.reduce((count, op) => count + state.entry.parts.includes(op.part), 0);
  const counts = [...new Set([shown.length, total])];
  byId("count").textContent = counts.map((count) => count.toLocaleString("en")).join(" of ");
  byId("filters").replaceChildren(
    ...(module.parent ? [filterChip(module.path, { module: modules[0] })] : []),
    ...(line ? [filterChip(linePlace(line), { line: null })] : []),
  );
  Object.assign(byId("sort"), { hidden: !state.heat, textContent: state.hottestFirst ? "Hottest first" : "In order" });
  const cursor = shown.indexOf(state.op);
  opList.show(shown, cursor);
  if (state.op !== before.op || shown !== before.shown) opList.reveal(cursor);
});
