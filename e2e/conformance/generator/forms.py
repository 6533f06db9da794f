"""The forms that an expression of each kind can take.

A form is a template of SQL. Each is a call or has its own brackets, so it can be nested in any other.

| In a form | Stands for |
|---|---|
| `{int}` | An expression of that kind. `T` and `U` are any kinds, and `N` and `M` any numeric ones. |
| `{stored num}` | A table's column or a literal, whose trailing zeros and sign of zero are therefore known |
| `{literal int}` | A literal |
| `{ad ts}` | A time that is not before the year 1 |
| `{word zone}` | A random entry of the list `zone` in words.py |
| `{x;y}` | Either `x` or `y` |
| `{rows T U}` | A subquery with columns of these kinds |
| `{row T U}` | A subquery with columns of these kinds and at most one row |
| `{exists}` | A subquery for EXISTS |
"""


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


# These forms work for every kind. `K` stands for the kind of the result.
CHOICES = _lines("""
    CASE WHEN {bool} THEN {K} ELSE {K} END
    CASE WHEN {bool} THEN {K} WHEN {bool} THEN {K} END
    CASE {T} WHEN {T} THEN {K} WHEN {T} THEN NULL ELSE {K} END
    coalesce({K}, {K})
    coalesce({K}, NULL, {K})
    nullif({K}, {K})
    {greatest;least}({K}, {K})
    {greatest;least}({K}, {K}, {K})
""")

SUBQUERY_CONDITIONS = _lines("""
    ({T} IN ({rows T}))
    ({T} NOT IN ({rows T}))
    ({small} {word not}IN ({rows small}))
    ({N} {word not}IN ({rows M}))
    (EXISTS ({exists}))
    (NOT EXISTS ({exists}))
    ({T} {word compare} {ANY;SOME} ({rows T}))
    ({T} {word compare} ALL ({rows T}))
    ({T} {word compare} ({row T}))
    (({small}, {T}) {word not}IN ({rows small T}))
    (({small}, {T}) {word compare} {ANY;ALL} ({rows small T}))
    (({small}, {T}) {word compare} ({row small T}))
""")

_COMPARISONS = _lines("""
    ({T} {word compare} {T})
    ({T} {word compare} {literal T})
    ({small} {word compare} {small})
    ({bool} AND {bool})
    ({bool} OR {bool})
""")

_CONDITIONS = _lines("""
    (NOT {bool})
    ({T} IS {word not}NULL)
    ({bool} IS {word not}{TRUE;FALSE;UNKNOWN})
    ({N} {word compare} {M})
    ({T} IS {word not}DISTINCT FROM {T})
    ({T} {word not}BETWEEN {;;SYMMETRIC }{T} AND {T})
    ({T} {word not}IN ({T}, {T}))
    ({T} {word not}IN ({literal T}, {literal T}, {literal T}, {literal T}))
    ({N} {word not}IN ({literal M}, {literal N}, NULL))
    ({stored small} {word not}IN (0, 1, {2;5}, {3;6}) {AND;OR} {stored small} {word not}IN (1, 4, 7, {8;NULL}))
    ({small} {word compare} {ANY;ALL} (ARRAY[{small}, {small}]))
    (({small}, {T}) {word compare} ({small}, {T}))
    (ROW({small}, {T}, {U}) {word compare} ROW({small}, {T}, {U}))
    (({small}, {T}) IS {word not}DISTINCT FROM ({small}, {T}))
    (({small}, {T}) {word not}IN (({small}, {T}), ({small}, {T})))
    (({T}, {U}) IS {word not}NULL)
    ({text} {word not}{LIKE;ILIKE} {word like})
    ({text} {word not}{LIKE;ILIKE} {word escaped_like})
    ({text} {word not}LIKE {text})
    ({text} {word not}SIMILAR TO {word similar})
    ({text} {~;~*;!~;!~*} {word regex})
    starts_with({text}, {text})
    ({ts} {word compare} {date})
    ({ts} {word compare} {local})
    ({ts} {word compare} {'2026-03-02';'2026-03-08 02:00:00-05';'2026-11-01T06:00:00Z'})
    ({interval} {word compare} {interval})
    ({json} {@>;<@} {json})
    ({json} {@>;<@;=;<} {word fragment})
    ({json} ? {word key})
    (ARRAY[{small}, {small}] {@>;<@;&&} ARRAY[{small}])
    ({json} {?|;?&} {word keys})
""")

