import re
from urllib.parse import urlsplit

import pytest

from jaxaudio.server import process
from tests.server.page.users import MARKUP, expect
from tests.support import eventually

pytestmark = pytest.mark.browser
API_WORDS = re.compile(r"/v1/|GET|POST|\b(input|abc|cot)\b|[a-z]_[a-z]")


def test_speech_is_heard_before_it_ends_and_stop_frees_the_server(server, user):
    user.speaks("one hold two", "Speaking…")
    user.sees("#length", " s")
    assert user.page.evaluate("played")
    user.press("#stop")
    user.sees("#speech-status", "Stopped")
    user.find("#speak:focus").wait_for()
    eventually(lambda: not server.server.pool.models["a1"].requests)


def test_speech_that_reaches_a_length_limit_says_so(user):
    for format in ("WAV", "MP3"):  # a stream and a whole file
        user.choose("#format", format)
        user.speaks("an endless text", "The speech was cut short")
        said = user.find("#speech-status").inner_text()
        assert "Done" not in said and said.count("cut short") == 1
    user.speaks("a short text", "Done.")


def test_errors_use_the_pages_labels(user):
    def refused(field, text, button, status, says):
        before = user.find(field).input_value()
        user.type(field, text)
        user.press(button)
        user.sees(status, says)
        assert not API_WORDS.search(user.find(status).inner_text())
        assert user.find(field).input_value() == text
        is_marked = user.find(field).get_attribute("aria-invalid")
        user.type(field, before)
        return is_marked

    user.speaks("Go on.")
    speech, song = ("#speak", "#speech-status"), ("#sing", "#song-form-status")
    assert refused("#text", "a" * 201, *speech, "Text has 201 characters, over the limit of 200.")
    assert user.find("#speech-result").is_hidden()
    assert refused("#text", " ", *speech, "Text is empty")
    assert refused("#speed", "9", *speech, "Speed must be a number from 0.25 to 4.")
    assert refused("#speech-seed", str(2**63), *speech, "Seed must be a whole number")
    refused("#text", "one fail", *speech, "This one failed.")
    user.adds_voice("default", b"x", "A voice has this name already. Change Name")
    user.adds_voice("big", bytes(1 << 20), "Recording or voice file is over this server's limit of 1 MiB.")
    user.sings("la", 1)
    assert refused("#lyrics", "a" * 201, *song, "Lyrics has 201 characters")
    assert refused("#seed", "1.5", *song, "Seed must be a whole number")
    assert refused("#score", " ", "#render", "#score-status", "Score is empty")
    refused("#lyrics", "overflow", *song, "Shorten the lyrics or the score.")


def test_an_error_goes_when_its_cause_does(start, visit, monkeypatch):
    def has_no_error():
        expect(user.find("#speech .error:not(:empty), [aria-invalid]")).to_have_count(0)

    def is_refused(says):
        user.press("#speak")
        user.sees("#speech-status.error", says)

    first = start()
    monkeypatch.setattr(first.server.pool.models["a1"].model, "voice_names", list)
    user = visit(first.url)
    is_refused("this model has none")
    user.adds_voice("me", b"x", "Added me")
    has_no_error()

    user.type("#speed", "9")
    is_refused("Speed must be")
    user.type("#text", "Other words.")
    user.sees("#speech-status.error", "Speed must be")
    user.type("#speed", "1")
    has_no_error()

    listen, port = process._listen, urlsplit(first.url).port
    monkeypatch.setattr(process, "_listen", lambda host, _: listen(host, port))
    first.close()
    is_refused("cannot be reached")
    second = start()
    has_no_error()
    user.sees("#speech-status", "Try again")

    second.close()
    start(api_key="sesame")
    is_refused("needs its API key")
    user.type("#key", "sesame")
    user.page.keyboard.press("Enter")
    has_no_error()


def test_a_browser_opens_the_websockets_of_a_server_with_a_key(start, visit):
    user = visit(start(api_key="open/sesame=").url)
    script = """([path, key]) => new Promise((resolve) => {
        const socket = new WebSocket(`ws://${location.host}${path}`, ["realtime", `openai-insecure-api-key.${key}`]);
        socket.onopen = socket.onerror = ({ type }) => resolve(type);
    })"""
    for path in ("/v1/realtime", "/v1/audio/speech/stream"):
        outcomes = [user.page.evaluate(script, [path, key]) for key in ("wrong", "open%2Fsesame%3D")]
        assert outcomes == ["error", "open"]


def test_the_voices_follow_other_tabs_and_other_clients(server, user):
    user.sees("#server-status", "Ready")
    user.page.evaluate("setTimeout = () => {}; for (let id = 0; id < 100; id++) clearTimeout(id)")  # no polling
    other = user.new_tab()
    other.adds_voice(MARKUP, b"x", f"Added {MARKUP}")
    user.sees("#voice", MARKUP)
    user.finds("#voice", "default")
    user.choose("#voice", MARKUP)
    with user.page.expect_response("**/v1/audio/speech") as reply:
        user.speaks("Go on.")
    assert reply.value.headers["x-voice"].startswith("voice_")

    other.press("#delete-voice")
    user.sees("#speech-status", f"The voice {MARKUP} is no longer on the server. Voice is now default.")
    assert user.find("img, b").count() == 0 and user.page.title() == "jaxaudio"
    user.speaks("Go on.")

    voice = server.upload("theirs", b"x").json()
    user.page.evaluate("dispatchEvent(new Event('focus'))")
    user.sees("#voice", "theirs")
    user.choose("#voice", "theirs")
    server.http.delete(f"/v1/audio/voices/{voice['id']}")
    user.speaks("Go on.", "no longer on the server")
    user.finds("#voice", "default")
    user.speaks("Go on.")


def test_a_browser_checks_its_copy_of_the_page_each_time(server):
    assert {server.http.get(path).headers["cache-control"] for path in ("/", "/page/dom.js")} == {"no-cache"}


def test_the_page_works_where_nothing_can_be_stored(server, visit):
    full = "Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); };"
    user = visit(server.url, script=full)
    user.speaks("Go on.")
    user.sings("la", 1)
    user.sees("#storage-status", "cannot keep what you type")
