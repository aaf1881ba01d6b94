"""Who owns the peak."""

from __future__ import annotations

from collections.abc import Callable

from stepscope.analysis.memory.peak_moments import Group
from stepscope.viewer.markup import Element, h, panel, size, table
from stepscope.viewer.tabs.summary.charts import share_bar, swatch
from stepscope.viewer.tabs.summary.subject import Subject, view_of

_MOST_GROUPS = 5
# The same as in static/js/words.js, which a file cannot load.
OWNERS = {
    "weights": ("blue", "权重"),
    "gathered weights": ("teal", "聚合的权重"),
    "gradients": ("orange", "梯度"),
    "optimizer state": ("purple", "优化器状态"),
    "buffers": ("brown", "缓冲区"),
    "activations": ("green", "激活值"),
    "inputs": ("pink", "输入"),
    "temporaries": ("yellow", "临时张量"),
    "other": ("grey", "其他"),
    "unrecorded": ("border", "未记录"),
}


def owners_panel(subject: Subject) -> Element | None:
    t, peak = subject.t, subject.peak
    if peak is None:
        return None

    def look(owner: str) -> tuple[str, str]:
        colour, chinese = OWNERS.get(owner, ("grey", owner))
        return colour, t(owner, chinese)

    def figures(size_bytes: int) -> list[object]:
        share = size_bytes / peak.allocated_bytes
        return [size(size_bytes), "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"]

    def top(title: str, groups: list[Group], name: Callable[[Group], object]) -> Element:
        rows = [[swatch(*look(g["role"])), name(g)] for g in groups[:_MOST_GROUPS]]
        sizes = [group["bytes"] for group in groups[:_MOST_GROUPS]]
        if rest := groups[_MOST_GROUPS:]:
            rows.append([h("span.muted", t(f"{len(rest):,} more", f"另有 {len(rest):,} 项"))])
            sizes.append(sum(group["bytes"] for group in rest))
        return table(
            [title, *titles], ([row, *figures(s)] for row, s in zip(rows, sizes, strict=True))
        )

    def line(group: Group) -> object:
        if not group["file"]:
            return h("span.muted", t("no stack", "无调用栈"))
        place, code = f"{group['file']}:{group['line']}", group["code"] or ""
        short = h("code.place", place.rpartition("/")[2])
        return h("span", short, " ", h("code", code), title=f"{place}   {code}")

    def module(group: Group) -> object:
        name, owner = group["module_name"], look(group["role"])[1]
        if not name:
            return h("span.muted", t(f"{owner} outside modules", f"模块之外的{owner}"))
        return [h("code.module", name, title=name), h("span.muted", owner)]

    titles = [t(">Size", ">大小"), t(">Share", ">占比")]
    rows = [[[swatch(*look(o)), look(o)[1]], *figures(s)] for o, s in peak.owners.items()]
    if peak.cache_bytes:
        cache = t("allocator cache, on top of the peak", "分配器缓存 (峰值之外)")
        rows.append([h("span.muted", cache), size(peak.cache_bytes), ""])
    has_lines = any(group["file"] for group in peak.lines)
    has_modules = any(group["module_name"] for group in peak.modules)
    return panel(
        "owners",
        t("Peak by owner", "峰值内存归属"),
        share_bar([(*look(owner), size_bytes) for owner, size_bytes in peak.owners.items()]),
        table([t("Owner", "归属"), *titles], rows),
        has_lines and top(t("Line", "代码行"), peak.lines, line),
        has_modules and top(t("Module", "模块"), peak.modules, module),
        aside=subject.link(
            t("Blocks at the peak", "峰值时的内存块"), view_of(subject.card, "blocks", at="peak")
        ),
    )