_PRECEDENCE = _lines("""
    ({bool} OR {bool} AND {word not}{bool})
    (NOT {T} {word compare} {T} {AND;OR} {bool})
    ({T} IS {word not}DISTINCT FROM {T} {AND;OR} {small} {word compare} {small})
    ({bool} {AND;OR} {word not}{small} + 1 IS {word not}DISTINCT FROM {small} - 1)
    ({T} {word compare} {T} IS {word not}{NULL;TRUE;FALSE})
    ({bool} IS {word not}DISTINCT FROM {T} {word compare} {T})
    (NOT {T} IS NULL {AND;OR} {bool})
    ({small} {word not}BETWEEN {small} - 1 AND {small} + 1 {AND;OR;=} {bool})
    ({bool} = {small} {word not}IN ({small}, {small}))
    ({text} || {text} {word not}LIKE {text} || '%' {AND;OR;=} {bool})
    ({json} -> {word key} ->> {word key} {word compare} {text} {AND;OR} {bool})
    ({json} ->> {word key} {IS NULL;IS NOT NULL;LIKE 'x%';IN ('1', 'x')})
    ({json} -> {word key} @> {word fragment} {AND;OR} {json} ? {word key})
""")

FORMS = {
    "bool": _COMPARISONS * 4 + _CONDITIONS + _PRECEDENCE,
    "small": _lines("""
        ({small} {+;-;*} {small})
        ({small} {+;-} {1;2})
        ({small} {+;-} {small} {*;-} {small})
        ({small} {/;%} nullif({small}, 0))
        ({int} % {2;3;-3})
        (- {small})
        abs({small})
        ({small} {&;|;#} {small} {&;|;+} {small})
        CAST({bool} AS int)
        {length;char_length;octet_length}({text})
        strpos({text}, {text})
        position({text} IN {text})
        width_bucket({float}, {0;-3}, {10;2.5}, {1;4})
    """),
    "int": _lines("""
        ({int} {+;-;*} {small})
        ({int} {+;-} {int})
        ({int} {/;%} nullif({int}, 0))
        ({int} / {2;-1;7} * 2)
        mod({int}, {2;-3;10})
        {abs;-}({int})
        CAST({N} AS {int;integer;smallint})
        CAST({num} AS int)
        CAST({float} AS int)
        CAST({'12';' -7 ';'+3'} AS int)
        ({date} - {date})
        ascii({text})
        CAST({stored json} {->;->>} 'n' AS int)
    """),
    "big": _lines("""
        ({big} {+;-;*} {small})
        ({big} {+;-} {big})
        ({big} {/;%} nullif({int}, 0))
        ({int}::bigint * {int})
        {abs;-}({big})
        ({big} {&;|;#} {big})
        ({big} >> {1;3})
        CAST({N} AS bigint)
        coalesce({int}, {big})
    """),
    "num": _lines("""
        ({num} {+;-} {num})
        ({num} {+;-;*} {int})
        ({num} * {0.5;1.5;-2;0.01})
        ({big} {+;-;*} {0.5;1.5})
        ({stored num} * {stored num})
        ({stored num} / {2;3;-7;0.3})
        ({stored num} / nullif({stored int}, 0))
        ({int} / {2.0;3.0})
        ({num} % {2;0.3;-1.5})
        {abs;-;sign;ceil;floor;round;trunc}({num})
        {round;trunc}({num}, {0;1;2;-1})
        CAST({num} AS numeric({12,1;30,0;38,10}))
        CAST({big} AS numeric)
        CAST(nullif({float}, 'NaN') AS numeric({20,1;30,4}))
        CASE WHEN {bool} THEN {int} ELSE {num} END
        extract({word date_field} FROM {ad date})
        extract({word date_field} FROM {ad ts})
        extract({word time_field} FROM {ad ts})
        extract({word time_field} FROM {ad local})
        extract({word interval_field} FROM {interval})
        CAST({stored json} {->;->>} 'n' AS numeric)
    """),
    "float": _lines("""
        ({float} {+;-;*} {N})
        ({real} {+;*} {int})
        ({float} / nullif({float}, 0))
        {abs;-;ceil;floor;round;trunc}({float})
        sqrt(abs({float}))
        CAST({N} AS {float8;double precision})
        coalesce({N}, {float})
        date_part('{word date_field}', {ad local})
        date_part('{hour;minute}', {ts})
    """),
    "real": _lines("""
        ({real} {+;-;*} {real})
        {abs;-}({real})
        CAST({N} AS real)
    """),
    "inexact": _lines("""
        sqrt(abs({N}))
        {ln;log}(abs({float}) + 2)
        ln(abs({num}) + 2)
        exp({small})
        power({N}, {2;3})
        ({small} ^ {2;3} {+;*;^} 2)
        (- {small} ^ 2)
        {sin;cos;atan;cbrt;degrees}({float})
        date_part('{epoch;second}', {ad ts})
    """),
    "text": _lines("""
        ({text} || {text})
        ({text} || {small} + {small})
        concat({text}, {int}, {text})
        concat_ws({'-';''}, {text}, {text}, {small})
        {upper;lower;reverse;trim;ltrim;rtrim;md5}({text})
        trim({BOTH;LEADING;TRAILING} {'a';'ab';' '} FROM {text})
        substr({text}, {small})
        substr({text}, {small}, abs({small}))
        substring({text} FROM {small} FOR {0;1;2})
        {left;right}({text}, {small})
        {lpad;rpad}({text}, {0;2;5;-1}, {text})
        repeat({text}, {0;2;-1})
        replace({text}, {text}, {text})
        translate({text}, {'ab';'aé'}, {'x';'yz'})
        split_part({text}, {'b';' ';''}, {1;2;-1})
        overlay({text} PLACING {text} FROM {1;2} FOR {0;1})
        regexp_replace({text}, {word regex}, {'x';''}{;, 'g';, 'i'})
        CAST({int} AS text)
        CAST({big} AS text)
        CAST({bool} AS text)
        CAST({stored num} AS text)
        CAST({stored float} AS text)
        CAST({ad date} AS text)
        CAST({ad ts} AS text)
        CAST({ad local} AS text)
        CAST({interval} AS text)
        CAST({json} AS text)
        to_char({ad ts}, {word time_pattern})
        to_char({ad local}, {word time_pattern})
        to_char({ad date}, {word time_pattern})
        ({json} ->> {word key})
        ({json} ->> {word key} || {text})
        ({json} ->> {word index})
        ({json} #>> {word path})
        jsonb_typeof({json})
        substring({text} FROM {'a.';'(b)c?';'[a-c]+'})
        format('%s, %L', {int}, {text})
        quote_literal({text})
    """),
    "ts": _lines("""
        ({ts} {+;-} {interval})
        ({interval} + {ts})
        ({local} AT TIME ZONE {word zone})
        ({ts} AT TIME ZONE {word zone} AT TIME ZONE {word zone})
        date_trunc({word unit}, {ad ts})
        date_trunc({word unit}, {ad date})
        date_trunc({'day';'month';'hour'}, {ad ts}, {'America/New_York';'Asia/Kolkata'})
        date_bin({word stride}, {ts}, timestamptz {'2026-01-01';'2001-02-03 04:05:06'})
        CAST({date} AS timestamptz)
        CAST({local} AS timestamp with time zone)
        to_timestamp({int})
        make_timestamptz(2026, {3;11}, {1;8}, {1;2;12}, 30, {0;1.5}, {'America/New_York';'Asia/Kolkata';'UTC'})
        coalesce({date}, {ts})
    """),
    "local": _lines("""
        ({ts} AT TIME ZONE {word zone})
        ({ts} AT TIME ZONE {word zone} + {interval})
        timezone({word zone}, {ts})
        ({local} {+;-} {interval})
        ({date} {+;-} {interval})
        date_trunc({word unit}, {ad local})
        date_bin({word stride}, {local}, timestamp '2026-01-01')
        CAST({ts} AS timestamp)
        CAST({date} AS timestamp)
    """),
    "date": _lines("""
        ({date} {+;-} {small})
        CAST({ts} AS date)
        CAST({local} AS date)
        make_date({2024;2026;9999}, {1;2;12}, {1;28})
    """),
    "interval": _lines("""
        ({ts} - {ts})
        ({local} - {local})
        ({interval} {+;-} {interval})
        (- {interval})
        ({literal interval} * {small})
        ({literal interval} {*;/} {2;1.5;-4})
        age({ad ts}, {ad ts})
        justify_{hours;days;interval}({interval})
    """),
    "json": _lines("""
        ({json} -> {word key})
        ({json} -> {word index})
        ({json} -> {word key} -> {word index})
        ({json} #> {word path})
        ({json} || {json})
        ({stored json} - {word key})
        ({stored json} || '[]' #- {word position})
        (({stored json} || '[]') - {word index})
        ({stored json} #- {word path})
        jsonb_build_object('a', {int}, 'b', {text}, 'c', {json})
        jsonb_build_array({bool}, {big}, {text})
        jsonb_strip_nulls({json})
        jsonb_set({stored json} || '[]', {word position}, {json})
    """),
}
