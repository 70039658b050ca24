// Draws the module tree, the list of the lines that became ops, and the summary by precision.

const unfolded = new Set();
// The modules that are unfolded only to show where the selected op is.
const followed = new Set();
const moduleList = new VirtualList(byId("modules"), { render: moduleRow, pick: pickModule });
const lineList = new VirtualList(byId("lines"), {
  render: lineRow,
  pick: (line, event) => selectLine(line, turnTo("source", event)),
});
const precisionList = new VirtualList(byId("precisions"), { render: precisionRow, pick: pickPrecision });
const submodules = (module) => module.children.filter((child) => child.ops.size);

function moduleRow(module) {
  const { heat } = state;
  const hasChildren = submodules(module).length > 0;
  const stored = heat?.stored?.get(module);
  const name = span("name", module.name || module.className || "(root)");
  const row = element(
    "div",
    isWithin(state.origin?.module, module) ? "related" : "",
    span("twisty", hasChildren && (unfolded.has(module) ? "▾" : "▸")),
    span("cut grow", name, " ", module.name && span("faint", module.className)),
    stored > 0 && span("figure stored", byteSize(stored)),
    heatCell(heat, heat?.modules.get(module), heat?.largest.module) ?? span("figure", numeral(module.ops.size)),
  );
  row.title = visible(`${module.path || "(root)"}: ${counted(module.ops.size, "op")}`);
  row.ariaLevel = module.depth + 1;
  if (hasChildren) row.ariaExpanded = unfolded.has(module);
  row.style.setProperty("--depth", module.depth);
  return row;
}

function pickModule(module, event) {
  if (event?.target.matches(".twisty") && module.children.length) return fold(module, unfolded.has(module));
  if (event) unfolded.add(module);
  go({ module, line: null, ...turnTo("ops", event) });
}

function fold(module, isFolded) {
  followed.clear();
  unfolded[isFolded ? "delete" : "add"](module);
  drawModules();
}

function drawModules() {
  const rows = [];
  const add = (module) => {
    rows.push(module);
    if (unfolded.has(module)) submodules(module).forEach(add);
  };
  add(root);
  moduleList.show(rows, rows.indexOf(state.module));
}

moduleList.view.addEventListener("keydown", (event) => {
  const { module } = state;
  if (event.key === "ArrowRight") fold(module, false);
  else if (event.key !== "ArrowLeft") return;
  else if (unfolded.has(module) && module.children.length) fold(module, true);
  else pickModule(module.parent ?? module);
  event.preventDefault();
});

function lineRow(line) {
  const { heat } = state;
  const row = element(
    "div",
    line === state.origin?.frame?.start ? "related" : "",
    tail("name", linePlace(line)),
    span("cut grow faint", line.text?.trim()),
    heatCell(heat, heat?.lines.get(line), heat?.largest.line) ?? span("figure", numeral(line.made.size)),
  );
  row.title = visible(`${line.file.name}:${line.number}: ${counted(line.made.size, "op")}`);
  return row;
}

/** Returns the ops of each precision with their figure, the largest first. */
const byPrecision = remembering((entry, heat) => {
  const groups = Map.groupBy(
    entry.ops.filter((op) => op.precision),
    (op) => op.precision,
  );
  const counts = new Map([...groups].map(([precision, found]) => [precision, found.length]));
  const figures = heat ? totals(groups, heat, heat.ops) : new Map();
  return { rows: byHeat(byHeat([...groups.keys()], counts), figures), counts, figures };
});

function precisionRow(precision) {
  const { counts, figures } = byPrecision(state.entry, state.heat);
  const count = counts.get(precision);
  return element(
    "div",
    precision === state.op?.precision ? "related" : "",
    span("cut grow name", precision),
    span("figure", state.heat ? counted(count, "op") : numeral(count)),
    heatCell(state.heat, figures.get(precision), largest(figures)),
  );
}

function pickPrecision(precision, event) {
  go(event && precision === state.precision ? { precision: null } : { precision, line: null, ...turnTo("ops", event) });
}

const makingLines = remembering((entry, heat) => {
  const lines = sourceLines.filter((line) => line.made.size);
  return heat ? byHeat(lines, heat.lines) : lines;
});

panes.push((before) => {
  if (state.entry !== before.entry) {
    for (const module of modules) if (module.ops.size > root.ops.size / 2) unfolded.add(module);
  }
  // The tree follows the selection, unless it is the tree that is being moved through.
  const follows = state.origin && state.origin !== before.origin && state.module === (before.module ?? root);
  const focus = follows ? state.origin.module : state.module;
  if (follows || state.module !== before.module) {
    if (follows) for (const module of followed) unfolded.delete(module);
    followed.clear();
    for (let above = focus.parent; above; above = above.parent) {
      if (follows && !unfolded.has(above)) followed.add(above);
      unfolded.add(above);
    }
  }
  drawModules();
  if (follows || state.module !== before.module) moduleList.reveal(moduleList.items.indexOf(focus));
});

panes.push((before) => {
  const { entry, heat, line, precision } = state;
  const column = !heat ? "ops" : heat.stored ? "at peak" : heat.name.toLowerCase();
  for (const label of document.querySelectorAll(".column")) label.textContent = column;
  byId("stored-column").hidden = !heat?.stored;
  const lines = makingLines(entry, heat);
  lineList.show(lines, lines.indexOf(line));
  if (line !== before.line) lineList.reveal(lines.indexOf(line));
  const { rows } = byPrecision(entry, heat);
  byId("precision-group").hidden = !rows.length;
  precisionList.show(rows, rows.indexOf(precision));
});
