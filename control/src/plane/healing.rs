//! Moving links and control connections off a path that has failed, and back onto it when it works again.

use std::net::IpAddr;
use std::time::Duration;

use ringway_base::clock;

use super::path_probes;
use super::service::Service;
use crate::dial::{Path, Rail};
use crate::reactor::Task;

impl Service {
    /// Renews the connections that use a path that has gone down, and starts waiting for its return.
    pub(super) fn on_path_down(&mut self, path: Path, hold_off: Duration) {
        let roster = &self.context.dialler.roster;
        let uses_it = |peer, rail: &Rail| {
            roster.member(peer).host == path.host && rail.leaves_from(&path.nic)
        };
        for (peer, _) in self.links.rails().filter(|(peer, rail)| uses_it(*peer, rail)) {
            if !self.links.is_relayed(peer) {
                self.links.renew(peer, None, &mut self.pairing);
            }
        }
        for (peer, _) in
            self.connections.find(|peer, rail, relayed| !relayed && uses_it(peer, rail))
        {
            self.connections.renew(peer, Duration::ZERO, &mut self.pairing);
        }
        let verbs = self.links.lost_verbs_route(&path);
        let wait = path_probes::await_return(self.context.clone(), path.clone(), hold_off, verbs);
        self.awaited_paths.insert(path, Task::spawn(wait));
    }

    /// Takes a probe's word that a path works again.
    pub(super) fn on_path_back(&mut self, path: &Path) {
        if self.context.dialler.restore_path(path, clock::now()) {
            self.take_back(path);
        }
    }

    /// Renews the links that do without a path that is back, and the control connections that went to relays.
    pub(super) fn take_back(&mut self, path: &Path) {
        self.awaited_paths.remove(path);
        self.links.take_back(path, &mut self.pairing);
        let roster = &self.context.dialler.roster;
        for (peer, _) in self
            .connections
            .find(|peer, _, relayed| relayed && roster.member(peer).host == path.host)
        {
            self.connections.renew(peer, Duration::ZERO, &mut self.pairing);
        }
    }

    /// Renews the connections that leave from any other address than those that are `working`.
    pub(super) fn on_addresses(&mut self, working: &[IpAddr]) {
        let dialler = &self.context.dialler;
        let is_lost = |rail: &Rail| rail.nic.is_some() && !working.contains(&rail.local);
        let fail = |peer, rail: &Rail| {
            let why =
                format_args!("the interface is down, has no carrier, or has lost {}", rail.local);
            rail.nic.iter().for_each(|nic| dialler.fail_path(&dialler.path(peer, nic), why));
        };
        for (peer, rail) in self.links.rails().filter(|(_, rail)| is_lost(rail)) {
            fail(self.links.first_hop(peer), rail);
            self.links.renew(peer, None, &mut self.pairing);
        }
        for (peer, rail) in self.connections.find(|_, rail, _| is_lost(rail)) {
            if dialler.is_direct(peer) {
                fail(peer, &rail);
            }
            self.connections.renew(peer, Duration::ZERO, &mut self.pairing);
        }
    }

    /// Stops waiting for the paths to the host of a rank that is gone, if no rank is left there.
    pub(super) fn forget_paths(&mut self, rank: u32) {
        let dialler = &self.context.dialler;
        let host = dialler.roster.member(rank).host;
        if dialler.roster.ranks_on(host).all(|rank| self.context.is_gone(rank)) {
            dialler.failed_paths.forget(host);
            self.awaited_paths.retain(|path, _| path.host != host);
        }
    }
}
