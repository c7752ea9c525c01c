//! Which peers are gone, and why.

use std::time::Instant;

use ringway_base::Fault;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Peers {
    by_rank: FxHashMap<u32, Peer>,
    /// The ranks that have died, in the order in which that was learnt.
    dead: Vec<u32>,
}

#[derive(Default)]
struct Peer {
    /// Why nothing more will come from it, and when the operations that need it should fail.
    gone: Option<(Gone, Instant)>,
    /// When it left or died, if its link was still open then.
    ended_at: Option<Instant>,
    /// The failure after which it has left.
    cause: Option<Fault>,
}

#[derive(Clone, Debug)]
pub enum Gone {
    /// It said goodbye.
    Left,
    /// It has been declared dead.
    Dead(Fault),
    /// No connection to it has been possible for too long, or it has broken the protocol.
    Unreachable(Fault),
}

impl Peers {
    pub fn gone(&self, rank: u32) -> Option<&(Gone, Instant)> {
        self.by_rank.get(&rank)?.gone.as_ref()
    }

    /// Notes that a rank is gone, unless a deeper reason for that is known. So a dead rank stays `Dead` when
    /// its link is later closed as `Left`.
    pub fn set_gone(&mut self, rank: u32, why: Gone, due: Instant) {
        let gone = &mut self.by_rank.entry(rank).or_default().gone;
        self.dead.extend(matches!(why, Gone::Dead(_)).then_some(rank));
        if let (None, _) | (_, Gone::Dead(_)) | (Some((Gone::Unreachable(_), _)), Gone::Left) =
            (&gone, &why)
        {
            *gone = Some((why, due));
        }
    }

    /// Forgets that a rank is unreachable.
    pub fn set_reachable(&mut self, rank: u32) {
        if let Some(peer) = self.by_rank.get_mut(&rank) {
            peer.gone.take_if(|(why, _)| matches!(why, Gone::Unreachable(_)));
        }
    }

    pub fn ended_at(&self, rank: u32) -> Option<Instant> {
        self.by_rank.get(&rank)?.ended_at
    }

    pub fn set_ended_at(&mut self, rank: u32, now: Instant) {
        self.by_rank.entry(rank).or_default().ended_at = Some(now);
    }

    pub fn cause(&self, rank: u32) -> Option<&Fault> {
        self.by_rank.get(&rank)?.cause.as_ref()
    }

    pub fn set_cause(&mut self, rank: u32, cause: Option<Fault>) {
        self.by_rank.entry(rank).or_default().cause = cause;
    }

    /// Whether a rank is known to have died or left.
    pub fn has_ended(&self, rank: u32) -> bool {
        self.ended_at(rank).is_some()
            || matches!(self.gone(rank), Some((Gone::Left | Gone::Dead(_), _)))
    }

    /// Why a rank, which may be this one, has been declared dead.
    pub fn death(&self, rank: u32) -> Option<&Fault> {
        match self.gone(rank)? {
            (Gone::Dead(fault), _) => Some(fault),
            _ => None,
        }
    }

    pub fn dead(&self) -> &[u32] {
        &self.dead
    }
}
