"use strict";
// Everything from the server goes in as a text node, never as markup.

const SECONDS = 120, COLOURS = 8, MOST_ROWS = 30;
const KINDS = {
  calm: "Calm", "slow-sql": "Slow SQL", idle: "Idle holding", leak: "Leak",
  avalanche: "Cache avalanche", job: "Overrunning job", unreachable: "Database unreachable",
  saturated: "Database saturated", traffic: "Too much traffic",
};
const UNDO = { degrade: "restore", pause: "resume", mode: "mode" };
const OUTCOMES = ["hit", "loaded", "stale", "fallback", "refused"];
const base = location.pathname.replace(/\/?$/, "/");
const byId = (id) => document.getElementById(id);
const colours = new Map(), drawn = new Map();
let token = sessionStorage.getItem(base), latest, timer;

function make(tag, attributes = {}, ...children) {
  const drawing = ["path", "line", "text"].includes(tag);
  const node = drawing
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// What has not changed is left alone, so that a click or a selection is not lost to a refresh.
function fill(id, ...children) {
  const key = children.map((child) => child.outerHTML ?? child).join("");
  if (drawn.get(id) !== key) byId(id).replaceChildren(...children);
  drawn.set(id, key);
}

function button(label, action, target) {
  const node = make("button", { type: "button" }, label);
  node.onclick = () => act(action, target);
  return node;
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const size = (bytes) => (bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
const marked = (text, bad) => (bad ? make("span", { class: "bad" }, text) : text);
const breaker = (state) => marked(state, state !== "closed");

// A column is [title, what to show of a row, its class].
function table(id, rows, columns) {
  if (!rows.length) return fill(id, make("p", { class: "none" }, "None."));
  const line = (tag, show) =>
    make("tr", {}, ...columns.filter(Boolean).map((c) => make(tag, { class: c[2] ?? "" }, show(c))));
  const body = rows.slice(0, MOST_ROWS).map((row) => line("td", (column) => column[1](row)));
  const more = rows.length > MOST_ROWS ? make("p", { class: "none" }, `${rows.length - MOST_ROWS} more`) : "";
  fill(id, make("table", {}, line("th", (column) => column[0]), ...body), more);
}

function showDiagnosis({ diagnosis: { kind, sentence, culprit }, controls, lanes }) {
  byId("diagnosis").className = kind;
  fill("kind", KINDS[kind] ?? kind);
  fill("sentence", sentence);
  const route = /^[A-Z]+ \/.*?(?=(?: \(after response\))?$)/.exec(culprit ?? "")?.[0];
  const critical = lanes.some((lane) => lane.name === route && lane.tier === "critical");
  const [action, target] = kind === "job" ? ["pause", culprit.slice(4)] : ["degrade", route];
  const offered = target && !critical && !controls.includes(`${action} ${target}`);
  fill("remedy", offered ? button(`${action === "pause" ? "Pause" : "Degrade"} ${target}`, action, target) : "");
}

function showControls({ controls, lanes, jobs }) {
  fill("controls", ...controls.map((control) => {
    const [, action, target] = /^(\S+) (.*)$/s.exec(control) ?? [];
    return make("li", {}, control, button("Lift", UNDO[action], action === "mode" ? "default" : target));
  }));
  const choices = {
    degrade: lanes.map((lane) => lane.name).filter((name) => /^[A-Z]+ \/[^(]*$/.test(name)),
    pause: jobs.map((job) => job.name),
    mode: ["enforce", "observe", "off", "default"],
  }[byId("action").value] ?? [];
  fill("targets", ...choices.map((value) => make("option", { value })));
}

function showChart({ use, at, engines }) {
  const totals = new Map(), end = Math.floor(at) - 1;
  for (const point of Object.values(use)) {
    for (const [lane, held] of Object.entries(point)) totals.set(lane, (totals.get(lane) ?? 0) + held);
  }
  const names = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a)).slice(0, COLOURS - 1);
  for (const name of colours.keys()) if (!names.includes(name)) colours.delete(name);
  for (const name of names.filter((each) => !colours.has(each))) {
    colours.set(name, [...Array(COLOURS).keys()].find((n) => ![...colours.values()].includes(n)));
  }
  const series = [...colours].map(([name, colour]) => [name, colour, (lane) => lane === name]);
  if (totals.size > names.length) series.push(["others", COLOURS - 1, (lane) => !colours.has(lane)]);

  const { width, height } = byId("chart").getBoundingClientRect();
  const top = Math.max(1, engines.reduce((sum, engine) => sum + engine.pool_size, 0));
  const seconds = Object.keys(use).map(Number).filter((second) => second <= end);
  const span = Math.min(SECONDS, Math.max(30, Math.ceil((end - Math.min(end, ...seconds)) / 30) * 30));
  const x = (second) => (30 + (width - 30) * Math.max(0, 1 - (end - second) / span)).toFixed(1);
  const y = (held) => (8 + (height - 28) * Math.max(0, 1 - held / top)).toFixed(1);
  const parts = [0, top / 2, top].flatMap((held) => [
    make("line", { x1: 30, x2: width, y1: y(held), y2: y(held) }),
    make("text", { x: 24, y: Number(y(held)) + 4, "text-anchor": "end" }, `${held}`),
  ]);
  parts.push(make("text", { x: 30, y: height - 3 }, `${span} s ago`));
  parts.push(make("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"));
  let below = seconds.map(() => 0);
  for (const [, colour, includes] of seconds.length ? series : []) {
    const above = seconds.map((second, i) =>
      Object.entries(use[second]).reduce((sum, [lane, held]) => sum + (includes(lane) ? held : 0), below[i]));
    const edge = (levels) => levels.map((held, i) => `${x(seconds[i])} ${y(held)}`);
    const d = `M${[...edge(above), ...edge(below).reverse()].join("L")}Z`;
    parts.push(make("path", { d, fill: `var(--c${colour})` }));
    below = above;
  }
  fill("chart", ...parts);
  byId("legend").replaceChildren(...series.map(([name, colour]) => {
    const item = make("li", {}, name);
    item.style.setProperty("--colour", `var(--c${colour})`);
    return item;
  }));
}

function showTables(seen) {
  const { culprit } = seen.diagnosis, several = seen.engines.length > 1;
  const engine = several && ["Engine", (row) => row.engine];
  const number = (title, field) => [title, (row) => `${row[field]}`, "number"];
  const time = (title, field) => [title, (row) => duration(row[field]), "number"];
  table("engines", seen.engines, [
    ["Engine", (e) => e.name], ["Breaker", (e) => breaker(e.breaker)],
    number("Held", "held"), number("Waiting", "waiting"), number("Reserve", "reserve"),
    number("Capacity", "capacity"),
    ["Pools / max_connections", (e) => {
      const over = e.max_connections && e.pool_size > e.max_connections;
      return marked(`${e.pool_size} / ${e.max_connections ?? "not read"}${over ? " (more than it allows)" : ""}`, over);
    }, "number"],
  ]);
  const weight = (lane) => (lane.name === culprit) * 1e9 + (lane.breaker !== "closed") * 1e6 + lane.refused;
  table("lanes", [...seen.lanes].sort((a, b) => weight(b) - weight(a) || a.name.localeCompare(b.name)), [
    ["Lane", (lane) => marked(lane.name, lane.name === culprit)], engine, ["Tier", (lane) => lane.tier],
    ["Breaker", (lane) => breaker(lane.breaker)],
    number("Held", "held"), number("Waiting", "waiting"), number("Limit", "limit"), number("Refused", "refused"),
    seen.lanes.some((lane) => lane.would_refuse) && number("Would refuse", "would_refuse"),
  ]);
  table("holders", seen.holders, [
    ["Lane", (h) => h.lane], engine, seen.workers.length > 1 && ["Worker", (h) => h.worker],
    time("Age", "age"), ["In SQL", (h) => `${Math.round(100 * h.sql_share)}%`, "number"],
    ["Taken at", (h) => h.taken_at ?? "–"],
    ["Running", (h) => h.statement ?? marked(h.leaked ? "leaked" : "idle", h.leaked), "sql"],
  ]);
  table("statements", seen.statements, [
    ["Statement", (s) => s.fingerprint, "sql"], engine, time("Total", "seconds"), number("Calls", "calls"),
    time("Slowest", "slowest"), number("Running", "running"), ["Lanes", (s) => s.lanes.join(", "), "text"],
  ]);
  const { cache } = seen;
  const redis = { none: "no Redis", up: `${size(cache.redis_bytes)} in Redis`, away: "Redis is away" }[cache.redis];
  fill("memory", `${size(cache.bytes)} in memory · `, marked(redis, cache.redis === "away"), ` · ${cache.loading} loading`);
  table("cache", Object.entries(cache.outcomes), [
    ["Route or function", ([name]) => name],
    ...OUTCOMES.map((name) => [name[0].toUpperCase() + name.slice(1), ([, n]) => `${n[name] ?? 0}`, "number"]),
  ]);
  table("uncached", Object.entries(cache.uncached), [
    ["Route or function", ([name]) => name], ["Is not cached when", ([, why]) => why, "text"],
  ]);
  table("jobs", seen.jobs, [
    ["Job", (job) => job.name + (job.paused ? " (paused)" : "")], time("Every", "every"),
    ["Running for", (job) => marked(duration(job.running_for), job.every && job.running_for > job.every), "number"],
    time("Last success", "success_age"),
    ...["Succeeded", "Failed", "Skipped", "Overran"].map(
      (name) => [name, (job) => `${job.counts[name.toLowerCase()] ?? 0}`, "number"]),
  ]);
  table("incidents", seen.incidents, [
    ["When", (incident) => new Date(incident.at * 1000).toLocaleString()], ["Worker", (incident) => incident.worker],
    ["Diagnosis", (incident) => incident.diagnosis.sentence, "text"],
  ]);
}

function show(seen) {
  latest = seen;
  document.title = `${KINDS[seen.diagnosis.kind]} · dbguard`;
  const workers = seen.cache.redis === "none"
    ? "this worker only, without Redis"
    : `${seen.workers.length} of ${seen.workers_alive} workers`;
  fill("name", seen.name);
  fill("summary", marked(`mode ${seen.mode}`, seen.mode !== "enforce"), ` · ${workers} · `,
    new Date(seen.at * 1000).toLocaleTimeString());
  for (const part of [showDiagnosis, showControls, showChart, showTables]) part(seen);
}

async function ask(path, options) {
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(base + path, { headers, signal: AbortSignal.timeout(5000), ...options });
  if (response.status === 401) setToken(null);
  const body = await response.json();
  if (!response.ok) throw new Error(body.detail);
  return body;
}

async function act(action, target) {
  try {
    fill("result", (await ask("controls", { method: "POST", body: JSON.stringify({ action, target }) })).detail);
  } catch (error) {
    fill("result", marked(error.message, true));
  }
  refresh();
}

async function refresh() {
  let problem = "";
  try {
    if (token) show(await ask("snapshot"));
  } catch (error) {
    problem = token ? `No answer from the app, so this is not current. ${error.message}` : error.message;
  }
  fill("problem", problem);
  byId("problem").hidden = !problem;
  document.querySelector("main").classList.toggle("old", Boolean(problem));
  clearTimeout(timer);
  if (token) timer = setTimeout(refresh, 1000);
}

function setToken(value) {
  token = value;
  if (value) sessionStorage.setItem(base, value);
  else sessionStorage.removeItem(base);
  byId("login").hidden = Boolean(value);
  document.querySelector("main").hidden = !value;
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  setToken(byId("token").value.trim().replace(/[^!-~]/g, "?"));
  refresh();
};
byId("control").onsubmit = (event) => {
  event.preventDefault();
  act(byId("action").value, byId("target").value);
};
byId("action").onchange = () => latest && showControls(latest);

const given = /^#token=(.+)/.exec(location.hash);
if (given) history.replaceState(null, "", location.pathname);
setToken(given ? decodeURIComponent(given[1]) : token);
refresh();
