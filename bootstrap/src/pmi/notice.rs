//! What rank 0 publishes: `LABEL,PORT,ADDRESS,ADDRESS...`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use nix::net::if_::if_nametoindex;
use ringway_transport::interface::Address;

use crate::rendezvous::parse_port;

/// The longest port name in MPICH, which is what the launcher takes a notice for.
const MAX_NOTICE_BYTES: usize = 255;
/// A link-local address is tried through every interface that has only such an address itself.
const MAX_TARGETS: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct Notice {
    pub label: u64,
    pub port: u16,
    addresses: Vec<IpAddr>,
}

impl Notice {
    /// A notice with as many of `addresses` as fit, from the first.
    pub fn new(label: u64, port: u16, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        let mut notice = Self { label, port, addresses: Vec::new() };
        for address in addresses {
            notice.addresses.push(address);
            if notice.to_string().len() > MAX_NOTICE_BYTES {
                notice.addresses.pop();
            }
        }
        notice
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut words = (text.len() <= MAX_NOTICE_BYTES).then(|| text.split(','))?;
        Some(Self {
            label: u64::from_str_radix(words.next()?, 16).ok()?,
            port: parse_port(words.next()?)?,
            addresses: words.map(|word| word.parse().ok()).collect::<Option<_>>()?,
        })
    }

    /// Where a host with the addresses `own` should look for rank 0.
    ///
    /// An address that both have, such as docker0's, would only lead back here. If they have all in
    /// common, rank 0 is here.
    pub fn targets(&self, own: &[Address]) -> Vec<SocketAddr> {
        let is_foreign = |ip: &&IpAddr| own.iter().all(|address| address.endpoint.ip != **ip);
        let is_scoped = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let scopes = own
            .iter()
            .filter(|address| address.unused.is_none() && is_scoped(address.endpoint.ip))
            .filter_map(|address| if_nametoindex(address.endpoint.nic.as_str()).ok());
        let mut targets = Vec::new();
        for &ip in self.addresses.iter().filter(is_foreign) {
            match ip {
                IpAddr::V6(v6) if is_scoped(ip) => targets.extend(
                    scopes
                        .clone()
                        .map(|nic| SocketAddr::V6(SocketAddrV6::new(v6, self.port, 0, nic))),
                ),
                _ => targets.push((ip, self.port).into()),
            }
        }
        targets.truncate(MAX_TARGETS);
        if targets.is_empty() {
            targets.push((Ipv4Addr::LOCALHOST, self.port).into());
        }
        targets
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x},{}", self.label, self.port)?;
        self.addresses.iter().try_for_each(|address| write!(f, ",{address}"))
    }
}

/// Reads `text` as a notice. One that is accepted must lead somewhere.
#[cfg(fuzzing)]
pub fn fuzz_notice(text: &str) {
    let Some(notice) = Notice::parse(text) else { return };
    let targets = notice.targets(&[]);
    assert!((1..=MAX_TARGETS).contains(&targets.len()) && targets[0].port() != 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_keeps_the_best_addresses_that_fit() {
        let many = (1..200).map(|last| IpAddr::from([10, 0, 0, last]));
        let notice = Notice::new(u64::MAX, 7, many.clone());
        assert!(notice.addresses.iter().copied().eq(many.take(24)), "{notice}");
        assert_eq!(Notice::parse(&notice.to_string()), Some(notice));
        for text in ["", "a", "a,0", "x,1", "a,1,", "a,1,host", &"1,".repeat(200)] {
            assert_eq!(Notice::parse(text), None, "{text}");
        }
    }
}
