//! Which rank of which job this process is.
//!
//! Launchers nest, so rank, size and label come from one source, the first that is present: the
//! builder, then [`LAUNCHERS`] in order. The rendezvous is the builder's, else `RINGWAY_RENDEZVOUS`,
//! else `MASTER_ADDR` and `MASTER_PORT`, else that launcher's own. A source that loses cannot cause
//! an error. Nothing here does any I/O.

mod host_list;
mod open_mpi;
mod pmi;
mod slurm;
mod torch;

use std::ops::Range;

use ringway_base::{Fault, FaultKind, MAX_WORLD, digest};

use crate::{RendezvousAddress, Variables};

/// Below the ports that Linux draws for connections (32768 up), Kubernetes' node ports (30000 up)
/// and PyTorch's defaults (29400 and 29500).
const DERIVED_PORTS: Range<u16> = 20_000..29_000;

/// This process's place in its job.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Less than `size`.
    pub rank: u32,
    /// From 1 to `MAX_WORLD`.
    pub size: u32,
    /// `None` only when `size` is 1.
    pub rendezvous: Option<RendezvousAddress>,
    /// The launcher's name for the job, or empty. Ranks with different labels never meet.
    pub job_label: String,
    /// Whether the launcher says that all ranks are on this host, so that loopback is enough.
    pub one_host: bool,
}

/// What the builder set. It wins over the environment.
#[derive(Clone, Debug, Default)]
pub struct Explicit {
    /// This process's rank, and the number of ranks.
    pub rank_and_size: Option<(usize, usize)>,
    /// Where the ranks meet.
    pub rendezvous: Option<RendezvousAddress>,
}

/// Finds this process's place. With no launcher at all, it is a group of one.
pub fn detect(variables: &Variables, explicit: &Explicit) -> Result<Launch, Fault> {
    let claim = match explicit.rank_and_size {
        Some((rank, size)) => Claim::plain(rank, size),
        None => LAUNCHERS
            .iter()
            .find_map(|launcher| launcher(variables).transpose())
            .unwrap_or_else(|| Ok(Claim::plain(0, 1)))?,
    };
    let (rank, size) = claim.checked()?;
    let given = match &explicit.rendezvous {
        Some(rendezvous) => Some(rendezvous.clone()),
        None => variables.parse(
            "RINGWAY_RENDEZVOUS",
            RendezvousAddress::FORMS,
            RendezvousAddress::parse,
        )?,
    };
    // Ranks of one host may each be in a container, and giving an address is the way to say so.
    let one_host = claim.one_host && !matches!(given, Some(RendezvousAddress::Tcp { .. }));
    let rendezvous = given.map_or_else(|| claim.rendezvous(variables), |given| Ok(Some(given)))?;
    let rendezvous = rendezvous.map(|rendezvous| torch::through_agent(variables, rendezvous));
    Ok(Launch { rank, size, rendezvous, job_label: claim.job_label, one_host })
}

/// Gives `None` if none of its variables is set, and an error if only some are.
type Launcher = fn(&Variables) -> Result<Option<Claim>, Fault>;

/// Innermost first.
const LAUNCHERS: &[Launcher] =
    &[torch::claim, open_mpi::claim, pmi::claim, slurm::claim, unsupported];

/// What one source says, not yet checked.
struct Claim {
    rank: usize,
    size: usize,
    /// What the source calls the rank and the size.
    names: [&'static str; 2],
    job_label: String,
    one_host: bool,
    /// The launcher's own rendezvous. The error counts only if nothing overrides it.
    own: Result<Option<RendezvousAddress>, Fault>,
    /// The port that goes with a `MASTER_ADDR` on its own.
    port: Option<u16>,
    /// How to give this launcher's ranks a rendezvous.
    advice: &'static str,
}

impl Claim {
    fn plain(rank: usize, size: usize) -> Self {
        Self {
            rank,
            size,
            names: ["the rank", "the size"],
            job_label: String::new(),
            one_host: false,
            own: Ok(None),
            port: None,
            advice: "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there",
        }
    }

    /// The claim in a pair of variables.
    fn read(variables: &Variables, names: [&'static str; 2]) -> Result<Option<Self>, Fault> {
        let number = |name, accepts: &str| variables.parse(name, accepts, |text| text.parse().ok());
        let rank = number(names[0], &format!("a whole number from 0 to {} - 1", names[1]))?;
        let size = number(names[1], &format!("a whole number from 1 to {MAX_WORLD}"))?;
        let advice = "set both, or neither for a group of one";
        match (rank, size) {
            (Some(rank), Some(size)) => Ok(Some(Self { names, ..Self::plain(rank, size) })),
            (Some(_), None) => Err(half_set(names[0], names[1]).note(advice)),
            (None, Some(_)) => Err(half_set(names[1], names[0]).note(advice)),
            (None, None) => Ok(None),
        }
    }

    fn checked(&self) -> Result<(u32, u32), Fault> {
        let Self { rank, size, names: [rank_name, size_name], .. } = *self;
        if !(1..=MAX_WORLD as usize).contains(&size) {
            let text = format!("{size_name} is {size}, and a job has from 1 to {MAX_WORLD} ranks");
            return Err(Fault::new(FaultKind::Config, text));
        }
        if rank >= size {
            let text = format!("{rank_name} is {rank}, outside the world: {size_name} is {size}");
            return Err(Fault::new(FaultKind::Config, text)
                .note(format_args!("ranks are numbered from 0 to {}", size - 1)));
        }
        Ok((rank as u32, size as u32))
    }

    fn rendezvous(&self, variables: &Variables) -> Result<Option<RendezvousAddress>, Fault> {
        let tcp = |host, port| Ok(Some(RendezvousAddress::Tcp { host, port }));
        let fault = match (torch::master(variables)?, self.port, self.own.clone()) {
            ((Some(host), Some(port)), ..) => return tcp(host, port),
            _ if self.size == 1 => return Ok(None),
            ((Some(host), None), Some(port), _) => return tcp(host, port),
            ((Some(_), None), None, _) => half_set("MASTER_ADDR", "MASTER_PORT"),
            ((None, Some(port)), _, Ok(Some(RendezvousAddress::Tcp { host, .. }))) => {
                return tcp(host, port);
            }
            // A port alone names no place, so it overrides none.
            ((None, _), _, Ok(Some(own))) => return Ok(Some(own)),
            ((None, _), _, Err(fault)) => fault,
            ((None, Some(_)), _, Ok(None)) => half_set("MASTER_PORT", "MASTER_ADDR"),
            ((None, None), _, Ok(None)) => {
                let text = format!("the job has {} ranks, but no rendezvous", self.size);
                Fault::new(FaultKind::Config, text)
            }
        };
        Err(fault.note(self.advice).note(
            "or set RINGWAY_RENDEZVOUS to tcp://HOST:PORT, or to file://DIR on a shared disk",
        ))
    }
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

/// A number that only refines a claim, so that a malformed one counts as unset.
fn hint(variables: &Variables, name: &str) -> Option<usize> {
    variables.text(name).ok()??.parse().ok()
}

/// A port that all ranks of a job arrive at without a word between them.
fn derive_port(job: &str, step: u64) -> u16 {
    // Adding the step keeps the steps of one job, which often share hosts, from ever colliding.
    let count = DERIVED_PORTS.len() as u64;
    DERIVED_PORTS.start + ((digest(job.as_bytes()) % count + step % count) % count) as u16
}

fn half_set(set: &str, unset: &str) -> Fault {
    Fault::new(FaultKind::Config, format!("{set} is set, but {unset} is not"))
}
