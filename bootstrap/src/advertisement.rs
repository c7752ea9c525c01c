//! What rank 0 publishes through PMI or in the home folder: `LABEL,PORT,ADDRESS,ADDRESS...`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use nix::net::if_::if_nametoindex;
use ringway_base::Fault;
use ringway_transport::interface::{self, Address};

use crate::host::parse_port;

/// The launcher stores the advertisement as a port name, and MPICH allows those this many bytes.
pub const MAX_BYTES: usize = 255;
/// A link-local address is tried through every interface that has only such an address itself.
const MAX_TARGETS: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct Advertisement {
    /// A random number that no other rank 0 has, and that no other user learns.
    pub label: u128,
    pub port: u16,
    addresses: Vec<IpAddr>,
}

impl Advertisement {
    /// An advertisement with as many of `addresses` as fit, from the first.
    pub fn new(label: u128, port: u16, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        let mut advertisement = Self { label, port, addresses: Vec::new() };
        for address in addresses {
            advertisement.addresses.push(address);
            if advertisement.to_string().len() > MAX_BYTES {
                advertisement.addresses.pop();
            }
        }
        advertisement
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut words = (text.len() <= MAX_BYTES).then(|| text.split(','))?;
        Some(Self {
            label: u128::from_str_radix(words.next()?, 16).ok()?,
            port: parse_port(words.next()?)?,
            addresses: words.map(|word| word.parse().ok()).collect::<Option<_>>()?,
        })
    }

    /// Where a host with the addresses `own` should look for rank 0. If the two have all their addresses in common,
    /// rank 0 is on this host.
    pub fn targets(&self, own: &[Address]) -> Vec<SocketAddr> {
        let mut targets = targets(&self.addresses, self.port, own);
        if targets.is_empty() {
            targets.push((Ipv4Addr::LOCALHOST, self.port).into());
        }
        targets
    }
}

impl fmt::Display for Advertisement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x},{}", self.label, self.port)?;
        self.addresses.iter().try_for_each(|address| write!(f, ",{address}"))
    }
}

/// Where a host with the addresses `own` should look for a `port` on another host. An address that both hosts have,
/// such as docker0's, would lead back to this one.
pub fn targets(addresses: &[IpAddr], port: u16, own: &[Address]) -> Vec<SocketAddr> {
    let is_foreign = |ip: &&IpAddr| own.iter().all(|address| address.endpoint.ip != **ip);
    let is_scoped = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let scopes = own
        .iter()
        .filter(|address| address.unused.is_none() && is_scoped(address.endpoint.ip))
        .filter_map(|address| if_nametoindex(address.endpoint.nic.as_str()).ok());
    let mut targets = Vec::new();
    for &ip in addresses.iter().filter(is_foreign) {
        match ip {
            IpAddr::V6(v6) if is_scoped(ip) => targets.extend(
                scopes.clone().map(|nic| SocketAddr::V6(SocketAddrV6::new(v6, port, 0, nic))),
            ),
            _ => targets.push((ip, port).into()),
        }
    }
    targets.truncate(MAX_TARGETS);
    targets
}

/// This host's addresses, best first. The user's choice of interfaces does not bind a rendezvous.
pub fn own_addresses() -> Result<Vec<Address>, Fault> {
    Ok(interface::Policy::default().select(interface::discover()?, false).addresses)
}

/// Those of `own` that other hosts may reach.
pub fn usable(own: &[Address]) -> impl Iterator<Item = IpAddr> {
    own.iter().filter(|address| address.unused.is_none()).map(|address| address.endpoint.ip)
}

/// Parses `text` as an advertisement, and checks that a valid one has a target.
#[cfg(fuzzing)]
pub fn fuzz_advertisement(text: &str) {
    let Some(advertisement) = Advertisement::parse(text) else { return };
    let targets = advertisement.targets(&[]);
    assert!((1..=MAX_TARGETS).contains(&targets.len()) && targets[0].port() != 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertisement_keeps_the_best_addresses_that_fit() {
        let many = (1..200).map(|last| IpAddr::from([10, 0, 0, last]));
        let advertisement = Advertisement::new(u128::MAX, 7, many.clone());
        assert!(advertisement.addresses.iter().copied().eq(many.take(23)), "{advertisement}");
        assert_eq!(Advertisement::parse(&advertisement.to_string()), Some(advertisement));
        for text in ["", "a", "a,0", "x,1", "a,1,", "a,1,host", &"1,".repeat(200)] {
            assert_eq!(Advertisement::parse(text), None, "{text}");
        }
    }
}
