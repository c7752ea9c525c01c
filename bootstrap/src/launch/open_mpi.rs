//! Open MPI's mpirun. Its store speaks only PMIx, which takes a C library.

use ringway_base::Fault;

use super::claim::{Claim, derive_port, hint};
use crate::address::RendezvousAddress;
use crate::variables::Variables;

pub(super) fn claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
    let Some(claim) = Claim::read(variables, names)? else { return Ok(None) };
    let namespace = variables.text("PMIX_NAMESPACE")?;
    let one_host = hint(variables, "OMPI_COMM_WORLD_LOCAL_SIZE") == Some(claim.size);
    // Jobs may share the folder, and then only their labels keep them apart.
    let usable = one_host && namespace.is_some();
    let folder = variables.text("PMIX_SERVER_TMPDIR").map(|path| path.filter(|_| usable));
    Ok(Some(Claim {
        one_host,
        own: folder.map(|path| path.map(|path| RendezvousAddress::Folder(path.into()))),
        port: namespace.as_deref().map(|namespace| derive_port(namespace, 0)),
        job_id: namespace.clone(),
        job_label: namespace.unwrap_or_default(),
        advice: "give mpirun `-x MASTER_ADDR=HOST -x MASTER_PORT=PORT`, with rank 0's host and a \
                 free port there",
        ..claim
    }))
}
