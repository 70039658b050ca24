// Draws the memory view's chart: the bytes of the activations that are live while each kernel runs.

const timeline = byId("timeline");
let momentIndex = -1;

const momentText = ({ kernel, bytes }) => `${byteSize(bytes)} during ${kernel}`;

function momentAt(event) {
  const { left, width } = timeline.getBoundingClientRect();
  const { length } = state.heat.timeline;
  return Math.min(Math.max(Math.floor(((event.clientX - left) / width) * length), 0), length - 1);
}

/** Selects the op of the kernel at an index, or of the next one in a direction that has an op. */
function selectMoment(index, step = 1) {
  const moments = state.heat.timeline;
  while (moments[index] && !moments[index].op) index += step;
  if (moments[index]) selectOp(moments[(momentIndex = index)].op);
}

function describeMoment(index = momentIndex) {
  const moment = state.heat.timeline[index];
  refill(byId("moment"), moment && momentText(moment));
}

timeline.onclick = (event) => selectMoment(momentAt(event));
timeline.onpointermove = (event) => describeMoment(momentAt(event));
timeline.onpointerleave = () => state.heat?.timeline && describeMoment();
timeline.onkeydown = (event) => {
  const last = state.heat.timeline.length - 1;
  const moves = { ArrowRight: [momentIndex + 1, 1], ArrowLeft: [momentIndex - 1, -1], Home: [0, 1], End: [last, -1] };
  if (!moves[event.key] || hasModifier(event)) return;
  selectMoment(...moves[event.key]);
  event.preventDefault();
};

function drawChart({ timeline: moments, total, beside }) {
  const steps = moments.map(({ bytes }) => `V${100 - (100 * bytes) / (total || 1)}h1`).join("");
  const area = drawing("path", { class: "area", d: `M0 100${steps}V100` });
  timeline.replaceChildren(picture(moments.length, 100, area, drawing("path", { class: "cursor" })));
  timeline.ariaValueMax = moments.length - 1;
  const peak = moments.findIndex(({ bytes }) => bytes === total);
  const others = Object.entries(beside).filter(([, bytes]) => bytes);
  refill(
    byId("memory-facts"),
    button("link", () => selectMoment(peak), `Peak ${byteSize(total)}`),
    ...others.map(([name, bytes]) => span("", span("faint", `${name} `), byteSize(bytes))),
  );
}

panes.push((before) => {
  const moments = state.heat?.timeline;
  byId("memory").hidden = !moments;
  if (!moments) return;
  if (state.heat !== before.heat) drawChart(state.heat);
  if (moments[momentIndex]?.op !== state.op) momentIndex = moments.findIndex(({ op }) => op === state.op);
  timeline.querySelector(".cursor").setAttribute("d", momentIndex < 0 ? "" : `M${momentIndex + 0.5} 0V100`);
  timeline.ariaValueNow = Math.max(momentIndex, 0);
  timeline.ariaValueText = momentIndex < 0 ? "no kernel" : visible(momentText(moments[momentIndex]));
  describeMoment();
});
