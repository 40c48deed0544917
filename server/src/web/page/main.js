// Logs in, and shows the page that the address names.

import { call, hasSession, isInDoubt, logIn, logOut } from "./api.js";
import { closeDialogs } from "./change.js";
import { draw, focus, h, keepingFocus } from "./dom.js";
import { gpusPage } from "./gpus.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { Live } from "./live.js";
import { overviewPage } from "./overview.js";
import { badge, button, notice, prose } from "./parts.js";
import { poolsPage } from "./pools.js";
import { reportsPage } from "./reports.js";

/** @import { Context, Page, Viewer } from "./types.js" */

/** @typedef {[path: string, title: string, open: (context: Context) => Page]} Route */

/** @type {[Route, ...Route[]]} */
const PAGES = [
  ["", "Overview", overviewPage],
  ["gpus", "GPUs", gpusPage],
  ["jobs", "Jobs", (context) => (context.subject ? jobPage(context) : jobsPage(context))],
  ["reports", "Reports", reportsPage],
  ["pools", "Pools", poolsPage],
];

const RETRY_MS = 3000;
const ONLY_LOOKING =
  "this login has crossed the network without TLS, so it can look but not change. To change " +
  "things, have `server.tls_certificate` set, or use a tunnel that ends on the server's machine: " +
  "`ssh -L 6840:localhost:6840 SERVER`, and there `gpupower web --url http://localhost:6840`";

const app = /** @type {Element} */ (document.getElementById("app"));
/** @type {{viewer: Viewer, path: string, page: Page, lives: Live<unknown>[]} | null} */
let open = null;
/** Counts changes of address, so that a slow login cannot overtake a later one. */
let visit = 0;

const brand = () => h("span.brand", null, h("img", { src: "web/icon.svg", alt: "" }), "gpupower");

function close() {
  for (const live of open?.lives ?? []) live.stop();
  closeDialogs();
  open = null;
}

/** @param {unknown} [why] */
function showLogin(why) {
  close();
  document.title = "Log in · gpupower";
  const body = [
    brand(),
    h("h1", null, "Log in with a link"),
    Boolean(why) && notice("warn", prose(why)),
    h("p", null, "Run this on any machine of the cluster, and open the link that it prints."),
    h("pre", null, "gpupower web"),
    h("p.muted", null, "A link works once, and gives you the rights of the user who made it."),
  ];
  draw(app, h("main.card.login", { key: "login" }, body));
}

function redraw() {
  keepingFocus(drawPage);
}

function drawPage() {
  if (!open) return;
  const { viewer, path, page, lives } = open;
  const links = PAGES.map(([to, title]) =>
    h("a", { href: `#/${to}`, "aria-current": to === path ? "page" : null }, title),
  );
  const leave = () => {
    const unheard = "you have logged out here, but gpupowerd did not confirm it";
    showLogin("logging out");
    logOut().then(
      () => hasSession() || showLogin("you have logged out"),
      () => hasSession() || showLogin(unheard),
    );
  };
  const failed = lives.find((live) => live.error);
  const isStale = failed?.value !== undefined;
  draw(app, [
    button("Skip to the content", () => focus("main"), { class: "skip" }),
    h(
      "header.bar",
      null,
      brand(),
      h("nav", { "aria-label": "Pages" }, links),
      h("span.viewer", null, viewer.user, viewer.is_admin && badge("plain", "admin")),
      button("Log out", leave, { class: "quiet" }),
    ),
    h(
      "main",
      { key: page, tabindex: -1, class: isStale && "stale" },
      failed && notice("bad", prose(failed.error), isStale && " What follows may be out of date."),
      !viewer.may_change && notice("info", prose(ONLY_LOOKING)),
      page.view(),
    ),
  ]);
}

function refresh() {
  for (const live of open?.lives ?? []) live.refresh();
}

/** @param {Viewer} viewer */
function showPage(viewer) {
  const hadPage = open !== null;
  close();
  const [route = "", query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, subject = ""] = route.split("/");
  const [path, title, openPage] = PAGES.find(([path]) => path === name) ?? PAGES[0];
  // A page's own calls may take minutes, so this quick one tells when the server hangs.
  /** @type {Live<unknown>[]} */
  const lives = [new Live(() => call("web/viewer", {}), redraw)];
  const page = openPage({
    viewer,
    mayAdminister: viewer.is_admin && viewer.may_change,
    subject: subject.replace(/%2b/i, "+"),
    query: new URLSearchParams(query),
    redraw,
    refresh,
    watch(load, pauseMs) {
      const live = new Live(load, redraw, pauseMs);
      lives.push(live);
      return live;
    },
    remember(values) {
      const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
      history.replaceState(null, "", `#/${route}${query.size ? `?${query}` : ""}`);
    },
  });
  open = { viewer, path, page, lives };
  document.title = `${subject ? `Job ${subject}` : title} · gpupower`;
  redraw();
  refresh();
  if (hadPage) document.querySelector("main")?.focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function navigate() {
  const own = ++visit;
  const secret = location.hash.match(/^#login=(.*)/)?.[1];
  try {
    if (secret !== undefined) {
      close();
      history.replaceState(null, "", "#/");
      // A link that is opened twice must not end the session that it has begun.
      await logIn(secret).catch((error) => {
        if (!hasSession()) throw error;
      });
    }
    if (!hasSession()) return showLogin();
    const viewer = open?.viewer ?? (await call("web/viewer", {}));
    if (own === visit) showPage(viewer);
  } catch (error) {
    if (own !== visit) return;
    showLogin(error);
    if (isInDoubt(error) && hasSession()) setTimeout(() => own === visit && navigate(), RETRY_MS);
  }
}

addEventListener("hashchange", navigate);
addEventListener("sessionend", () => showLogin("your session has ended"));
// Another tab has logged in or out, perhaps as someone else.
addEventListener("storage", () => {
  close();
  navigate();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement && event.target.type !== "checkbox";
  if (isTyping && event.key !== "Escape") return;
  if (document.querySelector("dialog[open]") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") open?.page.escape?.();
  if (event.key === "/" && document.querySelector("main input[type=search]")) {
    event.preventDefault();
    focus("main input[type=search]");
  }
});
navigate();
