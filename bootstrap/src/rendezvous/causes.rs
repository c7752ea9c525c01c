//! The likely cause of a timeout before the ranks have met, from what one side can see.

use std::net::{IpAddr, SocketAddr};

use ringway_base::text;

use super::context::Context;
use crate::address::RendezvousAddress;
use crate::advertisement::{own_addresses, usable};
use crate::host::literal;
use crate::store::tcp::{Failure, Failures, Source};

const SET_ADDRESS: &str = "set MASTER_ADDR to an address of rank 0's host that all hosts reach";
pub const OTHER_GROUP: &str = "a missing rank has exited, has not made the call, was given another epoch or \
     list of handles, or cannot reach the others";
const MAX_SHOWN_ADDRESSES: usize = 8;

/// Why this rank has no connection to the store, in lines for an error.
pub fn no_connection(context: &Context<'_>, failures: &Failures) -> Vec<String> {
    let mut lines = Vec::from_iter(given_address(context.rendezvous, failures));
    if let Some(file) = &context.address_file {
        lines.push(match failures.of(Source::Home).any(|(address, _)| address.is_some()) {
            true => format!("rank 0 left its addresses in {file}, but none of them leads to it"),
            false => format!(
                "rank 0's addresses are not in {file}: it has not started, or the hosts do not \
                 share a writable home folder"
            ),
        });
    }
    lines
}

/// Explains the failure that got furthest, among those at the rendezvous address.
fn given_address(rendezvous: &RendezvousAddress, failures: &Failures) -> Option<String> {
    let is_local = |at: Option<SocketAddr>| at.is_some_and(|at| is_local(at.ip()));
    let progress = |&(address, failure): &(Option<SocketAddr>, &Failure)| match failure {
        Failure::Rejected(_) | Failure::Stalled | Failure::Occupied => 5,
        _ if is_local(address) => 1,
        Failure::Refused => 4,
        Failure::Silent => 3,
        Failure::Unreachable(_) | Failure::Local(_) => 2,
        Failure::Resolving | Failure::Unresolved(_) | Failure::Unpublished(_) => 0,
    };
    let (address, failure) = failures.of(Source::Given).max_by_key(progress)?;
    let (server, host) = match rendezvous {
        RendezvousAddress::Agent { host, .. } => ("the agent", Some(host)),
        RendezvousAddress::Tcp { host, .. } => ("rank 0", Some(host)),
        _ => ("rank 0", None),
    };
    let is_name = host.is_some_and(|host| literal(host).is_none());
    let cause = match failure {
        Failure::Refused if is_local(address) && is_name => format!(
            "the name resolves to loopback on this host, so it cannot lead to {server} on \
             another; look at /etc/hosts"
        ),
        Failure::Refused if is_local(address) => format!(
            "nothing listens there: {server} has not started or has exited, or it runs on \
             another host, which loopback does not reach"
        ),
        Failure::Refused => format!(
            "the host answers, but nothing listens there: {server} has not started, has exited, \
             runs on another host, or listens on loopback only because it was given localhost"
        ),
        Failure::Silent => "a firewall drops the packets, or the address is on a network that \
                            does not join these hosts"
            .into(),
        Failure::Unreachable(_) => "no route leads there: the address is on a network that does \
                                    not join these hosts, its host is down, or a firewall rejects it"
            .into(),
        Failure::Stalled => {
            format!("{server} is stopped, or a proxy or another program holds the port")
        }
        Failure::Rejected(_) => {
            format!("a proxy or another program answers there, and {server} does not")
        }
        Failure::Occupied => "the rank 0 of an earlier job still runs there; end it, or use another port".into(),
        Failure::Resolving => "this host's name service does not answer".into(),
        Failure::Unresolved(_) => "the name is mistyped, or unknown on this host".into(),
        Failure::Local(_) | Failure::Unpublished(_) => "this host cannot open a connection".into(),
    };
    Some(format!("likely cause: {cause}"))
}

/// Why ranks have not come to a rank 0 that listens on loopback only.
pub fn loopback_only(context: &Context<'_>) -> String {
    let advice = match context.one_host {
        true => "the launcher says that all ranks are on one host; if they are in separate \
                 containers, set RINGWAY_RENDEZVOUS=tcp://HOST:PORT"
            .into(),
        false => format!("if some ranks run on other hosts, {SET_ADDRESS}, on rank 0 too"),
    };
    format!("rank 0 listens on loopback only: {advice}")
}

/// Why ranks have not come to a rank 0 that they could reach from other hosts. `own_try` is how rank 0 fared at the
/// rendezvous address itself, or `None` if that led to it.
pub fn no_arrival(context: &Context<'_>, own_try: Option<&Failures>) -> String {
    let cause = match context.rendezvous {
        RendezvousAddress::Tcp { host, .. } => own_try
            .filter(|_| context.fallbacks.other_hosts.is_empty())
            .and_then(|failures| wrong_host(host, failures))
            .unwrap_or_else(blocked),
        RendezvousAddress::Published { .. } => blocked(),
        RendezvousAddress::Handles { .. } => OTHER_GROUP.into(),
        RendezvousAddress::Folder(_) => "a missing rank has not started, or does not have the \
                                         same shared folder, user, scheduler's job or RINGWAY_JOB, \
                                         RINGWAY_TOKEN and version"
            .into(),
        _ => "a missing rank has not started, or does not have the same store, RINGWAY_JOB, \
              RINGWAY_TOKEN and version"
            .into(),
    };
    format!("likely cause: {cause}")
}

/// Says so if `host` is known not to be rank 0's.
fn wrong_host(host: &str, failures: &Failures) -> Option<String> {
    let tried = || failures.of(Source::Given);
    let mut ips: Vec<_> = tried().filter_map(|(address, _)| Some(address?.ip())).collect();
    ips.extend(literal(host));
    if ips.is_empty() {
        let is_unknown = tried().any(|(_, failure)| matches!(failure, Failure::Unresolved(_)));
        return is_unknown
            .then(|| format!("{host} does not resolve on rank 0's host; {SET_ADDRESS}"));
    }
    let own = own_addresses().ok()?;
    if ips.iter().any(|&ip| is_local(ip) || own.iter().any(|own| own.endpoint.ip == ip)) {
        return None;
    }
    let subject = match literal(host) {
        Some(_) => host.into(),
        None => format!("{host} resolves to {}, which", list(ips)),
    };
    Some(format!("{subject} is not an address of rank 0's host (it has {})", list(usable(&own))))
}

fn blocked() -> String {
    format!(
        "a missing rank has not started, or a firewall or a split network keeps it from rank 0, \
         whose host has {}",
        list(usable(&own_addresses().unwrap_or_default()))
    )
}

/// Whether connections to `ip` stay on the host that makes them.
fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}

fn list(ips: impl IntoIterator<Item = IpAddr>) -> String {
    let ips: Vec<_> = ips.into_iter().take(MAX_SHOWN_ADDRESSES).map(|ip| ip.to_string()).collect();
    if ips.is_empty() { "no usable address".into() } else { text::list(&ips) }
}
