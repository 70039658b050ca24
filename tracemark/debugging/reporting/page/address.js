// Keeps the whole view in the page's address. Every change is written as an address and then read from it, so a click,
// Back, a reload and a copied link all reach a view in the same way.

/** A field whose value is one of the `items`, and is written as its name. */
function named(items, nameOf = String, isWritten = () => true) {
  const write = (item) => nameOf(item).toWellFormed();
  return { isWritten, write, read: (text) => items.find((item) => write(item) === text) };
}

/** A field whose value is one of a list that depends on the view, and is written as its index. */
const numbered = (itemsOf) => ({
  isWritten: (view) => itemsOf(view)?.length > 1,
  write: (item, view) => itemsOf(view).indexOf(item),
  read: (text, view) => itemsOf(view)?.find((_, index) => String(index) === text),
});

const ownName = (item) => item.name;

// An op goes by its name, which a link to another version of the model is unlikely to have by chance.
const opsByName = new Map();
for (const op of ops) {
  const name = `${data.parts.length > 1 ? `${data.parts[op.part]}/` : ""}${shortName(op)}`.toWellFormed();
  opsByName.set((op.linkName = opsByName.has(name) ? `${name}~${op.id}` : name), op);
}

/** The fields of an address, each after those that it depends on. One that has its default is left out. */
const FIELDS = {
  entry: named(entryPoints, ownName, () => entryPoints.length > 1),
  heat: named(heats, (heat) => heat.name.toLowerCase()),
  module: named(modules, (module) => module.path),
  line: named(sourceLines, (line) => `${line.file.name}:${line.number}`),
  precision: named([...new Set(ops.map((op) => op.precision))]),
  query: { write: String, read: String },
  order: named(["heat", "run"]),
  op: { write: (op) => op.linkName, read: (text) => opsByName.get(text) },
  origin: numbered((view) => view.op?.origins),
  frame: numbered((view) => (view.origin ?? view.op?.origins[0])?.stack),
  file: named(files, ownName, (view) => view.file !== view.frame?.file),
  pane: named(["model", "source", "ops", "details"]),
  theme: named(["light", "dark"]),
};

function addressOf(view) {
  const fields = new URLSearchParams();
  for (const [key, { write, isWritten }] of Object.entries(FIELDS)) {
    const value = view[key] ?? DEFAULTS[key];
    if (value !== DEFAULTS[key] && (isWritten?.(view) ?? true)) fields.set(key, write(value, view));
  }
  return `#${String(fields).replace(/%2F|%3A/g, decodeURIComponent)}`;
}

/** Shows the view at an address. What the report lacks of it is listed in `missing`, and no other op stands in. */
function showAddress(address) {
  const [fields, asked, missing] = [new URLSearchParams(address.slice(1)), {}, []];
  for (const [key, { read }] of Object.entries(FIELDS)) {
    if (!fields.has(key)) continue;
    const value = read(fields.get(key), asked);
    if (value !== undefined) asked[key] = value;
    else if (asked.op !== null) missing.push(`${key} “${fields.get(key)}”`);
    if (key === "op") asked.op ??= null;
  }
  for (const key of fields.keys()) if (!Object.hasOwn(FIELDS, key)) missing.push(`“${key}”`);
  const before = { ...state };
  Object.assign(state, completed(asked), { missing });
  draw(before);
}

/** Changes the view. The selection stays as far as the changes allow. */
function go(changes) {
  const asked = { ...state, ...changes };
  const isRefiltered =
    !("op" in changes) && ["entry", "heat", ...Object.keys(NO_FILTERS)].some((key) => key in changes);
  if (isRefiltered && (changes.query || changes.heat || !completed(asked).shown.includes(state.op))) delete asked.op;
  const isReselected = "op" in changes || asked.op !== state.op || changes.line || changes.module?.parent;
  // Each of these is part of the one before it, so it is chosen again when that one is.
  let isOutdated = isReselected;
  for (const key of ["origin", "frame", "file"]) if ((isOutdated ||= key in changes)) asked[key] = changes[key];
  const before = addressOf(state);
  showAddress(addressOf(asked));
  if (addressOf(state) !== before) journal.record(before);
}

/**
 * Records the views for Back. A run of moves through one list, or of letters in the search, is one step.
 * A page in a notebook has no address of its own, and must leave the notebook's history alone, so it keeps a list.
 */
class Journal {
  isFramed = location.protocol === "about:";
  earlier = [];
  #gesture = null;
  #lastGesture = null;
  #isKeyHeld = false;
  #isBehind = false;

  constructor() {
    const listen = (type, listener) => addEventListener(type, listener, { capture: true });
    listen("keydown", (event) => {
      this.#isKeyHeld = event.repeat;
      this.#gesture = event.repeat || /^(Arrow.*|Page.*|[jkud])$/.test(event.key) ? event.target : null;
    });
    listen("input", (event) => (this.#gesture = event.target.type === "search" ? event.target : null));
    listen("click", () => (this.#gesture = null));
    listen("focusin", () => (this.#lastGesture = null));
    for (const type of ["keyup", "blur"]) listen(type, () => this.#catchUp(false));
    listen("popstate", () => this.#open(location.hash));
  }

  record(before) {
    const isNewStep = !this.#gesture || this.#gesture !== this.#lastGesture;
    this.#lastGesture = this.#gesture;
    if (this.isFramed) {
      if (isNewStep) this.earlier.push(before);
      byId("back").disabled = false;
    } else if (isNewStep) history.pushState(null, "", addressOf(state));
    else {
      this.#isBehind = true;
      this.#catchUp(this.#isKeyHeld);
    }
  }

  back() {
    if (this.earlier.length) this.#open(this.earlier.pop());
    byId("back").disabled = !this.earlier.length;
  }

  /** Browsers limit how often the address may change, so it waits for a held key to come up. */
  #catchUp(isKeyHeld) {
    this.#isKeyHeld = isKeyHeld;
    if (isKeyHeld || !this.#isBehind) return;
    this.#isBehind = false;
    history.replaceState(null, "", addressOf(state));
  }

  #open(address) {
    [this.#lastGesture, this.#isBehind] = [null, false];
    showAddress(address);
  }
}

const journal = new Journal();

/** Returns the change that turns to a pane after a click or Enter, on a screen that has room for only one. */
const turnTo = (pane, event) => (event && byId("tabs").checkVisibility() ? { pane } : {});
