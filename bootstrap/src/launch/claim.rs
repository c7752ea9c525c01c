//! What each launcher reports, and the helpers for reading its variables.

use std::ops::Range;

use ringway_base::{Fault, FaultKind, MAX_WORLD, digest};

use crate::address::RendezvousAddress;
use crate::variables::Variables;

/// Below the ports that Linux draws for connections (32768 up), Kubernetes' node ports (30000 up)
/// and PyTorch's defaults (29400 and 29500).
const DERIVED_PORTS: Range<u16> = 20_000..29_000;

/// What a launcher or the builder says about this process, before it is checked.
pub struct Claim {
    pub rank: usize,
    pub size: usize,
    /// What the source calls the rank and the size.
    pub names: [&'static str; 2],
    pub job_label: String,
    pub one_host: bool,
    /// The launcher's own rendezvous. The error counts only if nothing overrides it.
    pub own: Result<Option<RendezvousAddress>, Fault>,
    /// Other hosts that may hold rank 0, since the host in `own` may be a guess.
    pub other_hosts: Vec<String>,
    /// A name that no other running job of this user has, if the launcher gives one.
    pub job_id: Option<String>,
    /// The port that goes with a `MASTER_ADDR` on its own.
    pub port: Option<u16>,
    /// How to give this launcher's ranks a rendezvous.
    pub advice: &'static str,
}

impl Claim {
    pub fn plain(rank: usize, size: usize) -> Self {
        Self {
            rank,
            size,
            names: ["the rank", "the size"],
            job_label: String::new(),
            one_host: false,
            own: Ok(None),
            other_hosts: Vec::new(),
            job_id: None,
            port: None,
            advice: "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there",
        }
    }

    /// Reads the rank and the size from the two variables in `names`.
    pub fn read(variables: &Variables, names: [&'static str; 2]) -> Result<Option<Self>, Fault> {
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

    pub fn checked(&self) -> Result<(u32, u32), Fault> {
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
}

/// Reads an optional number. A malformed one counts as unset.
pub fn hint(variables: &Variables, name: &str) -> Option<usize> {
    variables.text(name).ok()??.parse().ok()
}

/// Derives a port from the job's name, so that all ranks agree on it without communicating.
pub fn derive_port(job: &str, step: u64) -> u16 {
    // Adding the step keeps the steps of one job, which often share hosts, from ever colliding.
    let count = DERIVED_PORTS.len() as u64;
    DERIVED_PORTS.start + ((digest(job.as_bytes()) % count + step % count) % count) as u16
}

pub fn half_set(set: &str, unset: &str) -> Fault {
    Fault::new(FaultKind::Config, format!("{set} is set, but {unset} is not"))
}
