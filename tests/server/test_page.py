import io
import os
import shutil
import wave
from contextlib import contextmanager

import pytest
import soundfile

from tests.server.serving import SHORT_SONG, eventually, recording

pytestmark = pytest.mark.browser
MARKUP = '<img src=x onerror="document.title=1"><b>Go</b>'
# Counts the pieces that the page hands to the loudspeaker, and their samples.
LISTENER = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) { played.push(this.buffer.length); start.call(this, when); };
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Install Chromium, or set CHROMIUM to its path."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", *quiet])


@contextmanager
def visiting(browser, url, width=1200):
    """Fails on a script's error, or on a request to any other site."""
    faults = []
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda entry: "Content Security Policy" in entry.text and faults.append(entry.text))
        page.on("request", lambda sent: sent.url.startswith((url, "blob:", "data:")) or faults.append(sent.url))
        page.add_init_script(LISTENER)
        page.goto(url)
        yield page
    assert not faults


def shows(page, id, text):
    page.locator(f"#{id}", has_text=text).wait_for()


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link).press("Enter")
    return io.BytesIO(download.value.path().read_bytes())


def is_drawn(page, id):
    script = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    return page.locator(f"#{id}").evaluate(script)


def test_a_sentence_is_spoken_by_keyboard_on_a_phones_width(browser, client):
    with visiting(browser, client.url, width=340) as page:
        shows(page, "server-status", "Ready")
        page.keyboard.press("Tab")
        page.keyboard.press("Control+A")
        page.keyboard.type("See you soon.")
        with page.expect_response("**/v1/audio/speech") as reply:
            page.keyboard.press("Control+Enter")
        shows(page, "speech-status", "Done")
        expected = client.speak("See you soon.", seed=int(reply.value.headers["x-seed"])).content
        with wave.open(downloaded(page, "Download WAV")) as file:
            assert file.getnframes() == len(expected) // 2 == sum(page.evaluate("played"))
            assert file.readframes(file.getnframes()) == expected
        assert is_drawn(page, "speech-waveform")
        assert page.inner_text("#first-audio").endswith(" ms") and "real time" in page.inner_text("#pace")
        page.get_by_text("Your voices").press("Enter")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_speech_is_heard_before_it_ends_and_stop_frees_the_server(browser, serve_stand_ins):
    client = serve_stand_ins("a1", api_key="sesame")
    with visiting(browser, client.url) as page:
        for key, answer in (("wrong", "not right"), ("sesame", "Ready")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            shows(page, "server-status", answer)
        page.fill("#text", "one hold two")
        page.click("#speak")
        shows(page, "length", "s")
        assert page.evaluate("played") and page.inner_text("#speech-status") == "Speaking…"
        page.click("#stop")
        shows(page, "speech-status", "Stopped")
        eventually(lambda: not client.server.pool.models["a1"].requests)


def test_markup_stays_text(browser, client):
    with visiting(browser, client.url) as page:
        page.get_by_text("Your voices").click()
        for answer in (f"Added {MARKUP}", "already"):
            page.set_input_files("#sample", {"name": "me.wav", "mimeType": "audio/wav", "buffer": recording()})
            page.fill("#voice-name", MARKUP)
            page.click("#upload")
            shows(page, "voice-status", answer)
            assert MARKUP in page.inner_text("#voice-status")
        assert page.inner_text("#voice option:checked") == MARKUP
        page.fill("#text", MARKUP)
        with page.expect_response("**/v1/audio/speech") as reply:
            page.click("#speak")
        assert reply.value.headers["x-voice"].startswith("voice_")
        shows(page, "speech-status", "Done")
        page.once("dialog", lambda dialog: dialog.accept())
        page.click("#delete-voice")
        shows(page, "voice-status", f"Deleted {MARKUP}")
        assert page.locator("img, b").count() == 0 and page.title() == "jaxaudio"


def test_a_song_is_made_and_its_score_edited_and_rendered_again(browser, client, hold_songs):
    sent = []

    def shorten(route):
        """Random weights never end a song."""
        sent.append(route.request.post_data_json)
        route.continue_(post_data={**sent[-1], **SHORT_SONG})

    with visiting(browser, client.url) as page:
        page.route("**/v1/songs", shorten)
        page.fill("#style", "folk")
        page.fill("#lyrics", "la")
        page.keyboard.press("Control+Enter")
        shows(page, "song-status", "Done")
        first = soundfile.read(downloaded(page, "Download FLAC"))[0]
        assert first.shape[1] == 2 and is_drawn(page, "song-waveform") and page.input_value("#score")

        page.fill("#score", "X:1\n<b>CDE</b>")
        with page.expect_response("**/audio"):
            page.click("#render")
        shows(page, "song-status", "Done")
        assert (sent[1]["abc"], sent[1]["seed"]) == ("X:1\n<b>CDE</b>", sent[0]["seed"])
        assert (soundfile.read(downloaded(page, "Download FLAC"))[0] != first).any()

        page.reload()
        shows(page, "song-status", "Done")
        assert page.input_value("#score") == "X:1\n<b>CDE</b>" and page.locator("b").count() == 0

        hold_songs()
        page.click("#sing")
        shows(page, "song-status", "Stage 3 of 4")
        assert page.is_visible("#progress")
        page.click("#cancel")
        shows(page, "song-status", "Cancelled")
