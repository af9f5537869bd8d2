// Draws episodes. Text from envs and models enters the page only as text nodes.
"use strict";

const TONES = { success: "good", miss: "muted", forfeited: "warn" };
const FOLDED = ["reasoning", "raw observation", "tools"];
const ENDS_A_CALL = ["call", "action", "observation", "answer"];
const HIDDEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const BETWEEN_WORDS = String.raw`[\s"':=,{}\[\]\\]`; // as in catalogue.py

const byId = (id) => document.getElementById(id);
const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const figure = (value) => String(+value.toPrecision(4));
const tone = (episode) => TONES[episode.result] ?? "bad";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// Its words in order, whatever punctuation is between them. A number must be whole.
function patternOf(query) {
  const words = query.slice(0, 500).split(new RegExp(BETWEEN_WORDS)).filter(Boolean);
  if (!words.length) return null;
  const escaped = words.map((word) => word.replace(/[$()*+.?^|]/g, "\\$&"));
  const whole = /\d$/.test(words.at(-1)) ? "(?!\\d)" : "";
  return new RegExp(`(${escaped.join(`${BETWEEN_WORDS}+`)}${whole})`, "i");
}

function marked(tag, className, text, pattern) {
  const safe = text.replace(HIDDEN, (code) => "\\u" + code.charCodeAt(0).toString(16).padStart(4, "0"));
  const made = element(tag, className);
  for (const [at, piece] of (pattern ? safe.split(pattern) : [safe]).entries()) {
    made.append(at % 2 ? element("mark", "", piece) : piece);
  }
  return made;
}

function part([kind, text], pattern) {
  const className = `part ${kind.replace(" ", "-")}`;
  if (kind === "image") {
    const image = Object.assign(element("img", ""), { src: text, alt: "An image from the env" });
    return element("div", className, element("small", "", kind), image);
  }
  let body = marked("pre", "", text, pattern);
  if (FOLDED.includes(kind)) {
    body = element("details", "", element("summary", "muted", count(text.length, "character")), body);
    body.open = Boolean(pattern?.test(text));
  }
  return element("div", className, element("small", "", kind), body);
}

// A side call is indented, with its messages and its reply.
function partsOf(parts, pattern) {
  const drawn = [];
  let aside = null;
  for (const each of parts) {
    if (ENDS_A_CALL.includes(each[0])) aside = null;
    if (each[0] === "side call") drawn.push((aside = element("div", "aside")));
    if (aside) aside.append(part(each, pattern));
    else drawn.push(part(each, pattern));
  }
  return drawn;
}

// A file is shown as text, whatever it is. Its download has a type that no browser displays.
function fileOf({ name, kind, size, target, left_out, text, base64 }, pattern) {
  const what = { file: count(size ?? 0, "byte"), link: `link to ${target}` }[kind] ?? kind;
  const note = left_out ? `${what} · left out: ${left_out}` : what;
  const head = [marked("code", "", name, pattern), marked("small", "muted", note)];
  if ((text ?? base64) === undefined) return element("div", "file", ...head);
  const details = element("details", "file", element("summary", "", ...head));
  const fill = () => {
    const bytes = base64 && Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));
    const href = URL.createObjectURL(new Blob([text ?? bytes], { type: "application/octet-stream" }));
    const link = Object.assign(element("a", "", "Download"), { href, download: name.split("/").at(-1) });
    details.append(link, marked("pre", "", text ?? new TextDecoder().decode(bytes), pattern));
  };
  details.addEventListener("toggle", fill, { once: true });
  details.open = Boolean(pattern?.test(text ?? ""));
  return details;
}

function filesOf({ entries, incomplete }, pattern) {
  const notice = incomplete && marked("p", "notice warn", `These are incomplete: ${incomplete}.`);
  const files = [...entries].sort((a, b) => (a.name < b.name ? -1 : 1)).map((each) => fileOf(each, pattern));
  return element("div", "turn", element("h4", "", "Files that it wrote"), notice, ...files);
}

function policyOf(key) {
  const { name = key, series = 0 } = [...byId("cell").options].find((each) => each.value === key)?.dataset ?? {};
  return element("span", "name", element("i", `swatch s${series}`), element("bdi", "", name));
}

