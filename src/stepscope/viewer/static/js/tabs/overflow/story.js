// One overflow: its cause and fix, and the chain from its origin to the harm.
import { h } from "../../dom.js";
import { build } from "../../markup.js";
import { link } from "../../view.js";
import { count, t } from "../../words.js";
import { specials } from "./call.js";

const REACHED = {
  host: ["read by the program", "被程序读取"],
  decision: ["a decision", "分支判断"],
  gradient: ["a gradient", "梯度"],
  parameter: ["a parameter", "参数"],
  buffer: ["a buffer", "缓冲区"],
  "optimizer state": ["optimizer state", "优化器状态"],
  result: ["a clamped result", "被截断的结果"],
};

export function story(told, chosen) {
  const hop = ({ call, title, node, place, gave, saturated, times }) =>
    h(
      "li",
      {},
      h(
        call === told.origin.call ? "a.hop.first" : "a.hop",
        { href: link({ call }), title: place, "aria-current": call === chosen && "true" },
        h("b", {}, title.replace(/^aten::/, "")),
        times > 1 && ` ×${count(times)}`,
        specials(gave, saturated),
        h("small", {}, node?.replace("torch::autograd::", "") ?? place?.split("/").at(-1)),
      ),
    );
  const harm = ({ reached, target, place }) =>
    h(
      "li.hop.harm",
      {},
      h("b", {}, t(...(REACHED[reached] ?? [reached, reached]))),
      target && ` ${target}`,
      h("small", {}, place),
    );
  const more = (n) => n > 0 && h("li.muted", {}, t(`${count(n)} more`, `另有 ${count(n)} 个`));
  const spread = told.is_followed
    ? t("How it spread", "传播路径")
    : t(
        "Later calls with such a value (a dump does not follow values)",
        "其后含此类值的调用（dump 不追踪数值）",
      );
  const hops = [hop(told.origin), told.head.map(hop), more(told.skipped), told.tail.map(hop)];
  return [
    h("h2.headline", {}, told.summary),
    build(told.details),
    h("h3", {}, spread),
    h("ol.chain", {}, hops),
    told.harms.length > 0 && [
      h("h3", {}, t("What it reached", "造成的危害")),
      h("ul.harms", {}, told.harms.map(harm), more(told.harm_count - told.harms.length)),
    ],
  ];
}
