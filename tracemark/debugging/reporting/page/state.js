// Holds the view, and works out the parts of it that a link or a click leaves open. address.js is what changes it.

/** What a view has unless it says otherwise. The entry point, the heat and the selection depend on the rest. */
const NO_FILTERS = { module: root, line: null, precision: null, query: "" };
const DEFAULTS = { ...NO_FILTERS, order: "heat", pane: "source", theme: null };

/** The view. Its selection is an `op`, one `origin` of that, one `frame` of that, and a `file`. */
const state = {};
/** The functions that draw the view. Each gets the view as it was before. */
const panes = [];

function draw(before = { ...state }) {
  for (const pane of panes) pane(before);
}

/** Returns a function that computes its answer again only when its arguments differ from the last ones. */
function remembering(compute) {
  let last;
  return (...given) => {
    if (!last?.given.every((one, at) => one === given[at])) last = { given, answer: compute(...given) };
    return last.answer;
  };
}

const searched = remembering((query) => (query.trim() ? searchFor(query) : null));

/** Returns the ops that pass the filters, with the most exact matches first, and then the hottest. */
const listed = remembering((entry, module, line, precision, search, heat) => {
  const passes = (op) =>
    module.ops.has(op) && (precision ?? op.precision) === op.precision && (search?.matches.has(op) ?? true);
  const found = [...(line?.reached ?? module.ops)].filter(passes);
  const ordered = heat ? byHeat(found, heat.ops) : found;
  return search ? ordered.sort((one, other) => search.matches.get(one).rank - search.matches.get(other).rank) : ordered;
});

/** Returns an entry point that runs the op, if there is one. One that was measured comes first. */
function entryFor(op) {
  const candidates = [...heats.map((heat) => heat.entry), ...entryPoints];
  return candidates.find((entry) => !op || entry.parts.includes(op.part)) ?? candidates[0];
}

/** Completes a view, and lists its ops as `shown`. Where `op` is null, none is selected. */
function completed(asked) {
  const view = { ...DEFAULTS, ...asked };
  view.entry ??= view.heat?.entry ?? entryFor(view.op);
  view.heat = [view.heat, ...heats].find((heat) => heat?.entry === view.entry);
  view.search = searched(view.query);
  enter(view.entry);
  const { entry, module, line, precision, search, heat } = view;
  view.shown = listed(entry, module, line, precision, search, view.order === "heat" && heat);
  if (view.op === undefined) {
    const faults = search ? [] : [...(heat?.faults ?? [])];
    view.op = faults.find((op) => view.shown.includes(op)) ?? view.shown[0] ?? null;
  }
  view.origin ??= view.op ? originFor(view.op, view) : undefined;
  view.frame ??= view.origin && (wantedFrame(view.origin, view) ?? view.origin.frame);
  view.file ??= view.frame?.file ?? line?.file ?? files[0];
  return view;
}

function wantedFrame(origin, { line, search }) {
  return origin.stack.find((frame) => (line ? frame.start === line : search?.frames.has(frame)));
}

/** Chooses the origin of an op that the filters are about, so that the source stays where it is. */
function originFor(op, view) {
  const tests = [
    (origin) => wantedFrame(origin, view),
    (origin) => isWithin(origin.module, view.module),
    (origin) => view.search?.isAbout(origin),
  ];
  const narrow = (candidates, test) => (candidates.some(test) ? candidates.filter(test) : candidates);
  return tests.reduce(narrow, [view.heat?.blamed.get(op) ?? [], op.origins].flat())[0];
}

/** Selects an op, clearing the filters and changing the entry point if they hide it. */
function selectOp(op, changes = {}) {
  const entry = root.ops.has(op) ? state.entry : entryFor(op);
  go({ ...(state.shown.includes(op) ? {} : { ...NO_FILTERS, entry }), op, ...changes });
}

/** Shows the ops of a line, in the selected module and precision if it has any there. */
function selectLine(line, changes = {}) {
  const inModule = [...line.reached].filter((op) => state.module.ops.has(op));
  const kept = inModule.some((op) => (state.precision ?? op.precision) === op.precision);
  go({ ...NO_FILTERS, ...(kept && { module: state.module, precision: state.precision }), line, ...changes });
}

/**
 * Selects the smallest expression around an offset into a line's text, and the op that does its work. Other ops may
 * only serve that one, as those that build a mask or a scale do. Returns whether there is such an expression.
 */
function selectExpression(line, offset) {
  const ranges = new Map();
  for (const frame of frames) {
    const range = coveredBy(frame, line);
    if (range && range.start <= offset && offset < range.end) ranges.set(frame, range);
  }
  const candidates = new Set([...ranges.keys()].flatMap((frame) => [...frame.start.reached]));
  let best;
  for (const op of candidates) {
    op.origins.forEach((origin, index) => {
      for (const frame of origin.stack.filter((one) => ranges.has(one))) {
        const merits = [
          frame.line - frame.lastLine,
          ranges.get(frame).start - ranges.get(frame).end,
          isWithin(origin.module, state.module),
          (state.precision ?? op.precision) === op.precision,
          origin.position !== "derived",
          index < op.mainOrigins,
          op.cost,
          origin === state.origin,
          state.heat?.ops.get(op) ?? 0,
        ];
        const deciding = best && merits.findIndex((merit, at) => merit !== best.merits[at]);
        if (!best || merits[deciding] > best.merits[deciding]) best = { merits, op, origin, frame };
      }
    });
  }
  if (best) selectLine(best.frame.start, { op: best.op, origin: best.origin, frame: best.frame });
  return Boolean(best);
}
