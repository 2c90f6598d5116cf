import pytest

from jaxaudio.text.reading import as_spoken

READINGS = {
    "a symbol next to a digit": {
        "Room #4": "Room number four",
        "3×4": "three times four",
        "20€": "twenty euros",
        "±2 mm": "plus or minus two millimeters",
        "§4": "section four",
        "See § 12 and No. 7.": "See section twelve and number seven.",
        "2+2=4": "two plus two equals four",
        "8 ÷ 2 ≥ 3": "eight divided by two is at least three",
        "2 × 3 × 4": "two times three times four",
        "a 3x4 m rug": "a three by four meter rug",
        "18+ and 2x faster": "eighteen plus and two times faster",
        "salt & pepper": "salt and pepper",
    },
    "negative numbers": {
        "−8": "minus eight",
        "-$40": "minus forty dollars",
        "$-40": "minus forty dollars",
        "-5 degrees": "minus five degrees",
        "It fell (-0.5%).": "It fell (minus zero point five percent).",
        "COVID-19 and a 5-star inn": "COVID-nineteen and a five-star inn",
    },
    "ranges": {
        "10–12": "ten to twelve",
        "$5-10": "five to ten dollars",
        "$5–$10": "five to ten dollars",
        "$2-3 million": "two to three million dollars",
        "5-10%": "five to ten percent",
        "3-5 kg": "three to five kilograms",
        "500-1000 people": "five hundred to one thousand people",
        "1914–1918": "nineteen fourteen to nineteen eighteen",
        "1939-45": "nineteen thirty-nine to forty-five",
        "9-5pm": "nine to five PM",
        "−5–−2 °C": "minus five to minus two degrees Celsius",
    },
    "money and thousands": {
        "$3k": "three thousand dollars",
        "1,000 coins": "one thousand coins",
        "$4.50": "four dollars and fifty cents",
        "$1, $0.99 or £1.01": "one dollar, ninety-nine cents or one pound and one penny",
        "$2.5bn": "two point five billion dollars",
        "$1,250,000.00": "one million two hundred fifty thousand dollars",
        "a $5 bill": "a five dollar bill",
        "$9/month": "nine dollars per month",
        "$5 million dollars": "five million dollars",
        "1500 soldiers": "one thousand five hundred soldiers",
        "It holds 12.75 litres.": "It holds twelve point seven five litres.",
    },
    "versions and telephone numbers": {
        "2.10.1": "two point ten point one",
        "v1.12": "version one point twelve",
        "555-0142": "five five five, zero one four two",
        "(202) 555-0142": "two zero two, five five five, zero one four two",
        "+44 20 7946 0958": "plus four four, two zero, seven nine four six, zero nine five eight",
        "Call 911 or 007.": "Call nine one one or zero zero seven.",
        "1234567890123456": "one two three four five six seven eight nine zero one two three four five six",
    },
    "wrong guesses": {
        "24/7": "twenty-four seven",
        "the 1980s": "the nineteen eighties",
        "the '90s and 1800s": "the nineties and eighteen hundreds",
        "5 m of rope": "five meters of rope",
        "no 6": "no six",
        "No. 5 were left.": "No. five were left.",
        "~3": "about three",
        "5 in a row": "five in a row",
        "I have 1 and you 2.": "I have one and you two.",
        "It is due on 3/4.": "It is due on three slash four.",
        "It raised 5m.": "It raised five m.",
        "a 4-4-2 team, a V8, 1 000 000 fans": "a four, four, two team, a V eight, one million fans",
        "3 of May's 2 lbs. of tea...8": "three of May's two pounds of tea...eight",
        "Seat 12B": "Seat twelve B",
    },
    "ordinals and units": {
        "103rd": "one hundred third",
        "1000th": "one thousandth",
        "18°C": "eighteen degrees Celsius",
        "1 km at 60 km/h": "one kilometer at sixty kilometers per hour",
        "a 10 km walk": "a ten kilometer walk",
        "40 m²": "forty square meters",
        "2² and 10³": "two squared and ten cubed",
        "½ cup, 1½ cups, 2 3/4 cups": "one half cup, one and a half cups, two and three quarters cups",
        "9/10": "nine out of ten",
        "6'2\"": "six foot two",
    },
    "dates and times": {
        "March 5, 2021": "March fifth, twenty twenty-one",
        "on 5 Jan 1905": "on the fifth of January nineteen oh five",
        "2024-02-29": "February twenty-ninth, twenty twenty-four",
        "03/04/2020": "three, four, twenty twenty",
        "It was in May. 5 came.": "It was in May. five came.",
        "at 6 p.m. on Friday": "at six PM on Friday",
        "Come at 9:05 a.m. Then go.": "Come at nine oh five AM. Then go.",
        "10:00 or 14:30": "ten o'clock or fourteen thirty",
        "16:9": "sixteen to nine",
        "1984. It was cold.": "nineteen eighty-four. It was cold.",
    },
    "only the numbers": {"2 * 3": "two * three", "2*3*4": "two*three*four", "x < 5": "x < five"},
}


@pytest.mark.parametrize("language", ["en", None])
@pytest.mark.parametrize("kind", READINGS)
def test_a_number_is_read_as_a_person_would(kind, language):
    assert {written: as_spoken(written, language) for written in READINGS[kind]} == READINGS[kind]


@pytest.mark.parametrize(
    "written",
    [
        "a < b, snake_case and C#",
        "AT&T, H2O, x86_64 and 0x1F",
        "See https://example.com/2024/05?page=2 or ann42@example.com",
        "1,23 or 1.234,5 or 1e5 or 10^6 or 10⁻³",
        "1e-5 at 2024-05-01T10:30:00Z, #1a2b3c in file2.txt",
    ],
)
def test_what_cannot_be_spelt_safely_stays_as_written(written):
    assert as_spoken(written, "en") == written
