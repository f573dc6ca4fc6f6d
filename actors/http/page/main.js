// Signs in, chooses the view from the address, and polls the service.
const VIEWS = { jobs: jobsView, job: jobView, nodes: nodesView, idle: idleView, timeline: timelineView, workflows: workflowsView, workflow: workflowView };
const POLL_MILLISECONDS = 2000;
const byId = (id) => document.getElementById(id);
let shown = null; // the view, with its timer
const actions = new Map(); // by path: those that the service has not yet taken

async function call(path, query = {}, method = "GET") {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${encodeURIComponent(token)}` } : {};
  const reply = await fetch(`page/${path}?${new URLSearchParams(query)}`, { method, headers }).catch(() => {
    throw new Error("The service does not answer. What is shown may be out of date; trying again.");
  });
  if (!reply.ok) throw Object.assign(new Error(await reply.text()), { status: reply.status });
  return reply;
}

const ask = async (path, query) => (await call(path, query)).json();

async function act(path, description) {
  actions.set(path, { description });
  await sendActions();
  poll(shown);
}

// An action is sent again at each poll until the service takes it or refuses it. Repeating a cancellation is harmless.
async function sendActions() {
  for (const [path, action] of actions) {
    if (action.refused) continue;
    await call(path, {}, "POST").then(
      () => actions.delete(path),
      (error) => Object.assign(action, { error: error.message, refused: error.status && ![429, 503].includes(error.status) }),
    );
  }
}

function actionNotices() {
  return [...actions].filter(([, { error }]) => error).map(([path, { description, error, refused }]) => {
    const onclick = (event) => {
      actions.delete(event.target.value);
      event.target.parentNode.remove();
    };
    const text = refused ? `Could not ${description}: ${error}` : `Still trying to ${description}.`;
    return element("p.notice.failed.row", {}, printable(text), element("button.push", { onclick, value: path }, refused ? "Dismiss" : "Give up"));
  });
}

function showSignedIn(signedIn) {
  byId("sign-in").hidden = signedIn;
  byId("view").hidden = document.querySelector("nav").hidden = byId("service").hidden = !signedIn;
  byId("sign-out").hidden = !signedIn || !sessionStorage.getItem("token");
  if (signedIn) return;
  byId("view").replaceChildren();
  byId("token").focus();
}

function describeService({ policy, user, admin }) {
  const fallbacks = policy.fallbacks ? `, ${plural(policy.fallbacks, "fall-back")}` : "";
  return printable(`policy ${policy.name}${fallbacks} · ${user}${admin ? " (administrator)" : ""}`);
}

async function poll(view) {
  if (view.polling) return;
  clearTimeout(view.timer);
  view.polling = true;
  const began = performance.now();
  const problems = [];
  try {
    await sendActions();
    const info = await ask("info");
    if (view !== shown) return;
    showSignedIn(true);
    fill(byId("service"), describeService(info));
    problems.push(info.warnings.map((warning) => notice("pending", warning)), maintenanceNotices(info));
    await view.refresh(info);
  } catch (error) {
    if (error.status === 401) {
      fill(byId("problems"), sessionStorage.getItem("token") && notice("failed", error.message));
      sessionStorage.removeItem("token");
      actions.clear();
      return showSignedIn(false);
    }
    problems.push(notice("failed", error.message));
  }
  view.polling = false;
  if (view !== shown) return;
  fill(byId("problems"), actionNotices(), problems);
  // The scheduler answers these calls itself, so a slow one is repeated less often, and a hidden tab makes none.
  const pause = Math.min(30000, Math.max(POLL_MILLISECONDS, 10 * (performance.now() - began)));
  view.timer = setTimeout(() => (document.hidden && !actions.size) || poll(view), pause);
}

function navigate() {
  const [name, query] = location.hash.slice(1).split("?");
  const chosen = Object.hasOwn(VIEWS, name) ? name : "jobs";
  clearTimeout(shown?.timer);
  for (const [path, { refused }] of actions) if (refused) actions.delete(path);
  shown = VIEWS[chosen](Object.fromEntries(new URLSearchParams(query)));
  byId("view").replaceChildren(...shown.elements);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash.startsWith(`#${chosen}`) ? "page" : null;
  poll(shown);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
  navigate();
};
byId("sign-out").onclick = () => {
  sessionStorage.removeItem("token");
  navigate();
};
document.onvisibilitychange = () => document.hidden || poll(shown);
window.onhashchange = navigate;
navigate();
