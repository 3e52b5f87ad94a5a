// The cluster's page, which follows /v1/cluster.

const sum = (items, key) => items.reduce((total, each) => total + each[key], 0);
const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const badge = (state) => element("span", `state ${state}`, state);
const title = (...parts) => element("div", "title", ...parts);
const note = (text) => element("p", "note text", text);

function modelPanel(model) {
  const row = (tag, cells) => element("tr", "", ...cells.map((each) => element(tag, "", each)));
  const rows = model.stages.map(({ name, replicas, queued, finished, resumed_requests }) => {
    const ready = `${replicas.filter((each) => each.state === "ready").length} of ${replicas.length}`;
    return row("td", [name, ready, sum(replicas, "running"), queued + sum(replicas, "waiting"), finished, resumed_requests]);
  });
  return element(
    "article", "panel",
    title(element("h3", "", model.model), badge(model.state)),
    note(model.route + (model.simulated ? ", on simulated devices" : "")),
    model.detail && element("p", "error text", model.detail),
    element("table", "", row("th", ["Stage", "Ready", "Running", "Queued", "Done", "Resumed"]), ...rows),
  );
}

function cardPanel(card, ranks) {
  const [planned, used] = [sum(ranks, "claim"), sum(ranks, "used")];
  const bars = Object.entries({ planned, used }).map(([name, bytes]) => {
    const bar = element("div", name);
    bar.style.width = `${(100 * bytes) / card.capacity}%`;
    return bar;
  });
  const lines = ranks.map((rank) => {
    const restarts = rank.restarts ? `, ${rank.restarts} restart${rank.restarts > 1 ? "s" : ""}` : "";
    const memory = `${size(rank.used)} of ${size(rank.claim)} planned${restarts}`;
    return element("div", "rank", title(element("span", "", rank.label), badge(rank.state)), note(memory));
  });
  return element(
    "div", "card",
    title(element("strong", "", card.device), card.card !== card.device && note(card.card)),
    element("div", "bar", ...bars),
    note(ranks.length ? `${size(used)} used, ${size(planned)} planned, of ${size(card.capacity)}` : `Idle, ${size(card.capacity)}`),
    ...lines,
  );
}

function nodePanel(node, ranks) {
  const host = ranks.find((rank) => rank.device === "cpu");
  const panels = [...node.cards, ...(host ? [host] : [])].map((card) =>
    cardPanel(card, ranks.filter((rank) => rank.device === card.device)));
  return element("article", "panel", element("h3", "", node.name), element("div", "cards", ...panels));
}

function showCluster({ models, nodes }) {
  const ranks = models.flatMap((model) => model.stages.flatMap((stage) => stage.ranks.map((rank) => {
    const replica = stage.replicas.length > 1 ? `, replica ${rank.replica}` : "";
    return { ...rank, label: `${model.model}: ${stage.name}${replica}` };
  })));
  const news = models.flatMap((model) => model.events.map((event) => ({ ...event, model: model.model })));
  const items = news.sort((one, other) => other.time - one.time).slice(0, 20).map(({ time, model, text }) =>
    element("li", "", note(`${new Date(time * 1000).toLocaleString()}, ${model}`), element("div", "text", text)));
  fill("models", models.map(modelPanel));
  fill("nodes", nodes.map((node) => nodePanel(node, ranks.filter((rank) => rank.node === node.name))));
  fill("events", items.length ? items : [element("li", "note", "None since the server started.")]);
}

// What has not changed is left alone, so that a failure's text can be selected and copied.
function fill(id, children) {
  const before = [...byId(id).children];
  if (before.length !== children.length) return byId(id).replaceChildren(...children);
  children.forEach((child, at) => child.isEqualNode(before[at]) || before[at].replaceWith(child));
}

let open = false;

function showPage() {
  const page = location.hash === "#playground" ? "playground" : "cluster";
  for (const each of document.querySelectorAll("main")) each.hidden = !open || each.id !== page;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${page}` ? "page" : null;
}

async function refresh() {
  try {
    const cluster = await (await call("v1/cluster", null, { signal: AbortSignal.timeout(10000) })).json();
    showCluster(cluster);
    offerModels(cluster.models);
    open = byId("lock").hidden = true;
    byId("connection").textContent = "";
  } catch (error) {
    if (error instanceof Locked) {
      open = byId("lock").hidden = false;
      byId("lock-note").textContent = error.message;
    }
    byId("connection").textContent = error instanceof Locked ? "" : "The server does not answer. This is the last that was heard.";
  }
  showPage();
}

byId("lock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("key").value = "";
  refresh();
});
addEventListener("hashchange", showPage);
setInterval(() => document.hidden || !byId("lock").hidden || refresh(), 2000);
refresh();
