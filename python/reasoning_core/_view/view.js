"use strict";
// Draws what Tree.describe() gives. Text enters the page through textContent alone.

const CARD = { width: 168, height: 52, across: 200, down: 60, margin: 16 };
const MOST_NODES = 5000;
const SNIPPET = 56;
const MOST_VOTES_SHOWN = 8;

const byId = (id) => document.getElementById(id);
const pageData = JSON.parse(byId("data").textContent);
const view = {
  tree: null,
  nodes: new Map(),
  drawn: new Map(), // By node id: its card and its link, which are kept so that clicks land.
  selected: null,
  chosenByUser: false,
  range: [0, 0],
  onSelect: () => {},
};

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function pathTo(id) {
  const path = [];
  for (let node = view.nodes.get(id); node; node = view.nodes.get(node.parent)) path.push(node);
  return path.reverse();
}

// A judge's question leaves a pruned copy of a node, with nothing below it.
function withoutScratch(nodes) {
  const parents = new Set(nodes.map((node) => node.parent));
  return nodes.filter(
    (node) => !(node.pruned && node.sampled && !node.finish_reason && !parents.has(node.id)),
  );
}

// A column for each depth. Siblings stand beside their parent, as far as the column has room.
function layOut(nodes) {
  const children = new Map();
  for (const node of nodes) {
    if (!children.has(node.parent)) children.set(node.parent, []);
    children.get(node.parent).push(node);
  }
  const places = new Map();
  let families = [{ row: 0, members: children.get(null) ?? [] }];
  for (let column = 0; families.length > 0; ++column) {
    const next = [];
    let free = 0;
    let left = families.reduce((sum, family) => sum + family.members.length, 0);
    const height = Math.max(left, families.at(-1).row + 1);
    for (const { row, members } of families) {
      free = Math.max(free, Math.min(row - (members.length - 1) / 2, height - left));
      for (const node of members) {
        places.set(node.id, { column, row: free });
        if (children.has(node.id)) next.push({ row: free, members: children.get(node.id) });
        ++free;
        --left;
      }
    }
    families = next;
  }
  for (const root of children.get(null)?.slice(0, 1) ?? []) {
    const only = children.get(null).length === 1;
    if (only) places.get(root.id).row = Math.min(4, ((children.get(root.id)?.length || 1) - 1) / 2);
  }
  for (const place of places.values()) {
    place.x = CARD.margin + place.column * CARD.across;
    place.y = CARD.margin + place.row * CARD.down;
  }
  return places;
}

function toneOf(node) {
  if (node.score === null || node.running) return "";
  const [low, high] = view.range;
  const share = high > low ? (node.score - low) / (high - low) : 1;
  const [far, weight] = share < 0.5 ? ["low", 1 - 2 * share] : ["high", 2 * share - 1];
  return `color-mix(in oklab, var(--${far}) ${Math.round(100 * weight)}%, var(--middle))`;
}

function snippetOf(node) {
  if (node.parent === null) return view.problem ?? node.raw_text.slice(-2 * SNIPPET);
  const text = node.sampled ? `${node.reasoning} ${node.text}` : node.raw_text;
  const near = node.running ? text.slice(-4 * SNIPPET) : text.slice(0, 4 * SNIPPET);
  const words = near.replace(/\s+/g, " ").trim();
  return node.running && words.length > SNIPPET ? `…${words.slice(-SNIPPET + 8)}` : words;
}

function newCard(id) {
  const card = element("button", "node");
  const head = element("span", "head");
  head.append(element("span", "size"), element("span", "governor"), element("span", "score"));
  card.append(head, element("span", "words"));
  card.dataset.id = id;
  card.addEventListener("click", () => {
    view.chosenByUser = true;
    select(id);
  });
  const link = document.createElementNS("http://www.w3.org/2000/svg", "path");
  byId("canvas").append(card);
  byId("links").append(link);
  return { card, link };
}

