//! A step of a Slurm job: the tasks of one srun.

use ringway_base::Fault;

use super::claim::{Claim, derive_port, hint};
use super::host_list;
use crate::address::RendezvousAddress;
use crate::variables::Variables;

/// Step ids from here up stand for the batch script, salloc's shell and logins to a node.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;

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
    let hosts = variables.parse("SLURM_STEP_NODELIST", accepts, host_list::parse);
    let one_host = matches!(hosts, Ok(Some(host_list::Hosts { is_alone: true, .. })));
    let tcp = |(hosts, port): (host_list::Hosts, _)| {
        // A node's name need not resolve, so it is used only where nothing else would do.
        let host = if one_host { "127.0.0.1".into() } else { hosts.first };
        RendezvousAddress::Tcp { host, port }
    };
    Ok(Some(Claim {
        job_label: ids.map(|(job, step)| format!("slurm {job}.{step}")).unwrap_or_default(),
        one_host,
        own: hosts.map(|hosts| hosts.zip(port).map(tcp)),
        port,
        advice: "use `srun --mpi=pmi2`, or export MASTER_ADDR as the step's first host and \
                 MASTER_PORT as a free port there",
        ..claim
    }))
}
