"""Whisper hears the starter say numbers, money, dates, units and Markdown."""

import pytest

from jaxaudio.asr import error_rate, whisper
from tests.hearing import RECOGNISER, in_passages

pytestmark = pytest.mark.peers

READINGS = {
    "We counted 47 birds on the lake.": "We counted forty seven birds on the lake.",
    "The chest held 1,000 coins.": "The chest held one thousand coins.",
    "About 12,500 people live in the town.": "About twelve thousand five hundred people live in the town.",
    "She finished 103rd in the race.": "She finished one hundred and third in the race.",
    "He was the 1000th visitor this year.": "He was the one thousandth visitor this year.",
    "It was -5 degrees in the morning.": "It was minus five degrees in the morning.",
    "Please read pages 10–12 before class.": "Please read pages ten to twelve before class.",
    "We are waiting in room #4 for you.": "We are waiting in room number four for you.",
    "The coffee costs $4.50 at the station.": "The coffee costs four dollars and fifty cents at the station.",
    "They paid $3k for the old car.": "They paid three thousand dollars for the old car.",
    "Lunch will cost $5-10 for each person.": "Lunch will cost five to ten dollars for each person.",
    "The ticket was 20€ at the door.": "The ticket was twenty euros at the door.",
    "I gave him £15 for the book.": "I gave him fifteen pounds for the book.",
    "The bridge cost $2.5 million to build.": "The bridge cost two point five million dollars to build.",
    "A stamp is only $0.75 today.": "A stamp is only seventy five cents today.",
    "Prices went up by 8% last year.": "Prices went up by eight percent last year.",
    "She was born on March 5, 1992.": "She was born on March fifth, nineteen ninety two.",
    "The shop opened on 2021-06-14 in the rain.": "The shop opened on June fourteenth, twenty twenty one in the rain.",
    "They loved the music of the 1980s.": "They loved the music of the nineteen eighties.",
    "The war ended in 1945 after six years.": "The war ended in nineteen forty five after six years.",
    "We will meet again on Oct. 21 at home.": "We will meet again on October twenty first at home.",
    "The train leaves at 7:45 every morning.": "The train leaves at seven forty five every morning.",
    "Dinner is served at 6 pm in the hall.": "Dinner is served at six PM in the hall.",
    "The house was built in the 19th century.": "The house was built in the nineteenth century.",
    "The water is 18°C this morning.": "The water is eighteen degrees Celsius this morning.",
    "We need 5 m of rope for the boat.": "We need five meters of rope for the boat.",
    "They walked 12 km before lunch.": "They walked twelve kilometers before lunch.",
    "The bag weighs 2.5 kg when it is full.": "The bag weighs two point five kilograms when it is full.",
    "He was driving at 60 mph on the road.": "He was driving at sixty miles per hour on the road.",
    "The wall is 8 ft high.": "The wall is eight feet high.",
    "Let the bread rest for 30 min before you cut it.": "Let the bread rest for thirty minutes before you cut it.",
    "The walk takes ~3 hours in summer.": "The walk takes about three hours in summer.",
    "## The plan\nWe leave early in the morning.": "The plan. We leave early in the morning.",
    "**Bring** a warm coat and _good_ shoes.": "Bring a warm coat and good shoes.",
    "- Open the door\n- Turn on the light": "Open the door. Turn on the light.",
    "Read [the whole story](https://example.com/story) tonight.": "Read the whole story tonight.",
    "Thank&nbsp;you for coming.<br>See you <b>next</b> week.": "Thank you for coming. See you next week.",
    "> The river was **very** cold that day.": "The river was very cold that day.",
    "The ﬁrst ﬂoor has 3 large windows.": "The first floor has three large windows.",
    "We had a won-\nderful time for `2` days.": "We had a wonderful time for two days.",
}


def heard_error_rate(audios):
    """Whisper writes most numbers in digits, so its own normaliser brings both sides to one form."""
    from transformers import WhisperTokenizer

    same_form, listen = WhisperTokenizer.from_pretrained(RECOGNISER).normalize, whisper(RECOGNISER, "en")
    texts, passages = in_passages(list(READINGS.values()), audios)
    return error_rate([*map(same_form, texts)], [same_form(listen(audio)) for audio in passages])


def test_whisper_hears_what_a_reader_would_say(starter, record_property):
    rate = heard_error_rate(starter.generate(text, seed=seed) for seed, text in enumerate(READINGS))
    record_property("word_error_rate", rate)
    assert rate < 0.05
