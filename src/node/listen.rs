//! Choosing this rank's addresses, and opening its port on them.

use std::time::{Duration, Instant};

use ringway_transport::interface::{self, Class, Policy, Selection, Unused};
use ringway_transport::port::Port;
use ringway_transport::roster::Profile;
use ringway_transport::{Fault, FaultKind, Log, sys, text};

use crate::settings::Settings;

/// The kernel takes up to two seconds to check a new IPv6 address, which a container that has just
/// started may depend on.
const TENTATIVE_PATIENCE: Duration = Duration::from_secs(3);
const TENTATIVE_POLL: Duration = Duration::from_millis(50);

/// Opens the port, which is never `avoid`, on loopback alone if the job stays there.
pub(super) fn listen(
    settings: &Settings,
    loopback_only: bool,
    avoid: Option<u16>,
    log: &Log,
) -> Result<(Port, Profile), Fault> {
    let selection = select(&settings.interfaces, loopback_only)?;
    let host = sys::host_name();
    selection.check(&host)?;
    let endpoints = selection.endpoints();
    arp_warning(&selection).into_iter().for_each(|warning| log.warn(warning));
    let port = Port::open(&endpoints, settings.ports.clone(), avoid)?;
    if let (Some(best), []) = (endpoints.first(), &port.endpoints[..]) {
        let text = format!("cannot listen on {host}: its addresses, such as {}, are gone", best.ip);
        return Err(Fault::new(FaultKind::System, text).note("see `ringway interfaces`"));
    }
    let advertised =
        if selection.loopback_only { Vec::new() } else { settings.advertised.at(port.number) };
    let all = selection.addresses.iter().map(|address| address.endpoint.ip);
    let profile = Profile::here(&port, all, advertised, settings.dead_after);
    Ok((port, profile))
}

/// Waits for tentative addresses if they would give this rank its only ordinary one, or its only one.
fn select(policy: &Policy, loopback_only: bool) -> Result<Selection, Fault> {
    let deadline = Instant::now() + TENTATIVE_PATIENCE;
    let worth = |selection: &Selection| {
        selection.endpoints().iter().map(|endpoint| endpoint.class == Class::Plain).max()
    };
    loop {
        let mut addresses = interface::discover()?;
        let now = policy.select(addresses.clone(), loopback_only);
        for address in &mut addresses {
            address.unused.take_if(|why| *why == Unused::Tentative);
        }
        let soon = policy.select(addresses, loopback_only);
        if worth(&soon) <= worth(&now) || Instant::now() >= deadline {
            return Ok(now);
        }
        std::thread::sleep(TENTATIVE_POLL);
    }
}

/// By default any card answers ARP for any of the host's addresses. Packets for a chosen card may then
/// come in by one that was left out, where nothing listens.
fn arp_warning(selection: &Selection) -> Option<String> {
    let used = selection.endpoints();
    let answers_for_all = |card: &str| {
        let setting =
            |card| std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{card}/arp_ignore"));
        [card, "all"].into_iter().all(|card| setting(card).is_ok_and(|value| value.trim() == "0"))
    };
    let mut left_out = selection.addresses.iter().map(|address| &address.endpoint);
    let (chosen, other) = left_out.find_map(|other| {
        let rival = other.ip.is_ipv4()
            && other.class == Class::Plain
            && used.iter().all(|one| one.card != other.card);
        let chosen = used.iter().find(|one| rival && one.subnet() == other.subnet())?;
        answers_for_all(&other.card).then_some((chosen, other))
    })?;
    Some(text::printable(
        &format!(
            "{} and {} are both in {}, so packets for the first may arrive on the second, which is not used; \
             if ranks cannot connect, set `sysctl net.ipv4.conf.all.arp_ignore=1`",
            chosen.card,
            other.card,
            chosen.subnet()
        ),
        400,
    ))
}
