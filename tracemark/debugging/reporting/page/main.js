// Sets up the header, the tabs and the keyboard, and shows the view that the address names.

const MOST_NOTES = 2;

const searchBox = byId("search");
const tabs = [...byId("tabs").children];

function toggleTheme() {
  const isDark = state.theme ? state.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  go({ theme: isDark ? "light" : "dark" });
}

function showInterface() {
  byId("interface").querySelector("pre").textContent = state.entry.interface.map(visible).join("\n");
  byId("interface").showModal();
}

/** Shows a heat, under the entry point that it was measured in. */
function selectHeat(heat) {
  if (heat && heat !== state.heat) go({ ...(heat.entry !== state.entry && NO_FILTERS), heat, entry: heat.entry });
}

function climb(frames) {
  const stack = state.origin?.stack ?? [];
  const frame = stack[stack.indexOf(state.frame) + frames];
  if (frame) go({ frame });
}

const KEYS = new Map([
  ["/", () => searchBox.select()],
  ["j", () => opList.move(1)],
  ["k", () => opList.move(-1)],
  ["u", () => climb(1)],
  ["d", () => climb(-1)],
  ["h", () => selectHeat(heats[(heats.indexOf(state.heat) + 1) % heats.length])],
  ["s", toggleOrder],
  ["t", toggleTheme],
  ["i", showInterface],
  ["?", () => byId("keys").showModal()],
  ["Escape", () => go(NO_FILTERS)],
]);

document.addEventListener("keydown", (event) => {
  if (hasModifier(event) || document.querySelector("dialog[open]")) return;
  if (event.target === searchBox && ["Enter", "ArrowDown", "Escape"].includes(event.key)) {
    go({ ...(event.key === "Escape" && { query: "" }), ...turnTo("ops", event) });
    opList.view.focus();
  } else if (KEYS.has(event.key) && !event.target.matches("input, select")) KEYS.get(event.key)();
  else return;
  event.preventDefault();
});

searchBox.oninput = (event) => go({ query: searchBox.value, line: null, ...turnTo("ops", event) });
byId("theme").onclick = toggleTheme;
byId("show-interface").onclick = showInterface;
byId("show-keys").onclick = KEYS.get("?");
Object.assign(byId("back"), { hidden: !journal.isFramed, onclick: () => journal.back() });
for (const tab of tabs) tab.onclick = () => go({ pane: tab.value });
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => event.target.matches("dialog, .close") && dialog.close();
}
const entryNames = entryPoints.map(ownName);
fillSelect(byId("entry"), entryNames, (index) => go({ ...NO_FILTERS, query: state.query, entry: entryPoints[index] }));
byId("entry").hidden = entryPoints.length < 2;

panes.push(() => {
  const { entry, heat, missing } = state;
  const stale = files.filter((file) => file.hasChanged).length;
  const measured = [...new Set(heats.map((one) => one.entry.name))].join(" and ");
  const finding = heat?.summary ?? (measured && `only ${measured} was measured`);
  const summary = [counted(entry.ops.length, "op"), finding].filter(Boolean).join(" · ");
  refill(byId("summary"), stale > 0 && span("alarm", `${counted(stale, "source file")} changed · `), summary);
  byId("summary").title = visible(summary);
  byId("entry").selectedIndex = entryPoints.indexOf(entry);
  const offered = heats.length > 1 || !heat ? heats : [];
  refill(byId("heats"), ...offered.map((one) => choice("", one === heat, () => selectHeat(one), one.name)));
  if (searchBox.value !== state.query) searchBox.value = state.query;
  const notice = `This report has no ${missing.join(" and no ")}. The link may be for another version of the model.`;
  refill(byId("notice"), missing.length > 0 && notice);
  const note = (text) => span("", `Note: ${text}.`);
  refill(byId("notes"), ...folded("notes", heat?.notes ?? [], MOST_NOTES, note));
  document.documentElement.style.colorScheme = state.theme ?? "";
});

panes.push((before) => {
  const main = document.querySelector("main");
  const hadFocus = main.contains(document.activeElement);
  main.dataset.pane = state.pane;
  for (const tab of tabs) tab.ariaCurrent = String(tab.value === state.pane);
  if (hadFocus && state.pane !== before.pane) focusPane();
});

function focusPane() {
  const views = { model: "modules", source: "source", ops: "ops", details: "details" };
  byId(byId("tabs").checkVisibility() ? views[state.pane] : "ops").focus({ focusVisible: false });
}

showAddress(location.hash);
// In a notebook, the keyboard stays with the cell that is being edited.
if (!journal.isFramed) focusPane();
