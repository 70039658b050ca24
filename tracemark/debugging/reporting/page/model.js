// Reads the report's data, turns its indexes into references, and links lines and modules back to their ops.

const data = JSON.parse(byId("data").textContent);
const { entryPoints, files, frames, modules, origins, ops, heats } = data;
const [root] = modules;

for (const file of files) {
  file.lines = new Map(file.lines.map(([number, text]) => [number, { file, number, text }]));
  file.shortName = file.name.split("/").at(-1);
}
for (const frame of frames) {
  const file = (frame.file = files[frame.file]);
  if (!file.lines.has(frame.line)) file.lines.set(frame.line, { file, number: frame.line, text: null });
  frame.start = file.lines.get(frame.line);
  frame.lastLine = Math.max(frame.line, frame.endLine);
  frame.caller = frames[frame.caller];
  frame.stack = [frame, ...(frame.caller?.stack ?? [])];
}
for (const file of files) file.rows = [...file.lines.values()].sort((one, other) => one.number - other.number);
const sourceLines = files.flatMap((file) => file.rows);
for (const module of modules) {
  Object.assign(module, { parent: modules[module.parent], children: [] });
  module.depth = module.parent ? module.parent.depth + 1 : 0;
  module.name = module.path.split(".").at(-1);
  module.parent?.children.push(module);
}
for (const origin of origins) {
  origin.module = modules[origin.module];
  origin.stack = frames[origin.innermost]?.stack ?? [];
  origin.frame = origin.stack[origin.depth];
}
ops.forEach((op, position) => Object.assign(op, { position, readers: [] }));
for (const op of ops) {
  op.origins = op.origins.map((index) => origins[index]);
  op.operands = op.operands.map((operand) => (typeof operand === "number" ? ops[operand] : operand));
  for (const operand of new Set(op.operands)) operand.readers?.push(op);
}
for (const entry of entryPoints) entry.ops = ops.filter((op) => entry.parts.includes(op.part));

for (const heat of heats) {
  const keyed = (rows, find, read = Number) => new Map(rows?.map(([key, value]) => [find(key), read(value)]));
  const [op, origin, module] = [ops, origins, modules].map((table) => (index) => table[index]);
  const line = ([file, number]) => files[file].lines.get(number);
  const texts = (found) => [...new Set(found)];
  Object.assign(heat, {
    entry: entryPoints[heat.entry],
    ops: keyed(heat.ops, op),
    origins: keyed(heat.origins, origin),
    modules: keyed(heat.modules, module),
    stored: heat.stored && keyed(heat.stored, module),
    lines: keyed(heat.lines, line),
    calls: keyed(heat.calls, line),
    remarks: keyed(heat.remarks, op, texts),
    lineRemarks: keyed(heat.lineRemarks, line, texts),
    blamed: keyed(heat.blamed, op, origin),
    faults: new Set(heat.faults?.map(op)),
    timeline: heat.timeline?.map(([kernel, bytes, index]) => ({ kernel, bytes, op: op(index) })),
  });
  heat.largest = { op: largest(heat.ops), module: largest(heat.modules), line: largest(heat.lines) };
}

let entered;

/**
 * Links lines and modules to the ops of one entry point, so that no count or list holds those of another.
 * A line's `made` has the ops that it became, and its `reached` those of all that it calls too.
 */
function enter(entry) {
  if (entry === entered) return;
  entered = entry;
  for (const file of files) file.width = null;
  for (const line of sourceLines) Object.assign(line, { made: new Set(), reached: new Set(), hint: null });
  for (const frame of frames) frame.visitor = null;
  for (const module of modules) Object.assign(module, { ops: new Set(), className: "", visitor: null });
  for (const op of entry.ops) {
    root.ops.add(op);
    for (const origin of op.origins) {
      origin.frame?.start.made.add(op);
      origin.module.className ||= origin.className;
      // An op's origins share most of their callers and outer modules, so each walk stops where another has been.
      for (let frame = origin.stack[0]; frame && frame.visitor !== op; frame = frame.caller) {
        frame.start.reached.add((frame.visitor = op));
      }
      for (let module = origin.module; module && module.visitor !== op; module = module.parent) {
        module.ops.add((module.visitor = op));
      }
    }
  }
  // Modules are sorted by their middle op, since one that layers share runs before all of them.
  for (const module of modules) module.middle = [...module.ops][module.ops.size >> 1]?.position ?? 0;
  for (const module of modules) module.children.sort((one, other) => one.middle - other.middle);
}

const linePlace = (line) => `${line.file.shortName}:${line.number}`;
const framePlace = (frame) => linePlace(frame.start) + (frame.column ? `:${frame.column}` : "");
const moduleName = (module) => module.path || module.className || "(root)";
const isOp = (operand) => "readers" in operand;
const isWithin = (module, outer) => Boolean(module) && (module === outer || isWithin(module.parent, outer));

/** Returns an op's name without the remarks that the name of a check ends in. */
const shortName = (op) => op.name.split(": ", 1)[0];

function largest(figures) {
  return [...figures.values()].reduce((one, other) => Math.max(one, other), 0);
}

/** Sorts the items, hottest first. Those with no figure come last. */
const byHeat = (items, figures) =>
  items.toSorted((one, other) => (figures.get(other) ?? -1) - (figures.get(one) ?? -1) || 0);

/** Returns a figure for each group of items, from those that the items have. Errors do not add up. */
function totals(groups, heat, figures) {
  const combine = (one, other) => (heat.unit === "error" ? Math.max(one, other) : one + other);
  const known = [...groups].map(([key, items]) => [key, items.filter((item) => figures.has(item))]);
  const total = (items) => items.map((item) => figures.get(item)).reduce(combine);
  return new Map(known.filter(([, items]) => items.length).map(([key, items]) => [key, total(items)]));
}
