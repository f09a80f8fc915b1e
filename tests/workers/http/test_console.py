"""What the console shows, against a real worker."""

import json
import re
import shutil
import signal
from datetime import UTC, datetime, timedelta
from itertools import count
from urllib.parse import quote

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from websockets.sync.client import connect

from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import created, event, recalled, scheduled, voided
from tests.site import PROJECTIONS, until
from tests.workers.http.browsing import IN_CHROMIUM, click, press, region, signed_in
from tests.workers.http.serving import HOSTILE_IDS, TOKEN, bearing, serving
from workers.local.stack.ports import free_port

pytestmark = IN_CHROMIUM
MARKUP = HOSTILE_IDS[0]
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
SCREENS = [
    "",
    "map",
    "tables",
    "groups",
    "dead-letters",
    "rejected",
    "gaps",
    "notices",
    "events",
    "events/shown",
    "reactions",
    "bigquery",
    "verify",
    "actions",
    "learners",
    "map",
    "inbox",
    "groups",
    "tables/item_progress_view",
    "learners/eve%20",
]
SCREENS += [f"learners/eve?tab={tab}" for tab in ("", "history", "past&at=2030-01-01", "rows", "messages")]


@pytest.fixture(scope="module")
def api(site, trail):
    """No worker serves `sessions`, so health has something to say."""
    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery).worker("progress", "stats", "trail", "maintenance", concurrency=1)
        trail.break_on(broken := recalled("parked"))
        shown = recalled("eve", event_id="shown", aggregate_id="p", aggregate_version=3)
        site.append([shown, scheduled("eve"), shown | {"recall_quality": 0}, b"<b>", event("ItemRecaled"), broken])
        site.cli("resume", "stats")
        with serving(site, FLOWER_URL="http://flower.test/") as api:
            yield api


def settled(page, screen):
    page.goto(f"/#/{screen}")
    expect(page.locator("main h1")).to_be_visible()
    page.wait_for_timeout(100)
    expect(page.get_by_text(re.compile("^(Loading…|Connecting)$"))).to_have_count(0)


def test_signing_out_leaves_no_data_and_the_login_takes_only_the_token(page):
    settled(page, "learners/eve")
    press(page, "Sign out")
    expect(page.get_by_label("API token")).to_be_focused()
    assert not re.search(r"\beve\b", page.content() + page.url) and page.evaluate("sessionStorage.length") == 0
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not this server's")
    page.get_by_label("API token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#reasons")).to_contain_text("no worker serves the queue sessions")
    expect(page.get_by_role("link", name="Flower")).to_have_attribute("href", "http://flower.test/")
    assert page.context.cookies() == []


def test_rejections_gaps_and_notices_keep_a_healthy_service_from_saying_so(page):
    def healthy(route):
        route.fulfill(json=route.fetch().json() | {"status": "healthy", "reasons": []})

    page.route("**/api/status*", healthy)
    expect(page.locator("#health h1")).to_have_text("Running, with things to look at")
    for link, cause in (("1 gap", "1 to 2"), ("1 notice", "ItemRecalled"), ("1 rejected message", "JSON")):
        page.goto("/#/")
        page.get_by_role("link", name=link, exact=True).click()
        expect(page.locator("tbody")).to_contain_text(cause)
    page.get_by_role("link", name="Message").click()
    expect(page.locator("main pre")).to_have_text("<b>")
    page.unroute_all(behavior="ignoreErrors")


def test_traffic_shows_in_the_charts_and_hostile_ids_stay_text(site, page):
    expect(region(page, "Throughput").locator("li", has_text="progress").locator("b")).to_have_text("0")
    site.append(
        [*(recalled(user, at=datetime.now(UTC).isoformat()) for user in HOSTILE_IDS), recalled(session_id="waits")]
    )
    for chart, projector in (("Throughput", "progress"), ("Lag", "sessions")):
        expect(region(page, chart).locator("li", has_text=projector).locator("b")).not_to_have_text("0")
    region(page, "Lag").get_by_role("group").press("ArrowLeft")
    expect(region(page, "Lag").locator(".legend")).to_contain_text("s ago")
    links = region(page, "Studying now").get_by_role("link")
    expect(links).to_have_count(len(HOSTILE_IDS))
    found = dict(links.evaluate_all("links => links.map((link) => [link.textContent, link.href])"))
    assert sorted(found) == sorted(HOSTILE_IDS)
    for user, address in found.items():
        page.goto(address)
        until(lambda user=user: page.locator("main h1").text_content() == user)
        expect(page.locator(".figures")).to_contain_text("100%")


