import pytest
from summary_runs import FORMULA, MARKUP, leaking_run, overflowing_run
from support import SHARED, needs_shared
from viewing import column, served, settle, view_of


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with served(overflowing_run(tmp_path_factory.mktemp("overflow"))) as address:
        yield address


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_it_opens_on_the_first_origin_and_tells_its_story(open_page, address):
    page = open_page(address, tab="overflow")

    assert texts(page, ".origin b") == ["aten::exp", "aten::reciprocal"]
    assert page.text_content(".headline") == "aten::exp made +inf in float16, on cpu"
    assert texts(page, "#story dt")[:3] == ["made", "why", "fix"]
    assert texts(page, ".chain b") == ["exp", MARKUP, FORMULA]
    assert texts(page, ".chain .special") == ["+inf", "+inf", "NaN"]
    assert texts(page, ".harm") == ["a parameter headtrain.py:30"]
    assert texts(page, "#tensors tbody td") == [
        *("input self", "float16", "[2,4]", "finite", "0", "12", "4.75", "1"),
        *("output 0", "float16", "[2,4]", "+inf 3 / 8", "1", "2.5", "2", "\N{EN DASH}"),
    ]
    assert texts(page, "#call .stack li") == ["attend train.py:10w = scores.exp()"]
    assert column(page, "calls", "gave") == ["+inf", "+inf", "NaN", "+inf"]
    assert page.evaluate("tab.scrollHeight <= tab.clientHeight")


def test_a_hop_a_row_and_an_origin_each_select_their_call(open_page, address):
    page = open_page(address, tab="overflow")

    for selector, call, state, origin in (
        (".chain a >> nth=2", "3", "NaN 8 / 8", "aten::exp"),
        (".origin >> nth=1", "4", "+inf 3 / 8", "aten::reciprocal"),
        ("#calls tbody tr >> nth=1", "2", "+inf 3 / 8", "aten::exp"),
    ):
        page.click(selector)
        settle(page)
        assert view_of(page)["call"] == page.text_content("#calls .chosen td") == call
        assert column(page, "tensors", "state")[-1] == state
        assert texts(page, ".origin[aria-current] b") == [origin]


def test_a_finding_leads_to_its_own_origin(open_page, address):
    page = open_page(address)

    page.click(".finding:has-text('reciprocal') a")
    settle(page)

    assert page.text_content("#call h2") == "aten::reciprocal"


@pytest.mark.parametrize("call", ["99", "x"])
def test_a_link_to_no_call_shows_the_first_origin(open_page, address, call):
    assert open_page(address, tab="overflow", call=call).text_content("#call h2") == "aten::exp"


def test_a_run_without_overflows_names_the_option(open_page, tmp_path):
    with served(leaking_run(tmp_path)) as address:
        assert "--overflow" in open_page(address, tab="overflow").text_content(".empty")


@needs_shared
def test_a_dump_shows_its_origin_and_what_came_later(open_page):
    with served(SHARED / "data" / "overflow" / "v833_sqrt_backward") as address:
        page = open_page(address, tab="overflow")

        assert texts(page, ".chain b")[:2] == ["Torch.sqrt.0.backward", "Tensor.__mul__.0.backward"]
        assert texts(page, ".chain .special")[:2] == ["+inf", "NaN"]
        assert "does not follow values" in page.text_content("#story h3")


@needs_shared
def test_a_dump_of_a_mask_has_no_origin_and_says_why(open_page):
    with served(SHARED / "data" / "overflow" / "v110_mask_false_alarm") as address:
        page = open_page(address, tab="overflow")

        assert page.locator(".origin").count() == 0
        assert "has a mask" in page.text_content("#origins .note")
        assert page.text_content("#call h2") == "Tensor.masked_fill.0.forward"
