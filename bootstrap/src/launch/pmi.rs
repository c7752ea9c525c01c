//! Launchers that offer the process management interface: MPICH's Hydra, Flux, and `srun --mpi=pmi2`.

use ringway_base::Fault;

use super::claim::{Claim, hint};
use super::slurm;
use crate::address::RendezvousAddress;
use crate::variables::Variables;

pub(super) fn claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    let Some(claim) = Claim::read(variables, ["PMI_RANK", "PMI_SIZE"])? else { return Ok(None) };
    let local_ranks = hint(variables, "MPI_LOCALNRANKS");
    let is_flux = local_ranks.is_none()
        && hint(variables, "FLUX_TASK_RANK") == Some(claim.rank)
        && hint(variables, "FLUX_JOB_SIZE") == Some(claim.size);
    // Only Hydra sets `MPI_LOCALNRANKS`. A Slurm step around Hydra describes Hydra's proxies, not the ranks.
    let is_ours =
        |step: &Claim| local_ranks.is_none() && (step.rank, step.size) == (claim.rank, claim.size);
    let claim = match slurm::claim(variables).ok().flatten().filter(is_ours) {
        Some(step) => Claim { names: claim.names, ..step },
        None if is_flux => {
            Claim { one_host: hint(variables, "FLUX_JOB_NNODES") == Some(1), ..claim }
        }
        None => Claim {
            one_host: local_ranks == Some(claim.size),
            advice: "give mpiexec `-genv MASTER_ADDR HOST -genv MASTER_PORT PORT`, with rank 0's \
                     host and a free port there",
            ..claim
        },
    };
    let address = |text: &str| {
        text.parse().ok().filter(|&fd| fd >= 0).map(|fd| RendezvousAddress::Pmi { descriptor: fd })
    };
    let own = match variables.parse("PMI_FD", "the number of a file descriptor", address) {
        Ok(None) => claim.own,
        pmi => pmi,
    };
    Ok(Some(Claim { own, ..claim }))
}
