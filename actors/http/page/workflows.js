// Workflows, and the tasks of one.
const tasksDone = ({ succeeded, total }) => [`${count(succeeded)} of ${plural(total, "task")}`, meter(succeeded, total)];

function workflowsView() {
  const list = element(".card");
  const link = ({ id }, text) => element("a", { href: address("workflow", { id }) }, text);

  async function refresh({ now }) {
    const { workflows, cut } = await ask("workflows");
    const rows = workflows.map((workflow) => [
      link(workflow, workflow.id),
      wrapped(link(workflow, printable(workflow.name))),
      badge(workflow.state),
      element("", {}, tasksDone(workflow)),
      printable(workflow.user),
      printable(workflow.policy),
      `${duration(now - workflow.submitted)} ago`,
      duration((workflow.ended ?? now) - workflow.submitted),
    ]);
    fill(
      list,
      rows.length
        ? table(["Id", "Name", "State", "Succeeded", "User", "Policy", "Submitted", "Took"], rows)
        : empty("No workflows yet. Try: duetto workflow submit FILE"),
      cut && element(".faint", {}, `Only the newest ${rows.length} are shown.`),
    );
  }
  return { elements: [list], refresh };
}

function workflowView({ id, first = 0, state = "" }) {
  const path = `workflows/${encodeURIComponent(id)}`;
  const card = element(".card", { hidden: true });
  let nodes = null;

  function isEmulated(task) {
    const node = nodes.get(task.node);
    return node?.emulated || node?.devices.some((group) => group.emulated && task.device.startsWith(group.kind));
  }

  async function cancel() {
    if (confirm(`Cancel workflow ${id}?`)) await act(`${path}/cancel`, `cancel workflow ${id}`);
  }

  async function refresh({ now }) {
    const workflow = await ask(path, { first, state });
    nodes ??= new Map((await ask("nodes")).nodes.map((node) => [node.name, node]));
    const rows = workflow.tasks.map((task) => [
      wrapped(printable(task.name)),
      badge(task.state),
      task.job && jobLink(task.job),
      [isEmulated(task) && [badge("emulated"), " "], printable([task.node, task.device].filter(Boolean).join(": "))],
      runTime(task, now),
      wrapped(printable(task.reason)),
    ]);
    const [before, after] = [Number(first) - workflow.page, Number(first) + workflow.page];
    const { counts } = workflow;
    const choice = (chosen, text) =>
      element(`a.badge.${chosen || "all"}`, { href: address("workflow", { id, state: chosen }), "aria-current": chosen === state }, text);
    const choices = Object.entries(counts).map(([name, tasks]) => choice(name, `${count(tasks)} ${words(name)}`));
    const running = workflow.own && workflow.state === "running";
    fill(
      card,
      element(
        ".row",
        {},
        element("h1", {}, element("span.faint", {}, `${workflow.id} `), printable(workflow.name)),
        badge(workflow.state),
        element("span.faint", {}, printable(`${workflow.user}, under ${workflow.policy}`)),
        running && element("button.danger.push", { onclick: cancel }, "Cancel workflow"),
      ),
      workflow.reason && notice(workflow.state, workflow.reason),
      element("", {}, tasksDone(workflow)),
      element(".row", {}, choice("", "all"), choices),
      table(["Task", "State", "Job", "Where", "Run time", "Reason"], rows),
      element(
        ".row",
        {},
        before >= 0 && element("a", { href: address("workflow", { id, state, first: before }) }, "← Earlier tasks"),
        after < (state ? counts[state] : workflow.total) && element("a.push", { href: address("workflow", { id, state, first: after }) }, "Later tasks →"),
      ),
    );
    card.hidden = false;
  }
  return { elements: [card], refresh };
}
