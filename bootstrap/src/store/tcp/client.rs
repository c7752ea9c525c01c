//! A rank's end of the TCP store.

use std::time::Duration;
use std::{fmt, io};

use ringway_base::codec::{self, check_len, invalid};
use ringway_base::text;
use ringway_transport::tls::TlsSocket;
use tokio::io::AsyncReadExt;

use super::protocol::{Action, MAX_RESPONSE_BYTES, Request, Response};
use crate::limits::MAX_RESULT_BYTES;
use crate::store::api::Store;
use crate::store::remote::{Remote, Stream};

/// A connection to rank 0's store.
pub type Client<'a> = Remote<'a, TlsSocket>;

impl Client<'_> {
    /// Reads and removes `key`, in one round trip.
    pub fn take(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.read(key, wait, true)
    }

    /// Adds one to `counter` and sets `PREFIX/SUM`, in one round trip. Returns the sum.
    pub fn append(&self, counter: String, prefix: &str, value: Vec<u8>) -> io::Result<i64> {
        self.count(prefix, Action::Append { counter, value })
    }

    fn read(&self, key: &str, wait: Duration, remove: bool) -> io::Result<Option<Vec<u8>>> {
        let wait_millis = u32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX);
        let wait = Duration::from_millis(wait_millis.into());
        match self.ask(key, Action::Get { wait_millis, remove }, wait)? {
            (Response::Value(_), value) => Ok(Some(value)),
            (Response::Nothing, _) => Ok(None),
            (other, _) => Err(unexpected(other)),
        }
    }

    fn count(&self, key: &str, action: Action) -> io::Result<i64> {
        match self.ask(key, action, Duration::ZERO)? {
            (Response::Sum(sum), _) => Ok(sum),
            (other, _) => Err(unexpected(other)),
        }
    }

    fn ask(&self, key: &str, action: Action, wait: Duration) -> io::Result<(Response, Vec<u8>)> {
        let request = Request { key: key.into(), action };
        self.run(wait, |mut connection| async move {
            match round_trip(&mut connection, &request).await? {
                (Response::Closing, _) => Err(closing()),
                response => Ok((connection, response)),
            }
        })
    }

    fn write(&self, key: &str, action: Action) -> io::Result<()> {
        match self.ask(key, action, Duration::ZERO)? {
            (Response::Nothing, _) => Ok(()),
            (other, _) => Err(unexpected(other)),
        }
    }
}

impl Store for Client<'_> {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write(key, Action::Set(value.into()))
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.read(key, wait, false)
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        self.count(key, Action::Add(amount))
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.write(key, Action::Remove)
    }
}

/// Whether `error` means that the server closed in good order, because its attempt is over.
pub fn closed_in_order(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Closing>())
}

/// Such an error.
pub fn closing() -> io::Error {
    io::Error::other(Closing)
}

#[derive(Debug)]
struct Closing;

impl fmt::Display for Closing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it closed the rendezvous")
    }
}

impl std::error::Error for Closing {}

async fn round_trip(
    connection: &mut impl Stream,
    request: &Request,
) -> io::Result<(Response, Vec<u8>)> {
    codec::write(connection, request).await?;
    let response = codec::read(connection, MAX_RESPONSE_BYTES).await?;
    let mut value = Vec::new();
    if let Response::Value(len) = response {
        check_len("a value", len as usize, MAX_RESULT_BYTES)?;
        value.resize(len as usize, 0);
        connection.read_exact(&mut value).await?;
    }
    Ok((response, value))
}

fn unexpected(response: Response) -> io::Error {
    match response {
        Response::Refused(why) => invalid(format!("a refusal: {}", text::printable(&why, 200))),
        _ => invalid("a response that does not fit the request"),
    }
}

/// Reads responses from `stream` until one fails.
#[cfg(fuzzing)]
pub async fn fuzz_responses(mut stream: impl Stream) -> Vec<io::Error> {
    let (request, mut errors) = (Request { key: String::new(), action: Action::Remove }, vec![]);
    loop {
        match round_trip(&mut stream, &request).await {
            Ok((Response::Value(len), value)) => assert_eq!(value.len(), len as usize),
            Ok((response, _)) => errors.push(unexpected(response)),
            Err(error) => return errors.into_iter().chain([error]).collect(),
        }
    }
}
