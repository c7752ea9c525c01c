//! For how long a caller with nothing to move goes on polling, before it sleeps.

use std::time::Duration;

use ringway_base::clock;
use ringway_control::roster::Member;

/// Being woken costs about as much.
const USUAL: Duration = Duration::from_micros(100);
/// Under a CPU quota, polling uses up time that the ranks need for their work. This is about what sleeping uses.
const THROTTLED: Duration = Duration::from_micros(5);
/// How long a call spins on the short cut, unless it yields. It holds the engine lock meanwhile.
const SHORT_CUT: Duration = Duration::from_micros(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Spin {
    pub(super) limit: Duration,
    /// Whether ranks outnumber cores, so that spinning would keep a peer from running.
    pub(super) yields: bool,
}

impl Spin {
    /// That of a rank which has a core to itself.
    pub(super) const UNCROWDED: Self = Self { limit: USUAL, yields: false };

    pub(crate) fn of(member: &Member) -> Self {
        let limit = if member.is_throttled { THROTTLED } else { Self::UNCROWDED.limit };
        Self { limit, yields: member.ranks_per_core > 1.0 }
    }

    /// Pauses a call on the short cut, and says whether it should go on waiting. It keeps `waited` up to date.
    #[inline]
    pub(super) fn on_short_cut(self, waited: &mut Duration) -> impl FnMut() -> bool {
        let mut start = None;
        move || {
            let start = *start.get_or_insert_with(clock::now);
            if self.yields {
                std::thread::yield_now();
            }
            *waited = clock::since(start);
            *waited < if self.yields { self.limit } else { self.limit.min(SHORT_CUT) }
        }
    }
}
