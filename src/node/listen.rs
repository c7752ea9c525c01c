//! Choosing this rank's addresses, and opening its port on them.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, Log, clock, os, text};
use ringway_control::port::Port;
use ringway_control::roster::Profile;
use ringway_transport::interface::{self, Class, Endpoint, Policy, Selection, Unused};
use ringway_transport::verbs::Adapters;

use super::media;
use crate::settings::Settings;

/// The kernel takes up to two seconds to check a new IPv6 address, which a container that has just
/// started may depend on.
const TENTATIVE_TIMEOUT: Duration = Duration::from_secs(3);
const TENTATIVE_POLL: Duration = Duration::from_millis(50);

/// Opens this rank's port, at any number but `avoid`, and returns it with the rank's profile and RDMA devices.
pub(crate) fn listen(
    settings: &Settings,
    loopback_only: bool,
    avoid: Option<u16>,
    log: &Log,
) -> Result<(Port, Profile, Option<Arc<Adapters>>), Fault> {
    let selection = select(&settings.interfaces, loopback_only)?;
    let host = os::host_name();
    selection.check(&host)?;
    let endpoints = mark_loose(&selection, log);
    let port = Port::open(&endpoints, settings.ports.clone(), avoid)?;
    if let (Some(best), []) = (endpoints.first(), &port.endpoints[..]) {
        let text = format!("cannot listen on {host}: its addresses, such as {}, are gone", best.ip);
        return Err(Fault::new(FaultKind::System, text).note("see `ringway interfaces`"));
    }
    let advertised =
        if selection.loopback_only { Vec::new() } else { settings.advertised.at(port.number) };
    let all = selection.addresses.iter().map(|address| &address.endpoint);
    let all =
        all.filter(|one| one.class == Class::Plain && !one.ip.is_loopback()).map(|one| one.ip);
    let (media, adapters) = media::offer(settings, selection.loopback_only, log)?;
    let profile = Profile::here(&port, all, advertised, media, settings.dead_after)
        .in_island(settings.island.as_deref());
    Ok((port, profile, adapters))
}

/// Selects the addresses to use. Waits for tentative IPv6 addresses if without them this rank would have no ordinary
/// address, or no address at all.
fn select(policy: &Policy, loopback_only: bool) -> Result<Selection, Fault> {
    let deadline = clock::now() + TENTATIVE_TIMEOUT;
    let best_class = |selection: &Selection| {
        selection.endpoints().iter().map(|endpoint| endpoint.class == Class::Plain).max()
    };
    loop {
        let mut addresses = interface::discover()?;
        let now = policy.select(addresses.clone(), loopback_only);
        for address in &mut addresses {
            address.unused.take_if(|why| *why == Unused::Tentative);
        }
        let soon = policy.select(addresses, loopback_only);
        if best_class(&soon) <= best_class(&now) || clock::now() >= deadline {
            return Ok(now);
        }
        std::thread::sleep(TENTATIVE_POLL);
    }
}

/// The selected endpoints, with those marked whose packets may arrive on another interface.
///
/// By default, any interface answers ARP for any of the host's addresses. If two interfaces are in one subnet, packets
/// can then arrive on either, and a socket that is bound to the other one is reset. Such endpoints are marked `loose`,
/// so that sockets are not bound to them. If the user chose just one of the two, its sockets stay bound and the user
/// gets a warning.
fn mark_loose(selection: &Selection, log: &Log) -> Vec<Endpoint> {
    let at_least = |nic: &str, name: &str, least: u8| {
        let read = |nic| std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{nic}/{name}"));
        [nic, "all"].into_iter().any(|nic| {
            read(nic).is_ok_and(|text| text.trim().parse().is_ok_and(|value: u8| value >= least))
        })
    };
    let strict = |nic: &str| {
        at_least(nic, "arp_filter", 1)
            || (at_least(nic, "arp_ignore", 1) && at_least(nic, "arp_announce", 2))
    };
    let used = selection.endpoints();
    let mut endpoints = used.clone();
    for endpoint in endpoints.iter_mut().filter(|one| one.ip.is_ipv4() && one.class == Class::Plain)
    {
        let up = |address: &&interface::Address| {
            !matches!(address.unused, Some(Unused::Down | Unused::NoCarrier))
        };
        let mut all = selection.addresses.iter().filter(up).map(|address| &address.endpoint);
        let shares_subnet =
            |other: &&Endpoint| other.nic != endpoint.nic && other.subnet() == endpoint.subnet();
        let Some(other) = all.find(|other| shares_subnet(other) && !strict(&other.nic)) else {
            continue;
        };
        endpoint.loose = used.iter().any(|one| one.nic == other.nic);
        if !endpoint.loose {
            let (nic, other, subnet) = (&endpoint.nic, &other.nic, endpoint.subnet());
            let warning = format!(
                "{nic} and {other} are both in {subnet}, so packets for {nic} may arrive on {other} and be \
                 refused; set the sysctls net.ipv4.conf.all.arp_ignore=1 and arp_announce=2"
            );
            log.warn(text::printable(&warning, 400));
        }
    }
    endpoints
}
