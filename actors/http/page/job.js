// One job: why it waits, its attempts, its output, and cancelling it.
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function jobView({ id, attempt = "", rank = "" }) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const summary = element(".card", { hidden: true });
  const heading = element(".row");
  const text = element("pre", { tabindex: "0" });
  const output = element(".card", { hidden: true }, heading, text);
  let read = null; // which attempt's output is shown, and how far it has been read

  async function cancel() {
    if (confirm(`Cancel job ${id}?`)) await act(`${path}/cancel`, `cancel job ${id}`);
  }

  function facts(job, now) {
    const tasks = Object.entries(job.tasks).map(([state, number]) => `${count(number)} ${words(state)}`);
    const all = {
      User: printable(job.user),
      Priority: String(job.priority),
      Needs: needs(job.resources),
      Where: job.allocation.length && places(job.allocation),
      Submitted: moment(job.submitted),
      Started: moment(job.started),
      Ended: moment(job.ended),
      "Run time": job.history.length ? duration(job.history.reduce((sum, one) => sum + (one.ended ?? now) - one.started, 0)) : runTime(job, now),
      "CPU time": cpuTime(job),
      "Peak memory": peakMemory(job),
      "GPU use": gpuUse(job, now),
      Progress: jobProgress(job, now),
      "Expected end": job.state === "running" && moment(job.expected_end),
      Resumable: job.resumable && (job.stops ? `yes; stopped ${plural(job.stops, "time")}` : "yes"),
      "Time limit": job.time_limit && duration(job.time_limit),
      "Exit code": job.exit_code !== null && String(job.exit_code),
      Array: job.array_id && [jobLink(job.array_id), `, index ${job.array_index}`],
      Tasks: tasks.length && element("a", { href: address("jobs", { array: id }) }, tasks.join(", ")),
      "Submitted by": job.submitted_by && jobLink(job.submitted_by, `job ${job.submitted_by}`),
      "Ray cluster": job.ray && element("a", { href: address("jobs", { tag: `ray-nodes:${job.id}.` }) }, "its own; see its further jobs"),
      Image: job.image && element("code", {}, printable(job.image)),
      "Output file": job.output && element("code", {}, printable(job.output)),
      Tag: job.tag && tagLink(job.tag),
      Command: job.command.length && element("code", {}, printable(job.command.map(quoted).join(" "))),
      Directory: job.directory && element("code", {}, printable(job.directory)),
    };
    const given = Object.entries(all).filter(([, value]) => value);
    return element("dl", {}, given.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  }

  function explanation({ state, reason, why, tasks }, now) {
    const start = why.expected_start ? ` Expected to start ${fromNow(why.expected_start, now)}.` : "";
    if (state === "pending") return notice("pending", `Waiting: ${why.message}.${start}`);
    if (tasks.pending) return notice("pending", `${plural(tasks.pending, "task")} waiting. The next: ${why.message}.${start}`);
    return reason && notice(state, reason);
  }

  function attempts({ history }, now) {
    const rows = history.map((one) => [
      element("a", { href: address("job", { id, attempt: one.number, rank }) }, `Attempt ${one.number}`),
      badge(one.outcome || (one.reason ? "stopping" : "running")),
      wrapped(places(one.allocation)),
      moment(one.started),
      duration((one.ended ?? now) - one.started),
      cpuTime(one),
      peakMemory(one),
      gpuUse(one),
      percent(one.progress),
      one.exit_code,
      wrapped(printable(one.reason)),
    ]);
    const addsSomething = history.length > 1 || history.some((one) => one.reason);
    return addsSomething && table(["", "Outcome", "Where", "Started", "Run time", "CPU time", "Peak memory", "GPU use", "Progress", "Exit code", "Reason"], rows);
  }

  async function readOutput(job) {
    const number = Number(attempt) || job.attempts;
    if (read?.number !== number) read = { number, end: 0, shown: new OutputText(text) };
    const reply = await call(`${path}/output`, { attempt: number, rank: rank || 0, offset: read.end });
    const [bytes, end] = [await reply.arrayBuffer(), Number(reply.headers.get("Duetto-End"))];
    read.shown.append(bytes, end - bytes.byteLength - read.end);
    read.end = end;

    const ranks = Array.from({ length: job.resources.nodes > 1 ? job.resources.nodes : 0 }, (_, rank) =>
      element("a", { href: address("job", { id, attempt, rank }) }, `rank ${rank}`),
    );
    const which = [job.attempts > 1 && ["attempt", number], ranks.length && ["rank", Number(rank)]].filter(Boolean);
    const command = ["duetto logs", id, ...which.map(([option, value]) => `--${option} ${value}`)].join(" ");
    const hint = read.shown.isCut && element("span.faint.push", {}, `The end of ${size(end)}. For all of it: ${command}`);
    fill(heading, element("h2", {}, ["Output", ...which.map((pair) => pair.join(" "))].join(", ")), ranks, hint);
  }

  async function refresh({ now }) {
    const job = await ask(path);
    const title = element(
      ".row",
      {},
      element("h1", {}, element("span.faint", {}, `${job.id} `), jobName(job)),
      stateBadge(job),
      job.own && !job.ended && element("button.danger.push", { onclick: cancel }, "Cancel job"),
    );
    const hint = !job.own && element("p.faint", {}, "Only its owner and administrators see its command and output.");
    const unstoppable = !job.ended && job.not_stoppable && notice("stopped", `No longer stopped: ${job.not_stoppable}.`);
    fill(summary, title, explanation(job, now), unstoppable, facts(job, now), attempts(job, now), hint);
    summary.hidden = false;
    output.hidden = !job.own || !job.history.length;
    if (!output.hidden) await readOutput(job);
  }
  return { elements: [summary, output], refresh };
}
