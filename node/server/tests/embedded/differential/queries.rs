//! Generates random queries, of the kinds listed in [`SHAPES`]. Each query has exactly one right answer: either `id`
//! breaks ties, or tied rows are identical in the selected columns.

use fastrand::Rng;

use super::tables::TABLES;

pub struct Query {
    pub sql: String,
    pub is_ordered: bool,
}

pub const SHAPES: [fn(&mut Generator) -> Query; 14] = [
    Generator::top_n,
    Generator::tied_top_n,
    Generator::union_of_top_n,
    Generator::top_n_of_union,
    Generator::join,
    Generator::join_with_limit,
    Generator::join_of_joins,
    Generator::limit_by,
    Generator::ranks,
    Generator::distinct_on,
    Generator::with_ties,
    Generator::nested,
    Generator::filtered,
    Generator::aggregate,
];

/// The position in [`SHAPES`] of the one shape that has nothing to read lazily.
pub const AGGREGATE_SHAPE: usize = 13;

/// Sort keys. In this list and the following ones, `@` stands for the table's alias.
const KEYS: [&str; 25] = [
    "@doc.n",
    "@doc.S",
    "json_get_float(@doc, 'in', 'list', '1')",
    "@id",
    "@small",
    "@medium",
    "@byte",
    "@word",
    "@count",
    "@big",
    "@ratio",
    "@x",
    "@price",
    "@flag",
    "@tag",
    "@long",
    "@raw",
    "@day",
    "@at",
    "@added",
    "@id % 7",
    "@x + 0.125",
    "length(@tag)",
    "@pair['n']",
    "json_get_int(@doc, 'n')",
];
const CONDITIONS: u8 = 27;
const GROUPS: [&str; 7] = ["@tag", "@byte", "@flag", "@added", "@count", "@doc.n", "@id % 3"];
/// Aggregates whose results do not depend on the order of the rows.
const AGGREGATES: [&str; 17] = [
    "count(*)",
    "count(tag)",
    "sum(small)",
    "avg(big)",
    "avg(word)",
    "sum(100 / byte) FILTER (WHERE byte > 0)",
    "min(at)",
    "max(big)",
    "min(added)",
    "max(price)",
    "max(long)",
    "count(DISTINCT link)",
    "count(DISTINCT count) FILTER (WHERE flag)",
    "count(DISTINCT tag)",
    "count(DISTINCT body)",
    "percentile_cont(0.75) WITHIN GROUP (ORDER BY medium)",
    "max(extract(dow FROM at))",
];
const PAYLOADS: [&str; 17] = [
    "@doc.n",
    "json_get_str(@doc, 'S')",
    "json_get_int(@doc, 'n')",
    "@long",
    "@doc",
    "@list",
    "@pair",
    "@raw",
    "@x",
    "@price",
    "@at",
    "@added",
    "@tag",
    "@small",
    "upper(@body)",
    "coalesce(@tag, 'none')",
    "@body || @tag",
];

pub struct Generator {
    random: Rng,
    /// The filters that queries choose from. There are few, so that they repeat and hit the condition cache.
    filters: Vec<String>,
}

fn ordered(sql: String) -> Query {
    Query { sql, is_ordered: true }
}

fn unordered(sql: String) -> Query {
    Query { sql, is_ordered: false }
}