function drawNode(node, places, isBest) {
  if (!view.drawn.has(node.id)) view.drawn.set(node.id, newCard(node.id));
  const { card, link } = view.drawn.get(node.id);
  const { x, y } = places.get(node.id);
  card.style.left = `${x}px`;
  card.style.top = `${y}px`;
  card.style.setProperty("--tone", toneOf(node));
  for (const part of [card, link]) {
    part.classList.toggle("pruned", node.pruned);
    part.classList.toggle("running", node.running);
    part.classList.toggle("best", isBest);
  }
  card.classList.toggle("selected", node.id === view.selected);
  const mark = node.id === view.tree.best ? "★ " : node.finish_reason === "eos" ? "■ " : "";
  const kind = node.parent === null ? "prompt · " : node.sampled ? mark : "given · ";
  card.querySelector(".size").textContent = `${kind}${node.tokens}${node.governor ? "" : " tokens"}`;
  card.querySelector(".governor").textContent = node.governor?.replace("_", " ") ?? "";
  card.querySelector(".score").textContent = node.running ? "…" : (node.score?.toFixed(2) ?? "");
  card.querySelector(".words").textContent = snippetOf(node);
  const from = places.get(node.parent);
  if (!from) return;
  const [x0, y0, y1] = [from.x + CARD.width, from.y + CARD.height / 2, y + CARD.height / 2];
  link.setAttribute("d", `M${x0} ${y0}C${(x0 + x) / 2} ${y0} ${(x0 + x) / 2} ${y1} ${x} ${y1}`);
}

function drawTree(nodes) {
  const places = layOut(nodes);
  const best = new Set(pathTo(view.tree?.best).map((node) => node.id));
  for (const [id, { card, link }] of view.drawn) {
    if (places.has(id)) continue;
    card.remove();
    link.remove();
    view.drawn.delete(id);
  }
  let [right, bottom] = [0, 0];
  for (const node of nodes) {
    drawNode(node, places, best.has(node.id));
    right = Math.max(right, places.get(node.id).x + CARD.width + CARD.margin);
    bottom = Math.max(bottom, places.get(node.id).y + CARD.height + CARD.margin);
  }
  byId("canvas").style.width = `${right}px`;
  byId("canvas").style.height = `${bottom}px`;
}

function formatBytes(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return `${(bytes / 2 ** 20).toFixed(bytes > 0 && bytes < 10 * 2 ** 20 ? 1 : 0)} MiB`;
}

function tierGauge({ tier, bytes, bytes_live: live, capacity }) {
  const bar = element("span", "bar");
  for (const [kind, amount] of [["live", live], ["cached", bytes - live]]) {
    const part = bar.appendChild(element("span", kind));
    part.style.width = amount > 0 ? `max(2px, ${(100 * amount) / capacity}%)` : "0";
  }
  const gauge = element("span", "tier");
  gauge.title = `${formatBytes(live)} held by branches, ${formatBytes(bytes - live)} cached`;
  gauge.append(element("b", "", tier), bar, `${formatBytes(bytes)} of ${formatBytes(capacity)}`);
  return gauge;
}

function drawFooter(nodes, scored) {
  const sampled = nodes.filter((node) => node.finish_reason || node.running);
  const counts = [
    [sampled.length, "branches"],
    [sampled.filter((node) => node.pruned).length, "pruned"],
    [sampled.reduce((sum, node) => sum + node.tokens, 0), "tokens"],
  ].map(([count, what]) => `${count.toLocaleString("en")} ${what}`);
  if (nodes.length > MOST_NODES) counts.push(`only the first ${MOST_NODES} nodes are drawn`);
  byId("counts").textContent = counts.join(" · ");
  byId("legend").hidden = !scored;
  byId("measure").textContent = view.tree.scored_by === "logprob" ? "mean log-probability" : "score";
  byId("low").textContent = view.range[0].toFixed(2);
  byId("high").textContent = view.range[1].toFixed(2);
  byId("memory").replaceChildren(...view.tree.memory.map(tierGauge));
}

function stepOf(node) {
  const step = element("div", node.id === view.selected ? "step own" : "step");
  step.style.setProperty("--tone", toneOf(node));
  const fired = node.governor ? `${node.governor.replace("_", " ")} fired` : "";
  const parts = node.sampled
    ? [
        ["reasoning", node.reasoning],
        ["governor", node.thinking_end ? fired : ""],
        ["answer", node.text],
        ["governor", node.thinking_end ? "" : fired],
      ]
    : [["given", node.raw_text]];
  for (const [kind, text] of parts) if (text.trim()) step.append(element("p", kind, text.trim()));
  return step;
}

