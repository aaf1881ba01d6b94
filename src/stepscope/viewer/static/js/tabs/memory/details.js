// Both sides of one row of a comparison.
import { fill, h } from "../../dom.js";
import { go } from "../../view.js";
import { MISSING, t } from "../../words.js";

export const detailsColumn = () => ({
  key: "row",
  label: t("Details", "详情"),
  sortable: false,
  cell: (row) => h("button.link", { onclick: () => go({ row }) }, t("See more", "查看更多")),
});

export function fillDetails(panel, row, columns, differences) {
  panel.hidden = !row;
  if (!row) return;
  const cell = ({ key, cell: format = (value) => value }, side) =>
    h("td.numeric", {}, (side && format(side[key], side)) || MISSING);
  const lines = columns.map(
    (column, index) =>
      column.key !== "name" &&
      h(
        "tr",
        { "data-key": column.key },
        h("td.muted", {}, column.label),
        cell(column, row.compare),
        cell(column, row.baseline),
        cell(differences[index], column.numeric && row),
      ),
  );
  const titles = ["", t("Compare", "对比"), t("Baseline", "基线"), t("Difference", "差值")];
  const head = h(
    "tr",
    {},
    titles.map((title) => h("th.numeric", {}, title)),
  );
  const name = columns.find(({ key }) => key === "name").cell(row.name, row.compare ?? {});
  const close = h("button", { onclick: () => go({ row: null }) }, t("Close", "关闭"));
  const alone =
    !(row.compare && row.baseline) &&
    h(
      "p.muted",
      {},
      t("One side has no such row, and counts as zeros.", "一侧没有对应的数据，按 0 计算。"),
    );
  fill(
    panel,
    h(".toolbar", {}, h("h2.grow", {}, name), close),
    alone,
    h("table", {}, h("thead", {}, head), h("tbody", {}, lines)),
  );
}