def test_a_learners_figures_are_those_of_the_command_and_cover_every_day(site, page):
    days = [datetime.now(UTC) - timedelta(7 + number) for number in range(1008)]
    site.append(recalled("long", quality=5 * (number < 630), at=day.isoformat()) for number, day in enumerate(days))
    until(lambda: len(site.rows("learning_stats_daily", user_id="long")) == len(days))
    page.get_by_label("Find a learner by id").wait_for()
    page.keyboard.type("/long\n")
    assert "62% of 1008" in site.cli("show", "long").output
    expect(page.locator(".figures")).to_contain_text("62%")
    expect(region(page, "Recall quality")).to_contain_text(re.compile("Perfect630.*Blackout378"))
    page.locator(".heat-map").press("ArrowLeft")
    expect(page.locator(".key output")).to_contain_text("1 review")
    page.keyboard.type("/")
    page.keyboard.insert_text("田中")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("There is no such learner.")


def test_a_page_of_reviews_is_in_the_address_and_outlasts_a_slow_poll_and_a_shrinking_list(site, browser, api, page):
    site.append([created("item 24", MARKUP), *(due := [scheduled("dee", f"item {number:02}") for number in range(25)])])
    page.goto("/#/learners/dee")
    expect(reviews := region(page, "Reviews due")).to_contain_text("1\N{EN DASH}10 of 25")
    held = []
    page.route(re.compile(r"/due\?.*offset=0"), lambda route: held.append(route))
    until(lambda: page.wait_for_timeout(50) or held)
    press(page, "Next page of reviews")
    expect(reviews).to_contain_text("11\N{EN DASH}20")
    held[0].continue_()
    press(page, "Next page of reviews")
    expect(reviews.locator("tbody tr").last).to_contain_text(MARKUP)
    height = 300
    noted = "y => (scrollTo(0, y), location.hash.includes(`y=${y}`) && location.href)"
    address = until(lambda: page.evaluate(noted, height))
    with signed_in(browser, api.base_url) as other:
        for tab, move in (
            (page, page.reload),
            (page, lambda: (page.goto("/#/gaps"), page.go_back())),
            (other, lambda: other.goto(address)),
        ):
            move()
            expect(region(tab, "Reviews due")).to_contain_text("21\N{EN DASH}25 of 25")
            until(lambda tab=tab: tab.evaluate("scrollY") == height)
    site.append(map(voided, due[12:]))
    expect(reviews).to_contain_text("11\N{EN DASH}12 of 12")


def scrolled_to(page, height):
    page.goto(f"/#/learners/eve?y={height}")
    expect(region(page, "Reviews due")).to_contain_text("1 of 1")
    until(lambda: page.evaluate("scrollY") == height)


def test_a_warning_that_comes_late_moves_neither_a_restored_position_nor_what_the_user_scrolled_to(page):
    shift = """() => {
        const before = scrollY;
        const warning = Object.assign(document.createElement("p"), { textContent: "late", className: "warning wide" });
        document.querySelector("main nav").before(warning);
        return scrollY - before;
    }"""
    scrolled_to(page, 500)
    assert page.evaluate(shift) == 0
    page.mouse.wheel(0, 100)
    page.wait_for_url(re.compile(r"y=(?!500)"))
    assert page.evaluate(shift) > 0


def test_going_back_at_once_on_a_busy_machine_keeps_the_position(page):
    scrolled_to(page, 500)
    page.evaluate("""() => new Promise((resolve) => {
        addEventListener("scroll", function goBack() {
            if (scrollY > 0) return;
            removeEventListener("scroll", goBack);
            addEventListener("hashchange", ({ newURL }) => newURL.includes("eve") && resolve());
            history.back();
            for (const start = Date.now(); Date.now() < start + 300; );
        });
        location.hash = "#/gaps";
    })""")
    assert page.evaluate("location.hash") == "#/learners/eve?y=500"
    until(lambda: page.evaluate("scrollY") == 500)


def test_a_learner_whose_rows_are_stale_says_why(site, page):
    page.goto("/#/learners/parked")
    expect(page.locator(".warning")).to_contain_text(
        re.compile("Some of this learner's tables are behind: .*user:parked is parked in trail")
    )
    site.cli("pause", "stats")
    site.append([recalled("waiting", session_id="s")])
    page.goto("/#/learners/waiting")
    expect(page.locator(".warning")).to_contain_text(
        re.compile("no worker serves the queue sessions.*stats is paused|stats is paused.*no worker")
    )
    site.cli("resume", "stats")


