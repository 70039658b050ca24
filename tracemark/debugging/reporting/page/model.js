// Reads the report's data, turns its indexes into references, and links lines and modules back to their ops.

const data = JSON.parse(byId("data").textContent);
const { files, frames, modules, origins, ops, heats } = data;

for (const file of files) {
  file.lines = new Map(file.lines.map(([number, text]) => [number, sourceLine(file, number, text)]));
  file.shortName = file.name.split("/").at(-1);
}

/** Makes a line. `made` has the ops that it became, and `reached` those of all that it calls too. */
function sourceLine(file, number, text) {
  return { file, number, text, made: new Set(), reached: new Set() };
}

for (const frame of frames) {
  const file = (frame.file = files[frame.file]);
  if (!file.lines.has(frame.line)) file.lines.set(frame.line, sourceLine(file, frame.line, null));
  frame.start = file.lines.get(frame.line);
  frame.caller = frames[frame.caller];
  frame.stack = [frame, ...(frame.caller?.stack ?? [])];
}
for (const module of modules) {
  Object.assign(module, { parent: modules[module.parent], children: [], ops: new Set() });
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
  modules[0].ops.add(op);
  for (const origin of op.origins) {
    origin.frame?.start.made.add(op);
    // An op's origins share most of their callers and their outer modules, so each walk stops where another has been.
    for (let frame = origin.stack[0]; frame && frame.visitor !== op; frame = frame.caller) {
      frame.start.reached.add((frame.visitor = op));
    }
    for (let module = origin.module; module && module.visitor !== op; module = module.parent) {
      module.ops.add((module.visitor = op));
    }
  }
}
for (const module of modules) module.middle = [...module.ops][module.ops.size >> 1]?.position;
// Modules are sorted by their middle op, since one that layers share runs before all of them.
for (const module of modules) module.children.sort((one, other) => one.middle - other.middle);
for (const file of files) file.rows = [...file.lines.values()].sort((one, other) => one.number - other.number);

for (const heat of heats) {
  const figures = (rows, find) => new Map(rows.map(([key, value]) => [find(key), Number(value)]));
  const line = ([file, number]) => files[file].lines.get(number);
  heat.ops = figures(heat.ops, (index) => ops[index]);
  heat.modules = figures(heat.modules, (index) => modules[index]);
  heat.lines = figures(heat.lines, line);
  heat.calls = figures(heat.calls, line);
  heat.remarks = new Map(heat.remarks.map(([index, texts]) => [ops[index], texts]));
  heat.blamed = new Map(heat.blamed.map(([op, origin]) => [ops[op], origins[origin]]));
  heat.faults = new Set(heat.faults.map((index) => ops[index]));
  const largest = (found) => [...found.values()].reduce((one, other) => Math.max(one, other), 0);
  heat.largest = { op: largest(heat.ops), module: largest(heat.modules), line: largest(heat.lines) };
}

const linePlace = (line) => `${line.file.shortName}:${line.number}`;
const framePlace = (frame) => linePlace(frame.start) + (frame.column ? `:${frame.column}` : "");

/** Sorts the items, hottest first. Those with no figure come last. */
const byHeat = (items, figures) =>
  items.toSorted((one, other) => (figures.get(other) ?? -1) - (figures.get(one) ?? -1) || 0);

/** Returns a test of ops. A word such as "model.py:42" matches any frame, and any other is sought in the op's text. */
function searchFor(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = words.map((word) => {
    const [, name, number] = word.match(/^(.+\.py):(\d+)(?::\d+)?$/) ?? [];
    if (name) {
      const named = files.filter((file) => sameFile(name, file.name.toLowerCase()));
      const lines = named.map((file) => file.lines.get(Number(number)));
      return (op) => lines.some((line) => line?.reached.has(op));
    }
    return (op) => opText(op).includes(word) || op.origins.some((origin) => originText(origin).includes(word));
  });
  return (op) => tests.every((test) => test(op));
}

const sameFile = (one, other) => `/${one}`.endsWith(`/${other}`) || `/${other}`.endsWith(`/${one}`);

function opText(op) {
  const weights = op.operands.filter((operand) => typeof operand === "string");
  return (op.text ??= [op.name, op.kind, ...op.results, ...weights, ...op.notes.flat()].join("\n").toLowerCase());
}

function originText(origin) {
  const { module, frame } = origin;
  const texts = [origin.torchOp, module.path, module.className, frame?.file.name, frame?.function, frame?.start.text];
  return (origin.text ??= texts.join("\n").toLowerCase());
}
