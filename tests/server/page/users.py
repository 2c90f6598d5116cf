"""Someone in front of one tab: with a mouse at a desk, or with only a keyboard at a phone's width."""

import io

import pytest

both_ways = pytest.mark.parametrize("by_keyboard", [False, True], ids=["desk-mouse", "phone-keyboard"])
MARKUP = '<img src=x onerror="document.title=1"><b>Go</b>'
_KEY_TOWARDS = """target => target === document.activeElement ? null
    : target.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_FOLLOWING ? "Shift+Tab" : "Tab"
"""


def expect(locator):
    from playwright import sync_api  # only browser tests need it installed

    return sync_api.expect(locator)


class User:
    def __init__(self, page, url, by_keyboard):
        self.page, self.url, self.by_keyboard = page, url, by_keyboard
        self.questions, self.agrees = [], True
        page.on("dialog", self._answer)
        page.goto(url)

    def _answer(self, dialog):
        self.questions.append(dialog.message)
        dialog.accept() if self.agrees else dialog.dismiss()

    def new_tab(self):
        return User(self.page.context.new_page(), self.url, self.by_keyboard)

    def find(self, what):
        return self.page.locator(what) if isinstance(what, str) else what

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def reach(self, what):
        expect(target := self.find(what)).to_be_visible()
        element = target.element_handle()
        for _ in range(80):
            if not (key := element.evaluate(_KEY_TOWARDS)):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"The keyboard cannot reach {what}.")

    def press(self, what):
        if not self.by_keyboard:
            return self.find(what).click()
        expect(self.find(what)).to_be_enabled()
        self.reach(what)
        self.page.keyboard.press("Enter")

    def type(self, what, text):
        if not self.by_keyboard:
            return self.find(what).fill(text)
        self.reach(what)
        self.page.keyboard.press("Control+A")
        self.page.keyboard.insert_text(text) if text else self.page.keyboard.press("Delete")

    def choose(self, what, label):
        if not self.by_keyboard:
            return self.find(what).select_option(label=label)
        self.reach(what)
        steps = self.find(f"{what} option").all_inner_texts().index(label)
        for key in ["Home"] + ["ArrowDown"] * steps:
            self.page.keyboard.press(key)

    def sees(self, what, text):
        self.find(what).filter(has_text=text).wait_for()
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"

    def has_in_view(self, what):
        expect(self.find(what)).to_be_in_viewport(ratio=0.99)

    def finds(self, what, value):
        expect(self.find(what)).to_have_value(value)

    def downloads(self, what):
        with self.page.expect_download() as download:
            self.press(what)
        file = io.BytesIO(download.value.path().read_bytes())
        file.suggested_name = download.value.suggested_filename
        return file

    def speaks(self, text, answer="Done."):
        self.type("#text", text)
        with self.page.expect_response("**/v1/audio/speech"):
            self.press("#speak")
        self.sees("#speech-status", answer)

    def sings(self, lyrics, seed, answer="Done"):
        for field, text in (("#style", "folk"), ("#lyrics", lyrics), ("#seed", str(seed))):
            self.type(field, text)
        self.press("#sing")
        self.sees("#open-facts", f"Seed {seed} ")
        self.sees("#song-status", answer)

    def renders(self, score, title, answer="Done"):
        self.type("#score", score)
        self.press("#render")
        self.sees("#open-title", title)
        self.sees("#song-status", answer)

    def adds_voice(self, name, content, answer):
        if not self.page.is_visible("#sample"):
            self.press("#voices summary")
        self.page.set_input_files("#sample", {"name": "me.txt", "mimeType": "text/plain", "buffer": content})
        self.type("#voice-name", name)
        self.press("#upload")
        self.sees("#voice-status", answer)