// `point` is the chance of success after the step.
function headingOf({ title, player, reward, advantage }, { point, isShared, isLost }) {
  return element(
    "h4", "", title,
    player !== undefined && marked("span", "badge s3", player),
    reward !== undefined && marked("span", "muted", `reward ${reward}`),
    advantage !== undefined && element("span", signOf(advantage), `advantage ${signed(advantage)}`),
    isShared && element("span", "badge s0", "shared"),
    point && element("span", "muted", point.said),
    isLost && element("span", "badge bad", "lost here"),
  );
}

function transcript(episode, pattern) {
  const { id, outcome, attempts, seconds, version, players, branched_from: from, curves = [] } = episode;
  const fork = from && `forked from #${from[0]} after ${count(from[1], "step")}`;
  const facts = [id, outcome, version !== null && `version ${version}`, count(attempts, "attempt"), `${seconds} s`, fork];
  const said = marked("p", "muted", facts.filter(Boolean).join(" · "), pattern);
  const body = element("div", "transcript", said, part(["task", episode.task], pattern));
  if (players) body.append(part(["players", players], pattern));
  const [turns, shared] = [new Map(), sharedSteps(episode)];
  const skipped = (steps) =>
    steps > 0 && body.append(element("p", "notice muted", `${count(steps, "step")} left out`));
  let reached = 0;
  for (const [number, section] of Object.entries(episode.sections)) {
    skipped(number - reached - 1);
    reached = Number(number);
    const point = curves[0]?.points.find((each) => each.step === reached);
    const marks = { point, isShared: 0 < reached && reached <= shared, isLost: curves[0]?.lost_at === reached };
    const className = marks.isLost ? "turn lost" : marks.isShared ? "turn shared" : "turn";
    turns.set(reached, element("div", className, headingOf(section, marks), ...partsOf(section.parts, pattern)));
    body.append(turns.get(reached));
  }
  skipped(episode.length - reached);
  if (episode.notes?.length) {
    body.append(element("div", "turn", element("h4", "", "Notes"), ...partsOf(episode.notes, pattern)));
  }
  if (episode.files?.entries.length || episode.files?.incomplete) body.append(filesOf(episode.files, pattern));
  if (episode.error) body.append(marked("pre", `notice ${tone(episode)}`, episode.error, pattern));
  const showStep = (step) => (turns.get(step) ?? turns.get(reached))?.scrollIntoView();
  const drawings = curves.map((curve) => curveOf(curve, episode.length, showStep));
  if (episode.tree?.length) drawings.push(treeOf(episode));
  if (!drawings.length) return body;
  return element("div", "branched", element("div", "", element("div", "drawings", ...drawings), body));
}

const badge = (episode, pattern) => marked("span", `badge ${tone(episode)}`, episode.result, pattern);

function scoreOf(episode) {
  const reward = episode.reward === null ? "no reward" : `reward ${figure(episode.reward)}`;
  const version = episode.version === null ? "" : `v${episode.version} · `;
  const curve = episode.curves?.length || episode.has_curve ? "curve · " : "";
  return element("small", "number", `${curve}${version}${reward} · ${count(episode.length, "step")}`);
}

// An item is one episode, or two of one task with each policy's mean on it.
function summaryOf({ episodes: [episode, other], means }, pattern) {
  if (!other) {
    const task = marked("code", "muted", `#${episode.sample} ${episode.task}`, pattern);
    return element("summary", "", badge(episode, pattern), policyOf(episode.cell), task, scoreOf(episode));
  }
  const ahead = means[0] > means[1];
  return element(
    "summary", "",
    element("span", "badge muted", `${ahead ? "+" : ""}${figure(means[0] - means[1])}`),
    policyOf((ahead ? episode : other).cell),
    marked("code", "muted", episode.task, pattern),
    element("small", "number", means.map(figure).join(" vs ")),
  );
}

function bodyOf(episodes, pattern) {
  if (episodes.length === 1) return transcript(episodes[0], pattern);
  const side = (episode) => {
    const head = element("p", "side", policyOf(episode.cell), badge(episode, pattern), scoreOf(episode));
    return element("div", "", head, transcript(episode, pattern));
  };
  return element("div", "sides", ...episodes.map(side));
}
