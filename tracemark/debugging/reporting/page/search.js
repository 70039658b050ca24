// Finds ops by a query. It goes through the stages of `explain`, in their order, and then looks for the query's words.
// The patterns are those of debuginfo/node_names.py and locations.py. A test compares the answers with `explain`'s.

const PLACE = /^(.+?):(\d{1,9})(?:-(\d{1,9})|:(\d{1,9}))?:?$/;
const PRINTED_PLACE = /[^\s'"(]+\.py:\d+(?::\d+)?/g;
const TRACEBACK_LINE = /(?<=\.py)", line (?=\d)/g;
const FAILED_NODE = /Name:'([^']+)'|[Nn]ode \(([^)]+)\)|(?:with name|[Nn]ode:?) '([^']+)'/g;
const FAILED_KIND = /(\w+) node\. Name:'([^']+)'/g;
const PARSED_TENSOR = /While parsing node number \d+ \[\w+ -> \\?"([^"\\]+)/g;
const ONNX_LAYER = /\[ONNX Layer: ([^\]]+)\]/g;
const FOREIGN_NODE = /ForeignNode\[([^{}\n]*?)\.\.\.([^{}\n]*)\]/g;
const QUOTED_WORD = /['"]([\p{L}\p{N}_]+)['"]/gu;
const NAME_START = /(?<![\p{L}\p{N}])\S/gu;
const NAME_END = /(?<=\S)(?![\p{L}\p{N}])/gu;
const ALPHANUMERIC = /^[\p{L}\p{N}]+$/u;

const BY_TEXT = "containing this text";

const hiddenNames = new Map(data.names.hidden);
const captured = (text, pattern) => [...text.matchAll(pattern)].map((found) => found.slice(1).join(""));
const lookUp = (table, names) => names.flatMap((name) => table.get(name) ?? []);
const unquoted = (text) => text.replace(/^(["'`])(.+)\1$/s, "$2");

/** The names in one part, each with the ops that it stands for. */
class PartNames {
  constructor(name, index) {
    const { operands, kernels, regions } = data.names.parts[index];
    const table = (rows) => new Map(rows.map(([key, indexes]) => [key, indexes.map((at) => ops[at])]));
    Object.assign(this, { name, regions, operands: table(operands), kernels: table(kernels) });
    Object.assign(this, { ops: ops.filter((op) => op.part === index), nodes: new Map(), tensors: new Map() });
    for (const op of this.ops) {
      this.nodes.set(op.name, op).set(shortName(op), op);
      for (const output of op.outputs) this.tensors.set(output, op);
    }
    this.longest = [...this.nodes.keys(), ...this.tensors.keys()].reduce((most, key) => Math.max(most, key.length), 0);
  }

  /** Finds a name from ONNX Runtime's profile, or each node that its error quotes. */
  kernelsIn(text) {
    const kinds = new Map([...text.matchAll(FAILED_KIND)].map(([, kind, name]) => [name, kind]));
    const failed = captured(text, FAILED_NODE);
    return (failed.length ? failed : [text]).flatMap((quoted) => {
      const name = quoted.replace(/_kernel_time$/, "");
      const op = this.nodes.get(name);
      // A fused kernel may keep a node's name, but not its kind.
      return op && (kinds.get(name) ?? op.kind) === op.kind ? op : lookUp(this.kernels, [name]);
    });
  }

  /** Finds the nodes that a message or a TensorRT layer names. */
  mentionedIn(query) {
    const whole = [query, ...this.regions.filter(([name]) => query.includes(name)).map(([, layers]) => layers)].join(
      " ",
    );
    const text = captured(whole, FAILED_NODE).join(" ") || whole;
    const listed = lookUp(this.nodes, captured(text, ONNX_LAYER));
    const parsed = lookUp(this.tensors, captured(text, PARSED_TENSOR));
    if (listed.length || parsed.length) return listed.length ? listed : parsed;
    const spans = [...text.matchAll(FOREIGN_NODE)].flatMap(([, first, last]) => {
      const ids = [...this.#named(first), ...this.#named(last)].map((op) => op.id);
      return this.ops.slice(Math.min(...ids), Math.max(...ids) + 1);
    });
    return [...spans, ...this.#named(text)];
  }

  /** Nodes win over tensors, which may be mere operands. */
  #named(text) {
    const names = [...this.#within(text)];
    const nodes = lookUp(this.nodes, names);
    return nodes.length ? nodes : lookUp(this.tensors, [...names, ...captured(text, QUOTED_WORD)]);
  }

  /** Yields each name that stands between punctuation. Of two that overlap, the earlier wins, then the longer. */
  *#within(text) {
    const ends = new Set([...text.matchAll(NAME_END)].map((found) => found.index));
    let done = 0;
    for (const { index: start } of text.matchAll(NAME_START)) {
      for (let end = start + this.longest; start >= done && end > start; end--) {
        if (!ends.has(end)) continue;
        const name = text.slice(start, end);
        // "output" is also a word of any message, and "add_7" is a sibling of "add".
        const isTelling = !ALPHANUMERIC.test(name) && !/^\D_\d/.test(text.slice(end - 1, end + 2));
        if (!isTelling || !(this.nodes.has(name) || this.tensors.has(name))) continue;
        yield name;
        done = end;
      }
    }
  }
}

let partNames;

/** Returns the frames at a place such as "model.py:42", "model.py:42:7", "model.py:40-50" or "model.py". */
function framesAt(place) {
  const [, name, ...numbers] = place.match(PLACE) ?? (place.endsWith(".py") ? [place, place] : []);
  if (!name) return new Set();
  const [first = 0, last = numbers[0] ? first : Infinity, column] = numbers.map((text) => text && Number(text));
  const steps = (path) =>
    path
      .toLowerCase()
      .split(/[\\/]/)
      .filter((step) => step && step !== ".")
      .reverse();
  const ours = steps(name);
  const named = files.filter((file) => steps(file.name).every((step, at) => step === (ours[at] ?? step)));
  const covers = (frame) => {
    if (Math.max(frame.line, first) > Math.min(frame.lastLine, last)) return false;
    if (!column || !frame.endColumn) return true;
    return (frame.line < first || frame.column <= column) && (first < frame.lastLine || column < frame.endColumn);
  };
  return new Set(frames.filter((frame) => named.includes(frame.file) && covers(frame)));
}

/** Returns the modules that a path or a glob names, with their submodules. */
function modulesAt(pattern) {
  const translated = pattern.replace(/\[(!?)([^\]]+)\]|\*+|[^\w\s]/g, (text, not, choices) => {
    if (choices) return `[${not && "^"}${choices.replace(/[\\^]/g, "\\$&")}]`;
    return text[0] === "*" ? ".*" : text === "?" ? "." : `\\${text}`;
  });
  let glob;
  try {
    glob = new RegExp(`^${translated}\\.`, "s");
  } catch {
    // A range such as [9-0] names no module.
  }
  return new Set(modules.filter(({ path }) => `${path}.`.startsWith(`${pattern}.`) || glob?.test(`${path}.`)));
}

const withOrigin = (test) => (origins.some(test) ? ops.filter((op) => op.origins.some(test)) : []);

/** Returns a test of whether an origin has one of the frames anywhere in its call stack. */
function passingThrough(wanted) {
  const inside = new Set();
  for (const frame of wanted.size ? frames : []) if (wanted.has(frame) || inside.has(frame.caller)) inside.add(frame);
  return inside.size ? (origin) => inside.has(origin.stack[0]) : () => false;
}

function opText(op) {
  const operands = op.operands.flatMap((operand) => (isOp(operand) ? [] : [operand.name, operand.type]));
  return (op.text ??= [op.name, op.kind, op.outputs, op.types, operands, ...op.notes].flat().join("\n").toLowerCase());
}

function originText(origin) {
  const { module, frame } = origin;
  const texts = [origin.torchOp, `%${origin.fxNode}`, module.path, origin.className];
  return (origin.text ??= [...texts, frame?.file.name, frame?.function, frame?.start.text].join("\n").toLowerCase());
}

/** Returns a test of whether an op has a word in its text or its kernel's name, or is at a place that it names. */
function testOfWord(word) {
  const isThere = passingThrough(framesAt(word));
  const kernels = partNames.flatMap((part) => [...part.kernels].filter(([name]) => name.toLowerCase().includes(word)));
  const fused = new Set(kernels.flatMap(([, found]) => found));
  const hasIt = (origin) => isThere(origin) || originText(origin).includes(word);
  return (op) => opText(op).includes(word) || fused.has(op) || op.origins.some(hasIt);
}

/**
 * Returns what a query finds in all the entry points. `matches` has each op with the `reason` for it, and a `rank` that
 * is lower for a more exact reading of the query. `frames` and `isAbout` tell which of an op's origins was meant.
 */
function searchFor(query) {
  partNames ??= data.parts.map((name, index) => new PartNames(name, index));
  const text = unquoted(query.trim());
  const lower = text.toLowerCase();
  const spellings = [text, ...[...hiddenNames].filter(([, name]) => name === text).map(([alias]) => alias)];
  const inParts = (find) => partNames.flatMap(find);
  const places = new Set(text.replace(TRACEBACK_LINE, ":").match(PRINTED_PLACE));
  const printed = new Set([...places].flatMap((place) => [...framesAt(place)]));
  const [placed, named] = [framesAt(text), modulesAt(text)];
  const isFxNode = (origin) => text[0] === "%" && origin.fxNode === text.slice(1);
  const isInModule = (origin) => named.has(origin.module);
  const words = lower.split(/\s+/).map((word) => testOfWord(unquoted(word)));
  const stages = [
    {
      "with this name": inParts((part) => part.nodes.get(text) ?? lookUp(part.tensors, spellings).slice(0, 1)),
      "from this FX node": withOrigin(isFxNode),
      "at this place": withOrigin(passingThrough(placed)),
      "in this module": withOrigin(isInModule),
    },
    { "in this part": inParts((part) => (partNames.length > 1 && spellings.includes(part.name) ? part.ops : [])) },
    { "reading this tensor": inParts((part) => lookUp(part.operands, spellings)) },
    { "behind this kernel": inParts((part) => part.kernelsIn(text)) },
    { "named in this text": inParts((part) => part.mentionedIn(text)) },
    { "at the places in this text": withOrigin(passingThrough(printed)) },
    { "of this kind": ops.filter((op) => op.kind.toLowerCase() === lower) },
    { [BY_TEXT]: ops.filter((op) => words.every((test) => test(op))) },
  ];
  const matches = new Map();
  stages.forEach((stage, rank) => {
    for (const [reason, found] of Object.entries(stage)) {
      const match = { rank, reason };
      for (const op of found) if (!matches.has(op)) matches.set(op, match);
    }
  });
  return {
    matches,
    frames: placed.size ? placed : printed,
    isAbout: (origin) => isFxNode(origin) || isInModule(origin),
  };
}
