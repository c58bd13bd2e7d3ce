// The server's page: starts searches through /v1/trees, and polls the tree while it changes.

// Settings to start from, and whether the strategy takes a scorer.
const STRATEGIES = {
  beam: ["width=2,children=2", true],
  rebase: ["width=2,children=2", true],
  dvts: ["width=2,children=2", true],
  "particle-filter": ["n=4", true],
  mcts: ["rounds=4,batch=2,children=2", true],
  "best-of-n": ["n=8", true],
  vote: ["n=8", false],
  deepconf: ["n=16,warmup=4,batch=4,window=64", false],
  debate: ["agents=3,rounds=2", false],
  sample: ["", false],
};
const POLL_MILLISECONDS = 200;
const RETRY_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 20000;
// A tree on show is renewed well within its life. One that is left waits a little for Back.
const SECONDS_SHOWN = pageData.tree_seconds;
const SECONDS_LEFT = Math.min(30, SECONDS_SHOWN);
const SECONDS_LEFT_SEARCHING = Math.min(120, SECONDS_SHOWN);
const RENEW_MILLISECONDS = (1000 * SECONDS_LEFT) / 4;
const IN_STORAGE = `reasoning_core ${location.pathname}`;
// What the page calls the fields that the server's messages name.
const LABELS = {
  max_tokens: "Tokens a path",
  thinking_token_budget: "Thinking budget",
  answer_tokens: "Kept for the answer",
  temperature: "Temperature",
  seed: "Seed",
};

// The tree on show, and the one that has been asked for to take its place. Each keeps the key that
// it was opened with, and a session that has a router send its requests to one worker.
let current = null;
let opening = null;

async function call(tree, method, path, body, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (tree.key) headers.Authorization = `Bearer ${tree.key}`;
  if (tree.session) headers["X-Session-Id"] = tree.session;
  const response = await fetch(`v1/${path}`, { method, headers, body: JSON.stringify(body), ...options });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.error.message), reply.error, { status: response.status });
  return reply;
}

function typedKey() {
  return byId("key").value.trim();
}

function isGone(error) {
  return error.code === "tree_not_found" || error.code === "wrong_worker";
}

function inOwnWords(error) {
  if (!error.status) return "The server cannot be reached.";
  if (error.status === 401) return "The API key is missing or wrong.";
  if (isGone(error)) return "The server no longer has this tree. It can be read, but not forked or pruned.";
  const names = new RegExp(`\\b(${Object.keys(LABELS).join("|")})\\b`, "g");
  return error.message.replace(names, (name) => LABELS[name]).replace(": Input should", " should");
}

function showError(text) {
  byId("error").textContent = text;
  byId("error").hidden = !text;
}

// For what the user does. What goes wrong with a tree that has been left is of no interest.
async function reporting(tree, work) {
  showError("");
  try {
    await work();
  } catch (error) {
    if (tree === current || tree === opening) showError(inOwnWords(error));
  }
}

// The browser's own checks, in the page's words.
function areSettingsValid(...names) {
  const wrong = names.map(byId).find((field) => !field.checkValidity());
  if (wrong) showError(`${LABELS[wrong.id]}: ${wrong.validationMessage}`);
  return !wrong;
}

function numbers(...names) {
  return Object.fromEntries(names.map((name) => [name, byId(name).value === "" ? null : Number(byId(name).value)]));
}

