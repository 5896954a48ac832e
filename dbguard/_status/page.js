"use strict";
// Everything from the server goes in as a text node, never as markup.

const SECONDS = 120, COLOURS = 8, MOST_ROWS = 30, LATE_AFTER = 3, RESULT_FOR = 20;
const KINDS = {
  calm: "Calm", "slow-sql": "Slow SQL", idle: "Idle holding", leak: "Leak",
  avalanche: "Cache avalanche", job: "Overrunning job", caller: "One heavy caller", "hot-spot": "Hot spot",
  lock: "Lock queue", "busy-process": "Busy process", unreachable: "Database unreachable",
  saturated: "Database saturated", traffic: "Too much traffic", degraded: "Degraded",
  lag: "Replica lag", "read-only": "Read-only database", off: "Off",
};
const VERBS = {
  degrade: "Degrade", "degrade-caller": "Degrade caller", pause: "Pause", cancel: "End session",
  restore: "Restore", "restore-caller": "Restore caller", mode: "Switch to",
};
const UNDO = { degrade: "restore", "degrade --caller": "restore-caller", pause: "resume", mode: "mode" };
const LASTING = ["degrade", "degrade-caller", "pause", "mode"];
const BREAKER = { closed: "ok", "half-open": "probing", open: "tripped" };
const OUTCOMES = ["hit", "loaded", "stale", "fallback", "refused"];
const base = location.pathname.replace(/\/?$/, "/");
const byId = (id) => document.getElementById(id);
const colours = new Map();
let token = sessionStorage.getItem(base), latest, timer;
let answeredAt = performance.now(), failure = "", archive = [], archiveKey, result, pointer, disarmed;

function make(tag, attributes = {}, ...children) {
  const drawing = ["path", "line", "text"].includes(tag);
  const node = drawing
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Nodes are changed in place, so the focus stays. A part with selected text is not updated.
function fill(id, ...children) {
  const part = byId(id), selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(part, true) && part.hasChildNodes()) return;
  update(part, make("div", {}, ...children));
}