impl Generator {
    pub fn new(random: Rng) -> Self {
        let mut generator = Self { random, filters: Vec::new() };
        for kind in 0..CONDITIONS {
            let [alone, first, second] =
                [kind, kind, generator.random.u8(..CONDITIONS)].map(|kind| generator.condition(kind));
            let joint = generator.pick(&["AND", "OR", "AND NOT", "OR NULL AND"]);
            generator.filters.extend([alone, format!("({first}) {joint} ({second})")]);
        }
        generator
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.usize(..choices.len())]
    }

    fn condition(&mut self, kind: u8) -> String {
        let (op, n) = (self.pick(&["=", "<", "<=", ">", ">=", "<>"]), self.random.u32(..300));
        match kind {
            0 => format!("@id {op} {n}"),
            1 => format!("@id BETWEEN {n} AND {}", n * 9),
            2 => format!("@link IN ({n}, {}, NULL)", n + 1),
            3 => format!("@link = {n} OR @link = 5"),
            4 => format!("@x {op} {}", self.pick(&["0", "49.5", "-50", "CAST('NaN' AS DOUBLE)"])),
            5 => format!("@ratio {op} {}", n % 50),
            6 => format!("@tag {op} '{}'", self.pick(&["", "a", "é", "c"])),
            7 => format!("@long {op} '{}{n}'", "z".repeat(60)),
            8 => format!("{} IS {} NULL", self.pick(&KEYS), self.pick(&["", "NOT"])),
            9 => format!("@added {op} 7"),
            10 => format!("@day {op} '20{:02}-01-01'", n % 20),
            11 => format!("@at {op} to_timestamp_seconds({})", 1_700_000_000 + n),
            12 => format!("@price {op} {}.5", n % 50),
            13 => format!("@id % 997 = {}", n % 50),
            14 => format!("@small {op} {} AND @flag", n % 140),
            15 => format!("@body LIKE '{}%'", n % 30),
            16 => format!("@medium {op} {}", n % 40),
            17 => format!("json_get_int(@doc, 'n') {op} {}", n % 9),
            18 => format!("@doc ->> 'S' = '{}'", self.pick(&["text", "true", "7", "NaN"])),
            19 => format!("@doc.S {op} 'text' OR @doc.in.list.\"1\" > 5"),
            20 => format!(
                "has_token(@words, 'W{n}'){}",
                self.pick(&["", "", " OR has_phrase(@words, 'the w1')", " OR @words ILIKE '% W2 %'", " OR @flag"])
            ),
            21 => format!("has_all_tokens(@words, 'the échec') AND has_any_tokens(@words, ['w{n}', '京'])"),
            22 => format!("@word BETWEEN {n} AND {}", n * 20),
            23 => format!("@small = {} AND @flag", n % 100),
            24 => format!(
                "@words {} '%{}%'",
                self.pick(&["LIKE", "NOT LIKE", "ILIKE"]),
                self.pick(&["he", "éch", "w1_ "])
            ),
            25 => format!("@byte {op} 2 AND @tag <> 'a' AND @count > {}", n % 50),
            _ => format!("@byte NOT IN (1, {}) AND @big > 18446744073709551560", n % 4),
        }
    }

    fn filter(&mut self, alias: &str) -> String {
        let filter =
            if self.random.u8(..4) == 0 { "true" } else { &self.filters[self.random.usize(..self.filters.len())] };
        format!("({})", filter.replace('@', alias))
    }

    /// A random table with a filter, to follow `FROM`.
    fn source(&mut self) -> String {
        let (table, filter) = (self.pick(&TABLES), self.filter(""));
        match self.random.u8(..6) {
            0 => format!("{table} PREWHERE {filter} WHERE {}", self.filter("")),
            _ => format!("{table} WHERE {filter}"),
        }
    }

    fn direction(&mut self) -> String {
        format!("{} {}", self.pick(&["ASC", "DESC"]), self.pick(&["", "", "NULLS FIRST"]))
    }

    fn keys(&mut self, alias: &str) -> String {
        let keys =
            (0..self.random.u8(1..3)).map(|_| format!("{} {}", self.pick(&KEYS).replace('@', alias), self.direction()));
        keys.collect::<Vec<_>>().join(", ")
    }

    /// A select list with the column `body` and a few random expressions. `alias` qualifies the columns, as in `a.`,
    /// and each output name starts with `prefix`.
    fn payload(&mut self, alias: &str, prefix: &str) -> String {
        let more = (0..self.random.u8(1..5))
            .map(|number| format!(", {} AS {prefix}{number}", self.pick(&PAYLOADS).replace('@', alias)));
        format!("{alias}body AS {prefix}body{}", more.collect::<String>())
    }

    fn limit(&mut self) -> String {
        format!("LIMIT {} OFFSET {}", self.pick(&["1", "3", "10", "60"]), self.pick(&["0", "0", "0", "2", "90"]))
    }

    fn join_kind(&mut self) -> &'static str {
        self.pick(&["JOIN", "JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
    }

    fn top_n(&mut self) -> Query {
        let columns = if self.random.u8(..4) == 0 { "*".to_owned() } else { self.payload("", "p") };
        ordered(format!("SELECT {columns} FROM {} ORDER BY {}, id + 0 {}", self.source(), self.keys(""), self.limit()))
    }

    /// A Top-N query whose sort key has ties. Any of the tied rows may be returned, so the query selects only values
    /// that they all share: the sort key, and `whole`. `whole` is true if `body` and `id` were read from the same row.
    fn tied_top_n(&mut self) -> Query {
        let key = self.pick(&KEYS).replace('@', "");
        // 0.0 and -0.0 tie, so add 0 to make them print the same.
        let is_float = ["x", "ratio"].contains(&key.as_str()) || key.contains("float");
        let columns =
            format!("{key} {} AS k, starts_with(body, id || ':') AS whole", if is_float { "+ 0" } else { "" });
        ordered(format!("SELECT {columns} FROM {} ORDER BY {key} {} {}", self.source(), self.direction(), self.limit()))
    }

    fn union_of_top_n(&mut self) -> Query {
        let columns = self.payload("", "p");
        let [left, right] = [(); 2].map(|()| {
            format!("SELECT {columns} FROM {} ORDER BY {}, id + 0 {}", self.source(), self.keys(""), self.limit())
        });
        unordered(format!("({left}) UNION ALL ({right})"))
    }

    fn top_n_of_union(&mut self) -> Query {
        let branch = |number| {
            format!(
                "SELECT * EXCEPT (raw), {} AS raw, {number} AS branch FROM {}",
                self.pick(&["raw", "raw", "raw", "X'00'"]),
                self.source()
            )
        };
        let union = (0..3).map(branch).collect::<Vec<_>>()[self.random.usize(..2)..].join(" UNION ALL ");
        ordered(format!(
            "SELECT {} FROM ({union}) ORDER BY {}, id + 0, branch {}",
            self.payload("", "p"),
            self.keys(""),
            self.limit()
        ))
    }

    fn joined(&mut self) -> String {
        let columns = format!("a.id AS aid, b.id AS bid, {}, {}", self.payload("a.", "a"), self.payload("b.", "b"));
        let (left, kind, right) = (self.pick(&TABLES), self.join_kind(), self.pick(&TABLES));
        let on = format!("a.link = b.id{}", self.pick(&["", "", " AND a.byte <> b.byte"]));
        let side = self.pick(&["a.", "b."]);
        format!("SELECT {columns} FROM {left} a {kind} {right} b ON {on} WHERE {}", self.filter(side))
    }

    fn join(&mut self) -> Query {
        let side = self.pick(&["a.", "b."]);
        ordered(format!("{} ORDER BY {}, a.id + 0, b.id + 0 {}", self.joined(), self.keys(side), self.limit()))
    }

    /// A join with a LIMIT and no ORDER BY. The LIMIT is higher than the number of rows that the join returns. A lower
    /// LIMIT could keep any of the rows, so the query would have several right answers.
    fn join_with_limit(&mut self) -> Query {
        unordered(format!("{} AND (a.id + b.id) % 41 = 0 LIMIT 1000", self.joined()))
    }

    fn join_of_joins(&mut self) -> Query {
        let columns = format!("c.id, {}, {}", self.payload("a.", "a"), self.payload("b.", "b"));
        let ([a, b, c], kind) = ([(); 3].map(|()| self.pick(&TABLES)), self.join_kind());
        let filter = format!("c.id % 31 = 0 AND {}", self.filter("c."));
        unordered(format!(
            "SELECT {columns} FROM {a} a {kind} {b} b ON a.link = b.id JOIN {c} c ON c.id = a.id WHERE {filter}"
        ))
    }

    fn limit_by(&mut self) -> Query {
        let (count, group) = (self.pick(&["1", "2", "2 OFFSET 1"]), self.pick(&GROUPS).replace('@', ""));
        let outer = if self.random.bool() { self.limit() } else { String::new() };
        ordered(format!(
            "SELECT {} FROM {} ORDER BY {}, id + 0 LIMIT {count} BY {group} {outer}",
            self.payload("", "p"),
            self.source(),
            self.keys("")
        ))
    }

    fn ranks(&mut self) -> Query {
        let (function, group) = (self.pick(&["row_number", "rank", "dense_rank"]), self.pick(&GROUPS).replace('@', ""));
        let window = format!("{function}() OVER (PARTITION BY {group} ORDER BY {}, id + 0)", self.keys(""));
        let ranked = format!("SELECT {}, {window} AS n FROM {}", self.payload("", "p"), self.source());
        unordered(format!("SELECT * FROM ({ranked}) WHERE n {}", self.pick(&["<= 2", "= 1", "< 4", "BETWEEN 2 AND 3"])))
    }

    fn distinct_on(&mut self) -> Query {
        let group = self.pick(&GROUPS[..5]).replace('@', "");
        ordered(format!(
            "SELECT DISTINCT ON ({group}) {} FROM {} ORDER BY {group}, {}, id + 0",
            self.payload("", "p"),
            self.source(),
            self.keys("")
        ))
    }

    fn with_ties(&mut self) -> Query {
        let keys = format!("{}, count % 16", self.keys(""));
        unordered(format!(
            "SELECT {} FROM {} ORDER BY {keys} LIMIT {} WITH TIES",
            self.payload("", "p"),
            self.source(),
            self.pick(&["1", "4", "20"])
        ))
    }

    fn nested(&mut self) -> Query {
        let inner = format!("SELECT * FROM {} ORDER BY {}, id + 0 LIMIT 40", self.source(), self.keys(""));
        let (columns, keys) = (self.payload("", "p"), self.keys(""));
        ordered(match self.random.u8(..3) {
            0 => format!("SELECT {columns} FROM ({inner}) WHERE {} ORDER BY {keys}, id + 0 LIMIT 5", self.filter("")),
            1 => format!("SELECT id, unnest(list) AS element, body FROM ({inner}) ORDER BY element, id LIMIT 5"),
            _ => {
                let (table, not) = (self.pick(&TABLES), self.pick(&["", "NOT"]));
                format!(
                    "SELECT {columns} FROM {table} WHERE id {not} IN (SELECT id FROM ({inner})) ORDER BY {keys}, id + 0 LIMIT 5"
                )
            }
        })
    }

    fn aggregate(&mut self) -> Query {
        let keys = ["tag", "byte", "flag", "added", "count", "day", "id", "body", "doc.n", "date_trunc('minute', at)"];
        let mut columns = Vec::from_iter((0..self.random.u8(..4)).map(|_| self.pick(&keys)));
        let group_by = if columns.is_empty() { String::new() } else { format!("GROUP BY {}", columns.join(", ")) };
        columns.extend((0..self.random.u8(1..4)).map(|_| self.pick(&AGGREGATES)));
        unordered(format!("SELECT {} FROM {} {group_by}", columns.join(", "), self.source()))
    }

    fn filtered(&mut self) -> Query {
        let (source, group) = (self.source(), self.pick(&GROUPS).replace('@', ""));
        unordered(match self.random.u8(..6) {
            2 => format!(
                "SELECT id FROM {source} UNION ALL SELECT sum(id) FROM other UNION ALL SELECT row_number() OVER (ORDER BY id) FROM other"
            ),
            3 => format!("SELECT id FROM {source} UNION ALL (SELECT id FROM other ORDER BY id OFFSET 40)"),
            0 => format!("SELECT count(*) FROM {source}"),
            1 => format!("SELECT body FROM {source} ORDER BY id LIMIT 20"),
            _ => format!("SELECT {group}, count(*), sum(id), min(body), max(x), count(added) FROM {source} GROUP BY 1"),
        })
    }
}
