//! A rank's end of the TCP store.
//!
//! Every request has a deadline. One that fails on the wire closes the connection, since the stream
//! may have stopped in the middle of a message.

use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use ringway_base::timer::timeout;
use ringway_base::{codec, text};
use ringway_control::reactor::Reactor;
use ringway_transport::socket::TcpSocket;
use tokio::io::AsyncReadExt;

use super::{Action, MAX_RESPONSE_BYTES, Request, Response};
use crate::clock::Deadline;
use crate::store::Stream;
use crate::{MAX_RESULT_BYTES, Store};

/// How long a response may take beyond the deadline, or beyond the wait that was asked for.
const GRACE: Duration = Duration::from_secs(2);

/// A connection to rank 0's store.
pub struct Client<'a> {
    reactor: &'a Reactor,
    connection: Mutex<Option<TcpSocket>>,
    deadline: Deadline,
}

impl<'a> Client<'a> {
    pub fn new(reactor: &'a Reactor, connection: TcpSocket) -> Self {
        let deadline = Deadline::after(Duration::ZERO);
        Self { reactor, connection: Mutex::new(Some(connection)), deadline }
    }

    /// Puts up with a slow server until `deadline`.
    pub fn bear_until(&mut self, deadline: Deadline) {
        self.deadline = deadline;
    }

    fn ask(&self, key: &str, action: Action, wait: Duration) -> io::Result<(Response, Vec<u8>)> {
        let mut slot = self.connection.lock();
        let mut connection = slot.take().ok_or(io::ErrorKind::NotConnected)?;
        let request = Request { key: key.into(), action };
        let limit = self.deadline.left().max(wait) + GRACE;
        let (connection, response, value) = self.reactor.run(async move {
            let trip = timeout(limit, round_trip(&mut connection, &request));
            let (response, value) = trip.await.map_err(|_| io::ErrorKind::TimedOut)??;
            io::Result::Ok((connection, response, value))
        })?;
        if let Response::Closing = response {
            return Err(io::Error::other(Closing));
        }
        *slot = Some(connection);
        Ok((response, value))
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
        let wait_millis = u32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX);
        let wait = Duration::from_millis(wait_millis.into());
        match self.ask(key, Action::Get { wait_millis }, wait)? {
            (Response::Value(_), value) => Ok(Some(value)),
            (Response::Nothing, _) => Ok(None),
            (other, _) => Err(unexpected(other)),
        }
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        match self.ask(key, Action::Add(amount), Duration::ZERO)? {
            (Response::Sum(sum), _) => Ok(sum),
            (other, _) => Err(unexpected(other)),
        }
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.write(key, Action::Remove)
    }
}

/// Whether `error` is the server's word that its attempt is over.
pub fn closed_in_order(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Closing>())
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
        if len as usize > MAX_RESULT_BYTES {
            let text = format!("a value of {len} bytes, where the limit is {MAX_RESULT_BYTES}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        value.resize(len as usize, 0);
        connection.read_exact(&mut value).await?;
    }
    Ok((response, value))
}

fn unexpected(response: Response) -> io::Error {
    let text = match response {
        Response::Refused(why) => format!("a refusal: {}", text::printable(&why, 200)),
        _ => "a response that does not fit the request".into(),
    };
    io::Error::new(io::ErrorKind::InvalidData, text)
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