function factsOf(node) {
  return [
    `${node.tokens} tokens`,
    node.score !== null && `score ${node.score.toFixed(3)}`,
    node.running && "being written",
    node.finish_reason && `ended by ${node.finish_reason}`,
    node.thinking_end && `thinking closed: ${node.thinking_end}`,
    node.pruned && "pruned",
  ].filter(Boolean);
}

// The least change to an offset that brings a stretch of the canvas into a window of this size.
function offsetToShow(offset, size, start, length) {
  return Math.min(Math.max(offset, start + length + CARD.margin - size), start - CARD.margin);
}

// Not scrollIntoView, which would also move the notebook that the page is in.
function reveal(card) {
  if (!card) return;
  const scroller = byId("scroller");
  const [x, y] = [parseFloat(card.style.left), parseFloat(card.style.top)];
  scroller.scrollLeft = offsetToShow(scroller.scrollLeft, scroller.clientWidth, x, CARD.width);
  scroller.scrollTop = offsetToShow(scroller.scrollTop, scroller.clientHeight, y, CARD.height);
}

function outcomeText({ status, answer, paths, paths_landed: landed, paths_cut: cut }) {
  if (status === "running") return "Searching…";
  if (status === "failed") return "The search failed";
  const counts = `of ${paths} ${paths === 1 ? "path" : "paths"}, ${landed} landed and ${cut} cut off`;
  const shown = answer?.slice(0, 200);
  if (status === "done") return `${shown ? `Answer: ${shown}` : "No answer was found"} · ${counts}`;
  return shown ? `Stopped · answer so far: ${shown} · ${counts}` : "Stopped before any answer";
}

function tallyOf(votes) {
  if (votes.reduce((sum, vote) => sum + vote.paths, 0) < 2) return [];
  const shown = votes.slice(0, MOST_VOTES_SHOWN).map(
    ({ answer, paths }) => `${answer.slice(0, SNIPPET)}: ${paths} ${paths === 1 ? "vote" : "votes"}`,
  );
  if (votes.length > shown.length) shown.push(`and ${votes.length - shown.length} more`);
  return shown;
}

// It is redrawn only when it changes, since a screen reader announces each change.
function say(text, tally = []) {
  const signature = JSON.stringify([text, tally]);
  if (signature === view.said) return;
  view.said = signature;
  byId("outcome").hidden = !text;
  byId("status").textContent = text;
  byId("tally").replaceChildren(...tally.map((line) => element("li", "", line)));
}

function select(id) {
  const node = view.nodes.get(id);
  byId("reader").hidden = !node;
  const moved = view.selected !== id;
  view.drawn.get(view.selected)?.card.classList.remove("selected");
  view.selected = id;
  view.drawn.get(id)?.card.classList.add("selected");
  // Redrawing what has not changed would undo the reader's selection of text.
  const signature = JSON.stringify([node ?? null, id === view.tree.best]);
  if (node && (moved || signature !== view.signature)) {
    const name = node.parent === null ? "Prompt" : `Branch ${id}`;
    byId("title").textContent = id === view.tree.best ? `★ ${name}, the best` : name;
    byId("facts").textContent = factsOf(node).join(" · ");
    byId("path").replaceChildren(...pathTo(id).map(stepOf));
    if (moved) {
      byId("path").scrollTop = byId("path").lastChild.offsetTop - 48;
      reveal(view.drawn.get(id)?.card);
    }
    view.onSelect(node);
  }
  view.signature = signature;
}

// Another tree's nodes have the same ids, so nothing that was drawn may be kept for it.
function clearView() {
  drawTree([]);
  Object.assign(view, { selected: null, chosenByUser: false, signature: null });
  byId("scroller").scrollTo(0, 0);
}

function show(tree) {
  const nodes = withoutScratch(tree.nodes);
  view.tree = tree;
  view.nodes = new Map(nodes.map((node) => [node.id, node]));
  const scores = nodes.filter((node) => node.score !== null && !node.running).map((node) => node.score);
  scores.sort((a, b) => a - b);
  view.range = [scores[0] ?? 0, scores.at(-1) ?? 0];
  byId("empty").hidden = true;
  if (tree.search) say(outcomeText(tree.search), tallyOf(tree.search.votes ?? []));
  drawTree(nodes.slice(0, MOST_NODES));
  drawFooter(nodes, scores.length > 0);
  select(view.chosenByUser ? view.selected : (tree.best ?? nodes[0]?.id));
}