def test_a_frozen_server_is_cut_off_by_the_pages_own_deadline_and_its_charts_are_stale(site, browser):
    server = site.start("api", *PROJECTIONS, "serve", METRICS_PORT=(port := free_port()), API_TOKEN=TOKEN)
    until(lambda: "serving on" in server.log.read_text())
    with signed_in(browser, f"http://127.0.0.1:{port}") as page:
        expect(page.locator("#health h1")).to_have_text(re.compile("Degraded|Unhealthy"))
        server.signal_group(signal.SIGSTOP)
        expect(page.locator("#cut-off")).to_contain_text("Cut off: the server did not answer within 3 s")
        expect(page.locator("#health h1")).to_have_text("Cut off")
        expect(region(page, "Lag").locator("header")).to_contain_text("stale")
        server.signal_group(signal.SIGCONT)
        expect(page.locator("#health h1")).to_have_text(re.compile("Degraded|Unhealthy"))
        server.kill()
        expect(page.locator("#cut-off")).to_contain_text("the server cannot be reached")


def test_controls_that_the_token_does_not_allow_are_not_offered(browser, api):
    with signed_in(browser, api.base_url, bearing("read")["Authorization"].split()[1]) as page:
        for screen, offered in (("learners/eve", ["Export"]), ("events/shown", [])):
            settled(page, screen)
            expect(page.locator("main .actions button")).to_have_text(offered)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_every_screen_passes_axe_and_has_its_controls_within_the_width(page, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 700})
    outside = "all => all.filter((one) => one.getBoundingClientRect().right > innerWidth).map((one) => one.outerHTML)"
    for screen in SCREENS:
        settled(page, screen)
        assert not (results := Axe().run(page)).violations_count, f"{screen}: {results.generate_report()}"
        assert page.locator(":is(a, button, input, select):not(.grid *)").evaluate_all(outside) == [], screen
        assert page.evaluate("document.documentElement.scrollWidth") <= width, screen
    settled(page, "learners/eve")
    assert page.locator(".heat-map").evaluate("box => box.firstChild.getBoundingClientRect().right") <= width


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    page.emulate_media(color_scheme="dark")
    press(page, "Light theme")
    page.reload()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128")


def test_the_reference_page_tries_an_operation(page):
    page.get_by_role("link", name="API", exact=True).click()
    page.get_by_text("/api/bq-sync/status").click()
    click(page, "Try it out", "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text("queueStats")


def test_with_the_learning_models_off_the_learner_panels_say_so(page):
    refused = re.compile(r"/api/(users/-/progress|live\?source=activity)")
    page.route(refused, lambda route: route.fulfill(status=404, json={"detail": "the server's own reason"}))
    expect(region(page, "Studying now")).to_contain_text("The learning models are off.")
    page.goto("/#/learners/eve")
    expect(page.locator("main")).to_contain_text("the server's own reason")


@pytest.mark.skipif(FIREFOX is None, reason="there is no firefox on PATH; .ci/browser installs Debian's")
def test_it_works_in_firefox(site, api, nobody):
    """Over WebDriver BiDi. Its proxy is a closed port, so that Firefox's own services reach no other host."""
    host, _, closed = nobody.partition(":")
    proxy = {
        "type": 1,
        "http": host,
        "http_port": int(closed),
        "ssl": host,
        "ssl_port": int(closed),
        "failover_direct": False,
    }
    (profile := site.folder / "firefox").mkdir()
    (profile / "user.js").write_text(
        "".join(f'user_pref("network.proxy.{name}", {json.dumps(value)});\n' for name, value in proxy.items())
    )
    options = "--headless", "--profile", str(profile), "--remote-debugging-port", str(port := free_port())
    firefox, numbers = site.start("firefox", FIREFOX, *options, HOME=profile), count()
    until(lambda: "BiDi listening" in firefox.log.read_text())

    def call(method, **params):
        link.send(json.dumps({"id": next(numbers), "method": method, "params": params}))
        return json.loads(link.recv(60))["result"]

    def evaluate(expression):
        return call("script.evaluate", expression=expression, target={"context": tab}, awaitPromise=False)["result"][
            "value"
        ]

    with connect(f"ws://127.0.0.1:{port}/session", proxy=None) as link:
        call("session.new", capabilities={})
        tab = call("browsingContext.getTree")["contexts"][0]["context"]
        call("browsingContext.navigate", context=tab, url=f"{api.base_url}/#token={quote(TOKEN)}", wait="complete")
        until(lambda: evaluate("document.querySelectorAll('canvas').length") == 2)
        for screen, words in (
            ("", "no worker serves"),
            ("learners/eve", "Recall quality"),
            ("events/shown", "total_reviews"),
        ):
            evaluate(f"location.hash = '#/{screen}'")
            until(lambda words=words: words in evaluate("document.body.innerText"))
    firefox.kill()
