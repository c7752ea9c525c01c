//! From a proven connection to the best wire that both of its ranks can have.
//!
//! The table of members says what each rank offers, so a pair that has only one TCP path sends nothing here.

use std::sync::Arc;
use std::{fmt, io};

use bincode::{Decode, Encode};

use crate::dial::{Identity, Proven};
use crate::link::{TcpWire, Wire};
use crate::socket::Connection;
use crate::verbs::{self, Lack};
use crate::{Fault, FaultKind, codec, rails, shm, sys, text};

const MAX_MESSAGE_BYTES: usize = 256 << 10;
const MAX_REASON_BYTES: usize = 512;

/// The kinds of link that a rank can have and its user allows.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Media {
    /// Whether it shares memory with the ranks of its host.
    pub shm: bool,
    /// The speed of its fastest RDMA port in Mbit/s, which may be 0.
    pub verbs: Result<u32, Lack>,
    /// Whether data may cross TCP. Setting links up and the control plane do in any case.
    pub tcp: bool,
    /// How many connections it wants on each pair of cards.
    pub streams: u8,
}

impl Default for Media {
    fn default() -> Self {
        Self { shm: false, verbs: Err(Lack::default()), tcp: true, streams: 1 }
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
    /// Whether the two ends of a link have more to say to each other. Both get the same answer.
    pub(crate) fn may_upgrade(&self, Proven { peer, relays, .. }: &Proven) -> bool {
        self.may_share(*peer)
            || self.both(*peer, |media| media.verbs.is_ok())
            || (relays.is_empty() && self.may_stripe(*peer))
    }

    /// It has no deadline of its own.
    pub(crate) async fn upgrade(
        self: Arc<Self>,
        mut proven: Proven,
    ) -> Result<Box<dyn Wire>, Fault> {
        let (peer, path) = (proven.peer, proven.path.clone());
        let broken = |error: &io::Error| self.broken(peer, &path, error);
        let (mut talk, mut setbacks) =
            (Talk::new(&mut proven.connection, self.me, peer), Vec::new());
        if self.may_share(peer) {
            let stack = self.roster.host(peer).stack;
            let ranks =
                (0..self.roster.size()).filter(|&rank| self.roster.host(rank).stack == stack);
            match shm::connect(&mut talk, ranks.count()).await {
                Ok(wire) => return Ok(self.announce(peer, Box::new(wire), &[])),
                Err(Setback::Broken(error)) => return Err(broken(&error)),
                Err(setback) => setbacks.push(("shared memory", setback)),
            }
        }
        if let Some(adapters) =
            self.adapters.as_ref().filter(|_| self.both(peer, |media| media.verbs.is_ok()))
        {
            match verbs::connect(adapters, &mut talk).await {
                Ok(joined) => {
                    let wire = joined.into_wire(proven.connection).map_err(refused)?;
                    return Ok(self.announce(peer, Box::new(wire), &[]));
                }
                Err(Setback::Broken(error)) => return Err(broken(&error)),
                Err(setback) => setbacks.push(("verbs", setback)),
            }
        }
        let mut reasons = self.settle_for_tcp(peer, &setbacks)?;
        if !(proven.relays.is_empty() && self.may_stripe(peer)) {
            return self.single(proven, reasons);
        }
        let (wire, used) = rails::connect(&self, proven).await.map_err(|error| broken(&error))?;
        reasons.splice(..0, self.passed_over(peer, &used));
        Ok(self.announce(peer, wire, &reasons))
    }

    /// The wire of a link that has nothing better to try.
    pub(crate) fn plain(&self, proven: Proven) -> Result<Box<dyn Wire>, Fault> {
        let reasons = self.settle_for_tcp(proven.peer, &[])?;
        self.single(proven, reasons)
    }

    fn single(&self, proven: Proven, mut reasons: Vec<String>) -> Result<Box<dyn Wire>, Fault> {
        let Proven { peer, connection, path, relays, .. } = proven;
        if relays.is_empty() {
            reasons.splice(..0, self.passed_over(peer, &[connection.local.ip()]));
        }
        Ok(self.announce(
            peer,
            Box::new(TcpWire::new(connection, path).map_err(refused)?),
            &reasons,
        ))
    }

    fn both(&self, peer: u32, offer: impl Fn(Media) -> bool) -> bool {
        offer(self.roster.member(self.me).media) && offer(self.roster.member(peer).media)
    }

    fn may_share(&self, peer: u32) -> bool {
        self.roster.host(self.me).stack == self.roster.host(peer).stack
            && self.both(peer, |media| media.shm)
    }

    /// Fails unless TCP is allowed. Otherwise it warns of what was tried in vain, once for each kind of
    /// trouble, and returns the reasons for the log.
    fn settle_for_tcp(
        &self,
        peer: u32,
        setbacks: &[(&'static str, Setback)],
    ) -> Result<Vec<String>, Fault> {
        let ranks =
            || [self.me, peer].into_iter().map(|rank| (rank, self.roster.member(rank).media));
        let mut reasons: Vec<_> =
            setbacks.iter().map(|(kind, why)| format!("no {kind}: {why}")).collect();
        let lacking = ranks().find_map(|(rank, media)| {
            Some(format!("no verbs: on rank {rank}, {}", media.verbs.err()?))
        });
        if let Some((rank, _)) = ranks().find(|(_, media)| !media.tcp) {
            let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
            let text =
                format!("there is no link between {me} and {them} that RINGWAY_TRANSPORT allows");
            let fault = reasons
                .iter()
                .chain(&lacking)
                .fold(Fault::new(FaultKind::Network, text), Fault::note);
            return Err(fault
                .note(format_args!("TCP would work, but rank {rank} leaves it out"))
                .blaming(peer));
        }
        for ((kind, setback), reason) in setbacks.iter().zip(&reasons) {
            let (teller, trouble) = match setback {
                Setback::Rank(rank, _) => (*rank, "resources"),
                _ => (self.me.min(peer), "a path"),
            };
            if teller == self.me {
                let name = self.roster.name(peer);
                self.log.warn_once(
                    (kind, trouble),
                    format_args!("using TCP to {name}, and to any others like it; {reason}"),
                );
            }
        }
        reasons.extend(lacking.filter(|_| ranks().any(|(_, media)| media.verbs.is_ok())));
        Ok(reasons)
    }

    pub(crate) fn broken(&self, peer: u32, path: &str, error: &dyn fmt::Display) -> Fault {
        let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
        let text =
            format!("the link between {me} and {them} broke while it was being made: {error}");
        Fault::new(FaultKind::Network, text).blaming(peer).note(format_args!("it ran over {path}"))
    }

    fn announce(&self, peer: u32, wire: Box<dyn Wire>, reasons: &[String]) -> Box<dyn Wire> {
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        self.log.info(format_args!("link to rank {peer} over {}{reasons}", wire.path()));
        wire
    }
}

fn refused(error: io::Error) -> Fault {
    sys::refused("make a link", &error)
}

impl<'a> Talk<'a> {
    pub(crate) fn new(connection: &'a mut Connection, me: u32, peer: u32) -> Self {
        Self { connection, me, peer }
    }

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
