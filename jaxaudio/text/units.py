"""The English names of months, currencies, units and signs."""

_MONTHS = "January February March April May June July August September October November December"
MONTH_NAMES = _MONTHS.split()
MONTHS = {form.lower(): name for name in MONTH_NAMES for form in (name, name[:3])} | {"sept": "September"}

# One and several of the whole, then of the hundredth.
_DOLLAR = ("dollar", "dollars", "cent", "cents")
CURRENCIES = {
    "$": _DOLLAR,
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "₩": ("won", "won"),
    "₽": ("ruble", "rubles"),
    "R$": ("real", "reais"),
    **{
        f"{sign}$": (f"{land} dollar", f"{land} dollars", "cent", "cents")
        for signs, land in [("US", "US"), ("A AU", "Australian"), ("C CA", "Canadian"), ("NZ", "New Zealand")]
        for sign in signs.split()
    },
    "¥": ("yen", "yen"),
}
SCALES = {
    **dict.fromkeys(["k", "K"], "thousand"),
    **dict.fromkeys(["m", "M", "mn", "mln", "MM"], "million"),
    **dict.fromkeys(["b", "B", "bn", "bln"], "billion"),
    **dict.fromkeys(["T", "tn", "trn"], "trillion"),
}

_REGULAR = {
    "meter": "m",
    "kilometer": "km",
    "centimeter": "cm",
    "millimeter": "mm",
    "micrometer": "µm μm",
    "nanometer": "nm",
    "mile": "mi",
    "yard": "yd",
    "gram": "g",
    "kilogram": "kg",
    "milligram": "mg",
    "microgram": "µg μg mcg",
    "pound": "lb lbs",
    "ounce": "oz",
    "liter": "l L",
    "milliliter": "ml mL",
    "gallon": "gal",
    "teaspoon": "tsp",
    "tablespoon": "tbsp",
    "second": "s sec secs",
    "millisecond": "ms",
    "microsecond": "µs μs",
    "nanosecond": "ns",
    "minute": "min mins",
    "hour": "h hr hrs",
    "year": "yr yrs",
    "kilobyte": "kB KB",
    "megabyte": "MB",
    "gigabyte": "GB",
    "terabyte": "TB",
    "mebibyte": "MiB",
    "gibibyte": "GiB",
    "watt": "W",
    "kilowatt": "kW",
    "megawatt": "MW",
    "gigawatt": "GW",
    "kilowatt hour": "kWh",
    "milliamp hour": "mAh",
    "milliamp": "mA",
    "volt": "V",
    "kilovolt": "kV",
    "ohm": "Ω",
    "decibel": "dB",
    "kilocalorie": "kcal",
    "kilopascal": "kPa",
    "pixel": "px",
    "degree": "°",
    "cent": "¢",
}
_IRREGULAR = {
    ("foot", "feet"): "ft",
    ("percent", "percent"): "%",
    ("per mille", "per mille"): "‰",
    ("degree Celsius", "degrees Celsius"): "°C ℃ ºC °c",
    ("degree Fahrenheit", "degrees Fahrenheit"): "°F ℉ ºF",
    ("hertz", "hertz"): "Hz",
    ("kilohertz", "kilohertz"): "kHz",
    ("megahertz", "megahertz"): "MHz",
    ("gigahertz", "gigahertz"): "GHz",
    ("mile per hour", "miles per hour"): "mph",
    ("kilometer per hour", "kilometers per hour"): "kph",
    ("megabit per second", "megabits per second"): "Mbps",
    ("gigabit per second", "gigabits per second"): "Gbps",
    ("frame per second", "frames per second"): "fps",
    ("revolution per minute", "revolutions per minute"): "rpm",
}
UNITS = {
    symbol: names
    for names, symbols in ({(name, f"{name}s"): symbols for name, symbols in _REGULAR.items()} | _IRREGULAR).items()
    for symbol in symbols.split()
}
SIGNS_BEFORE = {
    "-": "minus",
    "−": "minus",
    "–": "minus",
    "+": "plus",
    "±": "plus or minus",
    "+/-": "plus or minus",
    "~": "about",
    "≈": "about",
    "<": "less than",
    ">": "more than",
    "≤": "at most",
    "≥": "at least",
    "#": "number",
    "№": "number",
    "§": "section",
    "§§": "sections",
}
OPERATORS = {
    "×": "times",
    "÷": "divided by",
    "±": "plus or minus",
    "≈": "is about",
    "≤": "is at most",
    "≥": "is at least",
    "≠": "is not",
    "+": "plus",
    "−": "minus",
    "=": "equals",
}
