//! What rank 0 does so that ranks which have not joined can reach it, and what it can say if they do not.

use std::net::IpAddr;
use std::time::Duration;

use ringway_base::{Fault, text};

use super::connect::DuplicateCheck;
use super::context::Context;
use super::store::{Backend, TypedStore};
use super::{causes, faults};
use crate::advertisement::{own_addresses, usable};
use crate::deadline::Deadline;
use crate::kept_file::KeptFile;
use crate::store::tcp::Server;

/// How long a rank 0 in a pod waits on loopback alone.
const POD_DELAY: Duration = Duration::from_secs(5);

/// Dropping it removes rank 0's addresses from the home folder.
pub struct Reachability {
    publication: Option<KeptFile>,
    duplicate_check: DuplicateCheck,
    is_loopback_only: bool,
    /// When to listen on the pod's addresses too.
    leave_loopback: Option<Deadline>,
}

impl Reachability {
    /// Call it once the store is open.
    pub fn new(context: &Context<'_>, backend: &Backend<'_>) -> Self {
        let is_loopback_only =
            matches!(backend, Backend::Served(_)) && context.rendezvous.is_loopback();
        let file = context.address_file.clone().zip(context.rendezvous.port());
        Self {
            publication: file.map(|(file, port)| file.publish(context.credentials.ticket(), port)),
            duplicate_check: DuplicateCheck::new(),
            is_loopback_only,
            leave_loopback: (is_loopback_only && context.fallbacks.may_leave_loopback)
                .then(|| Deadline::after(POD_DELAY)),
        }
    }

    /// Does what has come due while the ranks `missing` have not joined. An error names another rank 0.
    pub fn poll(
        &mut self,
        context: &Context<'_>,
        store: &TypedStore<'_>,
        missing: &str,
    ) -> Result<(), Fault> {
        if let Backend::Served(server) = &store.backend
            && self.leave_loopback.take_if(|due| due.has_passed()).is_some()
        {
            self.listen_on_the_pod(context, server, missing);
        }
        self.duplicate_check.poll(context, store.id)
    }

    /// Why ranks have not joined, in lines for an error.
    pub fn likely_cause(&self, context: &Context<'_>, store: &TypedStore<'_>) -> Vec<String> {
        if let Backend::Served(server) = &store.backend
            && let Some(rank) = server.turned_away()
        {
            return vec![format!("likely cause: {rank}"), faults::SAME_JOB.into()];
        }
        if self.is_loopback_only {
            return vec![causes::loopback_only(context)];
        }
        let mut lines = vec![causes::no_arrival(context, self.duplicate_check.failures().as_ref())];
        if let Some((file, publication)) =
            context.address_file.as_ref().zip(self.publication.as_ref())
        {
            lines.push(match publication.failure() {
                Some(why) => format!("rank 0 could not leave its addresses in {file}: {why}"),
                None => format!("rank 0 left its addresses in {file}, for hosts that share it"),
            });
        }
        lines
    }

    fn listen_on_the_pod(&mut self, context: &Context<'_>, server: &Server, missing: &str) {
        let Context { rendezvous, reactor, log, .. } = context;
        let own = own_addresses().unwrap_or_default();
        let mut opened = Vec::new();
        for ip in
            usable(&own).filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        {
            match server.listen_at(reactor, (ip, rendezvous.port().unwrap_or(0)).into()) {
                Ok(()) => opened.push(ip.to_string()),
                Err(error) => {
                    log.warn(format_args!("the rendezvous cannot listen on {ip}: {error}"))
                }
            }
        }
        if !opened.is_empty() {
            self.is_loopback_only = false;
            log.warn(format_args!(
                "{missing} did not come to {rendezvous} within {}, so the rendezvous now listens on \
                 this pod's {} too; give rank 0 the same MASTER_ADDR as the other ranks",
                text::duration(POD_DELAY),
                text::list(&opened)
            ));
        }
    }
}
