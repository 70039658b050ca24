// Sets up the header, the keyboard and the page's address, and makes the first selection.

const search = byId("search");

function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

function showInterface() {
  byId("interface").firstChild.textContent = state.entry.interface.map(visible).join("\n");
  byId("interface").showModal();
}

function climb(frames) {
  const stack = state.origin?.stack ?? [];
  const frame = stack[stack.indexOf(state.frame) + frames];
  if (frame) selectFrame(frame);
}

const KEYS = new Map([
  ["/", () => search.select()],
  ["j", () => opList.move(1)],
  ["k", () => opList.move(-1)],
  ["u", () => climb(1)],
  ["d", () => climb(-1)],
  ["s", toggleOrder],
  ["t", toggleTheme],
  ["i", showInterface],
  ["?", () => byId("keys").showModal()],
  ["Escape", clearFilters],
]);

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || document.querySelector("dialog[open]")) return;
  if (event.target === search && ["Enter", "ArrowDown", "Escape"].includes(event.key)) {
    if (event.key === "Escape") update({ query: "" });
    opList.view.focus();
  } else if (KEYS.has(event.key) && !event.target.matches("input, select")) KEYS.get(event.key)();
  else return;
  event.preventDefault();
});

search.oninput = () => update({ query: search.value, line: null });
byId("theme").onclick = toggleTheme;
byId("show-interface").onclick = showInterface;
byId("show-keys").onclick = KEYS.get("?");
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => event.target === dialog && dialog.close();
}
const namesOf = (items) => items.map((item) => item.name);
fillSelect(byId("entry"), namesOf(data.entryPoints), (index) => update({ entry: data.entryPoints[index] }));
fillSelect(byId("heat"), namesOf(heats), (index) => update({ heat: heats[index] }));
byId("entry").hidden = data.entryPoints.length < 2;
byId("heat").hidden = heats.length < 2;

const addressOf = (op) => `#${op.part}/${op.id}`;
const addressed = () => ops.find((op) => addressOf(op) === location.hash);
let addressTimer;

panes.push(() => {
  const stale = files.filter((file) => file.hasChanged).length;
  const summary = [counted(ops.length, "op"), state.heat?.summary].filter(Boolean).join(" · ");
  byId("summary").replaceChildren(
    span("", stale > 0 && span("alarm", `${counted(stale, "source file")} changed · `), summary),
  );
  byId("summary").title = visible(summary);
  byId("entry").selectedIndex = data.entryPoints.indexOf(state.entry);
  if (search.value !== state.query) search.value = state.query;
  // Browsers limit how often the address may change, and a held key would pass that.
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => state.op && history.replaceState(null, "", addressOf(state.op)), 200);
});

addEventListener("hashchange", () => addressed() && selectOp(addressed()));
const [firstFault] = state.heat?.faults ?? [];
const opening = addressed() ?? firstFault ?? (state.heat && byHeat(ops, state.heat.ops)[0]);
clearFilters();
if (opening) selectOp(opening);
opList.view.focus({ focusVisible: false });
