//! Choosing this rank's addresses, and opening its port on them.

use ringway_transport::Fault;
use ringway_transport::interface::{self, MAX_ENDPOINTS};
use ringway_transport::port::Port;
use ringway_transport::roster::Profile;

use crate::settings::Settings;

/// Opens the port, which is never `avoid`, on loopback alone if the job stays there.
pub(super) fn listen(
    settings: &Settings,
    loopback_only: bool,
    avoid: Option<u16>,
) -> Result<(Port, Profile), Fault> {
    let addresses = interface::discover()?;
    let usable = addresses.iter().filter(|address| address.unused.is_none());
    let limit = if loopback_only { 0 } else { MAX_ENDPOINTS };
    let endpoints: Vec<_> = usable.map(|address| address.endpoint.clone()).take(limit).collect();
    let port = Port::open(&endpoints, None, avoid)?;
    let all = addresses.iter().map(|address| address.endpoint.ip);
    let profile = Profile::here(&port, all, Vec::new(), settings.dead_after);
    Ok((port, profile))
}
