// The server's page: starts searches through /v1/trees, and polls the tree while it changes.

// Settings to start from, and whether the strategy takes a scorer.
const STRATEGIES = {
  beam: ["width=2,children=2", true],
  rebase: ["width=2,children=2", true],
  dvts: ["width=2,children=2", true],
  mcts: ["rounds=4,batch=2,children=2", true],
  "best-of-n": ["n=8", true],
  vote: ["n=8", false],
  deepconf: ["n=16,warmup=4,batch=4,window=64", false],
  debate: ["agents=3,rounds=2", false],
  sample: ["", false],
};
const POLL_MILLISECONDS = 200;

// The tree on show: its id once it has one, and how many forks it waits for.
let current = null;

async function call(method, path, body, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value.trim()}`;
  const response = await fetch(`v1/${path}`, { method, headers, body: JSON.stringify(body), ...options });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.message);
  return reply;
}

function say(text, isError = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("error", isError);
}

// What goes wrong with a tree that has been left is of no interest.
async function reporting(tree, work) {
  try {
    await work();
  } catch (error) {
    if (tree === current) say(error.message, true);
  }
}

function numbers(...names) {
  return Object.fromEntries(names.map((name) => [name, byId(name).value === "" ? null : Number(byId(name).value)]));
}

function searchSpec() {
  const settings = [byId("settings").value.trim()];
  if (!byId("scorer").disabled) settings.push(`scorer=${byId("scorer").value}`);
  return `${byId("strategy").value}:${settings.filter(Boolean).join(",")}`;
}

function sayOutcome({ status, answer, error, paths, paths_landed: landed, paths_cut: cut }) {
  if (status === "failed") return say(error.message, true);
  if (status === "running") return say("Searching…");
  const found = answer === null ? "No answer was found" : `Answer: ${answer.slice(0, 200)}`;
  say(`${found} · of ${paths} ${paths === 1 ? "path" : "paths"}, ${landed} landed and ${cut} cut off`);
}

// One loop at a time, which goes round again if anything was asked for meanwhile.
async function follow(tree) {
  tree.stale = true;
  if (tree.following) return;
  tree.following = true;
  try {
    while (tree === current && tree.stale) {
      tree.stale = tree.forks > 0;
      const start = performance.now();
      const state = await call("GET", `trees/${tree.id}`);
      if (tree !== current) return;
      show(state);
      if (state.search.status !== tree.status) sayOutcome(state.search);
      tree.status = state.search.status;
      tree.stale ||= tree.status === "running";
      byId("stop").disabled = !tree.stale;
      const pause = Math.max(POLL_MILLISECONDS, 4 * (performance.now() - start));
      if (tree.stale) await new Promise((resolve) => setTimeout(resolve, pause));
    }
  } finally {
    tree.following = false;
  }
}

function leave() {
  current?.opening.abort();
  if (current?.id) call("DELETE", `trees/${current.id}`, undefined, { keepalive: true }).catch(() => {});
  current = null;
  byId("stop").disabled = true;
  byId("actions").hidden = true;
}

async function search(tree) {
  say("Reading the problem…");
  const problem = byId("problem").value;
  const request = {
    messages: [{ role: "user", content: problem }],
    search: searchSpec(),
    governors: byId("loops").checked ? ["loop"] : null,
    ...numbers("max_tokens", "thinking_token_budget", "answer_tokens", "temperature", "seed"),
  };
  tree.id = (await call("POST", "trees", request, { signal: tree.opening.signal })).id;
  Object.assign(view, { problem, chosenByUser: false, selected: null });
  await follow(tree);
}

// A pruned branch has no pages left, so its tokens are given again below its last live ancestor.
async function forkPoint(nodes, node, kept) {
  if (!node.pruned) {
    return kept === node.tokens ? node.id : (await call("POST", `${nodes}/${node.id}/at`, { count: kept })).id;
  }
  const path = pathTo(node.id);
  const live = path.findLast((one) => !one.pruned);
  const lost = await Promise.all(path.filter((one) => one.pruned).map((one) => call("GET", `${nodes}/${one.id}`)));
  const ids = [...lost.slice(0, -1).flatMap((one) => one.token_ids), ...lost.at(-1).token_ids.slice(0, kept)];
  return ids.length > 0 ? (await call("POST", `${nodes}/${live.id}/append`, { token_ids: ids })).id : live.id;
}

async function fork(tree, node, kept) {
  const nodes = `trees/${tree.id}/nodes`;
  ++tree.forks;
  reporting(tree, () => follow(tree));
  try {
    const seed = Math.floor(Math.random() * 2 ** 48);
    const options = { n: 2, seed, ...numbers("max_tokens", "answer_tokens", "temperature") };
    // A search lands its thoughts by itself, and a plain expansion has to be asked to.
    options.answer_tokens ??= Math.min(Math.ceil((options.max_tokens ?? 4096) / 4), 1024);
    const made = await call("POST", `${nodes}/${await forkPoint(nodes, node, kept)}/expand`, options);
    if (tree === current && view.selected === node.id) {
      view.drawn.get(node.id)?.card.classList.remove("selected");
      Object.assign(view, { selected: made.nodes[0].id, chosenByUser: true });
    }
  } finally {
    --tree.forks;
    reporting(tree, () => follow(tree));
  }
}

function showCut() {
  byId("kept").textContent = `${byId("cut").value} of ${byId("cut").max}`;
}

view.onSelect = (node) => {
  const isRoot = node.parent === null;
  byId("actions").hidden = !current || node.running;
  byId("prune").disabled = node.pruned || isRoot;
  // There is nothing to add after the end of a turn.
  const value = node.finish_reason === "eos" ? node.tokens >> 1 : node.tokens;
  Object.assign(byId("cut"), { max: node.tokens, value, disabled: isRoot });
  showCut();
};

function chooseStrategy() {
  const [settings, scored] = STRATEGIES[byId("strategy").value];
  byId("settings").value = settings;
  byId("scorer").disabled = !scored;
}

function nameModel() {
  reporting(current, async () => {
    byId("model").textContent = (await call("GET", "models")).data[0].id;
    if (!current) say("");
  });
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  leave();
  const tree = (current = { id: null, forks: 0, opening: new AbortController() });
  reporting(tree, () => search(tree));
});
byId("problem").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  leave();
  say("Stopped");
  show({ ...view.tree, nodes: view.tree.nodes.map((node) => ({ ...node, running: false })) });
});
byId("actions").addEventListener("submit", (event) => {
  event.preventDefault();
  const tree = current;
  reporting(tree, () => fork(tree, view.nodes.get(view.selected), Number(byId("cut").value)));
});
byId("prune").addEventListener("click", () => {
  const tree = current;
  reporting(tree, async () => {
    await call("POST", `trees/${tree.id}/nodes/${view.selected}/prune`);
    await follow(tree);
  });
});
byId("cut").addEventListener("input", showCut);
byId("strategy").addEventListener("change", chooseStrategy);
byId("key").addEventListener("change", nameModel);
addEventListener("pagehide", leave);

byId("strategy").append(...Object.keys(STRATEGIES).map((name) => new Option(name)));
byId("scorer").append(...pageData.scorers.map((name) => new Option(name)));
byId("key-field").hidden = !pageData.needs_key;
chooseStrategy();
if (!pageData.needs_key) nameModel();
