//! What the clients of the TCP store and of torchrun's store share: blocking requests over a connection that runs
//! on the reactor.
//!
//! Every request has a deadline. A request that fails closes the connection, since the stream may have stopped in
//! the middle of a message.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::timer::timeout;
use ringway_control::reactor::Reactor;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::deadline::Deadline;

/// How long a reply may take beyond the deadline, or beyond the wait that was asked for.
pub const GRACE: Duration = Duration::from_secs(2);

/// A connection to or from a store. The fuzz targets supply one in memory.
pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// A connection `C` to a store's server.
pub struct Remote<'a, C> {
    reactor: &'a Reactor,
    /// `None` after a failure.
    connection: Mutex<Option<C>>,
    /// Requests wait for a slow server until then.
    pub deadline: Deadline,
}

impl<'a, C: Send + 'static> Remote<'a, C> {
    pub fn new(reactor: &'a Reactor, connection: C, deadline: Deadline) -> Self {
        Self { reactor, connection: Mutex::new(Some(connection)), deadline }
    }

    /// Runs `request`, which gives the connection back if it succeeds. `wait` is how long the server may hold it.
    pub fn run<T: Send + 'static, F: Future<Output = io::Result<(C, T)>> + Send + 'static>(
        &self,
        wait: Duration,
        request: impl FnOnce(C) -> F,
    ) -> io::Result<T> {
        let mut slot = self.connection.lock();
        let request = request(slot.take().ok_or(io::ErrorKind::NotConnected)?);
        let limit = self.deadline.left().max(wait) + GRACE;
        let outcome = self.reactor.run(async move { timeout(limit, request).await });
        let (connection, value) = outcome.map_err(|_| io::ErrorKind::TimedOut)??;
        *slot = Some(connection);
        Ok(value)
    }
}
