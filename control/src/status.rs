//! The client and the server of `ringway status`. The engine makes the report, and this module only carries it.
//!
//! ```text
//! client                            a rank's port, or the rendezvous
//!   the handshake, as `Status`  ->
//!                               <-  its answer, once the engine has reported
//!                               <-  the report's bytes, if the answer announced them
//! ```

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::timer::timeout;
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::acceptor::Accepted;
use crate::event::Event;
use crate::handshake;
use crate::hello::ClientHello;
use crate::key::Key;

/// How long a client waits to connect, and then for an answer.
pub const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
/// How long the engine has to make its report. The engine waits less than half of this for the other ranks.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long sending the report may take.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);
/// How many clients one port serves at once. The connections of further ones are closed.
const MAX_CLIENTS: usize = 8;
/// Room for the largest job, with several groups on every rank.
const MAX_REPORT_BYTES: usize = 48 << 20;

#[derive(Debug, Encode, Decode)]
enum Answer {
    Report { bytes: u64 },
    Starting(Starting),
    NoReport,
}

/// How far a job's start-up has got.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Starting {
    /// How many ranks the job has.
    pub size: u32,
    /// The ranks that rank 0 is waiting for, if it has had to wait: `ranks 2-3`. The text is not safe to print.
    pub missing: Option<String>,
}

/// What a client is told.
#[derive(Debug)]
pub enum Status {
    /// The engine's encoded report.
    Running(Vec<u8>),
    /// The ranks are still at the rendezvous.
    Starting(Starting),
}

/// Why a client got no status.
#[derive(Debug)]
pub enum Error {
    /// No connection could be made.
    Connect(io::Error),
    /// The connection was accepted, if only by the kernel, and no answer came.
    Silence,
    /// The other end is not a rank of this job, or broke off.
    Handshake(handshake::Error),
    /// The rank's engine is not running.
    NoReport,
    /// The report was announced, and did not arrive.
    Transfer(io::Error),
}

/// Asks whatever listens at `address`, with whichever of `keys` it accepts. It bounds its own waits.
pub async fn ask(address: SocketAddr, keys: &[Key]) -> Result<Status, Error> {
    for some in keys.chunks(handshake::MAX_KEYS) {
        match ask_once(address, some).await {
            Err(Error::Handshake(handshake::Error::Token)) => {}
            outcome => return outcome,
        }
    }
    Err(Error::Handshake(handshake::Error::Token))
}

async fn ask_once(address: SocketAddr, keys: &[Key]) -> Result<Status, Error> {
    let opened = within(ANSWER_PATIENCE, TcpSocket::open(address, None)).await;
    let answer = handshake::dial(opened.map_err(Error::Connect)?, keys, &ClientHello::Status);
    let answer = timeout(ANSWER_PATIENCE, answer).await.map_err(|_| Error::Silence)?;
    let (mut connection, answer) = answer.map_err(Error::Handshake)?;
    match answer {
        Answer::Starting(starting) => Ok(Status::Starting(starting)),
        Answer::NoReport => Err(Error::NoReport),
        Answer::Report { bytes } if bytes > MAX_REPORT_BYTES as u64 => {
            let text = format!("it has {bytes} bytes, and the limit is {MAX_REPORT_BYTES}");
            Err(Error::Transfer(io::Error::other(text)))
        }
        Answer::Report { bytes } => {
            let mut report = vec![0; bytes as usize];
            let read = within(TRANSFER_TIMEOUT, connection.read_exact(&mut report)).await;
            read.map(|_| Status::Running(report)).map_err(Error::Transfer)
        }
    }
}

/// The clients that one port is serving. It is used on a reactor, and dropping it drops them.
#[derive(Debug, Default)]
pub struct StatusServer(JoinSet<io::Result<()>>);

impl StatusServer {
    /// Asks the engine for a report through `post`, and sends the report to `client`.
    pub fn report(&mut self, client: Accepted, post: impl FnOnce(Event)) {
        let (done, report) = oneshot::channel();
        let serving = async move {
            let Accepted { mut connection, session, .. } = client;
            let Ok(Ok(report)) = timeout(ENGINE_TIMEOUT, report).await else {
                return session.answer(&mut connection, &Answer::NoReport).await;
            };
            let report: Vec<u8> = report;
            session.answer(&mut connection, &Answer::Report { bytes: report.len() as u64 }).await?;
            connection.write_all(&report).await
        };
        if self.admit(serving) {
            post(Event::Status(Box::new(|report| drop(done.send(report)))));
        }
    }

    /// Tells `client` that the job has not started yet.
    pub fn starting(&mut self, client: Accepted, starting: Starting) {
        self.admit(async move {
            let Accepted { mut connection, session, .. } = client;
            session.answer(&mut connection, &Answer::Starting(starting)).await
        });
    }

    /// Waits until every client has been served.
    pub async fn close(mut self) {
        while self.0.join_next().await.is_some() {}
    }

    /// Starts `serving` unless the server is full, and returns whether it did.
    fn admit(&mut self, serving: impl Future<Output = io::Result<()>> + Send + 'static) -> bool {
        while self.0.try_join_next().is_some() {}
        let has_room = self.0.len() < MAX_CLIENTS;
        if has_room {
            self.0.spawn(within(ENGINE_TIMEOUT + TRANSFER_TIMEOUT, serving));
        }
        has_room
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use ringway_base::Log;
    use ringway_transport::socket::Bound;

    use super::*;
    use crate::acceptor::Acceptor;

    type Asking = tokio::task::JoinHandle<Result<Status, Error>>;

    async fn arrive() -> (Asking, Accepted) {
        let bound = Bound::new((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
        let address = (Ipv4Addr::LOCALHOST, bound.port().unwrap()).into();
        let log = Log::new(&Default::default(), 0);
        let mut acceptor = Acceptor::new(vec![bound], vec![Key::new(None)], log).unwrap();
        let asking = tokio::spawn(async move { ask(address, &[Key::new(None)]).await });
        (asking, acceptor.next().await)
    }

    #[tokio::test]
    async fn a_full_server_turns_clients_away_until_one_is_served() {
        let (mut status_server, mut waiting) = (StatusServer::default(), Vec::new());
        for _ in 0..MAX_CLIENTS {
            let (asking, client) = arrive().await;
            status_server.report(client, |event| waiting.push((asking, event)));
        }
        let (asking, client) = arrive().await;
        status_server.report(client, |_| panic!("the engine was asked"));
        assert!(matches!(asking.await.unwrap(), Err(Error::Handshake(handshake::Error::Io(_)))));

        let Some((asking, Event::Status(reply))) = waiting.pop() else { panic!() };
        reply(vec![7; 1 << 20]);
        assert!(matches!(asking.await.unwrap(), Ok(Status::Running(r)) if r == [7; 1 << 20]));
        let (asking, client) = arrive().await;
        status_server.report(client, drop);
        assert!(matches!(asking.await.unwrap(), Err(Error::NoReport)));
    }

    #[tokio::test]
    async fn a_report_that_is_too_long_or_cut_short_is_an_error() {
        for (bytes, words) in [(u64::MAX, "the limit is"), (9, "early eof")] {
            let (asking, client) = arrive().await;
            let Accepted { mut connection, session, .. } = client;
            session.answer(&mut connection, &Answer::Report { bytes }).await.unwrap();
            drop(connection);
            let Err(Error::Transfer(error)) = asking.await.unwrap() else { panic!() };
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
