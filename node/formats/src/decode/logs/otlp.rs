//! Reads OTLP's `ExportLogsServiceRequest`, in protobuf or JSON, and writes its replies.

mod field;
mod values;

use std::borrow::Cow;

use bytes::Bytes;
use chrono::DateTime;
use eddyline_api::{Error, Result, decode_text};
use field::{ABSENT, Field, Outcome};
use prost::encoding::{bytes as protobuf_bytes, int64, string};
use serde_json::json;
use values::{Members, text_of};

use super::{Destination, Records, rfc_3339};
use crate::decode::{Sink, Value, surrogates};

const RESOURCE_LOGS: [&str; 3] = ["resource", "scopeLogs", "schemaUrl"];
const RESOURCE: [&str; 3] = ["attributes", "droppedAttributesCount", "entityRefs"];
const SCOPE_LOGS: [&str; 3] = ["scope", "logRecords", "schemaUrl"];
const SCOPE: [&str; 4] = ["name", "version", "attributes", "droppedAttributesCount"];
const RECORD: [&str; 12] = [
    "timeUnixNano",
    "severityNumber",
    "severityText",
    "",
    "body",
    "attributes",
    "droppedAttributesCount",
    "flags",
    "traceId",
    "spanId",
    "observedTimeUnixNano",
    "eventName",
];
/// Each stands for four severity numbers, from 1.
const LEVELS: [&str; 6] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Protobuf,
    Json,
}

pub struct Request {
    pub body: Bytes,
    pub encoding: Encoding,
}

/// What the records of one resource and scope share.
#[derive(Clone, Default)]
struct Origin {
    service: Option<String>,
    resource: Option<String>,
    scope: Members,
}

impl Records for Request {
    fn read(&self, table: &mut Destination<'_>) -> Result<()> {
        let text = (self.encoding == Encoding::Json).then(|| decode_text(&self.body)).transpose()?;
        let text = text.as_deref().map(surrogates::replace_lone);
        let request = text.as_deref().map_or(Field::Bytes(&self.body), Field::Json);
        let (mut refusal, mut attributes, mut has_resource) = (None, Members::default(), false);
        let outcome = request.walk(&["resourceLogs"], |_, logs| {
            has_resource = true;
            let [resource, _, schema_url] = logs.last_values(&RESOURCE_LOGS)?;
            let of_resource = Origin::of_resource(resource.unwrap_or(ABSENT), schema_url);
            for_each(logs, &RESOURCE_LOGS, "scopeLogs", |logs| {
                let [scope, _, schema_url] = logs.last_values(&SCOPE_LOGS)?;
                // The resource may be large, so it is not copied for a scope without records.
                let mut origin = None;
                for_each(logs, &SCOPE_LOGS, "logRecords", |record| {
                    let origin = origin.get_or_insert_with(|| of_resource.clone()?.with_scope(scope, schema_url));
                    let origin = origin.as_ref().map_err(String::clone);
                    if let Err(fault) = origin.and_then(|origin| add_record(table, origin, record, &mut attributes)) {
                        table.row.fail(None, fault);
                    }
                    let mut raw = || {
                        let [resource, scope] = [resource, scope].map(|it| it.map_or("null".into(), Field::raw));
                        format!(r#"{{"resource":{resource},"scope":{scope},"logRecord":{}}}"#, record.raw())
                    };
                    table.end_row(&mut raw).map_err(|error| refusal.insert(error).message.clone())
                })
            })
        });
        // Unknown fields are skipped, so another signal's request would otherwise pass for an empty one.
        let is_foreign = !has_resource && text.is_some_and(|text| text.contains('"') && !text.contains("ogs\""));
        let outcome = outcome.and(if is_foreign { Err("it has no resourceLogs".into()) } else { Ok(()) });
        outcome
            .map_err(|fault| refusal.unwrap_or(Error::invalid_request(format!("the body is not OTLP logs: {fault}"))))
    }
}

fn for_each<'a>(
    message: Field<'a>,
    names: &[&'static str],
    wanted: &str,
    mut visit: impl FnMut(Field<'a>) -> Outcome,
) -> Outcome {
    message.walk(names, |name, value| if name == wanted { visit(value) } else { Ok(()) })
}

fn add_text(members: &mut Members, name: &str, text: Option<Field<'_>>) -> Outcome {
    let text = text.unwrap_or(ABSENT).text()?;
    if text.is_empty() { Ok(()) } else { members.add(name, text) }
}

fn add_number(members: &mut Members, name: &str, number: u64) -> Outcome {
    if number == 0 { Ok(()) } else { members.add(name, number) }
}

impl Origin {
    fn of_resource(resource: Field<'_>, schema_url: Option<Field<'_>>) -> Outcome<Self> {
        let (mut service, mut members) = (None, Members::default());
        resource.walk(&RESOURCE, |name, value| match name {
            "attributes" => {
                let [key, content] = value.last_values(&["key", "value"])?;
                if key.unwrap_or(ABSENT).text()? == "service.name" {
                    service = text_of(content)?.map(Cow::into_owned);
                }
                members.add_attribute(value)
            }
            "droppedAttributesCount" => add_number(&mut members, "otel.dropped_attributes_count", value.integer()?),
            // An entity only names keys of the attributes.
            _ => Ok(()),
        })?;
        add_text(&mut members, "otel.schema_url", schema_url)?;
        Ok(Self { service, resource: members.to_object(), scope: Members::default() })
    }

    fn with_scope(mut self, scope: Option<Field<'_>>, schema_url: Option<Field<'_>>) -> Outcome<Self> {
        let (members, mut attributes) = (&mut self.scope, Members::default());
        scope.unwrap_or(ABSENT).walk(&SCOPE, |name, value| match name {
            "name" => add_text(members, "otel.scope.name", Some(value)),
            "version" => add_text(members, "otel.scope.version", Some(value)),
            "attributes" => attributes.add_attribute(value),
            _ => add_number(members, "otel.scope.dropped_attributes_count", value.integer()?),
        })?;
        if !attributes.is_empty() {
            members.add_object("otel.scope.attributes", &attributes)?;
        }
        add_text(members, "otel.scope.schema_url", schema_url)?;
        Ok(self)
    }
}

/// `attributes` is only a buffer.
fn add_record<'a>(
    table: &mut Destination<'_>,
    origin: &Origin,
    record: Field<'a>,
    attributes: &mut Members,
) -> Outcome {
    let (mut time, mut observed, mut severity) = (0, 0, 0);
    let (mut level, mut message, mut trace, mut span) = (Cow::from(""), None, None, None);
    attributes.clear();
    let mut take = |name: &str, value: Field<'a>| {
        match name {
            "timeUnixNano" => time = value.integer()?,
            "observedTimeUnixNano" => observed = value.integer()?,
            "severityNumber" => severity = severity_of(value)?,
            "severityText" => level = value.text()?,
            "body" => message = text_of(Some(value))?,
            "traceId" => trace = value.id()?,
            "spanId" => span = value.id()?,
            "attributes" => attributes.add_attribute(value)?,
            "droppedAttributesCount" => add_number(attributes, "otel.dropped_attributes_count", value.integer()?)?,
            "flags" => add_number(attributes, "otel.flags", value.integer()?)?,
            "eventName" => add_text(attributes, "otel.event_name", Some(value))?,
            _ => {}
        }
        Outcome::Ok(())
    };
    record.walk(&RECORD, |name, value| take(name, value).map_err(|fault| format!("{name}: {fault}")))?;
    let named = severity.checked_sub(1).and_then(|index| LEVELS.get((index / 4) as usize)).copied();
    let level = Some(&*level).filter(|level| !level.is_empty()).or(named);
    // The number and the second time are kept only where the columns do not tell them.
    if severity % 4 != 1 || level != named {
        add_number(attributes, "otel.severity_number", severity)?;
    }
    if time != 0 && time != observed {
        add_number(attributes, "otel.observed_time_unix_nano", observed)?;
    }
    attributes.extend(&origin.scope);
    let nanos = [time, observed].into_iter().find(|nanos| *nanos != 0);
    let time = nanos.and_then(|nanos| DateTime::from_timestamp_micros((nanos / 1_000).cast_signed())).map(rfc_3339);
    let attributes = attributes.to_object();
    let fields = [
        ("ts", Some(Value::Text(time.as_deref().unwrap_or(table.received_at)))),
        ("level", level.map(Value::Text)),
        ("service", origin.service.as_deref().map(Value::Text)),
        ("message", message.as_deref().map(Value::Text)),
        ("trace_id", trace.as_deref().map(Value::Text)),
        ("span_id", span.as_deref().map(Value::Text)),
        ("attributes", attributes.as_deref().map(Value::Json)),
        ("resource", origin.resource.as_deref().map(Value::Json)),
    ];
    for (name, value) in fields.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        table.row.field(name, value);
    }
    Ok(())
}

