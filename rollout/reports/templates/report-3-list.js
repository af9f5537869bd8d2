// The list of episodes. All that decides it is in the address, so a reload or Back shows the same.

const FILTERS = ["cell", "result", "q"];
const KEYS = [...FILTERS, "versus", "episode"];
const FOLLOW_EVERY = 500; // ms

const source = byId("data") ? sourceInPage(JSON.parse(byId("data").textContent)) : sourceOnServer;
const [list, more] = ["episodes", "more"].map(byId);
let shown = { entries: new Map() };
let search = null;

function addressed() {
  const query = new URLSearchParams(location.search);
  return Object.fromEntries(KEYS.map((key) => [key, query.get(key) ?? ""]));
}

function go(changes, method = "pushState") {
  const given = Object.entries({ ...addressed(), ...changes }).filter(([, value]) => value);
  history[method](null, "", `?${new URLSearchParams(given)}#transcripts`);
  search = location.search;
}

function entry(item, view) {
  const { id } = item.episodes[0];
  const details = element("details", "episode", summaryOf(item, view.pattern));
  details.name = "episode"; // so that one is open at a time
  details.addEventListener("toggle", async () => {
    if (view !== shown) return;
    const open = addressed().episode;
    if (details.open && open !== id) go({ episode: id });
    if (!details.open && open === id && !list.querySelector(".episode[open]")) go({ episode: "" });
    if (details.open && details.children.length === 1) {
      const episodes = await Promise.all(item.episodes.map(source.whole));
      details.replaceChildren(details.firstChild, bodyOf(episodes, view.pattern));
      if (details === view.opened || details.getBoundingClientRect().top < 0) details.scrollIntoView();
    }
  });
  view.entries.set(id, details);
  return details;
}

const unseen = (items, view) => items.filter((item) => !view.entries.has(item.episodes[0].id));

function showCount(view, total) {
  const noun = view.state.versus ? "task" : "episode";
  const found = count(total ?? view.found, noun);
  byId("matches").textContent = total === null && view.next ? `${found} so far` : found;
  more.hidden = !view.next;
}

async function showMore(view) {
  const enough = view.found + PAGE;
  more.hidden = true;
  do {
    const page = await source.list(view.state, view.next);
    if (view !== shown) return;
    if (!view.entries.size) list.replaceChildren();
    list.append(...unseen(page.items, view).map((item) => entry(item, view)));
    if (page.open && !view.opened) {
      view.opened = view.entries.get(page.open.episodes[0].id) ?? entry(page.open, view);
      if (!view.opened.isConnected) list.prepend(view.opened);
      view.opened.open = true;
    }
    Object.assign(view, { next: page.next, found: view.found + page.items.length });
    showCount(view, page.total);
  } while (view.next && view.found < enough);
}

function show() {
  search = location.search;
  const state = addressed();
  for (const key of FILTERS) if (byId(key).value !== state[key]) byId(key).value = state[key];
  byId("versus").hidden = !state.versus;
  byId("versus").firstChild.replaceChildren(
    "The tasks on which ", policyOf(state.cell), " and ", policyOf(state.versus),
    " disagree, the widest first. Each names the one ahead.");
  shown = { state, pattern: patternOf(state.q), entries: new Map(), next: 0, found: 0 };
  return showMore(shown);
}

// A list that is being read or pointed at stays put, and one with an open episode only grows.
async function showNew() {
  const view = shown;
  const pointedAt = list.matches(":hover");
  if (!(pointedAt || list.querySelector(".episode[open]") || view.found > PAGE)) return show();
  const page = await source.list({ ...view.state, episode: "" }, 0);
  if (view !== shown) return;
  const known = page.items.findIndex((item) => view.entries.has(item.episodes[0].id));
  view.behind = pointedAt || known < 0 || Boolean(view.state.versus);
  if (!view.behind) list.prepend(...page.items.slice(0, known).map((item) => entry(item, view)));
  if (page.total !== null) showCount(view, page.total);
}

async function showFigures() {
  const page = new DOMParser().parseFromString(await (await ask(".")).text(), "text/html");
  for (const selector of ["header", "#figures"]) {
    document.querySelector(selector).replaceWith(page.querySelector(selector));
  }
  for (const id of ["cell", "result"]) {
    const [menu, fresh] = [byId(id), page.getElementById(id)];
    if (menu.options.length !== fresh.options.length) {
      menu.replaceChildren(...fresh.options);
      menu.value = addressed()[id];
    }
  }
}

async function follow(revision) {
  try {
    const latest = document.hidden ? revision : await (await ask("revision")).json();
    if (latest !== revision) await Promise.all([showNew(), showFigures()]);
    else if (shown.behind) await showNew();
    revision = latest;
  } catch {
    // `ask` has said why
  }
  setTimeout(follow, FOLLOW_EVERY, revision);
}

for (const key of FILTERS) {
  byId(key).addEventListener(key === "q" ? "input" : "change", () => {
    const changes = { [key]: byId(key).value, episode: "", ...(key === "cell" && { versus: "" }) };
    go(changes, key === "q" && addressed().q ? "replaceState" : "pushState");
    show();
  });
}
byId("single").addEventListener("click", () => {
  go({ cell: "", versus: "", episode: "" });
  show();
});
list.addEventListener("click", (event) => {
  const leaf = event.target.closest("a.leaf");
  if (!leaf || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go({ episode: leaf.dataset.episode });
  show();
});
more.addEventListener("click", () => showMore(shown));
// A link within the page changes only the address's fragment.
addEventListener("popstate", () => location.search === search || show());
show().finally(() => source === sourceOnServer && follow(Number(byId("figures").dataset.revision)));
