//! Moving links and control connections off a path that has failed, and back onto it when it works again.

use std::net::IpAddr;
use std::time::Duration;

use ringway_base::clock;

use super::path_probes;
use super::service::Service;
use crate::dial::{Outage, Path, Rail};
use crate::reactor::Task;

impl Service {
    /// Renews the connections that use a path that has failed, and starts waiting for its return.
    pub(super) fn on_path_down(&mut self, Outage { path, hold_off, is_failure }: Outage) {
        if is_failure && self.links.uses(&path) {
            self.links.renew(path.peer, None, &mut self.pairing);
        }
        let rail = self.connections.rail(path.peer);
        if is_failure
            && rail.is_some_and(|(rail, is_relayed)| !is_relayed && rail.leaves_from(&path.nic))
        {
            self.connections.renew(path.peer, Duration::ZERO, &mut self.pairing);
        }
        let verbs = self.links.lost_verbs_route(&path);
        let wait = path_probes::await_return(self.context.clone(), path.clone(), hold_off, verbs);
        self.awaited_paths.insert(path, Task::spawn(wait));
    }

    /// Has the direct paths to a peer probed, since a connection to it has gone to relays. The other end may be unable
    /// to dial them.
    pub(super) fn on_relayed(&self, peer: u32) {
        let dialler = &self.context.dialler;
        for way in &dialler.proven_candidates(peer) {
            dialler
                .near(way)
                .into_iter()
                .for_each(|near| dialler.skip_path(&Path::new(peer, &near.nic)));
        }
    }

    /// Takes a probe's word that a path works again.
    pub(super) fn on_path_back(&mut self, path: &Path) {
        if self.context.dialler.restore_path(path, clock::now()) {
            self.take_back(path);
        }
    }

    /// Renews the link if it does without a path that is back, and the control connection if that went to relays.
    pub(super) fn take_back(&mut self, path: &Path) {
        self.awaited_paths.remove(path);
        self.links.take_back(path, &mut self.pairing);
        if self.connections.rail(path.peer).is_some_and(|(_, is_relayed)| is_relayed) {
            self.connections.renew(path.peer, Duration::ZERO, &mut self.pairing);
        }
    }

    /// Renews the connections that leave from any other address than those that are `working`.
    pub(super) fn on_addresses(&mut self, working: &[IpAddr]) {
        let dialler = &self.context.dialler;
        let is_lost = |&(peer, rail, is_relayed): &(u32, &Rail, bool)| {
            let Some(nic) = rail.nic.as_ref().filter(|_| !working.contains(&rail.local)) else {
                return false;
            };
            if !is_relayed {
                let why = format_args!(
                    "the interface is down, has no carrier, or has lost {}",
                    rail.local
                );
                dialler.fail_path(&Path::new(peer, nic), why);
            }
            true
        };
        for (peer, ..) in self.links.rails().filter(is_lost) {
            self.links.renew(peer, None, &mut self.pairing);
        }
        for (peer, ..) in self.connections.rails().filter(is_lost) {
            self.connections.renew(peer, Duration::ZERO, &mut self.pairing);
        }
    }

    /// Stops waiting for the paths to a rank.
    pub(super) fn forget_paths(&mut self, rank: u32) {
        self.context.dialler.failed_paths.forget(rank);
        self.awaited_paths.retain(|path, _| path.peer != rank);
    }
}
