//! What keeps two interfaces in one subnet from being two paths.
//!
//! By default, every interface answers for all of the host's addresses. If two are on one switch, packets for one
//! of them can then arrive on the other, where a tied socket does not see them.

use super::address::{Address, Endpoint, Unused};

/// Another of a host's `addresses`, whose interface is in the subnet of `endpoint` and would answer ARP for it.
pub fn arp_rival<'a>(endpoint: &Endpoint, addresses: &'a [Address]) -> Option<&'a Endpoint> {
    let is_up = |one: &&Address| !matches!(one.unused, Some(Unused::Down | Unused::NoCarrier));
    let mut all = addresses.iter().filter(is_up).map(|address| &address.endpoint);
    all.find(|other| {
        endpoint.ip.is_ipv4() && endpoint.shares_subnet(other) && !answers_only_its_own(&other.nic)
    })
}

/// Whether `nic` drops packets from a subnet that the routing table reaches through another interface.
pub fn filters_reverse_paths(nic: &str) -> bool {
    sysctl(nic, "rp_filter") == 1
}

fn answers_only_its_own(nic: &str) -> bool {
    sysctl(nic, "arp_filter") >= 1
        || (sysctl(nic, "arp_ignore") >= 1 && sysctl(nic, "arp_announce") >= 2)
}

/// The value that the kernel uses, which is the higher of the interface's own and that for all.
fn sysctl(nic: &str, name: &str) -> u8 {
    let read = |nic| std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{nic}/{name}")).ok();
    [nic, "all"].into_iter().filter_map(|nic| read(nic)?.trim().parse().ok()).max().unwrap_or(0)
}
