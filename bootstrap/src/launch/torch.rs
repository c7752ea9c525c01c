//! The variables that PyTorch reads, which torchrun, Kubeflow and `ringway run` set.

use ringway_transport::Fault;

use super::Claim;
use crate::Variables;
use crate::rendezvous::{parse_host, parse_port};

pub(super) fn claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    let Some(claim) = Claim::read(variables, ["RANK", "WORLD_SIZE"])? else { return Ok(None) };
    // torchrun writes the word `none` for a job that was given no id.
    let run_id = variables.text("TORCHELASTIC_RUN_ID")?.filter(|id| id != "none");
    Ok(Some(Claim { job_label: run_id.unwrap_or_default(), ..claim }))
}

pub(super) fn master(variables: &Variables) -> Result<(Option<String>, Option<u16>), Fault> {
    Ok((
        variables.parse("MASTER_ADDR", "a host name or an IP address, with no port", parse_host)?,
        variables.parse("MASTER_PORT", "a port from 1 to 65535", parse_port)?,
    ))
}
