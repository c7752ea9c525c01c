//! The ids that batch schedulers give their jobs. They tell apart two jobs that no launcher has named.

use super::claim::{Claim, hint};
use crate::variables::Variables;

struct Scheduler {
    kind: &'static str,
    /// A variable that only this scheduler sets.
    sign: &'static str,
    id: &'static str,
    /// A task's number in an array of jobs.
    index: &'static str,
}

const SCHEDULERS: [Scheduler; 7] = [
    Scheduler {
        kind: "Slurm job",
        sign: "SLURM_JOB_ID",
        id: "SLURM_JOB_ID",
        index: "SLURM_ARRAY_TASK_ID",
    },
    Scheduler { kind: "PBS job", sign: "PBS_JOBID", id: "PBS_JOBID", index: "PBS_ARRAY_INDEX" },
    Scheduler { kind: "LSF job", sign: "LSB_JOBID", id: "LSB_JOBID", index: "LSB_JOBINDEX" },
    Scheduler {
        kind: "Grid Engine job",
        sign: "SGE_JOB_SPOOL_DIR",
        id: "JOB_ID",
        index: "SGE_TASK_ID",
    },
    Scheduler { kind: "Flux job", sign: "FLUX_JOB_ID", id: "FLUX_JOB_ID", index: "FLUX_JOB_CC" },
    Scheduler {
        kind: "Open MPI job",
        sign: "OMPI_COMM_WORLD_RANK",
        id: "PMIX_NAMESPACE",
        index: "",
    },
    Scheduler {
        kind: "AWS Batch job",
        sign: "AWS_BATCH_JOB_NODE_INDEX",
        id: "AWS_BATCH_JOB_ID",
        index: "",
    },
];

/// The ids of the jobs that the process of `claim` runs in, each with its kind. An id that the ranks of one job
/// commonly differ in is left out.
pub(super) fn ids(variables: &Variables, claim: &Claim) -> Vec<(String, String)> {
    let text = |name: &str| variables.text(name).ok().flatten();
    let has = |names: [&str; 2]| {
        names.map(|name| hint(variables, name)) == [Some(claim.rank), Some(claim.size)]
    };
    let id = |Scheduler { kind, sign, id, index }: &Scheduler| {
        text(sign)?;
        let is_own = match *sign {
            // Each component of a heterogeneous job has an id of its own.
            "SLURM_JOB_ID" => {
                hint(variables, "SLURM_HET_SIZE").is_none_or(|components| components < 2)
            }
            // These are often started once on each host.
            "OMPI_COMM_WORLD_RANK" => has(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]),
            "FLUX_JOB_ID" => has(["FLUX_TASK_RANK", "FLUX_JOB_SIZE"]),
            _ => true,
        };
        // The tasks of an array may be the ranks of one job, numbered from 0 or 1.
        let is_rank = |task: usize| {
            [claim.rank, claim.rank + 1].contains(&task)
                && hint(variables, "SLURM_ARRAY_TASK_COUNT").is_none_or(|tasks| tasks == claim.size)
        };
        let task = hint(variables, index).filter(|&task| task > 0 || *sign != "LSB_JOBID");
        // AWS Batch appends the number of the host.
        let id = text(id)?.split('#').next()?.to_owned();
        (is_own && !task.is_some_and(is_rank)).then(|| ((*kind).to_owned(), id))
    };
    let step = text("SLURM_JOB_ID").zip(text("SLURM_STEP_ID"));
    let step = step.filter(|_| {
        has(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"]) && text("SLURM_HET_SIZE").is_none()
    });
    let step = step.map(|(job, step)| ("Slurm step".to_owned(), format!("{job}.{step}")));
    SCHEDULERS.iter().filter_map(id).chain(step).collect()
}
