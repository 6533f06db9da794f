//! The list of all routes.

use axum::http::Method;
use eddyline_api::Rights::{Admin, Append, Read};
use eddyline_api::TableSpec;
use eddyline_api::canary::CanaryReply;
use eddyline_api::wire::{
    AppendReply, BackupInfo, ClusterInfo, CommitRequest, FlushReply, FlushRequest, HealthReply, KillReply, Managers,
    QueryRequest, ReadInfo, ReadRequest, RowCount, RowsReply, SettingsReply, StreamInfo, StreamList, StreamSpec,
    TableInfo, TableList, VerifyReply,
};

use super::operation::Operation;
use super::{Access, Protocol, backups, elastic, json, openapi, otlp, peers, query, rows, system, tables, tail};

const APPEND_PARAMETERS: [(&str, &str); 3] = [
    ("offset", "The offset of the first row, counted from 0. Without it, the rows go to the end."),
    ("checkpoint", "A position in the source, up to 1 KiB, stored atomically with the rows."),
    ("pipelined", "With `true`, an append that arrives before earlier ones waits a moment for them."),
];

pub fn operations() -> Vec<Operation> {
    own_operations().into_iter().chain(shippers_operations()).collect()
}

fn shippers_operations() -> impl Iterator<Item = Operation> {
    const APPEND: Access = Access::Users(Append);
    const BULK: &str = "/v1/elastic/_bulk";
    const INDEX_BULK: &str = "/v1/elastic/{index}/_bulk";
    const TEMPLATE: &str = "/v1/elastic/_index_template/{name}";
    let bulk = [
        Operation::new("elasticBulk", (Method::POST, BULK), APPEND, elastic::bulk),
        Operation::new("elasticPutBulk", (Method::PUT, BULK), APPEND, elastic::bulk),
        Operation::new("elasticIndexBulk", (Method::POST, INDEX_BULK), APPEND, elastic::bulk),
        Operation::new("elasticPutIndexBulk", (Method::PUT, INDEX_BULK), APPEND, elastic::bulk),
    ];
    let probes = [
        Operation::new("elasticInfo", (Method::GET, elastic::ROOT), APPEND, elastic::info),
        Operation::new("elasticRoot", (Method::GET, "/v1/elastic/"), APPEND, elastic::info),
        Operation::new("elasticHealth", (Method::GET, "/v1/elastic/_cluster/health"), APPEND, elastic::health),
        Operation::new("elasticCatHealth", (Method::GET, "/v1/elastic/_cat/health"), APPEND, elastic::health),
        Operation::new("elasticLicense", (Method::GET, "/v1/elastic/_license"), APPEND, elastic::license),
        Operation::new("elasticFeatures", (Method::GET, "/v1/elastic/_xpack"), APPEND, elastic::features),
        Operation::new("elasticTemplate", (Method::GET, TEMPLATE), APPEND, elastic::template),
        Operation::new("elasticPutTemplate", (Method::PUT, TEMPLATE), APPEND, elastic::template),
    ];
    let bulk = bulk.map(|it| it.summary("Append logs by Elasticsearch's bulk API, at least once. Creates the table."));
    let probes = probes.map(|it| it.summary("A fixed answer for Elasticsearch's clients."));
    let otlp = Operation::new("otlpLogs", (Method::POST, "/v1/otlp/v1/logs"), APPEND, otlp::export)
        .summary("Append logs by OTLP, at least once. Creates the table.");
    bulk.into_iter().chain(probes).map(|it| it.of(Protocol::Elastic)).chain([otlp.of(Protocol::Otlp)])
}

