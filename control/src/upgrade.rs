//! Upgrading a proven TCP connection to the best transport that both ranks have: shared memory, verbs, or several
//! rails.
//!
//! The roster says what each rank offers, so a pair that has only one TCP path needs no negotiation.

use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use ringway_base::{Fault, FaultKind, os};
use ringway_transport::connection::Connection;
use ringway_transport::negotiation::{Negotiation, SetupError};
use ringway_transport::shm;
use ringway_transport::verbs::{self, Routes, Share};

use crate::dial::{Dialler, Proven, Rail};
use crate::encryption::Policy;
use crate::rails;
use crate::roster::Media;

/// A connection for a link.
pub(crate) struct Upgraded {
    pub(crate) connection: Box<dyn Connection>,
    /// The sockets that carry its data. Shared memory and verbs have none.
    pub(crate) rails: Vec<Rail>,
    /// Only verbs has any.
    pub(crate) routes: Routes,
}

impl Upgraded {
    fn new(connection: Box<dyn Connection>, rails: Vec<Rail>) -> Self {
        Self { connection, rails, routes: Routes::default() }
    }
}

pub(crate) enum UpgradeError {
    /// The socket failed.
    Broken(Fault),
    /// No transport that both ranks allow works.
    Impossible(Fault),
}

type Outcome = Result<Upgraded, UpgradeError>;

impl Dialler {
    /// Negotiates the best transport with the peer. The caller must set a deadline. The link's
    /// `share` is from [`verbs_share`](Self::verbs_share).
    pub(crate) async fn upgrade(&self, mut proven: Proven, share: Option<&Share>) -> Outcome {
        let (peer, path) = (proven.peer, proven.path.clone());
        let broken = |error: &io::Error| self.broken(peer, &path, error);
        let mut negotiation = Negotiation::new(&mut proven.connection, self.me, peer);
        let mut failures = Vec::new();
        if self.may_use_shm(peer) {
            let stack = self.roster.host(peer).stack;
            let ranks =
                (0..self.roster.size()).filter(|&rank| self.roster.host(rank).stack == stack);
            let earlier = self.shm_connections.fetch_add(1, Relaxed);
            match shm::connect(&mut negotiation, ranks.count(), earlier).await {
                Ok(connection) => {
                    return self.announce(
                        peer,
                        Upgraded::new(Box::new(connection), Vec::new()),
                        &[],
                    );
                }
                Err(SetupError::Broken(error)) => return Err(broken(&error)),
                Err(failure) => failures.push(("shared memory", failure)),
            }
        }
        if let Some((adapters, share)) = self.adapters.as_ref().zip(share) {
            match verbs::connect(adapters, &mut negotiation, share).await {
                Ok(tested) => {
                    let routes = tested.routes().clone();
                    let connection =
                        tested.into_connection(proven.connection.into_plain()).map_err(refused)?;
                    let upgraded = Upgraded::new(Box::new(connection), Vec::new());
                    return self.announce(peer, Upgraded { routes, ..upgraded }, &[]);
                }
                Err(SetupError::Broken(error)) => return Err(broken(&error)),
                Err(failure) => failures.push(("verbs", failure)),
            }
        }
        let mut reasons =
            self.fall_back_to_tcp(peer, &failures).map_err(UpgradeError::Impossible)?;
        let is_direct = proven.relays.is_empty();
        let upgraded = if is_direct && self.may_stripe(peer) {
            let (connection, rails) =
                rails::connect(self, proven).await.map_err(|error| broken(&error))?;
            Upgraded::new(connection, rails)
        } else {
            let rails = vec![proven.rail.clone()];
            Upgraded::new(Box::new(proven.into_data(self.encryption).map_err(refused)?), rails)
        };
        if is_direct {
            let used = Vec::from_iter(upgraded.rails.iter().map(|rail| rail.local));
            reasons.splice(..0, self.unused_nics(peer, &used));
        }
        self.announce(peer, upgraded, &reasons)
    }

    fn both(&self, peer: u32, offer: impl Fn(Media) -> bool) -> bool {
        offer(self.roster.member(self.me).media) && offer(self.roster.member(peer).media)
    }

    pub(crate) fn may_use_verbs(&self, peer: u32) -> bool {
        self.encryption != Policy::Always && self.both(peer, |media| media.verbs.is_ok())
    }

    /// Sets locked memory aside for the link to `peer`, if that may use verbs.
    pub(crate) fn verbs_share(&self, peer: u32) -> Option<Share> {
        let adapters = self.adapters.as_ref().filter(|_| self.may_use_verbs(peer))?;
        let needs_verbs =
            |&rank: &u32| rank != self.me && self.may_use_verbs(rank) && !self.may_use_shm(rank);
        // A link within a host needs verbs only if shared memory fails.
        let links = needs_verbs(&peer).then(|| (0..self.roster.size()).filter(needs_verbs).count());
        Some(adapters.share(links.unwrap_or(0)))
    }

    fn may_use_shm(&self, peer: u32) -> bool {
        self.is_local(peer) && self.both(peer, |media| media.shm)
    }

    /// Fails unless TCP is allowed. Otherwise warns, once for each kind of cause, about the transports that failed, and
    /// returns the reasons for the log.
    fn fall_back_to_tcp(
        &self,
        peer: u32,
        failures: &[(&'static str, SetupError)],
    ) -> Result<Vec<String>, Fault> {
        let ranks =
            || [self.me, peer].into_iter().map(|rank| (rank, self.roster.member(rank).media));
        let mut reasons: Vec<_> =
            failures.iter().map(|(kind, why)| format!("no {kind}: {why}")).collect();
        let lacking = ranks().find_map(|(rank, media)| {
            Some(format!("no verbs: on rank {rank}, {}", media.verbs.err()?))
        });
        if let Some((rank, _)) = ranks().find(|(_, media)| !media.tcp) {
            let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
            let text =
                format!("there is no link between {me} and {them} that RINGWAY_TRANSPORT allows");
            let fault = Fault::new(FaultKind::Network, text).blaming(peer);
            let fault = reasons.iter().chain(&lacking).fold(fault, Fault::note);
            return Err(fault.note(format_args!("TCP would work, but rank {rank} leaves it out")));
        }
        for ((kind, failure), reason) in failures.iter().zip(&reasons) {
            let (reporter, cause) = match failure {
                SetupError::Rank(rank, _) => (*rank, "resources"),
                _ => (self.me.min(peer), "a path"),
            };
            if reporter == self.me {
                let name = self.roster.name(peer);
                self.log.warn_once(
                    (kind, cause),
                    format_args!("using TCP to {name}, and to any others like it; {reason}"),
                );
            }
        }
        reasons.extend(lacking.filter(|_| ranks().any(|(_, media)| media.verbs.is_ok())));
        Ok(reasons)
    }

    pub(crate) fn broken(&self, peer: u32, path: &str, error: &dyn fmt::Display) -> UpgradeError {
        let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
        let text =
            format!("the link between {me} and {them} broke while it was being made: {error}");
        let fault = Fault::new(FaultKind::Network, text).blaming(peer);
        UpgradeError::Broken(fault.note(format_args!("it ran over {path}")))
    }

    fn announce(&self, peer: u32, upgraded: Upgraded, reasons: &[String]) -> Outcome {
        let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        self.log
            .info(format_args!("link to rank {peer} over {}{reasons}", upgraded.connection.path()));
        Ok(upgraded)
    }
}

fn refused(error: io::Error) -> UpgradeError {
    UpgradeError::Impossible(os::refused("make a link", &error))
}
