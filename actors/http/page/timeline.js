// What ran where: a track for each node, and a bar for each attempt.
const SPANS = { "Latest attempts": "", "5 min": 300, "1 hour": 3600, "1 day": 86400, "1 week": 604800 };
const OUTCOMES = ["running", "succeeded", "failed", "stopped", "cancelled", "timed_out", "lost"];
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const ROW_PIXELS = { most: 20, least: 2, withText: 16 };
const TRACK_PIXELS = 200; // while several nodes are shown, rows shrink to fit into this

// Each bar takes the first row that is free, so a track has as many rows as attempts have run there at once.
function assignRows(bars) {
  const rowEnds = [];
  for (const bar of bars.sort((a, b) => a.started - b.started)) {
    const free = rowEnds.findIndex((end) => end <= bar.started);
    bar.row = free < 0 ? rowEnds.length : free;
    rowEnds[bar.row] = bar.ended ?? Infinity;
  }
  return rowEnds.length;
}

function barTitle(bar, now) {
  const took = duration((bar.ended ?? now) - bar.started);
  const outcome = bar.outcome === "lost" ? `found to be lost after ${took}` : `${words(bar.outcome || "running")}, ${took}`;
  return `${bar.job} ${jobName(bar)}, attempt ${bar.number}\n${printable(bar.user)}, ${place(bar)}\n${moment(bar.started)}: ${outcome}`;
}

function track(node, bars, { start, now, span, isOnlyNode }) {
  const rows = assignRows(bars);
  const fitted = isOnlyNode ? Infinity : Math.floor(TRACK_PIXELS / rows);
  const pixels = Math.max(ROW_PIXELS.least, Math.min(ROW_PIXELS.most, fitted));
  const share = (seconds) => `${(100 * seconds) / (now - start)}%`;
  const drawn = bars.map((bar) => {
    const [from, to] = [Math.max(bar.started, start), Math.min(bar.ended ?? now, now)];
    const height = `${pixels - (pixels < ROW_PIXELS.withText ? 1 : 2)}px`;
    const style = { left: share(from - start), width: share(to - from), top: `${bar.row * pixels}px`, height };
    const link = { href: address("job", { id: bar.job, attempt: bar.number }), title: barTitle(bar, now), style };
    return element(`a.bar.${bar.outcome || "running"}`, link, pixels >= ROW_PIXELS.withText && jobName(bar));
  });
  const name = element("a", { href: address("timeline", { span, node }) }, printable(node));
  const label = element("", {}, name, " ", bars.some((bar) => bar.emulated) && badge("emulated"));
  return element(".track", {}, label, element(".bars", { style: { height: `${rows * pixels}px` } }, drawn));
}

// Marks fall on round times of the reader's own clock.
function axis(start, now) {
  const least = (now - start) / (innerWidth < 700 ? 3 : 8);
  const step = TICK_SECONDS.find((seconds) => seconds >= least) ?? Math.ceil(least / 86400) * 86400;
  const offset = new Date(now * 1000).getTimezoneOffset() * 60;
  const format = {
    ...(now - start > 43200 && { month: "short", day: "numeric" }),
    ...(step < 86400 && { hour: "2-digit", minute: "2-digit" }),
    ...(step < 60 && { second: "2-digit" }),
  };
  const marks = [];
  for (let time = Math.ceil((start - offset) / step) * step + offset; time < now - (now - start) / 12; time += step) {
    const style = { left: `${(100 * (time - start)) / (now - start)}%` };
    marks.push(element("span", { style }, new Date(time * 1000).toLocaleString([], format)));
  }
  return element(".track", {}, element(""), element(".axis", {}, marks));
}

function timelineView({ span = "", node = "" }) {
  const chart = element("");
  const note = element(".faint");
  const select = (name, label) =>
    element("select", { "aria-label": label, onchange: (event) => (location.hash = address("timeline", { span, node, [name]: event.target.value })) });
  const [spanChoice, nodeChoice] = [select("span", "Time shown"), select("node", "Node")];
  const options = (choices, chosen) => choices.map(([text, value]) => new Option(text, value, String(value) === chosen));
  const byName = (a, b) => a.localeCompare(b, "en", { numeric: true });
  fill(spanChoice, options(Object.entries(SPANS), span));

  async function refresh() {
    const { bars, complete_from, nodes, now } = await ask("timeline", { span, node });
    const first = Math.min(...bars.map((bar) => bar.started));
    const wanted = Number(span) ? now - Number(span) : Math.min(now - 10, first);
    const start = complete_from && complete_from < now ? Math.max(wanted, complete_from) : wanted;
    const byNode = [...Map.groupBy(bars, (bar) => bar.node)].sort(([a], [b]) => byName(a, b));
    const tracks = byNode.map(([name, bars]) => track(name, bars, { start, now, span, isOnlyNode: Boolean(node) }));
    const names = [...new Set([...nodes, node])].filter(Boolean).sort(byName);
    fill(nodeChoice, options([["All nodes", ""], ...names.map((name) => [printable(name), name])], node));
    fill(chart, tracks.length ? [axis(start, now), tracks] : empty("Nothing has run in this time."));
    fill(note, complete_from && `Only the latest ${plural(bars.length, "bar")} are shown.${node ? "" : " Choose a node to see more."}`);
  }
  const controls = element(".row", {}, spanChoice, nodeChoice, element("span.row.push", {}, OUTCOMES.map(badge)));
  return { elements: [element(".card", {}, controls, chart, note)], refresh };
}
