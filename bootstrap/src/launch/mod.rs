//! Which rank of which job this process is.
//!
//! Launchers nest, so rank, size and label come from one source, the first that is present: the
//! builder, then [`LAUNCHERS`] in order. The rendezvous is the builder's, else `RINGWAY_RENDEZVOUS`,
//! else `MASTER_ADDR` and `MASTER_PORT`, else that launcher's own. A source that loses cannot cause
//! an error. Nothing here does any I/O.

mod claim;
mod fallbacks;
pub(crate) mod host_list;
mod open_mpi;
mod placement;
mod pmi;
mod schedulers;
mod slurm;
mod torch;

use ringway_base::{Fault, FaultKind};

use self::claim::{Claim, half_set};
pub use self::fallbacks::{Fallbacks, Home};
pub use self::placement::Placement;
use crate::address::RendezvousAddress;
use crate::variables::Variables;

/// This process's rank, and how it finds the rest of its job.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Less than `size`.
    pub rank: u32,
    /// From 1 to `MAX_WORLD`.
    pub size: u32,
    /// `None` only when `size` is 1.
    pub rendezvous: Option<RendezvousAddress>,
    /// The user's name for the job, or else the launcher's, or empty. Ranks with different labels never meet.
    pub job_label: String,
    /// If it has no label, the ids that schedulers have given it, by kind. Ranks with different ids of one kind never meet.
    pub scheduler_ids: Vec<(String, String)>,
    /// Whether the launcher says that all ranks are on this host, so that loopback is enough.
    pub one_host: bool,
    /// What else to try, if the rendezvous address does not bring the ranks together.
    pub fallbacks: Fallbacks,
    /// The host of each rank, if the launcher says.
    pub placement: Placement,
}

/// What the builder set. It wins over the environment.
#[derive(Clone, Debug, Default)]
pub struct Explicit {
    /// This process's rank, and the number of ranks.
    pub rank_and_size: Option<(usize, usize)>,
    /// Where the ranks meet.
    pub rendezvous: Option<RendezvousAddress>,
    /// The job's label.
    pub job: Option<String>,
}

/// Finds this process's rank and job. With no launcher at all, the process is a group of one.
pub fn detect(variables: &Variables, explicit: &Explicit) -> Result<Launch, Fault> {
    let claim = match explicit.rank_and_size {
        Some((rank, size)) => Claim::plain(rank, size),
        None => launchers_claim(variables)?.unwrap_or_else(|| Claim::plain(0, 1)),
    };
    let (rank, size) = claim.checked()?;
    let (name, forms) = ("RINGWAY_RENDEZVOUS", RendezvousAddress::FORMS);
    let given = match &explicit.rendezvous {
        None => variables.parse(name, forms, RendezvousAddress::parse)?,
        given => given.clone(),
    };
    // Ranks of one host may be in separate containers, so an address from the user overrides `one_host`.
    let one_host = claim.one_host && !matches!(given, Some(RendezvousAddress::Tcp { .. }));
    let is_given = given.is_some();
    let rendezvous = if is_given { given } else { default_rendezvous(&claim, variables)? };
    let rendezvous = rendezvous.map(|rendezvous| torch::through_agent(variables, rendezvous));
    let fallbacks = match &rendezvous {
        Some(address @ RendezvousAddress::Tcp { .. }) if !one_host => {
            Fallbacks::new(variables, &claim, address, is_given)
        }
        _ => Fallbacks::default(),
    };
    let named =
        explicit.job.clone().map_or_else(|| variables.text("RINGWAY_JOB"), |job| Ok(Some(job)))?;
    let job_label = named.unwrap_or_else(|| claim.job_label.clone());
    // A framework that brings its own store may well join several allocations, and PMI serves only one job.
    let is_decided =
        matches!(rendezvous, Some(RendezvousAddress::Store(_) | RendezvousAddress::Pmi { .. }));
    let scheduler_ids = if job_label.is_empty() && !is_decided {
        schedulers::ids(variables, &claim)
    } else {
        Vec::new()
    };
    // A program that numbers its own ranks need not do so as the launcher has.
    let is_launchers =
        explicit.rank_and_size.is_none() || launchers_rank(variables) == Ok(Some(rank));
    let placement =
        if is_launchers { Placement::read(variables, rank, size) } else { Placement::default() };
    Ok(Launch { rank, size, rendezvous, job_label, scheduler_ids, one_host, fallbacks, placement })
}

/// This process's rank, if a launcher gives it one.
pub fn launchers_rank(variables: &Variables) -> Result<Option<u32>, Fault> {
    launchers_claim(variables)?.map(|claim| Ok(claim.checked()?.0)).transpose()
}

fn launchers_claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    LAUNCHERS.iter().find_map(|launcher| launcher(variables).transpose()).transpose()
}

/// Reads one launcher's variables. It returns `None` if none is set, and an error if only some are.
type Launcher = fn(&Variables) -> Result<Option<Claim>, Fault>;

/// The launchers, from the innermost to the outermost.
const LAUNCHERS: &[Launcher] =
    &[torch::claim, open_mpi::claim, pmi::claim, slurm::claim, unsupported];

/// The rendezvous of a job for which neither the builder nor `RINGWAY_RENDEZVOUS` gives one.
fn default_rendezvous(
    claim: &Claim,
    variables: &Variables,
) -> Result<Option<RendezvousAddress>, Fault> {
    let tcp = |host, port| Ok(Some(RendezvousAddress::Tcp { host, port }));
    let fault = match (torch::master(variables)?, claim.port, claim.own.clone()) {
        ((Some(host), Some(port)), ..) => return tcp(host, port),
        _ if claim.size == 1 => return Ok(None),
        ((Some(host), None), Some(port), _) => return tcp(host, port),
        ((Some(_), None), None, _) => half_set("MASTER_ADDR", "MASTER_PORT"),
        ((None, Some(port)), _, Ok(Some(RendezvousAddress::Tcp { host, .. }))) => {
            return tcp(host, port);
        }
        // `MASTER_PORT` alone is not an address, so it does not override the launcher's.
        ((None, _), _, Ok(Some(own))) => return Ok(Some(own)),
        ((None, _), _, Err(fault)) => fault,
        ((None, Some(_)), _, Ok(None)) => half_set("MASTER_PORT", "MASTER_ADDR"),
        ((None, None), _, Ok(None)) => {
            let text = format!("the job has {} ranks, but no rendezvous", claim.size);
            Fault::new(FaultKind::Config, text)
        }
    };
    Err(fault
        .note(claim.advice)
        .note("or set RINGWAY_RENDEZVOUS to tcp://HOST:PORT, or to file://DIR on a shared disk"))
}

/// Refuses a launcher that gives a rank but no size, whose ranks would each run as a job of one.
fn unsupported(variables: &Variables) -> Result<Option<Claim>, Fault> {
    for name in ["PMI_ID", "PMIX_RANK"] {
        if variables.text(name)?.is_some() {
            let text = format!("{name} is set, by a launcher that does not give the job's size");
            return Err(Fault::new(FaultKind::Config, text)
                .note(format_args!("start each rank with RANK=${name}, WORLD_SIZE and MASTER_*")));
        }
    }
    Ok(None)
}
