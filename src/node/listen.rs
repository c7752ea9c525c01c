//! Choosing this rank's addresses, and opening its port on them.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, Log, clock, os, text};
use ringway_control::port::Port;
use ringway_control::roster::{Profile, Scope};
use ringway_transport::interface::{self, Class, Endpoint, Policy, Selection, Tie, Unused};
use ringway_transport::verbs::Adapters;

use super::media;
use crate::settings::Settings;

/// The kernel takes up to two seconds to check a new IPv6 address, which a container that has just
/// started may depend on.
const TENTATIVE_TIMEOUT: Duration = Duration::from_secs(3);
const TENTATIVE_POLL: Duration = Duration::from_millis(50);

/// How a rank listens.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Listening {
    pub(crate) loopback_only: bool,
    /// Whether it ties no socket to an interface, unless the user requires that.
    pub(crate) is_untied: bool,
    /// The port of the rendezvous.
    pub(crate) avoid: Option<u16>,
    /// The port to try first: the one that it has had before, or that its launcher has kept for it.
    pub(crate) preferred: Option<u16>,
}

/// This rank's port, its profile and its RDMA devices.
pub(crate) type Local = (Port, Profile, Option<Arc<Adapters>>);

/// Opens this rank's port.
pub(crate) fn listen(settings: &Settings, how: Listening, log: &Log) -> Result<Local, Fault> {
    if settings.ports.is_some() {
        crate::background::await_ports();
    }
    let open = |endpoints: &[Endpoint]| {
        Port::open(endpoints, settings.ports.clone(), how.avoid, how.preferred)
    };
    listen_with(settings, how, log, open)
}

/// The same, where `open` makes the listeners for the chosen endpoints.
pub(super) fn listen_with(
    settings: &Settings,
    how: Listening,
    log: &Log,
    open: impl FnOnce(&[Endpoint]) -> Result<Port, Fault>,
) -> Result<Local, Fault> {
    let (policy, host) = (&settings.interfaces, os::host_name());
    let selection = select(policy, how.loopback_only)?;
    // Start-up waits for an interface that is down, as it does for any other part of the network.
    selection.check(&host).or_else(|fault| {
        let is_awaited =
            policy.awaits_interface(&selection.addresses, &interface::bare_interfaces());
        if is_awaited { Ok(()) } else { Err(fault) }
    })?;
    let mut endpoints = selection.endpoints();
    for endpoint in &mut endpoints {
        warn_of_arp(endpoint, &selection, log);
        if how.is_untied && endpoint.may_untie() {
            endpoint.tie = Tie::Never;
        }
    }
    let port = open(&endpoints)?;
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
    let scope = match selection.loopback_only {
        false => Scope::Network,
        true if !how.loopback_only || policy.names_only_loopback() => Scope::OnlyLoopback,
        true if policy.names_a_network() => Scope::LoopbackOrNamed,
        true => Scope::Loopback,
    };
    let profile = Profile::here(&port, all, advertised, media, settings.dead_after)
        .in_island(settings.island.as_deref())
        .in_scope(scope)
        .pinning_layout(settings.pins_layout);
    Ok((port, profile, adapters))
}

/// Whether this rank would now listen on an address that is not among its `endpoints`.
pub(super) fn has_new_address(settings: &Settings, how: Listening, endpoints: &[Endpoint]) -> bool {
    let is_new = |one: &Endpoint| endpoints.iter().all(|known| known.ip != one.ip);
    let selection =
        interface::discover().map(|all| settings.interfaces.select(all, how.loopback_only));
    selection.is_ok_and(|selection| selection.endpoints().iter().any(is_new))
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

/// Warns if ARP may lead an endpoint's packets to an interface that the user has left out, where they are refused.
fn warn_of_arp(endpoint: &Endpoint, selection: &Selection, log: &Log) {
    let rival = (endpoint.tie == Tie::Required)
        .then(|| interface::arp_rival(endpoint, &selection.addresses));
    if let Some(other) = rival.flatten().filter(|other| !selection.endpoints().contains(other)) {
        let (nic, other, subnet) = (&endpoint.nic, &other.nic, endpoint.subnet());
        let warning = format!(
            "{nic} and {other} are both in {subnet}, so packets for {nic} may arrive on {other} and be \
             refused; set the sysctls net.ipv4.conf.all.arp_ignore=1 and arp_announce=2"
        );
        log.warn_once(("interfaces", "ARP"), text::printable(&warning, 400));
    }
}
