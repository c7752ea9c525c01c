//! Which rank of which job this process is.
//!
//! Launchers nest, so rank and size come from one source, the first that is present: the builder,
//! then [`LAUNCHERS`] in order. The rendezvous is the builder's, else `RINGWAY_RENDEZVOUS`, else
//! `MASTER_ADDR` and `MASTER_PORT`. A source that loses is not read, so it cannot cause an error.

mod torch;

use ringway_transport::{Fault, FaultKind, MAX_WORLD};

use crate::{Rendezvous, Variables};

/// This process's place in its job.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Less than `size`.
    pub rank: u32,
    /// From 1 to `MAX_WORLD`.
    pub size: u32,
    /// `None` only when `size` is 1.
    pub rendezvous: Option<Rendezvous>,
    /// The launcher's name for the job, or empty. Ranks with different labels never meet.
    pub job_label: String,
}

/// What the builder set. It wins over the environment.
#[derive(Clone, Debug, Default)]
pub struct Explicit {
    /// This process's rank, and the number of ranks.
    pub rank_and_size: Option<(usize, usize)>,
    /// Where the ranks meet.
    pub rendezvous: Option<Rendezvous>,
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
    let rendezvous = match &explicit.rendezvous {
        Some(rendezvous) => Some(rendezvous.clone()),
        None => rendezvous(variables, size)?,
    };
    Ok(Launch { rank, size, rendezvous, job_label: claim.job_label })
}

/// Gives `None` if none of its variables is set, and an error if only some are.
type Launcher = fn(&Variables) -> Result<Option<Claim>, Fault>;

/// Innermost first.
const LAUNCHERS: &[Launcher] = &[torch::claim];

/// What one source says, not yet checked.
struct Claim {
    rank: usize,
    size: usize,
    /// What the source calls the rank and the size.
    names: [&'static str; 2],
    job_label: String,
}

impl Claim {
    fn plain(rank: usize, size: usize) -> Self {
        Self { rank, size, names: ["the rank", "the size"], job_label: String::new() }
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
}

fn rendezvous(variables: &Variables, size: u32) -> Result<Option<Rendezvous>, Fault> {
    let given = variables.parse("RINGWAY_RENDEZVOUS", Rendezvous::FORMS, Rendezvous::parse)?;
    if given.is_some() {
        return Ok(given);
    }
    let fault = match torch::master(variables)? {
        (Some(host), Some(port)) => return Ok(Some(Rendezvous::Tcp { host, port })),
        _ if size == 1 => return Ok(None),
        (Some(_), None) => half_set("MASTER_ADDR", "MASTER_PORT"),
        (None, Some(_)) => half_set("MASTER_PORT", "MASTER_ADDR"),
        (None, None) => {
            Fault::new(FaultKind::Config, format!("the job has {size} ranks, but no rendezvous"))
        }
    };
    Err(fault.note(
        "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, \
         or set RINGWAY_RENDEZVOUS=tcp://HOST:PORT",
    ))
}

fn half_set(set: &str, unset: &str) -> Fault {
    Fault::new(FaultKind::Config, format!("{set} is set, but {unset} is not"))
}
