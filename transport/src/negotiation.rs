//! How two ranks set a connection up over a socket: both take the same steps, and exchange each result.

use std::{fmt, io};

use bincode::{Decode, Encode};
use ringway_base::{codec, text};
use tokio::io::{AsyncRead, AsyncWrite};

const MAX_MESSAGE_BYTES: usize = 256 << 10;
pub(crate) const MAX_REASON_BYTES: usize = 512;

/// One end of a negotiation between two ranks.
pub struct Negotiation<'a> {
    connection: &'a mut dyn Socket,
    pub(crate) me: u32,
    pub(crate) peer: u32,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// Why a connection could not be set up. Both ends get the same error, unless it is `Broken`.
pub enum SetupError {
    /// This rank lacks something.
    Rank(u32, String),
    /// No path between the two ranks works.
    Path(String),
    /// The socket failed.
    Broken(io::Error),
}

impl<'a> Negotiation<'a> {
    /// The end of rank `me`.
    pub fn new(
        connection: &'a mut (impl AsyncRead + AsyncWrite + Unpin + Send),
        me: u32,
        peer: u32,
    ) -> Self {
        Self { connection, me, peer }
    }

    /// Sends `ours` to the peer, and returns what the peer sent.
    pub async fn swap<T: Encode + Decode<()> + Sync>(&mut self, ours: &T) -> io::Result<T> {
        // One at a time, since a long message may not fit in the sockets' buffers.
        if self.me < self.peer {
            codec::write(&mut self.connection, ours).await?;
            return codec::read(&mut self.connection, MAX_MESSAGE_BYTES).await;
        }
        let theirs = codec::read(&mut self.connection, MAX_MESSAGE_BYTES).await?;
        codec::write(&mut self.connection, ours).await.map(|()| theirs)
    }

    /// Exchanges the results of a step in which each end creates a resource and a description of it. Returns our
    /// resource and the peer's description, or the failure of either end.
    pub(crate) async fn offer<T, D: Encode + Decode<()> + Clone + Sync>(
        &mut self,
        made: Result<(T, D), String>,
    ) -> Result<(T, D), SetupError> {
        let ours = made.as_ref().map(|(_, description)| description.clone()).map_err(Clone::clone);
        match (made, self.swap(&ours).await?) {
            (Ok((ours, _)), Ok(theirs)) => Ok((ours, theirs)),
            (Err(why), _) => Err(SetupError::Rank(self.me, why)),
            (_, Err(why)) => {
                Err(SetupError::Rank(self.peer, text::printable(&why, MAX_REASON_BYTES)))
            }
        }
    }
}

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank, why) => write!(f, "on rank {rank}, {why}"),
            Self::Path(why) => f.write_str(why),
            Self::Broken(error) => error.fmt(f),
        }
    }
}