/// Also takes the enum's names, such as `SEVERITY_NUMBER_INFO2`, which protobuf's own JSON has.
fn severity_of(value: Field<'_>) -> Outcome<u64> {
    let by_name = || {
        let text = value.text().ok()?;
        let name = text.strip_prefix("SEVERITY_NUMBER_")?;
        let level = name.trim_end_matches(['2', '3', '4']);
        let step = name[level.len()..].parse::<u8>().unwrap_or(1);
        Some(LEVELS.iter().position(|it| *it == level).map_or(0, |position| position as u64 * 4 + u64::from(step)))
    };
    value.integer().or_else(|fault| by_name().ok_or(fault))
}

impl Encoding {
    pub fn media_type(self) -> &'static str {
        if self == Self::Json { "application/json" } else { "application/x-protobuf" }
    }

    /// An `ExportLogsServiceResponse`, given how many records were rejected and why.
    pub fn reply(self, rejected: Option<(usize, String)>) -> Vec<u8> {
        let (mut reply, mut partial) = (Vec::new(), Vec::new());
        match (self, rejected) {
            (Self::Protobuf, None) => {}
            (Self::Protobuf, Some((count, message))) => {
                int64::encode(1, &(count as i64), &mut partial);
                string::encode(2, &message, &mut partial);
                protobuf_bytes::encode(1, &partial, &mut reply);
            }
            (Self::Json, None) => reply.extend(b"{}"),
            (Self::Json, Some((count, message))) => {
                let partial = json!({"rejectedLogRecords": count.to_string(), "errorMessage": message});
                reply.extend(json!({"partialSuccess": partial}).to_string().bytes());
            }
        }
        reply
    }

    /// A `google.rpc.Status`, which is the body of a failure.
    pub fn status(self, message: String) -> Vec<u8> {
        let mut status = Vec::new();
        match self {
            Self::Protobuf => string::encode(2, &message, &mut status),
            Self::Json => status.extend(json!({"message": message}).to_string().bytes()),
        }
        status
    }
}
