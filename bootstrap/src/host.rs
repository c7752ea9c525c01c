//! Parsing a host and a port as users type them. Nothing here asks a resolver.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const MAX_HOST_BYTES: usize = 254;

/// The address that `host` stands for, where no resolver is needed to tell.
pub fn literal(host: &str) -> Option<IpAddr> {
    if host.trim_end_matches('.').eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// A host name or an address. An IPv6 address may have brackets, which are dropped, and a zone.
pub fn parse_host(text: &str) -> Option<String> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let host = bracketed.unwrap_or(text);
    let is_name = |name: &str| {
        (1..=MAX_HOST_BYTES).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_v6 = |address: &str| address.parse::<Ipv6Addr>().is_ok();
    let is_valid = match host.split_once('%') {
        Some((address, zone)) => is_v6(address) && is_name(zone),
        // A mistyped address would otherwise go to the resolver until the timeout.
        None if host.chars().all(|c| c.is_ascii_digit() || c == '.') => literal(host).is_some(),
        None => is_v6(host) || (bracketed.is_none() && is_name(host)),
    };
    is_valid.then(|| host.into())
}

/// Parses a port. It refuses 0, because the other ranks must know the port in advance.
pub fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}
