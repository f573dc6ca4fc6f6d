// Running jobs that hold GPUs and do not use them, as `duetto idle` lists them.
const IDLE_CHOICES = { "Idle now": 0, "Idle for 1 min": 60, "Idle for 10 min": 600, "Idle for 1 hour": 3600 };

function idleView({ least = String(IDLE_SHOWN_AFTER) }) {
  const [list, note] = [element(""), element("span.faint")];
  const onchange = (event) => (location.hash = address("idle", { least: event.target.value }));
  const options = Object.entries(IDLE_CHOICES).map(([text, value]) => new Option(text, value, false, String(value) === least));
  const choice = element("select", { "aria-label": "Idle for at least", onchange }, options);

  const row = (job, now) => [
    jobLink(job.id),
    wrapped(jobLink(job.id, jobName(job))),
    printable(job.user),
    count(job.resources.gpus * job.resources.nodes),
    duration(now - job.gpu_idle_since),
    percent(job.gpu_utilization),
    runTime(job, now),
    wrapped(places(job.allocation)),
  ];

  async function refresh({ now }) {
    const { jobs, all, gpus, measured } = await ask("idle", { least });
    const titles = ["Id", "Name", "User", "GPUs", "Idle for", "Mean use", "Run time", "Where"];
    const nothing = measured ? "No job holds idle GPUs." : "No running job has GPUs whose use can be measured.";
    const cut = all > jobs.length ? `; the ${jobs.length} that have wasted most are shown` : "";
    fill(note, `Idle means under 5% utilisation.${all ? ` ${plural(gpus, "GPU")} in ${plural(all, "job")}${cut}.` : ""}`);
    fill(list, jobs.length ? table(titles, jobs.map((job) => row(job, now))) : empty(nothing));
  }
  return { elements: [element(".card", {}, element(".row", {}, choice, note), list)], refresh };
}
