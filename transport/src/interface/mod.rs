//! This host's addresses, from its cards. No name is ever resolved.

use std::cmp::Reverse;
use std::net::IpAddr;

use bincode::{Decode, Encode};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

use crate::{Fault, sys};

/// The most addresses that a rank publishes.
pub const MAX_ENDPOINTS: usize = 32;

/// One address of one card, as a rank publishes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Endpoint {
    /// The card's name.
    pub card: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
    /// The speed that the card reports in Mbit/s, or 0.
    pub mbps: u32,
    /// The card's largest packet.
    pub mtu: u32,
    /// How likely it is to lead to other hosts.
    pub class: Class,
    /// Its place in the user's order of preference; lower is better.
    pub preference: u8,
}

/// How likely an address is to lead to other hosts; the first is best. This only orders the tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Class {
    /// An ordinary address.
    Plain,
    /// On a bridge that serves this host's own containers or guests, by its name.
    Internal,
    /// 169.254.0.0/16 or fe80::/10.
    LinkLocal,
}

/// An address of this host, and whether a rank would use it.
#[derive(Clone, Debug)]
pub struct Address {
    /// What would be published.
    pub endpoint: Endpoint,
    /// The alias, such as `ib0:1`, or else the card's name.
    pub label: String,
    /// Why it is not used, if it is not.
    pub unused: Option<&'static str>,
}

impl Endpoint {
    /// The card that sockets are tied to. A routable address on `lo` is reached through any card.
    pub fn device(&self) -> Option<&str> {
        (self.card != "lo").then_some(&self.card)
    }

    /// Its subnet.
    pub fn subnet(&self) -> ipnet::IpNet {
        ipnet::IpNet::new(self.ip, self.prefix).unwrap_or_else(|_| self.ip.into()).trunc()
    }
}

/// Every address of every card, best first.
pub fn discover() -> Result<Vec<Address>, Fault> {
    let entries = getifaddrs().map_err(|e| sys::refused("list the interfaces", &e.into()))?;
    let mut addresses: Vec<_> = entries.filter_map(|entry| describe(&entry)).collect();
    for index in 0..addresses.len() {
        let Endpoint { card, ip, class, .. } = &addresses[index].endpoint;
        let better = |other: &Address| {
            other.endpoint.card == *card && other.endpoint.class != Class::LinkLocal
        };
        // Every card has one of these, and trying each against each would be slow.
        if ip.is_ipv6() && *class == Class::LinkLocal && addresses.iter().any(better) {
            addresses[index].unused.get_or_insert("link-local, and the card has a better address");
        }
    }
    sort(&mut addresses);
    Ok(addresses)
}

fn sort(addresses: &mut [Address]) {
    addresses.sort_by_key(|Address { endpoint, unused, .. }| {
        let Endpoint { preference, class, mbps, ip, .. } = *endpoint;
        (unused.is_some(), preference, class, Reverse(mbps), ip.is_ipv6())
    });
}

fn describe(entry: &InterfaceAddress) -> Option<Address> {
    let ip = ip_of(entry.address.as_ref()?)?;
    let prefix = match ip_of(entry.netmask.as_ref()?)? {
        IpAddr::V4(mask) => mask.to_bits().leading_ones(),
        IpAddr::V6(mask) => mask.to_bits().leading_ones(),
    } as u8;
    let label = entry.interface_name.clone();
    let card = label.split(':').next()?.to_owned();
    // In a network namespace, sysfs may still show the cards of the one that mounted it.
    let read = |name: &str| {
        let text = std::fs::read_to_string(format!("/sys/class/net/{card}/{name}")).ok()?;
        text.trim().parse::<u32>().ok()
    };
    let ours = read("ifindex") == if_nametoindex(card.as_str()).ok();
    let fact = |name| read(name).filter(|&value| ours && value != u32::MAX);
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let internal = ["docker", "br-", "virbr", "podman", "lxcbr", "lxdbr", "cni", "veth"];
    let class = match internal.iter().any(|prefix| card.starts_with(prefix)) {
        _ if link_local => Class::LinkLocal,
        true => Class::Internal,
        false => Class::Plain,
    };
    let unused = if !entry.flags.contains(InterfaceFlags::IFF_UP) {
        Some("the card is down")
    } else if ip.is_loopback() {
        Some("loopback: it serves ranks of this host only")
    } else if !entry.flags.contains(InterfaceFlags::IFF_LOWER_UP) {
        Some("the card has no carrier")
    } else if link_local && ours && read("master/ifindex").is_some() {
        Some("the card is part of a bond or bridge")
    } else {
        None
    };
    let (mbps, mtu) = (fact("speed").unwrap_or(0), fact("mtu").unwrap_or(0));
    let endpoint = Endpoint { card, ip, prefix, mbps, mtu, class, preference: 0 };
    Some(Address { endpoint, label, unused })
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}
