//! The settings for firewalls and port forwarding: where a rank listens, and where it is found.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ringway_base::text::list_items;
use ringway_control::roster::MAX_ADVERTISED;

pub(super) const PORTS_FORMS: &str =
    "a port or an ascending range of them, from 1 to 65535, such as 40000-40100";

pub(super) fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    // Firewall rules have a colon, and text pasted from a document an en dash.
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}

/// Addresses that lead to this rank's port, though no interface has them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Advertised(Vec<(IpAddr, Option<u16>)>);

impl Advertised {
    pub(super) fn forms() -> String {
        format!(
            "up to {MAX_ADVERTISED} numeric ADDRESS[:PORT]s that other hosts can dial, such as \
             192.0.2.7:40000,[2001:db8::7]:40000; no names, and no loopback, multicast or \
             unspecified address"
        )
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let all: Vec<_> = list_items(text).map(parse_address).collect::<Option<_>>()?;
        (1..=MAX_ADVERTISED).contains(&all.len()).then_some(Self(all))
    }

    /// The addresses of a rank that listens at `own_port`.
    pub(crate) fn at(&self, own_port: u16) -> Vec<SocketAddr> {
        let mut addresses = Vec::new();
        for &(ip, port) in &self.0 {
            let address = SocketAddr::new(ip, port.unwrap_or(own_port));
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }
}

fn parse_address(word: &str) -> Option<(IpAddr, Option<u16>)> {
    let bare = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')).unwrap_or(word);
    let (ip, port) = match word.parse::<SocketAddr>() {
        Ok(address) => (address.ip(), Some(address.port())),
        Err(_) => (bare.parse().ok()?, None),
    };
    let ip = ip.to_canonical();
    let broadcast = ip == IpAddr::from([255; 4]);
    let refused = ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || broadcast;
    (!refused && port != Some(0)).then_some((ip, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_one_or_a_range() {
        for text in ["40000-40100", "40000 - 40100", "40000:40100", "40000–40100"] {
            assert_eq!(parse_ports(text), Some(40000..=40100), "{text}");
        }
        assert_eq!(parse_ports("65535"), Some(65535..=65535));
        for text in ["0", "0-9", "9-8", "65536", "1-", "-1", "1-2-3", "1,2", "http"] {
            assert_eq!(parse_ports(text), None, "{text}");
        }
    }

    #[test]
    fn an_advertised_address_has_its_own_port_or_the_ranks() {
        let text = "192.0.2.7, '192.0.2.7:9' 2001:db8::7,[2001:db8::8],[2001:db8::9]:9,192.0.2.7:5";
        let found = Advertised::parse(text).unwrap().at(5);
        let expected =
            ["192.0.2.7:5", "192.0.2.7:9", "[2001:db8::7]:5", "[2001:db8::8]:5", "[2001:db8::9]:9"];
        assert_eq!(found, expected.map(|text| text.parse().unwrap()));
    }

    #[test]
    fn what_no_peer_could_dial_is_refused() {
        let many = ["192.0.2.7"; MAX_ADVERTISED + 1].join(",");
        let bad = "node1 node1:80 0.0.0.0 :: 127.0.0.2:80 [::1]:80 ::ffff:127.0.0.1 224.0.0.1 \
                   ff02::1 255.255.255.255 192.0.2.7:0 192.0.2.7:65536 192.0.2.7: ,";
        for text in bad.split(' ').chain([&*many]) {
            assert!(Advertised::parse(text).is_none(), "{text}");
        }
    }
}
