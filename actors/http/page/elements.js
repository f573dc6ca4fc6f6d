// Helpers that build elements and format values. Users' text becomes only text nodes and attribute values, never markup.
"use strict";

function element(tag, { style, ...attributes } = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name || "div");
  made.classList.add(...classes);
  Object.assign(made.style, style);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) made[key] = value;
    else if (value || value === 0) made.setAttribute(key, value);
  }
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

// Changes only what differs, so that a refresh keeps the reader's focus, selection and any click in progress.
function fill(parent, ...children) {
  const wanted = [...element("", {}, children).childNodes];
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) fill(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  present.slice(wanted.length).forEach((node) => node.remove());
}

// Control and direction characters are spelt out, and so are bytes that are not text.
function printable(text) {
  return text.replace(/[\p{Cc}\p{Cs}\u202a-\u202e\u2066-\u2069]/gu, (char) => {
    const code = char.charCodeAt(0);
    const isByte = code < 0x100 || (code >= 0xdc80 && code <= 0xdcff);
    return isByte ? `\\x${(code & 0xff).toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

const words = (name) => name.replaceAll("_", " ");
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const badge = (state) => element(`span.badge.${state}`, {}, words(state));
const notice = (tone, text) => element(`p.notice.${tone}`, {}, printable(text));
const empty = (text) => element(".empty", {}, text);
const wrapped = (...text) => element(".wrapped", {}, text);
const moment = (seconds) => (seconds ? new Date(seconds * 1000).toLocaleString() : "");
const meter = (used, total) => element(".meter", {}, element("", { style: { width: `${(100 * used) / total}%` } }));

function address(view, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return query.size ? `#${view}?${query}` : `#${view}`;
}

const jobLink = (id, text = id) => element("a", { href: address("job", { id }) }, text);

function duration(seconds) {
  const units = [[86400, "d", 2], [3600, "h", 2], [60, "min", 2], [1, "s", -Infinity]];
  const [length, unit] = units.find(([length, , least]) => seconds >= least * length);
  const amount = Math.max(0, seconds / length);
  return `${amount.toFixed(amount < 10 ? 1 : 0)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${count(Number((bytes / 1024 ** power).toPrecision(3)))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function table(titles, rows) {
  const head = element("thead", {}, element("tr", {}, titles.map((title) => element("th", {}, title))));
  const body = rows.map((cells) => element("tr", {}, cells.map((cell) => element("td", {}, cell))));
  return element(".scroll", {}, element("table", {}, head, element("tbody", {}, body)));
}

function needs({ nodes, cpus, memory, gpus, gpu_memory, fpgas, npus, cpu_units, models, hosts, excluded_hosts, exclusive, labels }) {
  const parts = [
    gpus && plural(gpus, "GPU") + (gpu_memory ? ` with ${size(gpu_memory)}` : ""),
    fpgas && plural(fpgas, "FPGA"),
    npus && plural(npus, "NPU"),
    cpu_units && plural(cpu_units, "CPU unit"),
    plural(cpus, "CPU"),
    memory && size(memory),
  ].filter(Boolean);
  if (models.length) parts[0] += ` (${anyOf(models)})`;
  if (hosts.length) parts.push(`on ${anyOf(hosts)}`);
  if (excluded_hosts.length) parts.push(`not on ${anyOf(excluded_hosts)}`);
  if (exclusive) parts.push("exclusive");
  parts.push(...Object.entries(labels).map(([name, value]) => `${name}=${value}`));
  return printable((nodes > 1 ? `${nodes} × ` : "") + parts.join(", "));
}

const anyOf = (names) => names.slice(0, 8).join(" or ") + (names.length > 8 ? ` or ${count(names.length - 8)} more` : "");

function place({ node, model, gpus, fpgas, npus, cpu_units }) {
  const devices = [...gpus, ...fpgas, ...npus, ...cpu_units];
  return printable(devices.length ? `${node}: ${model} #${devices.join(",")}` : node);
}

const places = (shares) => [shares.some((share) => share.emulated) && [badge("emulated"), " "], shares.map(place).join("; ")];
const jobName = ({ name, array_index }) => printable(name) + (array_index === null ? "" : ` [${array_index}]`);
const runTime = (job, now) => (job.started && job.state !== "pending" ? duration((job.ended ?? now) - job.started) : "");
const percent = (fraction) => (fraction === null ? "" : `${Math.floor(100 * fraction + 1e-9)}%`);
const fromNow = (time, now) => (time - now < 1 ? "now" : `in ${duration(time - now)}`);

function stateBadge({ state, held, stops }) {
  if (state !== "pending") return badge(state);
  return held ? badge("held") : element("span.badge.pending", {}, stops ? "pending (stopped)" : "pending");
}

function jobProgress({ state, progress, expected_end }, now) {
  const end = state === "running" && expected_end && element("span.faint", {}, `ends ${fromNow(expected_end, now)}`);
  return (progress !== null || end) && element(".progress", {}, percent(progress), " ", end, progress !== null && meter(progress, 1));
}

// What was measured. It is blank where nothing is known, as for an emulated GPU.
const IDLE_SHOWN_AFTER = 60;
const cpuTime = ({ cpu_seconds }) => (cpu_seconds === null ? "" : duration(cpu_seconds));
const peakMemory = ({ peak_memory }) => (peak_memory ? size(peak_memory) : "");

function gpuUse({ gpu_utilization, gpu_idle_since }, now) {
  if (gpu_utilization === null) return "";
  const idle = gpu_idle_since ? now - gpu_idle_since : 0;
  return [percent(gpu_utilization), idle >= IDLE_SHOWN_AFTER && [" ", element("span.badge.idle", {}, `idle ${duration(idle)}`)]];
}
