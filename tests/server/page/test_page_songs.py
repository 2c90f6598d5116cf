import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import soundfile

from jaxaudio.server import process
from tests.server.page.users import MARKUP, both_ways
from tests.server.serving import left_by_a_kill
from tests.server.stand_in_songs import length_of, score_of

pytestmark = pytest.mark.browser
RELEASED = Path(__file__).parents[2] / "stored" / "server_version_1"


def row(user, title):
    return user.find("#song-list li").filter(has_text=title)


def listed(server):
    return server.http.get("/v1/songs").json()["data"]


@both_ways
def test_every_song_is_listed_and_can_be_opened_downloaded_cancelled_and_deleted(server, user):
    user.sees("#no-songs", "None yet")
    largest = 2**63 - 1
    user.sings(f"[Verse]\n{MARKUP}", largest)
    user.sings("hold on", 2, "Stage 3 of 4")
    user.page.reload()
    other = user.new_tab()
    for tab in (user, other):
        tab.sees(row(tab, MARKUP), "Done")
        tab.sees(row(tab, "hold on"), "Stage 3 of 4")

    other.press(other.button(f"Open “{MARKUP}”"))
    other.sees("#open-facts", f"Seed {largest}")
    other.finds("#score", score_of(largest))
    assert other.find("img, b").count() == 0 and other.page.title() == "jaxaudio"
    file = other.downloads(other.button("Download"))
    assert soundfile.info(file).frames == length_of(largest)
    assert file.suggested_name == f"img-src-x-onerror-document-title-1-b-Go-b-{largest}.flac"

    other.press(other.button("Cancel “hold on”"))
    user.sees("#song-status", "Cancelled")
    other.find("#song-list .open:focus").filter(has_text="hold on").wait_for()
    other.agrees = False
    other.press(other.button("Delete “hold on”"))
    assert other.questions and len(listed(server)) == 2
    other.agrees = True
    other.press(other.button("Delete “hold on”"))
    user.sees("#song-form-status", "“hold on” has been deleted")
    other.find("#song-list .open:focus").filter(has_text=MARKUP).wait_for()
    assert len(listed(server)) == user.find("#song-list li").count() == 1 and user.find("#open-song").is_hidden()


def test_a_song_goes_on_through_a_lost_connection(server, user):
    user.sings("hold on", 5, "Stage 3 of 4")
    user.page.route("**/v1/**", lambda route: route.abort())
    user.sees("#song-status", "The connection is lost. Trying again…")
    user.page.route("**/audio", lambda route: route.abort(), times=1)  # and once more, when the song is ready
    server.go_on.set()
    user.page.unroute("**/v1/**")
    user.sees("#song-status", "Done")
    user.sees("#server-status", "Ready")
    assert soundfile.info(user.downloads("#song-download")).frames == length_of(5)


def test_typed_text_is_kept_and_nothing_replaces_an_edit_unasked(server, user):
    user.sings("first", 1)
    user.finds("#score", score_of(1))
    typed = {"#text": "Say this.", "#speech-seed": "4", "#lyrics": "new\nwords", "#score": "X:1\nmy edit"}
    for field, text in typed.items():
        user.type(field, text)
    user.page.reload()
    user.sees("#song-status", "Done")
    for field, text in typed.items():
        user.finds(field, text)

    user.sings("second", 2)
    user.sees("#score-note", "Your edit of “first” (seed 1) is kept here. It is not the open song's score.")
    assert user.find("#own-score").text_content() == score_of(2) and not user.questions
    user.agrees = False
    user.press(user.button("Open “first”"))
    user.press("#reuse")
    user.press("#discard")
    user.finds("#score", "X:1\nmy edit")
    user.finds("#lyrics", "second")
    assert user.questions == [
        "Replace your lyrics, seed, and edited score with this song's?",
        "Discard your edit of the score?",
    ]

    user.type("#seed", "")
    user.press("#render")
    user.sees("#open-title", "second (2)")
    request = server.http.get(f"/v1/songs/{listed(server)[0]['id']}/request").json()
    assert (request["abc"], request["seed"], request["lyrics"]) == ("X:1\nmy edit", 1, "second")

    user.agrees = True
    user.press(user.button("Open “first”"))
    user.press("#reuse")
    user.finds("#lyrics", "first")
    user.finds("#score", score_of(1))


