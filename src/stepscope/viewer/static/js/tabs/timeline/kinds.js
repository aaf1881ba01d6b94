// What events and tracks are called, and the colour of each kind of event.
import { h, swatch } from "../../dom.js";
import { MISSING, t } from "../../words.js";

const KINDS = {
  compute: ["blue", "Compute", "计算"],
  communication: ["orange", "Communication", "通信"],
  copy: ["pink", "Copy or fill", "拷贝或填充"],
  other: ["grey", "Other task", "其他任务"],
  operator: ["green", "Operator", "算子"],
  backward: ["purple", "Backward", "反向"],
  range: ["grey", "Named range", "命名区间"],
  python: ["teal", "Python", "Python"],
  gc: ["red", "Garbage collection", "垃圾回收"],
  queue: ["brown", "Task queue", "任务队列"],
  runtime: ["yellow", "Runtime call", "运行时调用"],
  wait: ["red", "Wait for device", "等待设备"],
};

const entry = (kind) => KINDS[kind] ?? KINDS.other;

export const kindColour = (kind) => entry(kind)[0];
export const kindName = (kind) => t(...entry(kind).slice(1));
export const kindSwatch = (kind) => swatch(`var(--${kindColour(kind)})`);
export const kindLabel = (kind) => h("span", {}, kindSwatch(kind), kindName(kind));

export const legend = (kinds) =>
  Object.keys(KINDS)
    .filter((k) => kinds.has(k))
    .map(kindLabel);

export const percent = (share) => (share == null ? MISSING : `${(share * 100).toFixed(1)}%`);

/** Where a track ran, and what it holds. */
export function trackName({ layer, device, lane }) {
  const number = lane < 0 ? "" : ` ${lane}`;
  if (layer === "stream" && lane < 0) return [device, t("no stream", "未知流")];
  if (layer === "stream") return [device, t("stream", "流") + number];
  const layers = {
    python: "Python",
    operators: t("operators", "算子"),
    queue: t("queue", "队列"),
    runtime: t("runtime", "运行时"),
  };
  return [t("thread", "线程") + number, layers[layer]];
}
