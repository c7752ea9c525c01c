//! The variables that PyTorch reads, which torchrun, Kubeflow and `ringway run` set.

use ringway_base::Fault;

use super::claim::{Claim, hint};
use crate::address::RendezvousAddress;
use crate::host::{literal, parse_host, parse_port};
use crate::variables::Variables;

pub(super) fn claim(variables: &Variables) -> Result<Option<Claim>, Fault> {
    let Some(claim) = Claim::read(variables, ["RANK", "WORLD_SIZE"])? else { return Ok(None) };
    let run_id = variables.text("TORCHELASTIC_RUN_ID")?;
    // Trust `LOCAL_WORLD_SIZE` only from torchrun: scripts set it too, sometimes wrongly.
    let one_host = run_id.is_some() && hint(variables, "LOCAL_WORLD_SIZE") == Some(claim.size);
    // torchrun writes the word `none` for a job that was given no id.
    let job_label = run_id.filter(|id| id != "none").unwrap_or_default();
    Ok(Some(Claim { job_label, one_host, ..claim }))
}

/// The store of torchrun's agent, if `rendezvous` is the address that it listens on already.
pub(super) fn through_agent(
    variables: &Variables,
    rendezvous: RendezvousAddress,
) -> RendezvousAddress {
    let flag = variables.text("TORCHELASTIC_USE_AGENT_STORE").ok().flatten();
    let listens = flag.is_some_and(|flag| flag.eq_ignore_ascii_case("true") || flag == "1");
    let same = |a: &str, b: &str| {
        a.eq_ignore_ascii_case(b) || literal(a).is_some_and(|ip| Some(ip) == literal(b))
    };
    match (rendezvous, master(variables)) {
        (RendezvousAddress::Tcp { host, port }, Ok((Some(agent), agent_port)))
            if listens && same(&host, &agent) && agent_port == Some(port) =>
        {
            RendezvousAddress::Agent { host, port }
        }
        (other, _) => other,
    }
}

pub(super) fn master(variables: &Variables) -> Result<(Option<String>, Option<u16>), Fault> {
    Ok((
        variables.parse("MASTER_ADDR", "a host name or an IP address, with no port", parse_host)?,
        variables.parse("MASTER_PORT", "a port from 1 to 65535", parse_port)?,
    ))
}
