//! Driving the steps that run in the host's region, for all of a rank's groups.

use ringway_transport::shm::region::{Doorbell, Region};

use super::Executor;
use super::group::GroupState;
use super::resources::{Resources, region};
use crate::memory::Memory;
use crate::operation::{GroupKey, PlainCall};
use crate::signature::Signature;

/// Up to this many waiting groups are simply polled. Older ones are parked, so that they slow no other.
const FEW_GROUPS: usize = 4;

impl<M: Memory> Executor<M> {
    pub fn set_region(&mut self, region: Region) {
        self.res.region = Some(region);
    }

    pub fn doorbell(&self) -> Option<&dyn Doorbell> {
        self.res.region.as_ref().map(Region::doorbell)
    }

    /// As [`Engine::take_short_cut`](crate::Engine::take_short_cut).
    #[inline]
    pub fn take_short_cut(
        &mut self,
        key: GroupKey,
        call: &mut PlainCall<'_>,
        keep_waiting: impl FnMut() -> bool,
    ) -> bool {
        self.groups
            .live(key)
            .is_some_and(|group| group.take_short_cut(call, keep_waiting, &mut self.res))
    }

    /// Whether any step waits for the region.
    #[inline]
    pub fn is_polling(&self) -> bool {
        !self.res.polling.is_empty() || !self.res.parked.is_empty()
    }

    /// Moves the chunks that can be moved, and returns whether another poll may get further.
    pub fn poll_region(&mut self) -> bool {
        if !self.res.parked.is_empty() {
            self.unpark_groups_in_slots();
        }
        let Self { res, groups, .. } = self;
        let Some(own) = &res.region else { return false };
        let (moves, ended, mut polling) =
            (own.moves(), res.completions.ended(), std::mem::take(&mut res.polling));
        res.must_poll = false;
        polling.retain(|&key| {
            let poll = |group: &mut GroupState<M>, res: &mut _| {
                group.poll(res).map(|()| group.collectives_mut().stays_listed())
            };
            groups.run(key, res, poll).unwrap_or(false)
        });
        polling.append(&mut res.polling);
        res.polling = polling;
        let has_moved = res.must_poll
            || region(&mut res.region).moves() != moves
            || res.completions.ended() != ended;
        if !has_moved && res.polling.len() > FEW_GROUPS {
            for key in res.polling.drain(..res.polling.len() - FEW_GROUPS) {
                if let Some(group) = groups.live(key) {
                    group.collectives_mut().park();
                    res.parked.insert(key);
                }
            }
        }
        has_moved
    }

    /// A step waits either for a peer's chunk, or for the release of one of its own group's. So a group can get no
    /// further unless a slot holds a chunk of that group.
    #[cold]
    fn unpark_groups_in_slots(&mut self) {
        let Self { res: Resources { region: Some(region), parked, polling, .. }, groups, .. } =
            self
        else {
            return;
        };
        let activity = region.activity();
        if activity == self.activity {
            return;
        }
        self.activity = activity;
        for id in region.groups() {
            if let Some(key) = groups.key(id).filter(|key| parked.remove(key))
                && let Some(group) = groups.live(key)
            {
                group.collectives_mut().list(key, polling);
            }
        }
    }

    /// Asks to be woken by the peers that steps wait for. Returns true if there is work to do instead of sleeping.
    pub fn arm_region(&mut self) -> bool {
        let awaited = self.awaited_peer();
        region(&mut self.res.region).arm(awaited);
        self.poll_region() | self.inspect_region() || self.awaited_peer() != awaited
    }

    /// Does what a poll is too hurried for: it compares all the peers' chunks with this rank's calls, releases those
    /// that it will never read, and notices the awaited peers that are leaving. Returns whether anything came of
    /// that.
    pub fn inspect_region(&mut self) -> bool {
        let Self { res, groups, .. } = self;
        for number in 0..res.region.as_ref().map_or(0, Region::all_slots) {
            let Some(chunk) = region(&mut res.region).published_in(number) else { continue };
            let theirs = Signature::from_words(chunk.signature);
            if groups.has_ended(chunk.group) {
                region(&mut res.region).discard(&chunk);
            } else if let Some(key) = groups.key(chunk.group) {
                groups.run(key, res, |group, _| {
                    group.collectives().compare(chunk.peer, chunk.call, theirs)
                });
            }
        }
        let mut has_asked = false;
        if let Some(region) = res.region.as_ref().filter(|region| region.has_any_left()) {
            for &key in res.polling.iter().chain(&res.parked) {
                let peers = groups
                    .live(key)
                    .into_iter()
                    .flat_map(|group| group.collectives().polled_peers());
                // Asking for its link brings its goodbye, or the news that it has gone and why.
                for peer in peers.filter(|&peer| region.has_left(peer)) {
                    has_asked |= res.links.need(peer);
                }
            }
        }
        has_asked || !res.events.is_empty()
    }

    /// Shows the ranks of this host that this one is leaving.
    pub fn leave_region(&self) {
        self.res.region.iter().for_each(Region::leave);
    }

    fn awaited_peer(&mut self) -> Option<u32> {
        let (&[key], true) = (&self.res.polling[..], self.res.parked.is_empty()) else {
            return None;
        };
        self.groups.live(key)?.collectives().awaited_peer()
    }
}
