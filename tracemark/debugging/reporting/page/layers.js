// Draws the selected line's figure, and ranks the layers that share the line.

const MOST_LAYERS = 40;

/** Returns the layers that run a line, each with its origins there. */
const layersOf = remembering((entry, line) => {
  const frameOf = (origin) => origin.stack.find((frame) => frame.start === line);
  const found = [...new Set([...line.reached].flatMap((op) => op.origins))].filter(frameOf);
  // Calls from different places are different layers, as the two norms of a block are.
  const calls = Map.groupBy(found, (origin) => frameOf(origin).caller);
  const layers = new Map();
  for (const [layer, own] of [...calls.values()].flatMap(splitIntoLayers)) {
    layers.set(layer, (layers.get(layer) ?? []).concat(own));
  }
  return layers;
});

/** Pairs origins with the module around them all, or with each submodule of it that runs the same code as another. */
function splitIntoLayers(found) {
  let outer = found[0].module;
  for (const origin of found) while (!isWithin(origin.module, outer)) outer = outer.parent;
  const submodule = (module) => (module === outer || module.parent === outer ? module : submodule(module.parent));
  const groups = [...Map.groupBy(found, (origin) => submodule(origin.module)).values()];
  const stacks = groups.flatMap((group) => [...new Set(group.map((origin) => origin.stack[0]))]);
  return new Set(stacks).size < stacks.length ? groups.flatMap(splitIntoLayers) : [[outer, found]];
}

function layerChoices(line, layers) {
  const { heat } = state;
  const figures = heat ? totals(layers, heat, heat.origins) : new Map();
  const most = largest(figures);
  const render = (layer) => {
    const isCurrent = layer === state.module;
    const cell = heatCell(heat, figures.get(layer), most);
    const pick = () => go({ module: isCurrent ? root : layer });
    const className = `choice ${layers.get(layer).includes(state.origin) ? "related" : ""}`;
    return choice(className, isCurrent, pick, span("grow name", moduleName(layer)), cell);
  };
  return folded(`layers ${linePlace(line)}`, byHeat([...layers.keys()], figures), MOST_LAYERS, render, state.module);
}

panes.push((before) => {
  const { entry, heat, line } = state;
  const layers = line ? layersOf(entry, line) : new Map();
  const value = heat?.calls.get(line);
  byId("line-pane").hidden = layers.size < 2 && value === undefined;
  if (byId("line-pane").hidden) return;
  const facts = [layers.size > 1 && counted(layers.size, "layer"), value !== undefined && shareText(heat, value)];
  refill(byId("line-title"), span("cut", linePlace(line)), span("cut faint", facts.filter(Boolean).join(" · ")));
  refill(byId("line-work"), ...(heat?.lineRemarks.get(line) ?? []));
  refill(byId("layers"), ...(layers.size > 1 ? layerChoices(line, layers) : []));
  if (line !== before.line) byId("layers").scrollTop = 0;
});
