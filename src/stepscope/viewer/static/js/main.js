// Keeps the page in step with the URL.
//
// A tab's module exports `mount(root, {card, opened})`, which returns `async update(view)`. It is
// mounted again when the card, the baseline, the language or the theme changes.
import { fillBar, tabNames } from "./bar.js";
import { load, loader, Superseded, whileBusy } from "./data.js";
import { fill, showTooltip } from "./dom.js";
import { currentView, go } from "./view.js";
import { language } from "./words.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const problem = document.getElementById("problem");
const loadCard = loader();
let mounted = {};
let latest;

addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Superseded) return event.preventDefault();
  fill(problem, event.reason.message).hidden = false;
});

async function show(opened) {
  const view = (latest = currentView());
  const tab = Object.hasOwn(tabNames(), view.tab) ? view.tab : "summary";
  const theme = view.theme ?? (prefersDark.matches ? "dark" : "light");
  problem.hidden = true;
  showTooltip(null);
  document.documentElement.dataset.theme = theme;
  document.documentElement.lang = language();
  document.title = `${tabNames()[tab]} · ${opened.path} · stepscope`;

  const [card, module] = await Promise.all([loadCard("card"), import(`./tabs/${tab}.js`)]);
  if (view !== latest) return;
  fillBar(opened, view, tab, card);
  const key = [tab, card.id, view.base, language(), theme].join();
  if (key !== mounted.key) {
    mounted = { key, update: module.mount(fill(document.getElementById("tab")), { card, opened }) };
  }
  await mounted.update(view);
}

/** A link from another run may name cards that this one lacks. */
function firstView({ cards, baselines }) {
  const { card, base, tab } = currentView();
  const known = (id, list) => (list.some((one) => one.id === id) ? id : null);
  const isFresh = !location.hash && baselines.length > 0;
  return {
    tab: tab ?? (isFresh ? "memory" : "summary"),
    card: known(card, cards),
    base: isFresh ? baselines[0].id : known(base, [...cards, ...baselines]),
  };
}

whileBusy(async () => {
  const opened = await load("cards");
  const follow = () => whileBusy(() => show(opened));
  addEventListener("hashchange", follow);
  prefersDark.addEventListener("change", follow);
  go(firstView(opened), { replace: true });
});
