// One call: the statistics of its tensors, and its stacks.
import { facts, h } from "../../dom.js";
import { stackList } from "../../stack.js";
import { count, MISSING, t } from "../../words.js";

const PHASES = { forward: "前向", backward: "反向", optimizer: "优化器" };

export const phaseName = (phase) => phase && t(phase, PHASES[phase] ?? phase);

export const specials = (values, isClamped) => [
  values.map((value) => h(value === "NaN" ? "span.special.nan" : "span.special", {}, value)),
  isClamped ? h("span.special", {}, t("clamped", "饱和")) : null,
];

function figure(value) {
  if (value == null) return MISSING;
  const rounded = Number(value.toPrecision(5));
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return h("span", { title: value }, isPlain ? String(rounded) : rounded.toExponential());
}

function state({ specials: values, non_finite, elements, has_nan, min, source }) {
  if (!values.length) {
    const isMeasured = has_nan != null || min != null;
    return h("span.muted", {}, isMeasured ? t("finite", "有限") : t("not measured", "未测量"));
  }
  const share = non_finite ? ` ${count(non_finite)} / ${count(elements)}` : null;
  return [specials(values), share, source && ` (${source})`];
}

export function tensorTable({ title, tensors, tensor_count }) {
  const side = (one) => (one.is_output ? t("output", "输出") : t("input", "输入"));
  const columns = [
    ["slot", t("Tensor", "张量"), (one) => [h("span.muted", {}, side(one)), " ", one.slot]],
    ["dtype", t("Type", "类型"), (one) => one.dtype ?? MISSING],
    ["shape", t("Shape", "形状"), (one) => (one.shape == null ? MISSING : `[${one.shape}]`)],
    ["state", t("Non-finite", "非有限值"), state],
    ["min", t("Min", "最小值"), (one) => figure(one.min), true],
    ["max", t("Max", "最大值"), (one) => figure(one.max), true],
    ["mean", t("Mean", "均值"), (one) => figure(one.mean), true],
    ["zeros", t("Zeros", "零值个数"), (one) => count(one.zeros), true],
  ];
  const row = (tag, content) =>
    h(
      "tr",
      {},
      columns.map(([key, label, cell, numeric]) =>
        h(numeric ? `${tag}.numeric` : tag, { "data-key": key }, content(label, cell)),
      ),
    );
  const rows = tensors.map((one) => row("td", (_, cell) => cell(one)));
  const some = tensor_count > tensors.length && `${tensors.length} / ${count(tensor_count)} · `;
  const remark = t(
    "min, max and mean are of the finite elements",
    "最小值、最大值和均值只统计有限元素",
  );
  return [
    h(
      "header",
      {},
      h("h2", {}, t(`Tensors of ${title}`, `${title} 的张量`)),
      h("span.muted", {}, some, remark),
    ),
    h(
      "table",
      {},
      h(
        "thead",
        {},
        row("th", (label) => label),
      ),
      h("tbody", {}, rows),
    ),
  ];
}

export async function callDetails(call) {
  const hasForward = call.forward_stack != null && call.forward_stack !== call.stack;
  const [stack, forward] = await Promise.all([
    stackList(call.stack),
    hasForward && stackList(call.forward_stack),
  ]);
  return [
    h("h2", {}, call.title),
    facts([
      [t("Order", "顺序"), String(call.call)],
      [t("Step", "步"), call.step?.toString()],
      [t("Phase", "阶段"), phaseName(call.phase)],
      [t("Node", "反向节点"), call.node],
      [t("Module", "模块"), call.module],
      [t("Device", "设备"), call.device],
    ]),
    forward && [h("h3", {}, t("Stack of its forward call", "前向调用栈")), forward],
    h("h3", {}, t("Stack", "调用栈")),
    stack,
  ];
}