def newest_request(server):
    return server.http.get(f"/v1/songs/{listed(server)[0]['id']}/request").json()


def test_a_song_and_its_renderings_have_their_own_titles_questions_and_files(user):
    user.sings("first", 1)
    user.renders("X:1\nedit", "first (2)")
    user.renders("X:1\nanother", "first (3)")
    user.sees(row(user, "first (3)"), "Done")
    user.agrees, files = False, []
    for title in ("first", "first (2)", "first (3)"):
        user.press(user.button(f"Delete “{title}”"))
        files.append(user.downloads(user.button(f"Download “{title}”")).suggested_name)
    assert len(set(user.questions)) == 3 and files == ["first-1.flac", "first(2)-1.flac", "first(3)-1.flac"]
    assert row(user, "from your score").count() == 2


def test_a_copied_song_is_made_from_the_score_that_the_editor_shows(server, user):
    user.sings("first", 1)
    user.renders("X:1\nedit", "first (2)")
    user.press("#reuse")
    user.page.reload()
    user.finds("#score", "X:1\nedit")
    user.press("#sing")
    user.sees("#open-title", "first (3)")
    assert newest_request(server)["abc"] == "X:1\nedit"
    user.sings("new words", 2)
    assert "abc" not in newest_request(server)


def test_an_edit_that_has_been_rendered_makes_way_for_the_next_songs_score(user):
    user.sings("first", 1)
    user.renders("X:1\nedit", "first")
    user.sings("new words", 2)
    user.finds("#score", score_of(2))


def test_on_a_phone_the_answer_to_a_tap_is_in_view_and_a_second_tap_adds_nothing(server, visit):
    user = visit(server.url)
    user.page.set_viewport_size({"width": 360, "height": 640})
    user.sings("hold on", 1, "Stage 3 of 4")
    user.type("#score", "X:1\nedit")
    for _ in range(2):
        user.find("#render").evaluate("button => button.scrollIntoView()")
        user.page.evaluate("{ const later = performance.now() + 5000; performance.now = () => later; }")
        user.press("#render")
        user.has_in_view("#progress")
        user.has_in_view("#song-status")
    assert len(listed(server)) == 2

    user.press("#voices summary")
    user.page.set_input_files("#sample", {"name": "me.txt", "mimeType": "text/plain", "buffer": bytes(1 << 20)})
    user.find("#upload").evaluate("button => button.scrollIntoView(false)")
    user.press("#upload")
    user.sees("#voice-status", "over this server's limit")
    user.has_in_view("#voice-status")


def test_speech_and_a_song_never_play_together(user):
    user.sings("first", 1)
    play = "song => { song.loop = true; return song.play(); }"
    user.find("#song-audio").evaluate(play)
    user.speaks("one hold two", "Speaking…")
    assert user.find("#song-audio").evaluate("song => song.paused")
    user.find("#song-audio").evaluate(play)
    user.sees("#speech-status", "Stopped")


def test_the_header_says_that_the_server_is_stopping_and_its_song_goes_on(server, user):
    user.sings("hold on", 1, "Stage 3 of 4")
    server.server.stop()
    user.sees("#server-status", "Stopping")
    user.press("#cancel")
    user.sees("#server-status", "cannot be reached")


def test_two_tabs_keep_their_own_edits(server, visit):
    user = visit(server.url)
    user.sings("shared", 1)
    user.type("#score", "first tab's score")
    other = user.new_tab()
    other.finds("#lyrics", "shared")
    other.type("#lyrics", "second tab's words")
    user.type("#score", "first tab's later score")
    other.press("#discard")
    for tab, lyrics, score in ((user, "shared", "first tab's later score"), (other, "second tab's words", score_of(1))):
        tab.page.reload()
        tab.finds("#lyrics", lyrics)
        tab.finds("#score", score)
    third = user.new_tab()
    third.finds("#lyrics", "second tab's words")
    third.finds("#score", "first tab's later score")