function searchSpec() {
  const settings = [byId("settings").value.trim()];
  if (!byId("scorer").disabled) settings.push(`scorer=${byId("scorer").value}`);
  return `${byId("strategy").value}:${settings.filter(Boolean).join(",")}`;
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

function updateButtons() {
  const node = view.nodes.get(view.selected);
  byId("stop").disabled = !(opening || current?.status === "running" || current?.isForking);
  byId("actions").hidden = !current || !node || node.running;
  byId("fork").disabled = Boolean(current?.isForking);
}

function showState(tree, state) {
  const hasJustEnded = tree.status !== state.search.status && state.search.status !== "running";
  tree.status = state.search.status;
  if (!tree.isShown) clearView();
  tree.isShown = true;
  view.problem = tree.problem;
  show(state);
  updateButtons();
  if (!hasJustEnded) return;
  if (state.search.error) showError(inOwnWords({ ...state.search.error, status: 500 }));
  // On a small screen the form may have pushed the tree, and so the best path, out of sight.
  if (!view.chosenByUser) byId("scroller").scrollIntoView({ block: "nearest" });
}

// What is drawn stays, so that it can still be read.
function lose(error) {
  const wasRunning = current.status === "running" || !current.isShown;
  if (current.isShown) show({ ...view.tree, nodes: view.tree.nodes.map((node) => ({ ...node, running: false })) });
  if (wasRunning) say("The search has ended without an answer");
  showError(inOwnWords(error));
  remember(null);
  current = null;
  updateButtons();
}

// False if it failed, and is worth trying again.
async function poll(tree) {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const state = await call(tree, "GET", `trees/${tree.id}`, undefined, { signal });
    if (tree !== current) return true;
    if (tree.isCutOff) showError("");
    tree.isCutOff = false;
    showState(tree, state);
    return true;
  } catch (error) {
    if (tree !== current) return true;
    if (isGone(error) || error.status === 401) {
      lose(error);
      return true;
    }
    tree.isCutOff = true;
    showError(`${inOwnWords(error)} Trying again…`);
    return false;
  }
}

// One loop at a time, which goes round again if anything was asked for meanwhile.
async function follow(tree) {
  tree.isStale = true;
  if (tree.isFollowed) return;
  tree.isFollowed = true;
  while (tree === current && tree.isStale) {
    tree.isStale = false;
    const start = performance.now();
    const succeeded = await poll(tree);
    tree.isStale ||= !succeeded || tree.isForking || tree.status === "running";
    const pause = Math.max(POLL_MILLISECONDS, 4 * (performance.now() - start));
    if (tree.isStale) await sleep(succeeded ? pause : RETRY_MILLISECONDS);
  }
  tree.isFollowed = false;
}

async function keep(seconds) {
  const tree = current;
  if (!tree) return;
  try {
    await call(tree, "POST", `trees/${tree.id}/keep`, { expires_in: seconds }, { keepalive: true });
  } catch (error) {
    if (tree === current && isGone(error)) lose(error);
  }
}

// For a reload, or a Back that finds the page gone. The key is never stored.
function remember(tree) {
  try {
    if (!tree) return sessionStorage.removeItem(IN_STORAGE);
    sessionStorage.setItem(IN_STORAGE, JSON.stringify({ id: tree.id, session: tree.session, problem: tree.problem }));
  } catch {} // A browser may forbid storage, and the page then works without it.
}

function resume() {
  try {
    const stored = JSON.parse(sessionStorage.getItem(IN_STORAGE));
    if (stored && !current && !opening) current = { ...stored, key: typedKey() };
  } catch {} // As in remember().
  if (!current) return;
  keep(SECONDS_SHOWN);
  follow(current);
}

// The tree on show stays until the server has taken the new search. A request that is no longer
// wanted is not aborted, since only its reply names the tree that has to be deleted.
async function search(tree) {
  const request = {
    messages: [{ role: "user", content: tree.problem }],
    search: searchSpec(),
    expires_in: SECONDS_LEFT, // In case the page is gone before the reply comes.
    governors: byId("loops").checked ? ["loop"] : null,
    ...numbers("max_tokens", "thinking_token_budget", "answer_tokens", "temperature", "seed"),
  };
  if (!current) say("Reading the problem…");
  updateButtons();
  try {
    tree.id = (await call(tree, "POST", "trees", request)).id;
  } catch (error) {
    if (tree !== opening) return;
    opening = null;
    if (!current) say("");
    showError(inOwnWords(error));
    return updateButtons();
  }
  const isWanted = tree === opening;
  const left = isWanted ? current : tree;
  if (left) call(left, "DELETE", `trees/${left.id}`).catch(() => {});
  if (!isWanted) return;
  [current, opening] = [tree, null];
  say("Searching…");
  byId("actions").hidden = true;
  remember(tree);
  keep(SECONDS_SHOWN);
  await follow(tree);
}

