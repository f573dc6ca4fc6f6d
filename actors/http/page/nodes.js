// The cluster: what is free on each node, as `duetto nodes` gives it, and the totals for each device model.
const NODES_SHOWN = 120;

function amounts(node) {
  const devices = node.devices.map((group) => ({
    name: `${printable(group.model)} ${group.kind === "cpu" ? "units" : `${group.kind.toUpperCase()}s`}`,
    free: group.free,
    total: group.count,
    isDevice: true,
    emulated: group.emulated,
  }));
  const cpus = { name: "CPUs", free: node.free_cpus, total: node.cpus, emulated: node.emulated };
  const memory = { name: "Memory", free: node.free_memory, total: node.memory, format: size, emulated: node.emulated };
  return [...devices, cpus, ...(node.memory ? [memory] : [])];
}

// What is idle on a node that takes no jobs is neither free nor in use.
function clusterTiles(nodes) {
  const sums = new Map();
  for (const node of nodes) {
    for (const amount of amounts(node)) {
      if (!sums.has(amount.name)) sums.set(amount.name, { ...amount, free: 0, used: 0, unavailable: 0, total: 0 });
      const sum = sums.get(amount.name);
      sum[node.state === "up" ? "free" : "unavailable"] += amount.free;
      sum.used += amount.total - amount.free;
      sum.total += amount.total;
      sum.emulated ||= amount.emulated;
    }
  }
  return [...sums.values()].sort((a, b) => !a.isDevice - !b.isDevice).map(({ format = count, ...sum }) =>
    element(
      ".card.tile",
      {},
      element("span.faint", {}, sum.name, " ", sum.emulated && badge("emulated")),
      element("b", {}, `${format(sum.free)} free`),
      meter(sum.used, sum.total),
      element(".faint", {}, `${format(sum.used)} of ${format(sum.total)} in use`),
      sum.unavailable > 0 && element(".faint", {}, `${format(sum.unavailable)} unavailable`),
    ),
  );
}

function nodeCard(node) {
  const href = address("jobs", { node: node.name, state: "running" });
  const title = [element("h2", {}, printable(node.name)), badge(node.state), node.emulated && badge("emulated")];
  const labels = Object.entries(node.labels).map(([name, value]) => `${name}=${value}`);
  return element(
    ".card",
    {},
    element(".row", {}, title, element("a.push", { href }, plural(node.running, "job"))),
    node.reason && notice(node.state, node.reason),
    amounts(node).map(({ format = count, ...amount }) => {
      const mark = amount.emulated && !node.emulated && badge("emulated");
      const free = `${format(amount.free)} of ${format(amount.total)} ${node.state === "up" ? "free" : "idle"}`;
      const label = element(".row", {}, amount.name, mark, element("span.faint.push", {}, free));
      return element(".amount", {}, label, meter(amount.total - amount.free, amount.total));
    }),
    labels.length > 0 && element(".faint", {}, printable(labels.join(", "))),
  );
}

const windowNodes = ({ nodes }) => printable(nodes || "all nodes");

// Every view announces the windows that are under way, or that begin within a week.
function maintenanceNotices({ maintenance, now }) {
  return maintenance.filter(({ start }) => start - now < 7 * 86400).slice(0, 3).map((one) => {
    const when = one.start > now ? `${fromNow(one.start, now)}, from ${moment(one.start)} to` : "until";
    return notice("maintenance", `Maintenance of ${windowNodes(one)} ${when} ${moment(one.end)}${one.reason && `: ${one.reason}`}`);
  });
}

function maintenanceTable({ maintenance, now }) {
  const rows = maintenance.map((one) => [
    wrapped(printable(one.name)),
    wrapped(windowNodes(one)),
    [moment(one.start), " ", element("span.faint", {}, one.start > now ? fromNow(one.start, now) : "under way")],
    moment(one.end),
    wrapped(printable(one.reason)),
  ]);
  return [element("h2", {}, "Maintenance"), table(["Name", "Nodes", "From", "To", "Reason"], rows)];
}

function nodesView() {
  const windows = element(".card", { hidden: true });
  const [tiles, cards, note] = [element(".tiles"), element(".nodes"), element("span.faint")];
  const placeholder = "Name, model or state";
  const search = element("input", { type: "search", placeholder, "aria-label": placeholder, oninput: draw });
  let nodes = [];

  function draw() {
    const described = (node) => [node.name, words(node.state), ...node.devices.map((group) => group.model)].join(" ");
    const matching = nodes.filter((node) => described(node).toLowerCase().includes(search.value.toLowerCase()));
    const shown = matching.toSorted((a, b) => (a.state === "up") - (b.state === "up")).slice(0, NODES_SHOWN);
    fill(tiles, clusterTiles(nodes));
    fill(note, (shown.length < nodes.length ? `${count(shown.length)} of ` : "") + plural(nodes.length, "node"));
    fill(cards, shown.map(nodeCard));
  }

  async function refresh(info) {
    ({ nodes } = await ask("nodes"));
    fill(windows, maintenanceTable(info));
    windows.hidden = !info.maintenance.length;
    draw();
  }
  return { elements: [tiles, windows, element(".row", {}, search, note), cards], refresh };
}
