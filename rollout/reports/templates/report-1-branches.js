// Draws a group's tree, and an episode's chance of success from each step.
"use strict";

const LEAF_HEIGHT = 34; // px, as .leaves in the stylesheet
const CURVE_HEIGHT = 150;

function shape(tag, className, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries({ class: className, ...attributes })) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const line = (className, x1, y1, x2, y2) => shape("line", className, { x1, y1, x2, y2 });
const label = (x, y, anchor, text, more) => shape("text", "", { x, y, "text-anchor": anchor, ...more }, text);
const signed = (value) => (value > 0 ? "+" : "") + +value.toPrecision(2);
const signOf = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "muted");

// Numbers some of the steps from 0 to `last`, below the height `y`.
function stepAxis(last, x, y) {
  const least = Math.max(last / 6, 1);
  const gap = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  return Array.from({ length: Math.floor(last / gap) + 1 }, (_, at) => label(x(at * gap), y + 16, "middle", at * gap));
}

// `showStep` scrolls the transcript to a step.
function curveOf({ policy, success, finding, notes, lost_at: lostAt, points }, length, showStep) {
  const last = Math.max(length, lostAt ?? 0, points.at(-1)?.step ?? 0, 1);
  const [x, y] = [(step) => `${(100 * step) / last}%`, (chance) => CURVE_HEIGHT * (1 - chance)];
  const chart = shape("svg", "s0", { height: CURVE_HEIGHT, role: "img", "aria-label": finding });
  if (lostAt !== null) chart.append(shape("rect", "fall bad", { x: x(lostAt - 1), width: x(1), height: CURVE_HEIGHT }));
  for (const chance of [0, 0.5, 1]) {
    chart.append(line("grid", 0, y(chance), "100%", y(chance)), label(-10, y(chance) + 4, "end", `${chance * 100}%`));
  }
  chart.append(...stepAxis(last, x, CURVE_HEIGHT + 4), label("50%", CURVE_HEIGHT + 36, "middle", "steps kept"));
  const isKnown = ({ range }) => range[0] === range[1]; // or else it has unknown episodes
  for (const [at, to] of points.slice(1).entries()) {
    const from = points[at];
    if (!(isKnown(from) && isKnown(to))) continue;
    chart.append(line(to.step === lostAt ? "join bad" : "join", x(from.step), y(from.range[0]), x(to.step), y(to.range[0])));
  }
  const dense = points.length > 30;
  for (const { step, range: [least, most], interval: [low, high], episodes, said } of points) {
    const title = shape("title", "", {}, `After ${count(step, "step")}: ${said}, from ${count(episodes, "episode")}`);
    const point = shape("g", step === lostAt ? "point bad" : "point", {}, title);
    point.append(line(dense ? "whisker thin" : "whisker", x(step), y(low), x(step), y(high)));
    if (least < most) point.append(line("range", x(step), y(least), x(step), y(most)));
    else point.append(shape("circle", "", { cx: x(step), cy: y(least), r: dense ? 2.5 : 4.5 }));
    point.addEventListener("click", () => showStep(step));
    chart.append(point);
  }
  const jump = lostAt !== null && element("button", "", `Go to step ${lostAt}`);
  if (jump) jump.addEventListener("click", () => showStep(lostAt));
  return element(
    "div", "curve",
    element("h4", "", "Chance of success"),
    marked("small", "", `${policy} plays on. A success is ${success}. Bars are 95% intervals.`),
    element("div", "chart", chart),
    marked("p", lostAt === null ? "" : "bad", finding),
    jump,
    ...notes.map((note) => marked("small", "note", note)),
  );
}

// Each leaf comes below its parent, the latest fork first, so that no two lines cross.
function inTreeOrder(leaves) {
  const samples = new Set(leaves.map((leaf) => leaf.sample));
  const withBranches = (parent) => [
    parent,
    ...leaves.filter((leaf) => leaf.from?.[0] === parent.sample).sort((a, b) => b.from[1] - a.from[1]).flatMap(withBranches),
  ];
  return leaves.filter((leaf) => !samples.has(leaf.from?.[0])).flatMap(withBranches);
}

// For each leaf that this one's path runs along, the step at which the path leaves it.
function pathOf(leaves, sample) {
  const ends = new Map();
  let [leaf, end] = [leaves.find((each) => each.sample === sample), Infinity];
  while (leaf && !ends.has(leaf)) {
    ends.set(leaf, end);
    const from = leaf.from;
    [leaf, end] = [leaves.find((each) => each.sample === from?.[0]), from?.[1]];
  }
  return ends;
}

function treeOf({ tree, sample }) {
  const leaves = inTreeOrder(tree);
  const path = pathOf(leaves, sample);
  const last = Math.max(1, ...leaves.map((leaf) => leaf.length));
  const [x, y] = [(step) => `${(100 * step) / last}%`, (leaf) => LEAF_HEIGHT * (leaves.indexOf(leaf) + 0.5)];
  const height = LEAF_HEIGHT * leaves.length;
  const chart = shape("svg", "", { height, role: "img", "aria-label": "The group's tree" }, ...stepAxis(last, x, height));
  const rows = element("div", "leaves");
  for (const leaf of leaves) {
    const [start, parent] = [leaf.from?.[1] ?? 0, leaves.find((each) => each.sample === leaf.from?.[0])];
    if (path.has(leaf)) {
      if (parent) chart.prepend(line("path", x(start), y(parent), x(start), y(leaf)));
      chart.prepend(line("path", x(start), y(leaf), x(Math.min(path.get(leaf), leaf.length)), y(leaf)));
    }
    if (parent) chart.append(line("limb muted", x(start), y(parent), x(start), y(leaf)));
    for (const [from, to, advantage] of leaf.stretches) {
      chart.append(line(`limb ${signOf(advantage)}`, x(from), y(leaf), x(to), y(leaf)));
      if (advantage !== null && to - from >= last / 7) chart.append(label(x((from + to) / 2), y(leaf) - 7, "middle", signed(advantage)));
    }
    const score = element("span", `badge ${tone(leaf)}`, leaf.reward === null ? leaf.result : figure(leaf.reward));
    const link = element("a", "leaf", `#${leaf.sample}`, score);
    link.href = `?${new URLSearchParams({ episode: leaf.id })}#transcripts`;
    link.dataset.episode = leaf.id;
    if (leaf.sample === sample) link.ariaCurrent = "true";
    rows.append(link);
  }
  for (const leaf of leaves) {
    const parent = leaves.find((each) => each.sample === leaf.from?.[0]);
    chart.append(shape("circle", "muted", { cx: x(leaf.from?.[1] ?? 0), cy: y(parent ?? leaf), r: 4 }));
  }
  return element(
    "div", "tree",
    element("h4", "", "The group's tree"),
    element("small", "", "Each line is a leaf's own steps, with their advantage. Its score is at the right."),
    element("div", "limbs", element("div", "", chart), rows),
  );
}

// How many of an episode's first steps another leaf has too.
function sharedSteps({ tree = [], sample, branched_from: from }) {
  return Math.max(from?.[1] ?? 0, ...tree.filter((leaf) => leaf.from?.[0] === sample).map((leaf) => leaf.from[1]));
}
