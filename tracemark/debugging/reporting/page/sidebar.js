// Draws the module tree, and the list of the lines that became ops.

const unfolded = new Set(modules.filter((module) => module.ops.size > ops.length / 2));
// The modules that are unfolded only to show where the selected op is.
const followed = new Set();
const makingLines = files.flatMap((file) => file.rows.filter((line) => line.made.size));
const moduleList = new VirtualList(byId("modules"), { render: moduleRow, pick: pickModule });
const lineList = new VirtualList(byId("lines"), { render: lineRow, pick: (line) => selectLine(line) });

function moduleRow(module) {
  const { heat } = state;
  const name = span("name", module.name || module.className || "(root)");
  const row = element(
    "div",
    isWithin(state.origin?.module, module) ? "related" : "",
    span("twisty", module.children.length > 0 && (unfolded.has(module) ? "▾" : "▸")),
    span("cut grow", name, " ", module.name && span("faint", module.className)),
    heatCell(heat, heat?.modules.get(module), heat?.largest.module) ?? span("figure", module.ops.size),
  );
  row.title = visible(`${module.path || "(root)"}: ${counted(module.ops.size, "op")}`);
  row.ariaLevel = module.depth + 1;
  if (module.children.length) row.ariaExpanded = unfolded.has(module);
  row.style.setProperty("--depth", module.depth);
  return row;
}

function pickModule(module, event) {
  if (event?.target.matches(".twisty") && module.children.length) return fold(module, unfolded.has(module));
  if (event) unfolded.add(module);
  update({ module, line: null });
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
    if (unfolded.has(module)) module.children.forEach(add);
  };
  add(modules[0]);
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
    heatCell(heat, heat?.lines.get(line), heat?.largest.line) ?? span("figure", line.made.size),
  );
  row.title = visible(`${line.file.name}:${line.number}: ${counted(line.made.size, "op")}`);
  return row;
}

panes.push((before) => {
  // The tree follows the selection, unless it is the tree that is being moved through.
  const follows = state.origin && state.origin !== before.origin && state.module === before.module;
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
  if (follows) moduleList.reveal(moduleList.items.indexOf(focus));

  const ordered = state.heat ? byHeat(makingLines, state.heat.lines) : makingLines;
  byId("lines-title").textContent = state.heat ? `Lines, by ${state.heat.name.toLowerCase()}` : "Lines";
  lineList.show(ordered, ordered.indexOf(state.line));
});
