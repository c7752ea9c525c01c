//! From a proven connection to the best wire that both of its ranks can have.
//!
//! The table of members says what each rank offers, so a pair that has only TCP sends nothing here.

use std::sync::Arc;
use std::{fmt, io};

use bincode::{Decode, Encode};

use crate::dial::{Identity, Proven};
use crate::link::{TcpWire, Wire};
use crate::socket::Connection;
use crate::verbs::{self, Lack};
use crate::{Fault, FaultKind, codec, sys, text};

const MAX_MESSAGE_BYTES: usize = 256 << 10;
const MAX_REASON_BYTES: usize = 512;

/// The kinds of link that a rank can have and its user allows.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Media {
    /// The speed of its fastest RDMA port in Mbit/s, which may be 0.
    pub verbs: Result<u32, Lack>,
    /// Whether data may cross TCP. Setting links up and the control plane do in any case.
    pub tcp: bool,
}

impl Default for Media {
    fn default() -> Self {
        Self { verbs: Err(Lack::default()), tcp: true }
    }
}

/// The connection of two ranks that take the same steps.
pub(crate) struct Talk<'a> {
    connection: &'a mut Connection,
    pub(crate) me: u32,
    pub(crate) peer: u32,
}

/// Why a kind of link could not be made. Both ends get the same, unless it is `Broken`.
pub(crate) enum Setback {
    /// This rank lacks something.
    Rank(u32, String),
    /// Nothing joins the two.
    Path(String),
    Broken(io::Error),
}

impl Identity {
    /// Whether the two ends of a link to `peer` have more to say to each other.
    pub(crate) fn may_upgrade(&self, peer: u32) -> bool {
        [self.me, peer].iter().all(|&rank| self.roster.member(rank).media.verbs.is_ok())
    }

    /// It has no deadline of its own.
    pub(crate) async fn upgrade(
        self: Arc<Self>,
        mut proven: Proven,
    ) -> Result<Box<dyn Wire>, Fault> {
        let (me, peer) = (self.me, proven.peer);
        let Some(adapters) = &self.adapters else { return self.plain(proven, None) };
        let mut talk = Talk { connection: &mut proven.connection, me, peer };
        let setback = match verbs::connect(adapters, &mut talk).await {
            Ok(joined) => return self.announce(peer, joined.into_wire(proven.connection), ""),
            Err(setback) => setback,
        };
        let (teller, trouble) = match &setback {
            Setback::Rank(rank, _) => (*rank, "a link's resources"),
            Setback::Path(_) => (me.min(peer), "no route"),
            Setback::Broken(error) => return Err(self.broken(peer, &proven.path, error)),
        };
        let wire = self.plain(proven, Some(&setback))?;
        if teller == me && adapters.is_new(trouble) {
            let name = self.roster.name(peer);
            self.log.warn(format_args!(
                "using TCP to {name}, and to any others like it; no verbs: {setback}"
            ));
        }
        Ok(wire)
    }

    /// The connection itself as a wire, if that is allowed.
    pub(crate) fn plain(
        &self,
        proven: Proven,
        setback: Option<&Setback>,
    ) -> Result<Box<dyn Wire>, Fault> {
        let Proven { peer, connection, path, relays, .. } = proven;
        let ranks =
            || [self.me, peer].into_iter().map(|rank| (rank, self.roster.member(rank).media));
        let lacking = ranks()
            .find_map(|(rank, media)| Some(Setback::Rank(rank, media.verbs.err()?.to_string())));
        let no_verbs = setback.or(lacking.as_ref()).map(|why| format!("no verbs: {why}"));
        if let Some((rank, _)) = ranks().find(|(_, media)| !media.tcp) {
            let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
            let text =
                format!("there is no link between {me} and {them} that RINGWAY_TRANSPORT allows");
            let fault = no_verbs.iter().fold(Fault::new(FaultKind::Network, text), Fault::note);
            return Err(fault
                .note(format_args!("TCP would work, but rank {rank} leaves it out"))
                .blaming(peer));
        }
        let mut reasons = if relays.is_empty() {
            self.passed_over(peer, connection.local.ip())
        } else {
            Vec::new()
        };
        reasons.extend(no_verbs.filter(|_| ranks().any(|(_, media)| media.verbs.is_ok())));
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        self.announce(peer, TcpWire::new(connection, path), &reasons)
    }

    pub(crate) fn broken(&self, peer: u32, path: &str, error: &dyn fmt::Display) -> Fault {
        let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
        let text =
            format!("the link between {me} and {them} broke while it was being made: {error}");
        Fault::new(FaultKind::Network, text).blaming(peer).note(format_args!("it ran over {path}"))
    }

    fn announce(
        &self,
        peer: u32,
        wire: io::Result<impl Wire + 'static>,
        reasons: &str,
    ) -> Result<Box<dyn Wire>, Fault> {
        let wire = wire.map_err(|error| sys::refused("make a link", &error))?;
        self.log.info(format_args!("link to rank {peer} over {}{reasons}", wire.path()));
        Ok(Box::new(wire))
    }
}

impl Talk<'_> {
    /// Gives the peer `ours`, and returns what it gave.
    pub(crate) async fn swap<T: Encode + Decode<()> + Sync>(&mut self, ours: &T) -> io::Result<T> {
        // One at a time, since a long message may not fit in the sockets' buffers.
        if self.me < self.peer {
            codec::write(self.connection, ours).await?;
            return codec::read(self.connection, MAX_MESSAGE_BYTES).await;
        }
        let theirs = codec::read(self.connection, MAX_MESSAGE_BYTES).await?;
        codec::write(self.connection, ours).await.map(|()| theirs)
    }

    /// Each end has made something and a description of it, or has failed to. Returns ours, and the
    /// description of theirs.
    pub(crate) async fn offer<T, D: Encode + Decode<()> + Clone + Sync>(
        &mut self,
        made: Result<(T, D), String>,
    ) -> Result<(T, D), Setback> {
        let ours = made.as_ref().map(|(_, description)| description.clone()).map_err(Clone::clone);
        match (made, self.swap(&ours).await?) {
            (Ok((ours, _)), Ok(theirs)) => Ok((ours, theirs)),
            (Err(why), _) => Err(Setback::Rank(self.me, why)),
            (_, Err(why)) => Err(Setback::Rank(self.peer, text::printable(&why, MAX_REASON_BYTES))),
        }
    }

    /// Succeeds if a test of the path has at both ends.
    pub(crate) async fn agree(&mut self, ours: Result<(), String>) -> Result<(), Setback> {
        let theirs = self.swap(&ours).await?;
        let theirs = theirs.map_err(|why| {
            format!("at rank {}, {}", self.peer, text::printable(&why, MAX_REASON_BYTES))
        });
        ours.and(theirs).map_err(Setback::Path)
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl fmt::Display for Setback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank, why) => write!(f, "on rank {rank}, {why}"),
            Self::Path(why) => f.write_str(why),
            Self::Broken(error) => error.fmt(f),
        }
    }
}
