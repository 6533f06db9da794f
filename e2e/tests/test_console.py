"""The console in headless Chromium, against a server with tokens and rows that hold markup."""

import json
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, expect, sync_playwright

from harness.client import Client, refusal
from harness.credentials import token_of, write_tokens
from harness.environment import child_environment
from harness.exchange import Request
from harness.node import Node
from harness.waiting import TIMEOUT_SECONDS, wait_until

MARKUP = """<img src=x onerror="document.title='run'"> it's \\ <b>bold</b>"""
HUGE = 2**63 - 1
ENDLESS = "SELECT count(*) FROM generate_series(1, 1000000000000) AS t (n) WHERE n % 7 = 3"
OFFLINE = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=TIMEOUT_SECONDS * 1_000)


def ship(client: Client, documents: list[dict]) -> None:
    body = "".join(f'{{"index": {{}}}}\n{json.dumps(document)}\n' for document in documents)
    client.send(Request("POST", "/v1/elastic/logs/_bulk", body=body.encode()))


def is_fault(message: ConsoleMessage) -> bool:
    """Chromium also logs each request that the server refuses."""
    return message.type in ("error", "warning") and "Failed to load resource" not in message.text


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def blank(browser: Browser) -> Iterator[Page]:
    """A page that fails its test on an uncaught error, a breach of the security policy, or markup from a row."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda message: faults.append(message.text) if is_fault(message) else None)
        yield page
        assert faults == [] and page.title() == "Eddyline" and page.locator("main img").count() == 0


@pytest.fixture
def client(binary: Path, tmp_path: Path) -> Iterator[Client]:
    write_tokens(tmp_path / "tokens", {"admin": {"rights": "admin"}})
    with Node(binary, tmp_path, "--tokens", str(tmp_path / "tokens")) as node:
        yield Client(node.url, token_of("admin"))


def sign_in(page: Page, token: str) -> None:
    page.get_by_role("textbox", name="Token").fill(token)
    page.keyboard.press("Enter")


@pytest.fixture
def page(blank: Page, client: Client) -> Page:
    """The logs screen on 450 rows. Row n is 5 n seconds old, but those from 90 to 239 share one time."""
    now = datetime.now(UTC)
    documents = [
        {
            "@timestamp": (now - timedelta(seconds=5 * (90 if 90 <= n < 240 else n))).isoformat(),
            "level": "error" if n % 50 == 0 else "info",
            "service": "cart",
            "message": f"disk full {n} {MARKUP}" if n % 50 == 0 else f"full disk {n}",
            MARKUP: {"id": HUGE - n % 2, "note": MARKUP if n < 3 else "plain"},
        }
        for n in range(450)
    ]
    ship(client, [*documents, {"@timestamp": MARKUP}])
    client.optimize("logs")
    blank.goto(client.url)
    sign_in(blank, token_of("admin"))
    expect_total(blank, 450)
    return blank


def expect_total(page: Page, rows: int) -> None:
    expect(page.locator(".histogram h2")).to_have_text(re.compile(f"^{rows} rows? in"))


def messages(page: Page) -> Locator:
    return page.get_by_label("Rows", exact=True).locator(".message")


def search(page: Page, text: str) -> None:
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def run_sql(page: Page, sql: str) -> None:
    page.get_by_role("textbox", name="SQL").fill(sql)
    page.keyboard.press("Control+Enter")


def test_a_wrong_token_is_refused_and_an_empty_server_shows_a_command_that_works(blank: Page, client: Client) -> None:
    blank.goto(client.url)
    sign_in(blank, "wrong")
    expect(blank.get_by_role("alert")).to_contain_text("does not know that token")
    sign_in(blank, token_of("admin"))

    command = f"{blank.locator('pre').first.text_content()} -H 'Authorization: Bearer {token_of('admin')}'"
    subprocess.run(["bash", "-c", command], check=True, env=child_environment())
    blank.get_by_role("button", name="Look again").click()
    expect(messages(blank)).to_have_text(["hello"])
    assert token_of("admin") not in blank.url

    blank.get_by_role("button", name="Sign out").click()
    expect(blank.get_by_role("textbox", name="Token")).to_be_focused()


def test_scrolling_shows_each_row_once(page: Page) -> None:
    def is_at_the_end() -> bool:
        page.get_by_role("status").scroll_into_view_if_needed()
        return page.get_by_text("No more rows").is_visible()

    wait_until(is_at_the_end, "the last page")
    texts = messages(page).all_text_contents()
    assert texts[0] == f"disk full 0 {MARKUP}"
    assert sorted(int(text.split()[2]) for text in texts) == list(range(450))


def test_words_and_conditions_search_and_the_url_holds_the_view(page: Page) -> None:
    for text, rows in [('"disk full"', 9), ("disk -it's", 441), ("44* full", 11)]:
        search(page, text)
        expect_total(page, rows)
    page.get_by_label("Search with").select_option("SQL")
    expect_total(page, 450)
    search(page, "level = 'error' OR message = 'full disk 1' -- a comment")
    expect_total(page, 10)
    expect(page.get_by_role("searchbox")).to_be_focused()

    page.reload()
    expect_total(page, 10)
    search(page, "missing = 1")
    expect(page.get_by_role("alert")).to_contain_text('there is no column "missing"')
    page.go_back()
    expect_total(page, 10)


def test_the_histogram_zooms_by_dragging_and_by_keyboard(page: Page, client: Client) -> None:
    def expect_the_count_of_the_url() -> int:
        page.wait_for_url("**from=*")
        state = dict(parse_qsl(page.url.partition("?")[2]))
        rows = client.count(f"logs WHERE ts >= '{state['from']}' AND ts < '{state['to']}'")
        expect_total(page, rows)
        return rows

    box = page.get_by_role("img", name="Rows over time").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 50)
    page.mouse.up()
    assert 60 <= expect_the_count_of_the_url() <= 100

    page.go_back()
    expect_total(page, 450)
    page.get_by_role("img", name="Rows over time").focus()
    for key in ["ArrowLeft"] * 4 + ["Shift+ArrowLeft", "Enter"]:
        page.keyboard.press(key)
    assert expect_the_count_of_the_url() == 24


def test_a_field_filters_with_one_click_and_a_row_shows_its_neighbours(page: Page) -> None:
    for button, rows in [("Filter by", 3), ("Exclude", 447)]:
        page.locator("summary").first.press("Enter")
        page.get_by_role("button", name=f"{button} attributes.{MARKUP}.note").click()
        expect_total(page, rows)
        page.get_by_title("Remove this filter").click()
        expect_total(page, 450)
    page.locator("summary").first.click()
    expect(page.locator("dl")).to_contain_text(str(HUGE))
    page.get_by_role("button", name="Filter by level").click()
    expect_total(page, 9)

    page.locator("summary").nth(1).click()
    page.get_by_role("button", name="Lines around").click()
    around = page.get_by_role("dialog").locator(".message")
    expect(around).to_have_count(30)
    assert [int(text.split()[2]) for text in around.all_text_contents()] == list(range(36, 66))
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_value_of_each_type_finds_its_row(page: Page, client: Client) -> None:
    values = {"float32": 0.1, "float64": 0.1, "bytes": "AAE=", "int64": HUGE, "bool": True, "decimal(5,2)": "1.10"}
    values |= {"date": "2026-03-01", "time": "12:00:00.5", "uuid": "00000000-0000-0000-0000-000000000001"}
    columns = [{"name": f"c{at}", "type": kind} for at, kind in enumerate([*values, "timestamp"])]
    client.put_table("typed", {"columns": columns})
    row = {f"c{at}": value for at, value in enumerate([*values.values(), "2026-03-01T12:00:00.000001Z"])}
    client.append("typed", None, [row, {f"c{len(values)}": "2026-03-01T11:00:00Z"}])
    page.goto(f"{client.url}/#logs?table=typed&range=all")
    for name in row:
        expect_total(page, 2)
        page.locator("summary").first.click()
        page.get_by_role("button", name=f"Filter by {name}").click()
        expect_total(page, 1)
        page.go_back()


def test_live_shows_new_matching_rows_and_says_when_it_ends(page: Page, client: Client) -> None:
    page.get_by_role("searchbox").fill("fresh")
    page.get_by_role("button", name="Live").click()
    expect(page.get_by_role("status")).to_have_text("Waiting for new rows.")
    ship(client, [{"message": "other"}, {"message": f"fresh {MARKUP}", "@timestamp": "2001-01-01T00:00:00Z"}])
    expect(messages(page)).to_have_text([f"fresh {MARKUP}"])
    client.drop_table("logs")
    expect(page.get_by_role("alert")).to_contain_text("The tail has ended: there is no table")


def test_sql_shows_results_and_why_they_were_fast(page: Page) -> None:
    page.get_by_role("link", name="SQL").click()
    top = "SELECT message, attributes FROM logs WHERE has_token(message, '50') ORDER BY ts DESC LIMIT 1"
    run_sql(page, top)
    expect(page.get_by_role("cell").first).to_have_text(f"disk full 50 {MARKUP}")
    expect(page.get_by_label("Why it was fast")).to_contain_text(re.compile("Text index449.*Read lazily.*Avoided"))

    run_sql(page, "SELECT level, count(*) AS n FROM logs GROUP BY 1 ORDER BY 1")
    expect(page.get_by_role("cell")).to_have_text(["error", "9", "info", "441"])
    page.get_by_label("Show as").select_option("Chart")
    expect(page.locator("rect.series-0")).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text().split() == ["level,n", "error,9", "info,441"]

    page.reload()
    page.get_by_label("History").select_option(top)
    expect(page.get_by_role("textbox", name="SQL")).to_have_value(top)


def test_sql_points_at_errors_cancels_and_runs_nothing_unasked(page: Page, client: Client) -> None:
    page.goto(f"{client.url}/#sql?q=TRUNCATE+logs")
    page.get_by_role("button", name="Download CSV").click()
    expect(page.get_by_role("alert")).to_have_text("Only a query can be downloaded.")
    assert client.count("logs") == 450

    for sql, place in [("SELECT 'é',\n  level, ) FROM logs", ")"), ("SELECT ts, nope FROM logs", "nope")]:
        run_sql(page, sql)
        expect(page.locator("mark")).to_have_text(place)

    states = f"SELECT state FROM system.queries WHERE sql = '{ENDLESS}'"
    run_sql(page, ENDLESS)
    wait_until(lambda: client.column(states) == ["running"], "the query to run")
    page.get_by_role("button", name="Cancel").click()
    wait_until(lambda: client.column(states) == ["cancelled"], "the query to end")


def test_tables_shows_columns_streams_and_rejected_rows_and_kills_a_query(page: Page, client: Client) -> None:
    client.put_stream("logs", "web-1")
    page.get_by_role("link", name="Tables").click()
    cells = page.get_by_role("table", name="Tables").get_by_role("row").nth(1).get_by_role("cell")
    expect(cells).to_have_text(["logs", "450", "1", re.compile("KiB"), "0", "0 B", "1"])
    expect(page.get_by_role("table", name="Columns")).to_contain_text("trace_id")
    expect(page.get_by_role("table", name="Streams")).to_contain_text("web-1")
    expect(page.get_by_role("table", name="Last rejected rows")).to_contain_text("<img src=x")

    with ThreadPoolExecutor() as pool:
        endless = pool.submit(refusal, lambda: client.query(ENDLESS))
        page.get_by_role("row", name="generate_series").get_by_role("button", name="Kill").click()
        assert endless.result().code == "query_killed"


def test_each_screen_fits_a_narrow_window_in_both_themes(page: Page) -> None:
    page.set_viewport_size({"width": 380, "height": 700})
    backgrounds = set()
    for screen, sign in [("SQL", "textarea"), ("Tables", "[aria-label=Columns]"), ("Logs", "summary")]:
        page.get_by_role("button", name="Theme").click()
        page.get_by_role("link", name=screen, exact=True).click()
        expect(page.locator(sign).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_demo_serves_sample_logs(blank: Page, binary: Path) -> None:
    command = [binary, "demo", "--serve", "--rows", "2000"]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True) as demo:
        try:
            blank.goto(next(line for line in demo.stdout if "console" in line).split()[-1])
            blank.get_by_role("button", name="Live").click()
            expect(blank.get_by_role("status")).to_contain_text("new so far")
            demo.send_signal(signal.SIGINT)
            assert demo.wait(TIMEOUT_SECONDS) == 0
        finally:
            demo.kill()
