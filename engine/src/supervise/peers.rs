//! Which peers are gone, and why.

use std::time::{Duration, Instant};

use ringway_base::{Fault, RankSet};
use ringway_control::Roster;
use rustc_hash::FxHashMap;

/// Sets of deaths that are learnt within this time are kept as one.
const SAME_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Peers {
    by_rank: FxHashMap<u32, Peer>,
    /// The ranks that have died, in the order in which that was learnt.
    dead: Vec<u32>,
    /// The ranks that died in numbers, with a verdict from that time and when it came. Only those that this rank has
    /// had a link to are in `dead` too.
    lost_together: Vec<(RankSet, Fault, Instant)>,
    /// The ranks that are known to have died or left.
    ended: RankSet,
    /// The ranks whose processes have certainly exited. Their last data may not have been read yet.
    exited: RankSet,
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
    pub fn gone(&self, rank: u32, roster: &Roster) -> Option<(Gone, Instant)> {
        let own = self.by_rank.get(&rank).and_then(|peer| peer.gone.as_ref());
        let mut sets =
            self.lost_together.iter().filter(|_| !matches!(own, Some((Gone::Dead(_), _))));
        match sets.find(|(ranks, ..)| ranks.contains(rank)) {
            Some((_, cause, when)) => Some((Gone::Dead(roster.lost_with(rank, cause)), *when)),
            None => own.cloned(),
        }
    }

    pub fn set_lost_together(&mut self, ranks: RankSet, cause: Fault, now: Instant) {
        self.ended.add_all(&ranks);
        match self.lost_together.last_mut().filter(|(.., when)| now < *when + SAME_TIME) {
            Some((earlier, ..)) => earlier.add_all(&ranks),
            None => self.lost_together.push((ranks, cause, now)),
        }
    }

    /// The first of `members` in each set of ranks that died in numbers.
    pub fn firsts_lost_together(&self, members: &RankSet) -> Vec<u32> {
        self.lost_together
            .iter()
            .filter_map(|(ranks, ..)| ranks.within(members).iter().next())
            .collect()
    }

    pub fn note_exits(&mut self, ranks: &RankSet) {
        self.exited.add_all(ranks);
    }

    /// Notes that a rank is gone, unless a deeper reason for that is known. So a dead rank stays `Dead` when
    /// its link is later closed as `Left`.
    pub fn set_gone(&mut self, rank: u32, why: Gone, due: Instant) {
        let gone = &mut self.by_rank.entry(rank).or_default().gone;
        self.dead.extend(matches!(why, Gone::Dead(_)).then_some(rank));
        if !matches!(why, Gone::Unreachable(_)) {
            self.ended.insert(rank);
        }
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
        self.ended.insert(rank);
    }

    pub fn cause(&self, rank: u32) -> Option<&Fault> {
        self.by_rank.get(&rank)?.cause.as_ref()
    }

    pub fn set_cause(&mut self, rank: u32, cause: Option<Fault>) {
        self.by_rank.entry(rank).or_default().cause = cause;
    }

    /// Whether a rank is known to have died or left.
    pub fn has_ended(&self, rank: u32) -> bool {
        self.ended.contains(rank)
    }

    pub fn ended(&self) -> &RankSet {
        &self.ended
    }

    pub fn exited(&self) -> &RankSet {
        &self.exited
    }

    pub fn dead(&self) -> &[u32] {
        &self.dead
    }
}
