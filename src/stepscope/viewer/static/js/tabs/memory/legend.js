// Names and styles the curves, and lets each be switched off.
import { fill, h } from "../../dom.js";
import { go } from "../../view.js";
import { count, t } from "../../words.js";
import { megabytes } from "./columns.js";

const MAIN = { allocated: "blue", active: "teal", reserved: "orange" };
const COLOURS = {
  operators: MAIN,
  framework: MAIN,
  static: MAIN,
  graph: { allocated: "green", active: "green", reserved: "yellow" },
  process: { reserved: "purple" },
  driver: { allocated: "purple", reserved: "purple" },
  workspace: { allocated: "pink", reserved: "brown" },
  atb: { allocated: "green", reserved: "yellow" },
};
// By stream, the colour tells the stream and the dashes tell the measure.
const STREAMS = ["blue", "red", "green", "purple", "orange", "teal", "pink", "brown"];
const DASHES = { allocated: "solid", active: "dotted", reserved: "dashed" };

function nameOf({ source, measure, stream }) {
  const what = {
    allocated: t("Allocated", "分配"),
    active: t("Active", "持有"),
    reserved: t("Reserved", "保留"),
  }[measure];
  if (source === "stream") return t(`${what} of ${stream}`, `流 ${stream} ${what}`);
  if (source === "static" && measure === "reserved") return t("Graph Total", "图总量");
  const whose = {
    operators: t("Operators", "算子"),
    static: t("Operators", "算子"),
    framework: t("Framework", "框架"),
    graph: "GE",
    process: t("App", "进程"),
    workspace: "Workspace",
    driver: t("Driver", "驱动"),
    pinned: t("Pinned", "锁页内存"),
    atb: "ATB",
  }[source];
  return t(`${whose ?? source} ${what}`, `${whose ?? source}${what}`);
}

function styled(curves, isCompared) {
  const streams = [...new Set(curves.map((curve) => curve.stream))];
  return curves.map((curve) => {
    const { side, source, measure, stream } = curve;
    const isBaseline = side === "baseline";
    const whose = isBaseline ? t(" of Baseline", "（基线）") : t(" of Compare", "（对比）");
    return {
      ...curve,
      isBaseline,
      id: [isBaseline && side, stream ?? source, measure].filter(Boolean).join("."),
      name: nameOf(curve) + (isCompared ? whose : ""),
      colour: (stream ? STREAMS[streams.indexOf(stream)] : COLOURS[source]?.[measure]) ?? "grey",
      dash: stream || !COLOURS[source] ? DASHES[measure] : "solid",
    };
  });
}

export function sample({ colour, dash, isBaseline }) {
  const style = { borderTopColor: `var(--${colour})`, borderTopStyle: dash };
  return h(isBaseline ? "span.sample.baseline" : "span.sample", { style });
}

/** Returns the curves and the named ranges that are switched on. */
export function fillLegend(element, view, given, { ranges, total }, moment) {
  const curves = styled(given, !!view.base);
  const off = view.hide?.split(",") ?? [];
  const entry = (id, title, ...content) => {
    const isOn = !off.includes(id);
    const onclick = () => go({ hide: (isOn ? [...off, id] : off.filter((o) => o !== id)).join() });
    return h("button", { "data-curve": id, "aria-pressed": String(isOn), title, onclick }, content);
  };
  const entries = curves.map((curve) => {
    const title = `${t("Peak", "峰值")} ${count(curve.peak)} B, ${moment(curve.peak_time)}`;
    const peak = h("b.peak", {}, megabytes(curve.peak));
    return entry(curve.id, title, sample(curve), h("span.name", {}, curve.name), peak);
  });
  const shaded =
    total > 0 &&
    entry(
      "ranges",
      t("Narrow ranges show when zoomed in", "放大后显示较窄的区间"),
      h("span.sample.shade"),
      t(
        `Named ranges (${ranges.length} of ${count(total)})`,
        `命名区间（${ranges.length} / ${count(total)}）`,
      ),
    );
  fill(element, curves.length > 0 && h("span.muted", {}, t("Peaks", "峰值")), entries, shaded);
  return {
    curves: curves.filter(({ id }) => !off.includes(id)),
    ranges: off.includes("ranges") ? [] : ranges,
  };
}
