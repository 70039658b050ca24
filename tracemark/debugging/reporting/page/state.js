// Holds what is selected, and each way of changing it. Every change ends in `update`, which redraws the panes.

const state = {
  entry: data.entryPoints[0],
  heat: heats[0],
  hottestFirst: heats.length > 0,
  // The filters, and the ops that pass them.
  module: modules[0],
  line: null,
  query: "",
  shown: [],
  // The selected op, one of its origins, and one frame of that.
  op: null,
  origin: null,
  frame: null,
  file: files[0],
};
const panes = [];

function update(changes) {
  const before = { ...state };
  Object.assign(state, changes);
  if (["entry", "heat", "hottestFirst", "module", "line", "query"].some((key) => key in changes)) {
    state.shown = passingOps();
    if (!state.shown.includes(state.op)) Object.assign(state, selection(state.shown[0]));
    else if (changes.line || changes.module?.parent) Object.assign(state, selection(state.op));
  }
  if (changes.line) state.file = changes.line.file;
  for (const draw of panes) draw(before);
}

function passingOps() {
  const matches = searchFor(state.query);
  const found = [...(state.line?.reached ?? state.module.ops)].filter(
    (op) => state.module.ops.has(op) && state.entry.parts.includes(op.part) && matches(op),
  );
  return state.hottestFirst ? byHeat(found, state.heat.ops) : found;
}

/** Chooses the op's origin and frame that the filters are about, so that the source stays where it is. */
function selection(op) {
  const onLine = (origin) => origin.stack.find((frame) => frame.start === state.line);
  const candidates = op ? [state.heat?.blamed.get(op) ?? [], op.origins].flat() : [];
  const inside = candidates.filter((origin) => isWithin(origin.module, state.module));
  const origin = inside.find(onLine) ?? candidates.find(onLine) ?? inside[0] ?? candidates[0];
  const frame = origin && (onLine(origin) ?? origin.frame);
  return { op, origin, frame, file: frame?.file ?? state.file };
}

const isWithin = (module, outer) => Boolean(module) && (module === outer || isWithin(module.parent, outer));

function clearFilters() {
  update({ module: modules[0], line: null, query: "" });
}

/** Selects an op, clearing the filters and changing the entry point if they hide it. */
function selectOp(op) {
  if (!state.shown.includes(op)) {
    const runs = (entry) => entry.parts.includes(op.part);
    const entry = [state.entry, ...data.entryPoints].find(runs) ?? state.entry;
    update({ entry, module: modules[0], line: null, query: "" });
  }
  update(selection(op));
}

function selectFrame(frame, origin = state.origin) {
  update({ origin, frame, file: frame?.file ?? state.file });
}

/** Shows the line's ops. With an `offset` into its text, selects the op of the smallest expression there. */
function selectLine(line, offset) {
  const fits = (op) => state.module.ops.has(op);
  update({ line, query: "", module: [...line.reached].some(fits) ? state.module : modules[0] });
  let [smallest, found] = [Infinity, null];
  for (const op of offset === undefined ? [] : state.shown) {
    for (const origin of op.origins) {
      for (const frame of origin.stack.filter((one) => one.start === line)) {
        const range = coveredBy(frame, line);
        if (!range || offset < range.start || offset >= range.end) continue;
        // Size arithmetic only borrows the range of the op that it serves.
        const size = range.end - range.start + (origin.position === "derived" ? 0.5 : 0);
        if (size < smallest) [smallest, found] = [size, { op, origin, frame }];
      }
    }
  }
  if (found) update(found);
}