function update(old, wanted) {
  const children = [...wanted.childNodes], key = (node) => `${node.nodeName} ${node.dataset?.key}`;
  children.forEach((child, i) => {
    const same = [...old.childNodes].slice(i).find((node) => key(node) === key(child));
    if (!same) return old.insertBefore(child, old.childNodes[i] ?? null);
    while (old.childNodes[i] !== same) old.childNodes[i].remove();
    if (child.nodeType === Node.TEXT_NODE) return same.data === child.data || (same.data = child.data);
    for (const name of same.getAttributeNames()) {
      if (name !== "open" && !child.hasAttribute(name)) same.removeAttribute(name);
    }
    for (const { name, value } of child.attributes) same.setAttribute(name, value);
    update(same, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

// A button is keyed by its actions. If they change it is replaced, so no click does the wrong thing.
const button = (label, actions, style = "") =>
  make("button", { type: "button", class: style, "data-key": JSON.stringify(actions) }, label);

const underPointer = () => pointer && [...document.querySelectorAll("main button")].find((each) => {
  const { left, right, top, bottom } = each.getBoundingClientRect();
  return left <= pointer.x && pointer.x <= right && top <= pointer.y && pointer.y <= bottom;
});

function disarm(button) {
  disarmed?.removeAttribute("aria-disabled");
  (disarmed = button)?.setAttribute("aria-disabled", "true");
}

// A button that a change brings under the pointer takes no click until the pointer has left it.
function steadily(change) {
  const before = underPointer();
  change();
  const after = underPointer();
  disarm(after !== before || after === disarmed ? after : undefined);
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const size = (bytes) => (bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
const marked = (text, bad) => (bad ? make("span", { class: "bad" }, text) : text);
const breaker = (state) => marked(BREAKER[state], state !== "closed");
const moment = (at) => new Date(at * 1000).toLocaleString();

const number = (title, field) => [title, (row) => `${row[field]}`, "number"];

// A column is [title, what to show of a row, its class].
function table(id, rows, columns) {
  if (!rows.length) return fill(id, make("p", { class: "note" }, "None."));
  const line = (tag, show) =>
    make("tr", {}, ...columns.filter(Boolean).map((c) => make(tag, { class: c[2] ?? "", "data-title": c[0] }, show(c))));
  const body = rows.slice(0, MOST_ROWS).map((row) => line("td", (column) => column[1](row)));
  const more = rows.length > MOST_ROWS ? make("p", { class: "note" }, `${rows.length - MOST_ROWS} more`) : "";
  fill(id, make("table", {}, line("th", (column) => column[0]), ...body), more);
}

// Each entry is [title, text, its class], and is left out if it has no text.
const terms = (...entries) => entries.filter(([, text]) => text).flatMap(([title, text, style = ""]) =>
  [make("dt", { "data-key": title }, title), make("dd", { class: style, "data-key": title }, text)]);

const whereabouts = ({ kind, line, statement, taken_at }) => [
  ["Sent at", line], [kind === "lock" ? "Waiting statement" : "Statement", statement, "sql"],
  ["Connection taken at", taken_at !== line && taken_at],
];

const title = ({ kind, contained }) => (KINDS[kind] ?? kind) + (contained ? ", contained" : "");

function showDiagnosis({ diagnosis }) {
  byId("diagnosis").className = diagnosis.contained ? "contained" : diagnosis.kind;
  byId("critical").className = diagnosis.critical.state;
  fill("critical", diagnosis.critical.sentence);
  fill("kind", title(diagnosis));
  fill("sentence", diagnosis.sentence);
  fill("details", ...terms(...whereabouts(diagnosis), ["The guard", diagnosis.doing], ["What to do", diagnosis.advice]));
  const { remedies } = diagnosis, [first] = remedies;
  if (!first) return fill("remedy");
  const label = `${VERBS[first.action]} ${remedies.length > 1 ? `these ${remedies.length}` : first.target}`;
  const actions = remedies.map(({ action, target, seconds }) => ({ action, target, seconds }));
  fill(
    "remedy", button(first.seconds ? `${label} for ${duration(first.seconds)}` : label, actions, diagnosis.contained ? "" : "danger"),
    make("code", {}, remedies.map((remedy) => remedy.command).join("\n")),
  );
}

function showControls({ controls, lifts, at, lanes, jobs, engines, diagnosis }) {
  // What came of a control is true only until the controls change again.
  if (result && at > result.after) result.controls ??= controls.join();
  if (result?.controls !== undefined && (result.controls !== controls.join() || at > result.after + RESULT_FOR)) say();
  fill("controls", ...controls.map((control) => {
    const [, kind, name] = /^(degrade --caller|\S+) (.*)$/s.exec(control) ?? [];
    const left = control in lifts ? `, for ${duration(Math.max(1, Math.round(lifts[control] - at)))} more` : "";
    const lift = button("Lift", [{ action: UNDO[kind], target: kind === "mode" ? "default" : name }]);
    return make("li", { "data-key": control }, control + left, lift);
  }));
  const action = byId("action").value, choices = {
    degrade: lanes.filter((lane) => lane.tier !== "background" && !/\)$/.test(lane.name)).map((lane) => lane.name),
    "degrade-caller": diagnosis.kind === "caller" ? [diagnosis.culprit] : [],
    pause: jobs.map((job) => job.name),
    mode: ["enforce", "observe", "off", "default"],
    cancel: blockers(engines).filter((each) => each.transaction).map((each) => `${each.session}`),
  }[action] ?? [];
  fill("targets", ...[...new Set(choices)].map((value) => make("option", { value })));
  byId("seconds").hidden = !LASTING.includes(action);
}

const blockers = (engines) => engines.flatMap((engine) => engine.inside?.blockers ?? []);

function showIncidents(incidents) {
  const time = (at) => new Date(at * 1000).toLocaleTimeString();
  const harm = (counts) => Object.entries(counts).map(([tier, count]) => `${count} ${tier}`).join(", ") || "none";
  const causes = (list) => list.map(({ diagnosis: { kind, culprit } }) => `${title({ kind })} (${culprit})`);
  fill("incidents", ...incidents.map((each) => make(
    "details", { "data-key": each.id },
    make("summary", {}, `${moment(each.at)}, `, each.ended === null ? marked("not over yet", true) : `until ${time(each.ended)}`,
      ` · ${causes(each.causes).join(", then ")} · refused: ${harm(each.refused)} · late: ${harm(each.late)}`),
    ...each.causes.map(({ at, until, diagnosis, refused, late }) => make("dl", {}, ...terms(
      [`${time(at)} to ${time(until)}`, diagnosis.sentence], ...whereabouts(diagnosis),
      ["Its harm", each.causes.length > 1 && `refused: ${harm(refused)} · late: ${harm(late)}`],
    ))),
    make("dl", {}, ...terms(
      ["Controls", each.controls.map(({ at, text }) => `${time(at)} ${text}`).join(" · ")],
      ["As Markdown", `dbguard incidents ${each.id}`, "sql"],
    )),
  )), incidents.length ? "" : make("p", { class: "note" }, "None."));
}

function showEstimate({ sentence, changes }) {
  byId("estimate").hidden = !changes.length && latest.mode !== "observe";
  fill("would", sentence);
  table("changes", changes, [
    ["Route or work", (c) => c.route], ["Caller", (c) => c.caller ?? "–"], number("Held back", "held_back"),
    number("Refused", "refused"), number("Cancelled", "cancelled"), number("Innocent and late", "late"),
  ]);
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
  fill("legend", ...series.map(([name, colour]) => make("li", { class: `c${colour}` }, name)));
}

function showTables(seen) {
  const { culprit } = seen.diagnosis, several = seen.engines.length > 1;
  const engine = several && ["Database", (row) => row.engine];
  const time = (title, field) => [title, (row) => duration(row[field]), "number"];
  byId("locks").hidden = !blockers(seen.engines).length;
  table("blockers", blockers(seen.engines), [
    ["Session", (b) => `${b.session ?? "not visible"}`],
    ["Program", (b) => [b.application, b.user].filter(Boolean).join(", ") || "–"], ["State", (b) => b.state ?? "–"],
    time("Open for", "age"), ["Table", (b) => b.table ?? "–"], number("Waiting", "waiting"),
    ["Last statement", (b) => b.statement ?? "–", "sql"],
    ["", (b) => (b.transaction ? button("End", [{ action: "cancel", target: `${b.session}` }], "danger") : "")],
  ]);
  table("engines", seen.engines, [
    ["Database", (e) => e.name], ["Breaker", (e) => breaker(e.breaker)],
    number("Held", "held"), number("Waiting", "waiting"), number("Kept for critical", "reserve"),
    number("Capacity", "capacity"),
    ["Pools / max_connections", (e) => {
      const over = e.max_connections && e.pool_size > e.max_connections;
      return marked(`${e.pool_size} / ${e.max_connections ?? "not read"}${over ? " (more than it allows)" : ""}`, over);
    }, "number"],
  ]);
  const weight = (lane) => (lane.name === culprit) * 1e9 + (lane.breaker !== "closed") * 1e6 + lane.refused;
  table("lanes", [...seen.lanes].sort((a, b) => weight(b) - weight(a) || a.name.localeCompare(b.name)), [
    ["Route or work", (lane) => marked(lane.name, lane.name === culprit)], engine, ["Tier", (lane) => lane.tier],
    ["Breaker", (lane) => breaker(lane.breaker)],
    number("Held", "held"), number("Waiting", "waiting"), number("May hold", "limit"),
    number("Refused since start", "refused"),
    seen.lanes.some((lane) => lane.would_refuse) && number("Would refuse", "would_refuse"),
  ]);
  table("holders", seen.holders, [
    ["Route or work", (h) => h.lane], engine, seen.workers.length > 1 && ["Worker", (h) => h.worker],
    time("Age", "age"), ["In SQL", (h) => `${Math.round(100 * h.sql_share)}%`, "number"],
    ["Taken at", (h) => h.taken_at ?? "–"],
    ["Running", (h) => h.statement ?? marked(h.leaked ? "leaked" : "idle", h.leaked), "sql"],
  ]);
  table("statements", seen.statements, [
    ["Statement", (s) => s.fingerprint, "sql"], engine, time("Total", "seconds"), number("Calls", "calls"),
    time("Slowest", "slowest"), number("Running", "running"), ["Sent at", (s) => s.line ?? "–"],
    ["By", (s) => s.lanes.join(", "), "text"],
  ]);
  const { cache } = seen;
  const redis = { none: "no Redis", up: `${size(cache.redis_bytes)} in Redis`, away: "Redis is away" }[cache.redis];
  fill("memory", `${size(cache.bytes)} in memory · `, marked(redis, cache.redis === "away"), ` · ${cache.loading} loading`);
  table("cache", Object.entries(cache.outcomes), [
    ["Route or function", ([name]) => name],
    ...OUTCOMES.map((name) => [name[0].toUpperCase() + name.slice(1), ([, n]) => `${n[name] ?? 0}`, "number"]),
  ]);
  byId("uncached").hidden = !Object.keys(cache.uncached).length;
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
}

function show(seen) {
  latest = seen;
  const where = seen.cache.redis === "none" ? " on this host" : "";
  fill("name", seen.name);
  fill("summary", marked(`mode ${seen.mode}`, seen.mode !== "enforce"), " · ",
    marked(`${seen.workers.length} of ${seen.workers_alive} workers${where}`, seen.workers.length < seen.workers_alive),
    ` · ${new Date(seen.at * 1000).toLocaleTimeString()}`);
  for (const part of [showDiagnosis, showControls, showChart, showTables]) part(seen);
}

// Warns when the data is old. A timer calls this too, since a request that hangs reports nothing.
function showAge() {
  const age = (performance.now() - answeredAt) / 1000, old = Boolean(token && (failure || age > LATE_AFTER));
  const shown = latest ? `What you see is ${duration(Math.max(1, Math.round(age)))} old.` : "";
  const problem = old ? `No answer from the app. ${shown} ${failure}` : failure;
  byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
  document.querySelector("main").classList.toggle("old", old);
  const found = token && latest?.diagnosis;
  const state = old ? "No answer" : found?.critical?.state === "down" ? "Critical routes are down" : found && title(found);
  document.title = state ? `${state} · dbguard` : "dbguard";
}

async function ask(path, options, seconds = 5) {
  const used = token, headers = { authorization: `Bearer ${used}` };
  const response = await fetch(base + path, { headers, signal: AbortSignal.timeout(seconds * 1000), ...options });
  const body = await response.json().catch(() => ({}));
  const access = response.headers.get("x-dbguard-access");
  if (access) document.body.className = access;
  if (response.ok && Object.keys(body).length) return body;
  const error = Object.assign(new Error(body.detail ?? `The answer was ${response.status}.`), body);
  if (response.status === 401 && used === token) setToken(null, error.message);
  throw error;
}

function confirmed(warning) {
  const question = byId("question");
  byId("warning").textContent = warning;
  question.returnValue = "";
  question.showModal();
  return new Promise((resolve) => (question.onclose = () => resolve(question.returnValue === "yes")));
}

async function carryOut(action) {
  try {
    const { detail, fleet } = await ask("controls", { method: "POST", body: JSON.stringify(action) }, 10);
    return marked(detail, !fleet);
  } catch (error) {
    if (error.confirm && !action.confirm) {
      return (await confirmed(error.detail)) ? carryOut({ ...action, confirm: error.confirm }) : "Nothing was done.";
    }
    return marked(error.detail ?? "The app did not answer, so it is unknown whether that was done.", true);
  }
}

function say(...parts) {
  result = undefined;
  byId("result").replaceChildren(...parts);
}

async function act(actions) {
  const results = [];
  steadily(() => say("Waiting for the answer…"));
  for (const action of actions) results.push(await carryOut(action), " ");
  steadily(() => {
    say(...results);
    byId("result").scrollIntoView({ block: "nearest" });
  });
  // A snapshot that was already on its way may not show the change yet.
  result = { after: latest.at + (performance.now() - answeredAt) / 1000 + 1 };
  refresh();
}

// The snapshot has only the latest incidents. The older ones and the estimate change along with them.
async function showPast({ incidents, mode }) {
  const key = JSON.stringify([mode, incidents.map(({ id, ended, late }) => [id, ended, mode === "observe" && late])]);
  if (key !== archiveKey) {
    const [all, estimate] = await Promise.all([ask("incidents"), ask("report")]);
    [archive, archiveKey] = [all.incidents, key];
    steadily(() => showEstimate(estimate));
  }
  steadily(() => showIncidents([...incidents, ...archive.filter(({ at }) => at < incidents.at(-1)?.at)]));
}

async function refresh() {
  const used = token;
  try {
    if (token) {
      const seen = await ask("snapshot");
      [answeredAt, failure] = [performance.now(), ""];
      steadily(() => show(seen));
      await showPast(seen);
    }
  } catch (error) {
    if (used === token) failure = error.name === "TimeoutError" ? " " : error.message;
  }
  steadily(showAge);
  clearTimeout(timer);
  if (token) timer = setTimeout(refresh, 1000);
}

function setToken(value, problem = "") {
  [token, failure, answeredAt] = [value?.trim().replace(/[^!-~]/g, "?"), problem, performance.now()];
  if (token) sessionStorage.setItem(base, token);
  else sessionStorage.removeItem(base);
  byId("login").hidden = Boolean(token);
  document.querySelector("main").hidden = !token;
}

function start() {
  const given = /^#token=(.*)/i.exec(location.hash)?.[1];
  if (given !== undefined) history.replaceState(null, "", location.pathname);
  // A token may have a percent sign of its own, which is then no escape.
  setToken(given?.replace(/%([2-7][0-9a-f])/gi, (_, code) => String.fromCharCode(parseInt(code, 16))) || token);
  refresh();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  refresh();
};
byId("control").onsubmit = (event) => {
  event.preventDefault();
  const seconds = (!byId("seconds").hidden && Number(byId("seconds").value)) || null;
  act([{ action: byId("action").value, target: byId("target").value, seconds }]);
};
byId("action").onchange = () => latest && showControls(latest);
document.querySelector("main").addEventListener("click", (event) => {
  if (event.target === disarmed && event.detail) {
    event.preventDefault();
    disarm();
    steadily(() => say("That button had only just come under the pointer, so nothing was done."));
    result = { after: latest.at };
  } else if (event.target.matches("button[data-key]")) act(JSON.parse(event.target.dataset.key));
});
for (const type of ["pointermove", "pointerdown"]) {
  addEventListener(type, ({ x, y }) => {
    pointer = { x, y };
    if (underPointer() !== disarmed) disarm();
  });
}
addEventListener("hashchange", start);
document.addEventListener("visibilitychange", refresh);
setInterval(() => steadily(showAge), 500);
start();