def test_a_result_is_only_ever_its_own_songs(user):
    user.sings("first", 1)
    user.sings("fail now", 2, "Failed. The model ended the song before its first code. Try another seed.")
    user.sees("#open-title", "fail now")
    assert user.find("#song-result").is_hidden() and user.find("#score").is_hidden()
    assert user.find("#own-score").text_content() == "None" and not user.find("#song-audio").get_attribute("src")

    user.sings("hold on", 3, "Stage 3 of 4")
    user.press("#cancel")
    user.sees("#song-status", "Cancelled")
    user.find("#open-title:focus").wait_for()
    user.page.reload()
    user.sees("#song-status", "Cancelled")
    user.finds("#score", score_of(3))
    assert user.find("#song-result").is_hidden()

    user.press(user.button("Open “first”"))
    user.sees("#open-facts", "Seed 1 ")
    user.finds("#score", score_of(1))
    assert soundfile.info(user.downloads("#song-download")).frames == length_of(1)


@both_ways
def test_the_focus_stays_on_make_the_song_and_a_double_press_makes_one(server, user):
    user.type("#style", "folk")
    user.type("#lyrics", "hold on")
    user.page.evaluate("performance.now = () => 0")  # however slow the machine, the presses come together
    user.press("#sing")
    user.sees("#song-status", "Stage 3 of 4")
    user.page.keyboard.press("Enter")
    assert user.find("#sing:focus").count()
    server.go_on.set()
    user.sees("#song-status", "Done")
    assert user.find("#sing:focus").count() and len(listed(server)) == 1
    user.finds("#lyrics", "hold on")
    with user.page.expect_response("**/audio"):
        user.press("#render")
    user.sees("#song-status", "Done")
    assert user.find("#render:focus").count()


def test_the_page_outlives_a_server_that_comes_back_with_a_key(start, visit, tmp_path, monkeypatch):
    first = start()
    user = visit(first.url, by_keyboard=True)
    user.sings("made", 1)
    user.sings("hold on", 2, "Stage 3 of 4")
    killed = left_by_a_kill(first, tmp_path / "killed")
    user.page.context.set_offline(True)
    first.close()
    user.page.context.set_offline(False)
    user.sees("#server-status", "cannot be reached. Trying again…")

    listen, port = process._listen, urlsplit(first.url).port
    monkeypatch.setattr(process, "_listen", lambda host, _: listen(host, port))
    start(killed, api_key="sesame")
    for key, answer in (("wrong", "not right"), ("sesame", "Ready")):
        user.type("#key", key)
        user.page.keyboard.press("Enter")
        user.sees("#server-status", answer)
    user.sees("#song-status", "The server stopped before the song was made.")
    user.press("#reuse")
    user.page.reload()
    assert soundfile.info(user.downloads(user.button("Download “made”"))).frames == length_of(1)
    user.speaks("Go on.")
    assert "sesame" not in user.page.evaluate("JSON.stringify(localStorage)")


def test_what_the_first_release_kept_still_opens(start, visit, tmp_path):
    server = start(shutil.copytree(RELEASED / "data", tmp_path / "released"), api_key="sesame")
    song = json.loads((RELEASED / "replies.json").read_text())["song"]
    fields = {
        "style": "jazz",
        "lyrics": "old words",
        "song-model": "gone",
        "cot": "melody",
        "seed": "9",
        "score": "X:9",
    }
    kept = {"key": "sesame", "song": json.dumps({"id": song["id"], "fields": fields})}
    storing = "".join(f"sessionStorage.setItem('{name}', {json.dumps(value)});" for name, value in kept.items())
    user = visit(server.url, script=f"if (location.host) {{ {storing} }}")
    user.sees("#song-status", "Done")
    for field, value in (fields | {"song-model": "singer"}).items():
        user.finds(f"#{field}", value)
    folder = server.data / "songs" / song["id"]
    assert user.find("#own-score").text_content() == (folder / "score.abc").read_bytes().decode()
    assert user.downloads("#song-download").getvalue() == (folder / "audio.flac").read_bytes()
    user.type("#lyrics", "newer words")
    user.page.reload()
    user.finds("#lyrics", "newer words")
