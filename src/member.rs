//! What a rank knows of the others.

use std::fmt;

use ringway_control::Roster;

/// One rank of a group, from [`Group::member`](crate::Group::member) or
/// [`Error::culprit`](crate::Error::culprit). Two values are equal if they are the same rank of the job, even
/// if they came from different groups. It prints as it does in errors: `rank 6 (node247, pid 9114)`.
///
/// ```
/// let world = ringway::Group::from_env()?;
/// let me = world.member(world.rank()).unwrap();
/// assert_eq!(me.pid(), std::process::id());
/// println!("rank {} of the job runs on {}", me.world_rank(), me.host());
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub(crate) roster: &'a Roster,
    pub(crate) rank: u32,
}

impl<'a> Member<'a> {
    /// `None` if the job has no such rank.
    pub(crate) fn of(roster: &'a Roster, rank: usize) -> Option<Self> {
        (rank < roster.size() as usize).then_some(Self { roster, rank: rank as u32 })
    }

    /// Its number within the whole job.
    pub fn world_rank(&self) -> usize {
        self.rank as usize
    }

    /// Its host's name, as that host's kernel gives it, with any control characters escaped.
    pub fn host(&self) -> &'a str {
        &self.roster.host(self.rank).name
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.roster.member(self.rank).pid
    }
}

impl PartialEq for Member<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.rank, self.pid(), self.host()) == (other.rank, other.pid(), other.host())
    }
}

impl Eq for Member<'_> {}

impl fmt::Display for Member<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.roster.name(self.rank))
    }
}

impl fmt::Debug for Member<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
