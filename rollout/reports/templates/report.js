// Text from envs and models enters the page only as text nodes.
"use strict";

const PAGE = 20;
const PARTS = ["reasoning", "model", "action", "observation", "metadata"];
const TONES = { success: "good", miss: "muted", forfeited: "warn" };
const HIDDEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const byId = (id) => document.getElementById(id);
const episodes = JSON.parse(byId("data").textContent);
const [cell, result, search, list, more] = ["cell", "result", "search", "episodes", "more"].map(byId);
let matches = [];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const visible = (text) =>
  text.replace(HIDDEN, (code) => "\\u" + code.charCodeAt(0).toString(16).padStart(4, "0"));
const part = (name, text) =>
  element("div", `part ${name}`, element("small", "", name), element("pre", "", visible(text)));

function turn(title, step) {
  const reward = "reward" in step && element("span", "muted", `reward ${step.reward}`);
  const parts = PARTS.filter((name) => name in step).map((name) => part(name, step[name]));
  return element("div", "turn", element("h4", "", title, reward), ...parts);
}

function transcript(episode) {
  const { outcome, sample, attempts, seconds } = episode;
  const policy = cell.options[episode.cell + 1].text;
  const facts = [policy, outcome, `sample ${sample}`, count(attempts, "attempt"), `${seconds} s`].join(" · ");
  const body = element("div", "transcript", element("p", "muted", facts), part("task", episode.task));
  const skipped = (steps) =>
    steps && body.append(element("p", "notice muted", `${count(steps, "step")} left out`));
  if (episode.first) body.append(turn("Reset", episode.first));
  let reached = 0;
  for (const [number, step] of Object.entries(episode.steps)) {
    skipped(number - reached - 1);
    body.append(turn(`Step ${number}`, step));
    reached = Number(number);
  }
  skipped(episode.length - reached);
  if (episode.last) body.append(turn("Last turn, which made no step", episode.last));
  if (episode.error) body.append(element("pre", `notice ${tone(episode)}`, visible(episode.error)));
  return body;
}

const tone = (episode) => TONES[episode.result] ?? "bad";

function entry(episode) {
  const option = cell.options[episode.cell + 1];
  const reward = episode.reward === null ? "no reward" : `reward ${+episode.reward.toPrecision(4)}`;
  const summary = element(
    "summary", "",
    element("span", `badge ${tone(episode)}`, episode.result),
    element("span", "", element("i", `swatch s${option.dataset.series}`), option.text),
    element("code", "muted", `#${episode.sample} ${visible(episode.task)}`),
    element("small", "number", `${reward} · ${count(episode.length, "step")}`),
  );
  const details = element("details", "", summary);
  details.addEventListener("toggle", () => details.append(transcript(episode)), { once: true });
  return details;
}

function words(episode) {
  const turns = [episode.first, ...Object.values(episode.steps), episode.last];
  const texts = turns.flatMap((step) => Object.values(step ?? {}));
  return (episode.words ??= [episode.task, episode.error, ...texts].join("\n").toLowerCase());
}

function showMore() {
  const shown = list.children.length;
  list.append(...matches.slice(shown, shown + PAGE).map(entry));
  more.hidden = list.children.length === matches.length;
}

function filter() {
  const wanted = search.value.trim().toLowerCase();
  matches = episodes.filter((episode) =>
    (!cell.value || episode.cell === Number(cell.value)) &&
    (!result.value || episode.result === result.value) &&
    (!wanted || words(episode).includes(wanted)));
  byId("matches").textContent = count(matches.length, "episode");
  list.replaceChildren();
  showMore();
}

for (const name of [...new Set(episodes.map((episode) => episode.result))].sort()) {
  result.add(new Option(name));
}
cell.addEventListener("change", filter);
result.addEventListener("change", filter);
search.addEventListener("input", filter);
more.addEventListener("click", showMore);
filter();
