"""What a user does and reads on the Memory tab."""

from viewing import settle


def peaks(page):
    names, values = (page.locator(f"#legend .{k}").all_text_contents() for k in ("name", "peak"))
    return dict(zip(names, values, strict=True))


def titles(page):
    return page.locator("#allocations th").all_text_contents()


def rows(page, table="allocations"):
    script = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.eval_on_selector_all(f"#{table} tbody tr", script)


def total(page):
    return int(page.text_content("#allocations .total").split()[0].replace(",", ""))


def choose(page, selector, value):
    page.select_option(selector, value)
    settle(page)


def click(page, selector, **options):
    page.click(selector, **options)
    settle(page)


def query(page, search="", least="", most=""):
    for selector, text in (("#search", search), ("#min", least), ("#max", most)):
        page.fill(selector, str(text))
    click(page, "#query")


def place(page, value, plot="curves"):
    """The window's pixel of a value on a plot's horizontal axis."""
    box = page.locator(f"#{plot}").bounding_box()
    x = page.eval_on_selector(f"#{plot}", "(e, value) => e.plot.x(value)", value)
    return box["x"] + x, box["y"] + box["height"] / 2


def drag(page, start, end, plot="curves"):
    page.mouse.move(*place(page, start, plot))
    page.mouse.down()
    page.mouse.move(*place(page, end, plot), steps=2)
    page.mouse.up()
    settle(page)


def hover(page, value):
    """The tooltip's heading, and the text that it gives each curve."""
    page.mouse.move(*place(page, value))
    names, values = (page.locator(f"#tooltip {tag}").all_text_contents() for tag in ("dt", "dd"))
    return page.text_content("#tooltip b"), dict(zip(names, values, strict=True))


def lights(page, row):
    page.locator("#allocations tbody tr").nth(row).hover()
    return page.locator("#curves .light").all_text_contents()
