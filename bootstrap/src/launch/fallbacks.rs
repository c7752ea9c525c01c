//! Further ways to rank 0, for a job across hosts whose TCP rendezvous address may not lead every rank there.

use std::path::PathBuf;

use super::claim::{Claim, hint};
use super::{slurm, torch};
use crate::address::RendezvousAddress;
use crate::variables::Variables;

/// What the environment allows beside the rendezvous address. By default it allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fallbacks {
    /// Other hosts that may hold rank 0, where the launcher does not say which one does.
    pub other_hosts: Vec<String>,
    /// Where rank 0 also gives its addresses.
    pub home: Option<Home>,
    /// Whether a rank 0 that was given a loopback address may listen on its pod's address too.
    pub may_leave_loopback: bool,
}

/// The user's home folder, which the job's hosts may share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    /// An absolute path.
    pub folder: PathBuf,
    /// Tells this job from the user's others. A host name and a port do not: containers reuse both.
    pub job: String,
}

impl Fallbacks {
    /// `is_given` says that `address` comes from the builder or `RINGWAY_RENDEZVOUS`.
    pub(super) fn new(
        variables: &Variables,
        claim: &Claim,
        address: &RendezvousAddress,
        is_given: bool,
    ) -> Self {
        let text = |name| variables.text(name).ok().flatten();
        if address.is_loopback() {
            // Here a wrong `LOCAL_WORLD_SIZE` can only keep the job on loopback, so it counts whoever set it.
            let is_local = hint(variables, "LOCAL_WORLD_SIZE") == Some(claim.size);
            let in_pod = text("KUBERNETES_SERVICE_HOST").is_some();
            return Self {
                may_leave_loopback: in_pod && !is_local && !is_given,
                ..Self::default()
            };
        }
        let is_launchers = !is_given && matches!(torch::master(variables), Ok((None, _)));
        let folder = variables.home();
        let job = claim.job_id.clone().or_else(|| slurm::job_id(variables));
        Self {
            other_hosts: if is_launchers { claim.other_hosts.clone() } else { Vec::new() },
            home: folder.zip(job).map(|(folder, job)| Home { folder, job }),
            may_leave_loopback: false,
        }
    }
}
