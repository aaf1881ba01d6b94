// The pool's segments at the chosen moment: a row each, with its blocks and the gaps between them.
import { loader } from "../../data.js";
import { empty, fill, h } from "../../dom.js";
import { go } from "../../view.js";
import { count, MISSING, ownerColour, ownerName, size, sizeCell, t } from "../../words.js";
import { blockCount, openBlock, openIds } from "./shared.js";

const percent = (share) => `${100 * share}%`;

export function segmentsPane(card) {
  const load = loader();
  const [element, tools] = [
    h(".scroll", { id: "segments" }),
    h(".toolbar.grow", { id: "segment-totals" }),
  ];

  async function update(view, where) {
    if (!card.tables.includes("reservations") || (view.pool ?? "framework") !== "framework") {
      return fill(element, noSegments());
    }
    const { at, block, address, "segments.page": page } = view;
    const reply = await load("blocks/segments", { ...where, at, block, address, page });
    const figure = (id, label, value, title) =>
      h("span", { title }, h("span.muted", {}, `${label} `), h("b", { id }, value));
    const turn = (text, label, to) =>
      h(
        "button",
        {
          "aria-label": label,
          disabled: to < 1 || to > reply.pages,
          onclick: () => go({ "segments.page": to }),
        },
        text,
      );
    fill(
      tools,
      figure("segment-count", t("Segments", "内存段"), count(reply.total)),
      figure("reserved", t("Reserved", "预留"), sizeCell(reply.reserved)),
      figure("gaps", t("In gaps", "空闲"), sizeCell(reply.reserved - reply.used)),
      figure("largest-gap", t("Largest gap", "最大空闲"), sizeCell(reply.largest_gap)),
      figure(
        "fragmentation",
        t("Fragmentation", "碎片率"),
        reply.fragmentation == null ? MISSING : `${(100 * reply.fragmentation).toFixed(0)}%`,
        t(
          "The share of the free bytes that lies outside the largest gap",
          "最大空闲区之外的空闲字节占比",
        ),
      ),
      reply.outside > 0 &&
        h(
          "span.muted",
          {},
          t(
            `${blockCount(reply.outside)} in no known segment`,
            `${blockCount(reply.outside)}不在已知内存段中`,
          ),
        ),
    );
    const pager =
      reply.pages > 1 &&
      h(
        ".choices",
        {},
        turn("‹", t("Previous page", "上一页"), reply.page - 1),
        `${reply.page} / ${reply.pages}`,
        turn("›", t("Next page", "下一页"), reply.page + 1),
      );
    const none = t("The pool held no segment at this moment.", "此时刻内存池没有内存段。");
    fill(
      element,
      reply.total ? reply.rows.map((one) => row(one, openIds(view))) : empty(none),
      pager,
    );
  }
  return { element, tools, update };
}

function row(segment, open) {
  const place = (offset, bytes) => ({
    left: percent(offset / segment.size),
    width: percent(bytes / segment.size),
  });
  const hex = (offset) => `0x${(BigInt(segment.address) + BigInt(offset)).toString(16)}`;
  const piece = ([offset, bytes, owner, block, number]) =>
    h(open.includes(block) ? "span.piece.open" : "span.piece", {
      title: `${number > 1 ? blockCount(number) : `${t("Block", "内存块")} ${block}`} · ${size(bytes)} · ${ownerName(owner)} · ${hex(offset)}`,
      style: { ...place(offset, bytes), background: `var(--${ownerColour(owner)})` },
      onclick: () => openBlock(block),
    });
  const ends = [0, ...segment.pieces.map(([offset, bytes]) => offset + bytes)];
  // Where small blocks were merged, the room after them is not one gap, so it gets no figure.
  const gap = (from, index) => {
    const bytes = (segment.pieces[index]?.[0] ?? segment.size) - from;
    const title = `${t("Gap", "空闲")} · ${size(bytes)} · ${hex(from)}`;
    return (
      bytes > 0 &&
      !(segment.pieces[index - 1]?.[4] > 1) &&
      h("span.gap", { title, style: place(from, bytes) })
    );
  };
  return h(
    ".segment",
    {},
    h("span.mono.muted", {}, segment.address),
    h("span.numeric", {}, sizeCell(segment.size)),
    h(".map", {}, ends.map(gap), segment.pieces.map(piece)),
    h(
      "span.numeric.muted",
      { title: `${t("Largest gap", "最大空闲")} ${size(segment.largest_gap)}` },
      size(segment.size - segment.used),
      t(" free", " 空闲"),
    ),
  );
}

const noSegments = () =>
  empty(
    t(
      "No segment was recorded. They come from a GPU's or NPU's allocator, in a run of stepscope or a memory snapshot.",
      "未记录内存段。内存段来自 GPU 或 NPU 的分配器，见于 stepscope 的采集或内存快照。",
    ),
  );
