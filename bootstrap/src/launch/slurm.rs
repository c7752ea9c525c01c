//! A step of a Slurm job: the tasks of one srun.

use std::collections::HashSet;

use ringway_base::{Fault, MAX_WORLD};

use super::claim::{Claim, derive_port, hint};
use super::host_list;
use crate::address::RendezvousAddress;
use crate::variables::Variables;

/// Step ids from here up stand for the batch script, salloc's shell and logins to a node.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;
const LOOPBACK: &str = "127.0.0.1";
/// A step has no more hosts than ranks.
const MAX_HOSTS: usize = MAX_WORLD as usize;
/// The most hosts at which a rank looks for rank 0.
const MAX_CANDIDATES: usize = 16;
/// The most components that Slurm allows a heterogeneous job.
const MAX_COMPONENTS: usize = 128;

pub(super) fn claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    let names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];
    // A batch script has SLURM_PROCID too, but it is one process however many tasks it may start.
    let step = hint(variables, "SLURM_STEP_ID");
    let in_step = match step {
        Some(step) => step < FIRST_SPECIAL_STEP,
        None => variables.text(names[1])?.is_some(),
    };
    if !in_step {
        return Ok(None);
    }
    let Some(claim) = Claim::read(variables, names)? else { return Ok(None) };
    let ids = variables.text("SLURM_JOB_ID")?.zip(step);
    let port = ids.as_ref().map(|(job, step)| derive_port(job, *step as u64));
    let accepts = "a list of hosts, such as gpu[08-10],cpu1";
    let hosts =
        variables.parse("SLURM_STEP_NODELIST", accepts, |list| host_list::expand(list, MAX_HOSTS));
    let one_host = matches!(&hosts, Ok(Some(hosts)) if hosts.len() == 1);
    let mut candidates = match &hosts {
        // A node's name need not resolve, so it is used only where nothing else would do.
        _ if one_host => vec![LOOPBACK.into()],
        Ok(Some(hosts)) => hosts_of_rank_0(variables, hosts),
        _ => Vec::new(),
    }
    .into_iter();
    let tcp = candidates.next().zip(port).map(|(host, port)| RendezvousAddress::Tcp { host, port });
    // A rank never resolves its own host's name.
    let own_name = variables.text("SLURMD_NODENAME").ok().flatten();
    let locally = |host| if Some(&host) == own_name.as_ref() { LOOPBACK.into() } else { host };
    Ok(Some(Claim {
        job_label: ids.map(|(job, step)| format!("slurm {job}.{step}")).unwrap_or_default(),
        one_host,
        own: hosts.map(|_| tcp),
        other_hosts: candidates.map(locally).collect(),
        port,
        advice: "use `srun --mpi=pmi2`, or export MASTER_ADDR as rank 0's host and \
                 MASTER_PORT as a free port there",
        ..claim
    }))
}

/// The job that this process runs in, whatever launched it there. Clusters may share home folders.
pub(super) fn job_id(variables: &Variables) -> Option<String> {
    let text = |name| variables.text(name).ok().flatten();
    Some(format!("{} {}", text("SLURM_JOB_ID")?, text("SLURM_CLUSTER_NAME").unwrap_or_default()))
}

/// Which of the step's `hosts` may hold rank 0, the likeliest first. Slurm sorts them by name, so rank 0 is on the
/// first only in an ordinary step.
fn hosts_of_rank_0(variables: &Variables, hosts: &[String]) -> Vec<String> {
    let distribution = variables.text("SLURM_DISTRIBUTION").ok().flatten().unwrap_or_default();
    let components = hint(variables, "SLURM_HET_SIZE").unwrap_or(1).min(MAX_COMPONENTS);
    let mut candidates = Vec::new();
    if components > 1 {
        // Rank 0 is in the step's first component. No variable says which that is, and components may share hosts.
        candidates.extend(
            (0..components).filter_map(|index| first_in_component(variables, index, hosts)),
        );
    }
    // Nothing marks a heterogeneous step within an ordinary job, so all hosts count wherever they are few.
    let try_all = hosts.len() <= MAX_CANDIDATES || distribution.starts_with("arbitrary");
    candidates.extend(if try_all { hosts } else { &hosts[..1] });
    let mut seen = HashSet::new();
    candidates.into_iter().filter(|&host| seen.insert(host)).take(MAX_CANDIDATES).cloned().collect()
}

/// The first of `hosts` that belongs to that component of a heterogeneous job.
fn first_in_component<'a>(
    variables: &Variables,
    index: usize,
    hosts: &'a [String],
) -> Option<&'a String> {
    // An srun that makes the allocation itself may set only the older name.
    let list = ["HET", "PACK"].iter().find_map(|word| {
        variables.text(&format!("SLURM_JOB_NODELIST_{word}_GROUP_{index}")).ok()?
    })?;
    let members: HashSet<_> = host_list::expand(&list, MAX_HOSTS)?.into_iter().collect();
    hosts.iter().find(|&host| members.contains(host))
}
