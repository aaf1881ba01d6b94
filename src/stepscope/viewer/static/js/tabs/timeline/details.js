// The selected event, with a link to everything that it is tied to.
import { facts, h } from "../../dom.js";
import { stackList } from "../../stack.js";
import { link } from "../../view.js";
import { count, duration, milliseconds, size, t } from "../../words.js";
import { kindLabel, kindSwatch, trackName } from "./kinds.js";

const SUBJECTS = { operators: "operators", stream: "kernels", runtime: "calls" };

/** The keys of the view that select an event. */
export const selecting = (event) => ({ event, op: null, task: null });

/** The keys of the view that zoom to an event, with room around it. */
export function around({ start_ns, end_ns }) {
  const margin = Math.max(end_ns - start_ns, 10);
  return { from: Math.max(start_ns - margin, 0), to: end_ns + margin };
}

/** As `around`, but a range in which the event can be seen well is kept. */
export function revealing(event, [from, to]) {
  const { start_ns, end_ns } = event;
  const isSeen = start_ns >= from && end_ns <= to && (end_ns - start_ns) * 100 >= to - from;
  return isSeen ? {} : around(event);
}

export const help = () => [
  h("h2", {}, t("No event is selected", "未选择事件")),
  h(
    "p.muted",
    {},
    t(
      "Click one for its source line, its kernels and its memory.",
      "点击事件以查看其源码行、内核和内存。",
    ),
  ),
  facts([
    [t("Zoom", "缩放"), t("wheel, W and S, or Shift-drag", "滚轮、W 和 S，或 Shift+拖动")],
    [t("Pan", "平移"), t("drag, or A and D", "拖动，或 A 和 D")],
    [t("Scroll", "滚动"), t("drag, ↑ and ↓, or Shift-wheel", "拖动、↑ 和 ↓，或 Shift+滚轮")],
    [t("Show all", "全部显示"), t("right-click, or 0", "右键，或 0")],
    [
      t("Thin bars", "细条"),
      t("events narrower than a pixel, merged", "窄于一个像素的事件，已合并"),
    ],
  ]),
];

export async function details(event, card, range) {
  const time = (ns) => (ns == null ? null : h("span", { title: `${count(ns)} ns` }, duration(ns)));
  const eventRow = (other) => {
    const href = link({ ...selecting(other.event), ...revealing(other, range) });
    const name = h("a", { href, title: other.name }, kindSwatch(other.kind), other.name);
    return h("li", {}, name, time(other.end_ns - other.start_ns));
  };
  const blockRow = (block, text, note) => {
    const place = block.device && card.id.replace(/-.*/, `-${block.device}`);
    const elsewhere = place && place !== card.id && { card: place };
    const href = link({ tab: "blocks", block: block.block, from: null, to: null, ...elsewhere });
    const name = block.block == null ? h("span", {}, text) : h("a", { href }, text);
    return h(
      "li",
      {},
      name,
      h("span", {}, [note, size(block.size_bytes)].filter(Boolean).join(" · ")),
    );
  };
  const { track, caller, site, tasks, allocated = [], accessed = [], more = [] } = event;
  const subject = SUBJECTS[track.layer];
  const hasTotals = subject && (track.layer !== "stream" || event.kind === "compute");
  const totals = link({ tab: "operators", subject, search: event.family });
  const length = event.never_returned
    ? t("never returned", "未返回")
    : time(event.end_ns - event.start_ns);
  const callerTitle =
    track.layer === "stream" ? t("Launched by", "下发自") : t("Called by", "调用方");
  const allocation = (block) =>
    blockRow(
      block,
      `${t("block", "内存块")} ${block.block}`,
      block.is_live && t("still live", "仍存活"),
    );
  const access = (block) => {
    const verb = block.is_write ? t("write", "写") : t("read", "读");
    return blockRow(block, `${block.dtype ?? ""} [${block.shape ?? ""}]`, verb);
  };
  const stack = async (title, id) => id != null && [h("h3", {}, title), await stackList(id)];
  return [
    h("h2", {}, event.name),
    h(
      ".toolbar",
      {},
      h("a", { href: link(around(event)) }, t("Zoom to it", "缩放至此")),
      hasTotals && h("a", { href: totals }, t("Totals", "汇总")),
      card.tables.includes("blocks") &&
        h("a", { href: link({ tab: "blocks", at: event.end_ns }) }, t("Memory then", "此刻的内存")),
    ),
    facts([
      [t("Kind", "类型"), kindLabel(event.kind)],
      [t("Track", "轨道"), trackName(track).join(" · ")],
      [t("Start", "开始"), card.is_timed ? milliseconds(event.start_ns) : count(event.start_ns)],
      card.is_timed && [t("Duration", "耗时"), length],
      card.is_timed && [t("Self", "自身耗时"), time(event.self_ns)],
      tasks.length > 0 && [t("On the device", "设备耗时"), time(event.device_ns)],
      [t("After its launch", "下发后等待"), time(event.queued_ns)],
      event.family !== event.name && [t("Type", "算子类型"), event.family],
      [t("Core", "核类型"), event.core],
      [t("Overload", "重载"), event.overload],
      [t("Input shapes", "输入形状"), shapes(event.input_shapes)],
      [t("Input types", "输入类型"), event.input_types?.split(";").filter(Boolean).join(", ")],
      [t("Module", "模块"), event.module],
      site && [t("Source line", "源码行"), [site.file, site.line].filter(Boolean).join(":")],
    ]),
    site?.code && h("code", { id: "source" }, site.code),
    caller && list("caller", callerTitle, [eventRow(caller)]),
    list("launched", t("Launched", "下发的任务"), tasks.map(eventRow), event.task_count),
    list(
      "allocated",
      `${t("Allocated", "分配")} ${size(allocated[0]?.total_bytes)}`,
      allocated.map(allocation),
      allocated[0]?.total,
    ),
    list("accessed", t("Accessed", "访问"), accessed.map(access), accessed[0]?.total),
    await stack(t("Stack", "调用栈"), event.stack),
    await stack(t("Stack of the forward operator", "前向算子的调用栈"), event.forward_stack),
    more.length > 0 && [h("h3", {}, t("From the profiler", "来自性能分析器")), facts(more)],
  ];
}

const shapes = (text) =>
  text
    ?.split(";")
    .filter(Boolean)
    .map((shape) => `[${shape}]`)
    .join(" ");

function list(id, title, items, total = items.length) {
  const rest = count(total - items.length);
  return (
    items.length > 0 && [
      h("h3", {}, title),
      h("ul.timeline-links", { id }, items),
      total > items.length && h(".muted", {}, t(`and ${rest} more`, `另有 ${rest} 项`)),
    ]
  );
}
