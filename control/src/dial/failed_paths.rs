//! Which of this host's interfaces have stopped reaching which ranks.
//!
//! A path that is down is dialled last, and is not used as a further rail. The control plane probes it, after a
//! hold-off that doubles with each failure, and takes it back once it works.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_base::clock;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::Dialler;
use crate::path::{Candidate, DialError};

const FIRST_HOLD_OFF: Duration = Duration::from_secs(1);
const LONGEST_HOLD_OFF: Duration = Duration::from_secs(256);
/// A path that has worked for this long, and for twice its last hold-off, starts again from the first hold-off.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// An interface that stops reaching several ranks within this time gets one warning.
const SAME_FAILURE: Duration = Duration::from_secs(10);

/// The way from one of this host's interfaces, or RDMA ports, to another rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub(crate) peer: u32,
    pub(crate) nic: String,
}

impl Path {
    pub(crate) fn new(peer: u32, nic: &str) -> Self {
        Self { peer, nic: nic.into() }
    }
}

#[derive(Debug, Default)]
pub(crate) struct FailedPaths {
    table: Mutex<Table>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct Table {
    records: FxHashMap<Path, Record>,
    /// The paths that have gone down since the control plane last looked.
    news: Vec<Outage>,
}

/// A path has gone down.
#[derive(Debug)]
pub(crate) struct Outage {
    pub(crate) path: Path,
    /// For how long it should be left alone.
    pub(crate) hold_off: Duration,
    /// Whether it has failed. Otherwise a dial over it was only late, as it is when the peer is paused or overloaded.
    pub(crate) is_failure: bool,
}

#[derive(Debug)]
struct Record {
    is_down: bool,
    /// When it went down or came back.
    since: Instant,
    hold_off: Duration,
    is_failure: bool,
    warned: bool,
}

impl FailedPaths {
    pub(crate) fn is_down(&self, path: &Path) -> bool {
        self.table.lock().records.get(path).is_some_and(|record| record.is_down)
    }

    /// Waits for paths to go down.
    pub(crate) async fn news(&self) -> Vec<Outage> {
        self.changed.notified().await;
        std::mem::take(&mut self.table.lock().news)
    }

    /// Forgets the paths to a rank that needs none any more.
    pub(crate) fn forget(&self, peer: u32) {
        self.table.lock().records.retain(|path, _| path.peer != peer);
    }

    /// Notes a failure. Unless that is known already, returns whether the failure deserves a warning.
    fn fail(&self, path: &Path, is_failure: bool, now: Instant) -> Option<bool> {
        let Table { records, news } = &mut *self.table.lock();
        let hold_off = match records.get(path) {
            Some(record) if record.is_down && (record.is_failure || !is_failure) => return None,
            Some(record) if record.is_down => record.hold_off,
            Some(record) if now < record.since + STABLE_AFTER.max(2 * record.hold_off) => {
                (2 * record.hold_off).min(LONGEST_HOLD_OFF)
            }
            _ => FIRST_HOLD_OFF,
        };
        let warned = is_failure
            && !records.iter().any(|(other, record)| {
                other.nic == path.nic
                    && record.is_down
                    && record.warned
                    && now < record.since + SAME_FAILURE
            });
        records.insert(
            path.clone(),
            Record { is_down: true, since: now, hold_off, is_failure, warned },
        );
        news.push(Outage { path: path.clone(), hold_off, is_failure });
        self.changed.notify_one();
        Some(warned)
    }

    /// Notes that the path worked at `when`. If it was down by then, returns whether that had a warning.
    fn restore(&self, path: &Path, when: Instant, now: Instant) -> Option<bool> {
        let mut table = self.table.lock();
        let record = table.records.get_mut(path).filter(|one| one.is_down && one.since <= when)?;
        (record.is_down, record.since) = (false, now);
        Some(record.warned)
    }
}

impl Dialler {
    /// Marks a path as down because a dial over it has had this outcome, while another path has reached the peer.
    pub(crate) fn fail_dial(&self, peer: u32, candidate: &Candidate, failure: &DialError) {
        let Some(path) = self.near(candidate).map(|near| Path::new(peer, &near.nic)) else {
            return;
        };
        match failure {
            DialError::NoHandshake | DialError::Dropped(_) => self.skip_path(&path),
            _ => self.fail_path(
                &path,
                format_args!("{}: {failure}", candidate.describe(self.endpoints())),
            ),
        }
    }

    /// Marks a path as down although it is not known to have failed, so that it is probed and taken back.
    pub(crate) fn skip_path(&self, path: &Path) {
        self.failed_paths.fail(path, false, clock::now());
    }

    /// Marks a path as down.
    pub(crate) fn fail_path(&self, path: &Path, why: impl Display) {
        let (nic, us, them) = (&path.nic, &self.roster.host(self.me).name, self.host_name(path));
        let message = format_args!(
            "the rail over {nic} has failed, from {us} to {them}: {why}\n  \
             calls use another path, or wait until there is one; the rail is used again once it works"
        );
        match self.failed_paths.fail(path, true, clock::now()) {
            Some(true) => self.log.warn(message),
            Some(false) => self.log.info(message),
            None => {}
        }
    }

    /// Marks a path as up if it has worked at `when`, after it went down. Returns whether that is news.
    pub(crate) fn restore_path(&self, path: &Path, when: Instant) -> bool {
        let (nic, us, them) = (&path.nic, &self.roster.host(self.me).name, self.host_name(path));
        let message = format_args!("the rail over {nic} is back, from {us} to {them}");
        let restored = self.failed_paths.restore(path, when, clock::now());
        match restored {
            Some(true) => self.log.warn(message),
            Some(false) => self.log.info(message),
            None => {}
        }
        restored.is_some()
    }

    fn host_name(&self, path: &Path) -> &str {
        &self.roster.host(path.peer).name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_path_is_held_off_for_longer_each_time_until_it_has_been_stable() {
        let (paths, rail, mut now) = (FailedPaths::default(), Path::new(1, "eth1"), Instant::now());
        for up_seconds in [0, 5, 5, 5, 70, 5] {
            now += Duration::from_secs(up_seconds);
            paths.fail(&rail, true, now).unwrap();
            assert_eq!(paths.fail(&rail, true, now), None);
            paths.restore(&rail, now, now).unwrap();
        }
        let hold_offs =
            Vec::from_iter(paths.table.lock().news.iter().map(|news| news.hold_off.as_secs()));
        assert_eq!(hold_offs, [1, 2, 4, 8, 1, 2]);
    }

    #[test]
    fn an_interface_that_loses_many_ranks_at_once_gets_one_warning_each_way() {
        let (paths, now) = (FailedPaths::default(), Instant::now());
        let failed = [Path::new(1, "eth1"), Path::new(2, "eth1"), Path::new(2, "eth0")];
        assert_eq!(
            failed.each_ref().map(|one| paths.fail(one, true, now)),
            [true, false, true].map(Some)
        );
        assert_eq!(paths.fail(&Path::new(3, "eth1"), true, now + SAME_FAILURE), Some(true));
        let restored = failed.each_ref().map(|one| paths.restore(one, now, now));
        assert_eq!(restored, [true, false, true].map(Some));
    }

    #[test]
    fn a_connection_from_before_the_failure_does_not_restore_a_path() {
        let (paths, rail, before) = (FailedPaths::default(), Path::new(1, "eth1"), Instant::now());
        let now = before + Duration::from_millis(1);
        paths.fail(&rail, true, now);
        assert_eq!(paths.restore(&rail, before, now), None);
        assert!(paths.is_down(&rail));
    }
}
