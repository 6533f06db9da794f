//! The start of a connection: TLS, the password, and the session's first variables. Or else a request to cancel.

use std::collections::BTreeMap;
use std::io;

use bytes::BytesMut;
use eddyline_api::{Error, ErrorCode, Result, sqlstate};
use eddyline_service::{DATABASE, Session};
use pgwire::messages::startup::{Authentication, BackendKeyData, NegotiateProtocolVersion, SecretKey, Startup};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage};
use ring::digest::{SHA256, digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsAcceptor;

use super::Front;
use super::allowance::Allowance;
use super::wire::{MAX_SMALL_BYTES, Received, Stream, Wire, violation};

const CANCEL_REQUEST: u32 = 80_877_102;
const TLS_REQUEST: u32 = 80_877_103;
const GSS_REQUEST: u32 = 80_877_104;
const VERSION: i32 = 3 << 16;

pub struct Started {
    pub wire: Wire,
    pub allowance: Allowance,
    pub token: Option<String>,
    pub session: Session,
    /// What the ids of the session's queries start with.
    pub id: u64,
    pub permit: OwnedSemaphorePermit,
}

/// Others may see the ids of queries, so those hold only a hash of the key that cancels them.
fn session_id(key: &[u8]) -> u64 {
    digest(&SHA256, key).as_ref()[..8].iter().fold(0, |id, byte| id << 8 | u64::from(*byte))
}

/// Reads exactly one packet, so that no plain text can slip in before a TLS handshake.
async fn packet(stream: &mut Box<dyn Stream>) -> io::Result<(u32, BytesMut)> {
    let length = stream.read_u32().await?;
    if !(8..=MAX_SMALL_BYTES).contains(&(length as usize)) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut packet = BytesMut::from(&length.to_be_bytes()[..]);
    packet.resize(length as usize, 0);
    stream.read_exact(&mut packet[4..]).await?;
    Ok((u32::from_be_bytes([packet[4], packet[5], packet[6], packet[7]]), packet))
}

/// `None` if the connection is not to become a session.
pub async fn start(front: &Front, stream: TcpStream) -> io::Result<Option<Started>> {
    let (mut stream, mut is_secure): (Box<dyn Stream>, _) = (Box::new(stream), false);
    let mut first = loop {
        match (packet(&mut stream).await?, &front.tls) {
            ((TLS_REQUEST, _), Some(tls)) if !is_secure => {
                stream.write_u8(b'S').await?;
                (stream, is_secure) = (Box::new(TlsAcceptor::from(tls.get()).accept(stream).await?), true);
            }
            ((TLS_REQUEST | GSS_REQUEST, _), _) => stream.write_u8(b'N').await?,
            ((CANCEL_REQUEST, packet), _) => {
                _ = front.service.cancel(session_id(&packet[8..])).await;
                return Ok(None);
            }
            ((_, packet), _) => break packet,
        }
    };
    let mut wire = Wire::new(stream);
    let outcome = match Startup::decode(&mut first, &DecodeContext::default()) {
        _ if front.tls.is_some() && !is_secure => {
            Err(Error::new(ErrorCode::Unauthenticated, "this server takes only TLS; set sslmode=verify-full"))
        }
        Ok(Some(startup)) => log_in(front, &mut wire, startup).await?,
        _ => Err(violation("this server speaks version 3 of PostgreSQL's protocol")),
    };
    let full = || Error::sql(sqlstate::TOO_MANY_CONNECTIONS, "the node has as many sessions as it takes; retry");
    match outcome.and_then(|it| Ok((it, front.sessions.clone().try_acquire_owned().map_err(|_| full())?))) {
        Ok(((token, session), permit)) => {
            let random = ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(|_| io::ErrorKind::Other)?;
            let key: [[u8; 4]; 2] = {
                let [a, b, c, d, e, f, g, h]: [u8; 8] = random.expose();
                // Clients take the first half for a process id, which is positive.
                [[a >> 1, b, c, d], [e, f, g, h]]
            };
            let [process, secret] = key.map(i32::from_be_bytes);
            wire.send(Authentication::Ok)?;
            wire.send(BackendKeyData::new(process, SecretKey::I32(secret)))?;
            let allowance = Allowance::new(front.memory.clone(), front.service.config().memory.total);
            wire.allowance = Some(allowance.clone());
            Ok(Some(Started { wire, allowance, token, session, id: session_id(key.as_flattened()), permit }))
        }
        Err(error) => {
            wire.send_error("FATAL", &error)?;
            wire.flush().await.map(|()| None)
        }
    }
}

/// Returns the token, if the node needs one, and the session.
async fn log_in(front: &Front, wire: &mut Wire, startup: Startup) -> io::Result<Result<(Option<String>, Session)>> {
    let mut parameters = startup.parameters;
    let extensions =
        Vec::from_iter(parameters.extract_if(.., |name, _| name.starts_with("_pq_.")).map(|(name, _)| name));
    if startup.protocol_number_minor > 0 || !extensions.is_empty() {
        wire.send(NegotiateProtocolVersion::new(VERSION, extensions))?;
    }
    let mut token = None;
    if front.service.authenticate(None).is_err() {
        wire.send(Authentication::CleartextPassword)?;
        wire.flush().await?;
        if let Received::Message(PgWireFrontendMessage::PasswordMessageFamily(message)) = wire.receive().await? {
            token = message.into_password().ok().map(|message| message.password);
        }
    }
    Ok(match front.service.authenticate(token.as_deref()) {
        Ok(_) => session(parameters).map(|session| (token, session)),
        Err(_) => Err(Error::new(ErrorCode::Unauthenticated, "the password must be one of the node's tokens")),
    })
}

fn session(mut parameters: BTreeMap<String, String>) -> Result<Session> {
    if let Some(other) = parameters.remove("database").filter(|name| name != DATABASE && !name.is_empty()) {
        return Err(Error::sql(
            sqlstate::UNDEFINED_DATABASE,
            format!("there is no database {other:?}; use {DATABASE}"),
        ));
    }
    let mut session = Session::of_postgres(parameters.remove("user").unwrap_or_default());
    // `-c name=value` or `--name=value`, where a backslash keeps a space within a value.
    let options = parameters.remove("options").unwrap_or_default().replace("\\ ", "\0");
    for option in options.split_whitespace().filter(|option| *option != "-c") {
        let setting = option.trim_start_matches("-c").trim_start_matches("--").split_once('=');
        let (name, value) = setting.ok_or_else(|| Error::invalid_request("options takes -c name=value"))?;
        session.set(&name.replace('-', "_"), &value.replace('\0', " "))?;
    }
    parameters.iter().try_for_each(|(name, value)| session.set(name, value))?;
    Ok(session)
}
