// Draws the list of the ops that pass the filters, and says what the filters found and what they hide.

const MOST_REASONS = 3;

const opList = new VirtualList(byId("ops"), {
  render: opRow,
  pick: (op, event) => selectOp(op, turnTo("details", event)),
});

/** Returns the kind of an op and the rest of its name, which as a rule starts with the kind. */
function opTitle(op) {
  const name = shortName(op);
  const rest = name.startsWith(op.kind) ? name.slice(op.kind.length) : ` ${name}`;
  return [span("kind", op.kind), span("faint", rest)];
}

function opRow(op) {
  const { heat } = state;
  const origin = originFor(op, state);
  const row = element(
    "div",
    heat?.faults.has(op) ? "alarm" : "",
    span("cut", ...opTitle(op)),
    heatCell(heat, heat?.ops.get(op), heat?.largest.op),
    span(
      "where faint",
      tail("module", origin && moduleName(origin.module)),
      origin?.frame && tail("place", linePlace(origin.frame.start)),
    ),
  );
  row.title = visible(op.name);
  return row;
}

function filterChip(key, label) {
  const chip = button("", () => go({ [key]: NO_FILTERS[key] }), tail("", label), "×");
  return Object.assign(chip, { title: "Remove this filter" });
}

/** Says how the ops in the list match the search, and offers those that a filter or the entry point hides. */
function searchFindings({ search, shown, query }) {
  const reasons = Map.groupBy(shown, (op) => search.matches.get(op).reason);
  const counts = [...reasons].map(([reason, found]) => `${counted(found.length, "op")} ${reason}`);
  const isInexact = reasons.size === 1 && reasons.has(BY_TEXT);
  const sentence = `${isInexact ? "No exact match, but " : ""}${counts.join(", then ") || "No match here"}.`;
  const byEntry = Map.groupBy(search.matches.keys(), (op) => (root.ops.has(op) ? state.entry : entryFor(op)));
  const offers = [...byEntry].map(([entry, found]) => {
    const isHere = entry === state.entry;
    const count = found.length - (isHere ? shown.length : 0);
    const label = `${numeral(count)} more ${isHere ? "outside the filters" : `in ${entry.name}`}`;
    return count > 0 && button("link", () => go({ ...NO_FILTERS, query, entry }), label);
  });
  return [span("", search.matches.size ? sentence : "No match."), ...offers];
}

/** Says why the ops in the list have the precision that was picked. */
function precisionFindings({ shown, precision }) {
  const notes = Map.groupBy(shown, (op) => new Map(op.notes).get("precision"));
  const commonestFirst = [...notes].sort(([, one], [, other]) => other.length - one.length);
  const render = ([note, found]) => span("whole", `${counted(found.length, "op")} in ${note}`);
  return folded(`reasons ${precision}`, commonestFirst, MOST_REASONS, render);
}

function toggleOrder() {
  if (state.heat) go({ order: state.order === "heat" ? "run" : "heat" });
}

byId("sort").onclick = toggleOrder;

panes.push((before) => {
  const { shown, module, line, precision, search } = state;
  byId("count").textContent = [...new Set([shown.length, root.ops.size])].map(numeral).join(" of ");
  const hadFocus = byId("filters").contains(document.activeElement);
  refill(
    byId("filters"),
    module !== root && filterChip("module", module.path),
    line && filterChip("line", linePlace(line)),
    precision !== null && filterChip("precision", precision),
  );
  if (hadFocus && !byId("filters").hasChildNodes()) opList.view.focus();
  refill(byId("findings"), ...(search ? searchFindings(state) : precision ? precisionFindings(state) : []));
  const order = state.order === "heat" ? "Hottest first" : "In order";
  Object.assign(byId("sort"), { hidden: !state.heat, textContent: order });
  const cursor = shown.indexOf(state.op);
  opList.show(shown, cursor);
  if (state.op !== before.op || shown !== before.shown) opList.reveal(cursor);
});
