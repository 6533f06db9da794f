"""The lists that `{word NAME}` picks from in a form."""


def _quoted(texts: str) -> list[str]:
    return [f"'{text}'" for text in texts.split(";")]


WORDS = {
    "compare": ["=", "=", "<>", "!=", "<", "<=", ">", ">="],
    "not": ["", "NOT "],
    "like": _quoted(r"a%;%b%;_;%;;a_c;%c;A%;__;a\%c;a\_c;%\\%;é;_京;a.c;%_b;a\bc"),
    "escaped_like": [
        *[f"{pattern} ESCAPE '!'" for pattern in _quoted(r"a!%c;a!_c;%!%%;a\b;a%;!a%;%!!%")],
        *[f"{pattern} ESCAPE ''" for pattern in _quoted(r"a\b;%\%")],
        "'aa%' ESCAPE 'a'",
        "'a%%c' ESCAPE '%'",
    ],
    "similar": [
        *_quoted(r"a%;(a|b)%;a|ab;[a-c]+;_;a_c;a.c;^a;a$;ab?c?;[0-9]{2};%(b|c);[^a]*;a\%c;(ab)*;"),
        "'a#%c' ESCAPE '#'",
        "'a#_%' ESCAPE '#'",
    ],
    # These patterns avoid two differences from PostgreSQL. Eddyline takes the first alternative that matches and not
    # the longest, and its `.` does not match a newline.
    "regex": _quoted("^a;b$;[a-c]+;[0-9];a+b;^$;[^a];é"),
    "zone": _quoted(
        "UTC;America/New_York;America/New_York;Europe/Berlin;Asia/Kolkata;Australia/Lord_Howe;Asia/Tokyo;+02;UTC-3;EST"
    ),
    "date_field": ["year", "month", "day", "dow", "isodow", "doy", "week", "quarter", "isoyear", "century", "epoch"],
    "time_field": ["hour", "hour", "minute", "second", "milliseconds", "microseconds", "epoch"],
    "interval_field": ["year", "month", "day", "hour", "minute", "second", "epoch", "epoch"],
    "unit": _quoted("milliseconds;second;minute;hour;day;day;week;month;quarter;year;decade;century"),
    "stride": [f"interval {text}" for text in _quoted("1 day;15 minutes;1 hour;7 days;36 hours;1.5 seconds")],
    "time_pattern": _quoted(
        "YYYY-MM-DD;YYYY-MM-DD HH24:MI:SS;HH12:MI AM;Mon DD, YYYY;FMMonth FMDD;Day;Dy DDD;IYYY-IW-ID;SS.MS;SS.US"
        ';YY/Q;YYYY"T"HH24;MONTH;D W WW;yyyymmdd'
    ),
    "key": _quoted("a;a;a;b;n;tags;0;A;é;a.b;"),
    "index": ["0", "0", "1", "2", "-1", "9"],
    "path": [*_quoted("{a};{a,b};{a,2,b};{tags,0};{0};{1,a};{n};{}"), "ARRAY['a', 'b']"],
    "position": _quoted("{0};{-1};{5}"),
    "keys": [*_quoted("{a,b};{n};{a,tags};{}"), "ARRAY['a', 'n']", "ARRAY['b']"],
    "fragment": _quoted('{};[];{"a": 1};{"a": 1.0};{"a": {}};{"tags": ["a"]};[1];[2, 1, 1];"a";1;{"a": null};null'),
}
