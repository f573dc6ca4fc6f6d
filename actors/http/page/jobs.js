// The queue: counts by state, and one page of jobs. Each view returns its elements and a function that refreshes them.
const STATES = ["running", "pending", "succeeded", "failed", "cancelled", "timed_out"];
const tagLink = (tag) => element("a.tag", { href: address("jobs", { tag }) }, printable(tag));

function jobsView(filters) {
  const tiles = element(".tiles");
  const list = element("");
  const goTo = (changes) => (location.hash = address("jobs", { ...filters, cursor: "", ...changes }));
  const field = (name, placeholder) =>
    element("input", { name, placeholder, "aria-label": placeholder, value: filters[name], size: 14 });
  const onsubmit = (event) => {
    event.preventDefault();
    const { id, ...chosen } = Object.fromEntries(new FormData(event.target));
    if (id.trim()) location.hash = address("job", { id: id.trim() });
    else goTo(Object.fromEntries(Object.entries(chosen).map(([name, value]) => [name, value.trim()])));
  };
  const form = element(
    "form.row",
    { onsubmit },
    [field("id", "Job id"), field("name", "Name contains"), field("tag", "Tag contains"), field("user", "User"), field("node", "Node")],
    element("button", {}, "Find"),
    filters.array && element("span", {}, "Tasks of array ", jobLink(filters.array)),
    Object.keys(filters).length > 0 && element("a", { href: "#jobs" }, "Show all"),
  );

  function tile(state, jobs) {
    const chosen = filters.state === state;
    const href = address("jobs", { ...filters, cursor: "", state: chosen ? "" : state });
    const contents = [element("span.faint", {}, words(state)), element("b", {}, count(jobs))];
    return element(`a.card.tile.${state}`, { href, "aria-current": chosen }, contents);
  }

  const row = (job, now) => [
    jobLink(job.id),
    wrapped(jobLink(job.id, jobName(job)), job.tag && [" ", tagLink(job.tag)]),
    [stateBadge(job), job.exit_code > 0 && element("span.faint", {}, ` exit ${job.exit_code}`)],
    jobProgress(job, now),
    [printable(job.user), job.priority !== 0 && element(".faint", {}, `priority ${job.priority}`)],
    wrapped(needs(job.resources)),
    wrapped(places(job.allocation)),
    `${duration(now - job.submitted)} ago`,
    runTime(job, now),
    cpuTime(job),
    peakMemory(job),
    gpuUse(job, now),
  ];

  async function refresh(info) {
    const { jobs, counts, next_cursor: cursor } = await ask("jobs", filters);
    const titles = ["Id", "Name", "State", "Progress", "User", "Needs", "Where", "Submitted", "Last run", "CPU time", "Peak memory", "GPU use"];
    const nothing = Object.keys(filters).length ? "No job matches." : "No jobs yet. Try: duetto submit -- echo hello";
    fill(tiles, STATES.map((state) => tile(state, counts[state] ?? 0)));
    fill(
      list,
      jobs.length ? table(titles, jobs.map((job) => row(job, info.now))) : empty(nothing),
      element(
        ".row",
        {},
        filters.cursor && element("a", { href: address("jobs", { ...filters, cursor: "" }) }, "← Newest"),
        cursor > 0 && element("a.push", { href: address("jobs", { ...filters, cursor }) }, "Older →"),
      ),
    );
  }
  return { elements: [tiles, element(".card", {}, form, list)], refresh };
}