fn own_operations() -> Vec<Operation> {
    use Access::{Anyone, Nodes, ReadersAndWriters, Users};
    const TABLE: &str = "/v1/tables/{table}";
    const STREAM: &str = "/v1/tables/{table}/streams/{stream}";
    let [get, put, patch, post, delete] = [Method::GET, Method::PUT, Method::PATCH, Method::POST, Method::DELETE]
        .map(|method| move |path| (method.clone(), path));
    vec![
        Operation::new("listTables", get("/v1/tables"), Users(Read), tables::list)
            .summary("List the tables.")
            .gives::<TableList>(),
        Operation::new("putTable", put(TABLE), Users(Admin), tables::put)
            .summary("Create or evolve a table. Safe to repeat.")
            .takes::<TableSpec>()
            .gives::<TableInfo>(),
        Operation::new("patchTable", patch(TABLE), Users(Admin), tables::patch)
            .summary("Change a table's spec by a JSON merge patch, and leave the rest. Safe to repeat.")
            .takes::<serde_json::Map<String, serde_json::Value>>()
            .gives::<TableInfo>(),
        Operation::new("getTable", get(TABLE), Users(Read), tables::get)
            .summary("Describe a table.")
            .gives::<TableInfo>(),
        Operation::new("getSpec", get("/v1/tables/{table}/spec"), ReadersAndWriters, tables::get_spec)
            .summary("A table's spec alone.")
            .gives::<TableSpec>(),
        Operation::new("dropTable", delete(TABLE), Users(Admin), tables::delete)
            .summary("Delete a table with its rows and streams.")
            .with(&[("purge", "With `true`, the table cannot be brought back.")])
            .gives::<TableInfo>(),
        Operation::new("putManagers", put("/v1/managers"), Users(Admin), tables::put_managers)
            .summary("Replace the list of tables that are managed elsewhere, and so refuse DDL. Safe to repeat.")
            .takes::<Managers>()
            .gives::<Managers>(),
        Operation::new("optimize", post("/v1/tables/{table}/optimize"), Users(Admin), tables::optimize)
            .summary("Return once all visible rows are in merged Parquet files.")
            .gives::<TableInfo>(),
        Operation::new("verify", post("/v1/tables/{table}/verify"), Users(Admin), tables::verify)
            .summary("Read a whole table, and report damaged objects and doubled or missing rows.")
            .gives::<VerifyReply>(),
        Operation::new("append", post("/v1/tables/{table}/rows"), Users(Append), rows::append)
            .summary("Append to the default stream, at least once.")
            .takes_rows(&[])
            .gives::<RowsReply>(),
        Operation::new("listStreams", get("/v1/tables/{table}/streams"), ReadersAndWriters, tables::list_streams)
            .summary("List a table's streams.")
            .gives::<StreamList>(),
        Operation::new("putStream", put(STREAM), Users(Append), tables::put_stream)
            .summary("Create a stream. Safe to repeat.")
            .takes::<StreamSpec>()
            .gives::<StreamInfo>(),
        Operation::new("getStream", get(STREAM), ReadersAndWriters, tables::get_stream)
            .summary("Describe a stream.")
            .gives::<StreamInfo>(),
        Operation::new("deleteStream", delete(STREAM), Users(Append), tables::delete_stream)
            .summary("Delete a stream and those of its rows that are not visible.")
            .gives::<StreamInfo>(),
        Operation::new(
            "appendToStream",
            post("/v1/tables/{table}/streams/{stream}/rows"),
            Users(Append),
            rows::append_to_stream,
        )
        .summary("Append to a stream; with an offset, exactly once.")
        .takes_rows(&APPEND_PARAMETERS)
        .gives::<AppendReply>(),
        Operation::new("flush", post("/v1/tables/{table}/streams/{stream}/flush"), Users(Append), rows::flush)
            .summary("Make a buffered stream's rows visible up to an offset. Safe to repeat.")
            .takes::<FlushRequest>()
            .gives::<FlushReply>(),
        Operation::new("finalize", post("/v1/tables/{table}/streams/{stream}/finalize"), Users(Append), rows::finalize)
            .summary("End a stream. Safe to repeat.")
            .gives::<RowCount>(),
        Operation::new("commit", post("/v1/tables/{table}/commit"), Users(Append), tables::commit)
            .summary("Make finalized pending streams visible together. Safe to repeat.")
            .takes::<CommitRequest>()
            .gives::<RowCount>(),
        Operation::new("query", post("/v1/query"), ReadersAndWriters, query::run)
            .summary("Run SQL, sent as text or as JSON. Accept chooses the result's format.")
            .takes::<QueryRequest>()
            .gives_rows(),
        Operation::new("killQuery", delete("/v1/queries/{id}"), Users(Read), query::kill)
            .summary("End a query of the caller's, on any server. An admin may end any. Safe to repeat.")
            .gives::<KillReply>(),
        Operation::new("tail", get("/v1/tables/{table}/tail"), Users(Read), tail::follow)
            .summary("The rows that become visible from now on, as NDJSON.")
            .with(&[("filter", "A condition in SQL.")]),
        Operation::new("openRead", post("/v1/tables/{table}/reads"), Users(Read), query::open_read)
            .summary("Pin the table's present rows for 6 hours, to be read in parts.")
            .takes::<ReadRequest>()
            .gives::<ReadInfo>(),
        Operation::new("readPart", get("/v1/tables/{table}/reads/{id}/parts/{part}"), Users(Read), query::read_part)
            .summary("The rows of one part, always in the same order. Accept chooses the format.")
            .with(&[("offset", "How many of the part's rows to leave out.")])
            .gives_rows(),
        Operation::new("closeRead", delete("/v1/tables/{table}/reads/{id}"), Users(Read), query::close_read)
            .summary("Let go of a read before it expires. Safe to repeat."),
        Operation::new("beginBackup", post("/v1/backups"), Users(Admin), backups::begin)
            .summary("For `eddyline backup`: keep all objects from being collected.")
            .gives::<BackupInfo>(),
        Operation::new("getBackupContents", get("/v1/backups/{id}/contents"), Users(Admin), backups::contents)
            .summary("For `eddyline backup`: the catalog, and the objects that it refers to."),
        Operation::new("getBackupObject", get("/v1/backups/{id}/objects/{name}"), Users(Admin), backups::object)
            .summary("For `eddyline backup`: one of those objects."),
        Operation::new("endBackup", delete("/v1/backups/{id}"), Users(Admin), backups::end)
            .summary("For `eddyline backup`: let collection go on. Safe to repeat."),
        Operation::new("getSettings", get("/v1/settings"), Users(Read), system::settings)
            .summary("The settings in force on this node, and where each comes from.")
            .with(&[("table", "Include this table's settings.")])
            .gives::<SettingsReply>(),
        Operation::new("getCanary", get("/v1/settings/canary"), Users(Admin), system::canary)
            .summary("How this node's queries fare with and without the settings of the config file's canary.")
            .gives::<CanaryReply>(),
        Operation::new("getHealth", get("/v1/health"), Users(Admin), system::dependencies)
            .summary("Whether this node can use the catalog and the store, and why not.")
            .gives::<HealthReply>(),
        Operation::new("getCluster", get("/v1/cluster"), Users(Read), system::cluster)
            .summary("The live nodes, their load, and the conversion backlog.")
            .gives::<ClusterInfo>(),
        Operation::new("health", get("/healthz"), Anyone, system::health).summary("Whether the process is alive."),
        Operation::new("readiness", get("/readyz"), Anyone, system::readiness)
            .summary("Whether the node should get requests."),
        Operation::new("metrics", get("/metrics"), Anyone, system::metrics).summary("Metrics for Prometheus."),
        Operation::new("openapi", get("/openapi.json"), Anyone, |_| async { json(openapi::document(&operations())) })
            .summary("This document."),
        Operation::new("logLength", get(peers::LENGTH_ROUTE), Nodes, peers::log_length),
        Operation::new("logEntries", get(peers::ENTRIES_ROUTE), Nodes, peers::log_entries),
        Operation::new("sealLog", post(peers::SEAL_ROUTE), Nodes, peers::seal_log),
        Operation::new("write", post(peers::WRITE_ROUTE), Nodes, peers::write),
        Operation::new("runTasks", get(peers::TASKS_ROUTE), Nodes, peers::run_tasks),
        Operation::new("listQueries", get(peers::QUERIES_ROUTE), Nodes, peers::queries),
        Operation::new("killOwnQuery", delete(peers::QUERY_ROUTE), Nodes, peers::kill),
        Operation::new("findWriter", get(peers::WRITER_ROUTE), Nodes, peers::find_writer).with(&[("stream", "")]),
    ]
}
