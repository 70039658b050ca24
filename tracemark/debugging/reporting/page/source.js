// Draws the source file, with the ops of each line beside it.

const MOST_HINTED_KINDS = 3;
// In pixels.
const MARGIN = 24;
const ENOUGH_OF_A_MARK = 200;

const sourceList = new VirtualList(byId("source"), {
  render: sourceRow,
  pick: pickLine,
  canPick: (line) => line.reached.size > 0,
  refit: revealMark,
});

function pickLine(line, event) {
  const offset = event && clickedOffset(event);
  if ((offset === undefined || !selectExpression(line, offset)) && line.reached.size) selectLine(line);
}

function sourceRow(line) {
  const { heat, frame } = state;
  const own = heat?.lines.get(line);
  const cell = heatCell(heat, own ?? heat?.calls.get(line), heat?.largest.line, own === undefined ? "called" : "");
  const others = state.op?.origins.map((origin) => origin.frame) ?? [];
  const row = element(
    "div",
    line.made.size ? "live makes" : line.reached.size ? "live calls" : "",
    span("gutter", cell, span("figure", line.number)),
    codeOf(line, frame, others),
    line.reached.size > 0 && span("hint", hintFor(line)),
  );
  row.classList.toggle("current", line === frame?.start);
  row.classList.toggle("after-gap", line.number > 1 && !line.file.lines.has(line.number - 1));
  row.ariaSelected = String(line === state.line);
  return row;
}

function hintFor(line) {
  if (line.hint) return line.hint;
  const costliestFirst = [...line.made].sort((one, other) => other.cost - one.cost);
  const kinds = [...Map.groupBy(costliestFirst, (op) => op.kind)].map(([kind, { length }]) =>
    length > 1 ? `${kind} ×${length}` : kind,
  );
  const called = line.reached.size - line.made.size;
  const rest = [kinds.length > MOST_HINTED_KINDS && "…", called && `${counted(called, "op")} inside`];
  return (line.hint = [...kinds.slice(0, MOST_HINTED_KINDS), ...rest].filter(Boolean).join(", "));
}

/** Returns where in its line's text a click fell, if it fell on the text. */
function clickedOffset(event) {
  const code = event.target.closest("code");
  const caret = code && document.caretPositionFromPoint?.(event.clientX, event.clientY);
  if (!caret || !code.contains(caret.offsetNode)) return undefined;
  const range = new Range();
  range.setStart(code, 0);
  range.setEnd(caret.offsetNode, caret.offset);
  // The caret goes to the nearer side of the character.
  return range.toString().length - (range.getBoundingClientRect().right > event.clientX ? 1 : 0);
}

function fileLabel(file) {
  const flag = file.availability === "matching" ? "" : `  (${file.availability})`;
  return file.name + flag;
}

fillSelect(byId("file"), files.map(fileLabel), (index) => go({ file: files[index] }));

panes.push((before) => {
  const { file, frame } = state;
  const caveat = file ? file.caveat && `${file.shortName}: ${file.caveat}.` : "The program carried no stack traces.";
  Object.assign(byId("caveat"), { hidden: !caveat, textContent: visible(caveat ?? "") });
  if (!file) return;
  byId("file").selectedIndex = files.indexOf(file);
  const candidates = [frame?.start, state.line, file.rows.find((line) => line.reached.size)];
  const target = file.rows.indexOf(candidates.find((line) => line?.file === file));
  const widthOf = (line) => (line.text?.length ?? 0) + hintFor(line).length;
  file.width ??= file.rows.reduce((widest, line) => Math.max(widest, widthOf(line)), 0);
  sourceList.show(file.rows, target, `calc(${file.width}ch + 140px)`);
  if (frame === before.frame && file === before.file && state.line === before.line) return;
  sourceList.reveal(target);
  revealMark();
});

/** Scrolls sideways as little as shows the marked expression, or the start of a long one. */
function revealMark() {
  const { view } = sourceList;
  view.scrollLeft = 0;
  const mark = view.querySelector("mark:not(.also)")?.getBoundingClientRect();
  if (!mark) return;
  const [left, right] = [view.querySelector(".gutter"), view].map((one) => one.getBoundingClientRect().right);
  const end = Math.min(mark.right, mark.left + ENOUGH_OF_A_MARK);
  view.scrollLeft = Math.min(end - right + MARGIN, mark.left - left - MARGIN);
}