// A pruned branch has no pages left, so its tokens are given again below its last live ancestor.
async function forkPoint(tree, node, kept) {
  const ask = (method, path, body) => call(tree, method, `trees/${tree.id}/nodes/${path}`, body);
  if (!node.pruned) {
    return kept === node.tokens ? node.id : (await ask("POST", `${node.id}/at`, { count: kept })).id;
  }
  const path = pathTo(node.id);
  const live = path.findLast((one) => !one.pruned);
  const lost = await Promise.all(path.filter((one) => one.pruned).map((one) => ask("GET", one.id)));
  const ids = [...lost.slice(0, -1).flatMap((one) => one.token_ids), ...lost.at(-1).token_ids.slice(0, kept)];
  return ids.length > 0 ? (await ask("POST", `${live.id}/append`, { token_ids: ids })).id : live.id;
}

async function fork(tree, node, kept) {
  Object.assign(tree, { isForking: true, isForkStopped: false });
  updateButtons();
  follow(tree);
  try {
    const seed = Math.floor(Math.random() * 2 ** 48);
    const options = { n: 2, seed, ...numbers("max_tokens", "answer_tokens", "temperature") };
    // A search lands its thoughts by itself, and a plain expansion has to be asked to.
    options.answer_tokens ??= Math.min(Math.ceil((options.max_tokens ?? 4096) / 4), 1024);
    const point = await forkPoint(tree, node, kept);
    if (tree.isForkStopped) return;
    const made = await call(tree, "POST", `trees/${tree.id}/nodes/${point}/expand`, options);
    if (tree === current && view.selected === node.id) {
      Object.assign(view, { selected: made.nodes[0].id, chosenByUser: true });
    }
  } finally {
    tree.isForking = false;
    updateButtons();
    follow(tree);
  }
}

function stop() {
  const tree = current;
  if (opening && !tree) say("Stopped");
  opening = null;
  updateButtons();
  if (!tree) return;
  tree.isForkStopped = true;
  reporting(tree, async () => {
    await call(tree, "POST", `trees/${tree.id}/stop`);
    await follow(tree);
  });
}

function showCut() {
  byId("kept").textContent = `${byId("cut").value} of ${byId("cut").max}`;
}

view.onSelect = (node) => {
  const isRoot = node.parent === null;
  updateButtons();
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

function signIn() {
  reporting(current, async () => {
    byId("model").textContent = (await call({ key: typedKey() }, "GET", "models")).data[0].id;
    resume();
  });
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  showError("");
  const session = crypto.getRandomValues(new Uint32Array(3)).join("-");
  opening = { key: typedKey(), session, problem: byId("problem").value };
  search(opening);
});
byId("problem").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", stop);
// A quick fork may be over before the second click of a double click.
byId("fork").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("actions").addEventListener("submit", (event) => {
  event.preventDefault();
  const tree = current;
  if (tree.isForking || !areSettingsValid("max_tokens", "answer_tokens", "temperature")) return;
  reporting(tree, () => fork(tree, view.nodes.get(view.selected), Number(byId("cut").value)));
});
byId("prune").addEventListener("click", () => {
  const tree = current;
  reporting(tree, async () => {
    await call(tree, "POST", `trees/${tree.id}/nodes/${view.selected}/prune`);
    await follow(tree);
  });
});
byId("cut").addEventListener("input", showCut);
byId("strategy").addEventListener("change", chooseStrategy);
byId("key").addEventListener("change", signIn);
addEventListener("pagehide", () => {
  if (opening && !current) say("");
  opening = null;
  keep(current?.status === "running" ? SECONDS_LEFT_SEARCHING : SECONDS_LEFT);
});
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  updateButtons();
  if (current) resume();
});
setInterval(() => keep(SECONDS_SHOWN), RENEW_MILLISECONDS);

byId("strategy").append(...Object.keys(STRATEGIES).map((name) => new Option(name)));
byId("scorer").append(...pageData.scorers.map((name) => new Option(name)));
byId("key-field").hidden = !pageData.needs_key;
chooseStrategy();
if (!pageData.needs_key) signIn();
