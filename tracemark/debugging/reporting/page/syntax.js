// Colours Python, and marks ranges of it. Columns count characters, where JavaScript counts UTF-16 units.

const KEYWORDS =
  "and as assert async await break class continue def del elif else except finally for from global if import in is " +
  "lambda nonlocal not or pass raise return try while with yield None True False";
const TOKEN = new RegExp(
  [
    String.raw`(?<comment>#.*)`,
    String.raw`(?<string>"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')`,
    String.raw`\b(?<number>\d[\w.]*)`,
    String.raw`\b(?<keyword>${KEYWORDS.replaceAll(" ", "|")})\b`,
  ].join("|"),
  "g",
);

/** Gives each line its `tokens`. No string runs on over a gap in the lines, nor from one embedded line to the next. */
function tokenize(file) {
  const runs = [];
  for (const line of file.rows) {
    if (file.availability !== "embedded" && file.lines.has(line.number - 1)) runs.at(-1).push(line);
    else runs.push([line]);
  }
  for (const lines of runs) {
    let [row, rowStart] = [0, 0];
    for (const line of lines) line.tokens = [];
    const text = lines.map((line) => line.text ?? "").join("\n");
    for (const found of text.matchAll(TOKEN)) {
      const kind = Object.keys(found.groups).find((name) => found.groups[name] !== undefined);
      const end = found.index + found[0].length;
      for (; ; row++) {
        const rowEnd = rowStart + (lines[row].text?.length ?? 0);
        if (found.index < rowEnd) lines[row].tokens.push({ kind, start: found.index - rowStart, end: end - rowStart });
        if (end <= rowEnd) break;
        rowStart = rowEnd + 1;
      }
    }
  }
}

/** Returns the piece of a line that a frame covers, or null. A frame with no end column covers the rest. */
function coveredBy(frame, line) {
  if (frame.file !== line.file || line.number < frame.line || line.number > frame.lastLine || !line.text) return null;
  const offset = (column) => [...line.text].slice(0, column - 1).join("").length;
  return {
    start: line.number === frame.line && frame.column ? offset(frame.column) : Math.max(line.text.search(/\S/), 0),
    end: line.number === frame.lastLine && frame.endColumn ? offset(frame.endColumn) : line.text.length,
  };
}

/** Renders the line from `start` on, with `frame` marked, and the `others` faintly. */
function codeOf(line, frame, others = [], start = 0) {
  if (!line.tokens) tokenize(line.file);
  const text = line.text ?? "";
  const marks = [frame, ...others].map((one) => one && coveredBy(one, line));
  const edges = [...marks, ...line.tokens].flatMap((range) => (range ? [range.start, range.end] : []));
  const cuts = [...new Set([start, ...edges.filter((at) => at > start && at < text.length), text.length])];
  cuts.sort((one, other) => one - other);
  const code = element("code");
  let [holder, held] = [code, -1];
  cuts.slice(0, -1).forEach((at, index) => {
    const holds = (range) => range && range.start <= at && at < range.end;
    const marked = Math.min(marks.findIndex(holds), 1);
    if (marked !== held) holder = marked < 0 ? code : code.appendChild(element("mark", marked ? "also" : ""));
    held = marked;
    holder.append(span(line.tokens.find(holds)?.kind, text.slice(at, cuts[index + 1])));
  });
  return code;
}
