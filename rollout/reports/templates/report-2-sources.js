// Where episodes come from: the page itself, or the viewer's server. Each has `list` and `whole`.

const PAGE = 20;

function sourceInPage({ episodes, pairs }) {
  const words = (episode) => {
    const parts = Object.values(episode.sections).flatMap((section) => section.parts);
    const texts = parts.filter(([kind]) => kind !== "image").map(([, text]) => text);
    return [episode.result, episode.outcome, episode.task, episode.error, ...texts];
  };
  function itemsFor({ cell, versus }) {
    if (!versus) {
      return episodes.filter((each) => !cell || each.cell === cell).map((each) => ({ episodes: [each] }));
    }
    const tasks = pairs.find(([a, b]) => a === cell && b === versus)?.[2] ?? [];
    return tasks.map(([places, means]) => ({ episodes: places.map((at) => episodes[at]), means }));
  }
  return {
    async list(state, start) {
      const pattern = patternOf(state.q);
      const all = itemsFor(state);
      const items = all.filter((item) =>
        (!state.result || item.episodes.some((each) => each.result === state.result)) &&
        (!pattern || item.episodes.flatMap(words).some((text) => pattern.test(text))));
      const open = [...all, ...itemsFor({})].find((item) => item.episodes[0].id === state.episode);
      const next = start + PAGE < items.length ? start + PAGE : 0;
      return { items: items.slice(start, start + PAGE), next, total: items.length, open };
    },
    whole: async (episode) => episode,
  };
}

async function ask(path, query = {}) {
  try {
    const response = await fetch(`${path}?${new URLSearchParams(query)}`).catch(() => {
      throw new Error("The viewer has stopped, so this page no longer follows the run.");
    });
    if (!response.ok) throw new Error(await response.text());
    byId("trouble").hidden = true;
    return response;
  } catch (error) {
    Object.assign(byId("trouble"), { hidden: false, textContent: error.message });
    throw error;
  }
}

const sourceOnServer = {
  list: async (state, start) => (await ask("episodes", { ...state, start })).json(),
  whole: async ({ id }) => (await ask("episode", { id })).json(),
};
