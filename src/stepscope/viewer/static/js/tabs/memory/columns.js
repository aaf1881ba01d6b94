// The columns of the three tables, under MindStudio Insight's titles. KB and MB are binary.
import { h } from "../../dom.js";
import { link } from "../../view.js";
import { count, MISSING, t } from "../../words.js";

export const FACTORS = { KB: 2 ** 10, MB: 2 ** 20, ms: 1e6 };
const TO_THE_END = 4294967295;

export const megabytes = (bytes) => `${(bytes / FACTORS.MB).toFixed(bytes < 2 ** 20 ? 3 : 2)} MB`;

// Key, English, Chinese, and the unit of a number.
const TABLES = {
  allocations: [
    ["name", "Name", "名称"],
    ["size", "Size", "大小", "KB"],
    ["alloc", "Allocation Time", "分配时间", "ms"],
    ["free", "Release Time", "释放时间", "ms"],
    ["duration", "Duration", "时长", "ms"],
    ["release", "Active Release Time", "持有内存释放时间", "ms"],
    ["active_duration", "Active Duration", "内存持有时长", "ms"],
    ["allocated_at_alloc", "Allocation Total Allocated", "总分配内存", "MB"],
    ["reserved_at_alloc", "Allocation Total Reserved", "总保留内存", "MB"],
    ["active_at_alloc", "Allocation Total Active", "总持有内存", "MB"],
    ["allocated_at_free", "Release Total Allocated", "总释放已分配内存", "MB"],
    ["reserved_at_free", "Release Total Reserved", "总释放保留内存", "MB"],
    ["active_at_free", "Release Total Active", "总释放持有内存", "MB"],
    ["stream", "Stream", "流"],
  ],
  components: [
    ["name", "Component", "组件"],
    ["size", "Peak Reserved", "内存峰值", "MB"],
    ["time", "Timestamp", "时间戳", "ms"],
  ],
  static: [
    ["device", "Device ID", "设备序号"],
    ["name", "Name", "名称"],
    ["first", "Node Index Start", "节点索引开始", ""],
    ["last", "Node Index End", "节点索引结束", ""],
    ["size", "Size", "大小", "MB"],
  ],
};

function nameCell(name, { block }) {
  const text = name ?? t("(unnamed)", "（无名称）");
  return block == null ? text : h("a", { href: link({ tab: "blocks", block }), title: text }, text);
}

function numberCell(key, unit, isDifference) {
  return (value) => {
    if (value == null) {
      const why = { alloc: t("before start", "采集前"), free: t("still live", "未释放") }[key];
      return h("span.muted", {}, (!isDifference && why) || MISSING);
    }
    const text = FACTORS[unit] ? (value / FACTORS[unit]).toFixed(3) : String(value);
    const exact = { KB: "B", MB: "B", ms: "ns" }[unit];
    const lasts = key === "last" && value === TO_THE_END && t("Until the graph ends", "直到图结束");
    const title = exact ? `${count(value)} ${exact}` : lasts;
    if (!isDifference || !Number(text))
      return h("span", { title }, text.replace(/^-(?=[0.]+$)/, ""));
    return h(value > 0 ? "span.more" : "span.less", { title }, value > 0 ? `+${text}` : text);
  };
}

export function columnsOf(kind, isTimed, { isDifference = false } = {}) {
  return TABLES[kind].map(([key, english, chinese, given]) => {
    const unit = given === "ms" && !isTimed ? t("events", "事件") : given;
    const label = t(english, chinese) + (unit ? `(${unit})` : "");
    if (unit == null) return { key, label, cell: key === "name" ? nameCell : undefined };
    return { key, label, numeric: true, cell: numberCell(key, unit, isDifference) };
  });
}
