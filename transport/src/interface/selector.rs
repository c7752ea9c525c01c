//! A list of interfaces and addresses, as a user writes it: `ib*,10.0.0.0/8,^ib1`.

use std::net::IpAddr;

use ipnet::IpNet;
use ringway_base::text::list_items;
use wildmatch::WildMatch;

use super::address::{Address, Class};

/// Whose variable a list came from. They differ in what a bare name means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// That name exactly.
    Ringway,
    /// That name if the host has it, and else a prefix. A leading `=` makes all names exact.
    Gloo,
    /// A prefix, up to its colon. A leading `=` makes all names exact.
    Nccl,
}

/// A list with at least one item.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Selector {
    /// By preference. With none, whatever is not excluded is wanted.
    wanted: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

/// What a list says of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    /// Wanted by the item at this position in the list.
    Wanted(usize),
    NotNamed,
    Excluded,
}

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    Name(String),
    NameOrPrefix(String),
    Prefix(String),
    Glob(WildMatch),
    /// `10.13.*`
    AddressGlob(WildMatch),
    /// With the interface of `fe80::1%eth0`.
    Address(IpAddr, Option<String>),
    Subnet(IpNet),
}

impl Selector {
    pub(super) fn parse(text: &str, dialect: Dialect) -> Option<Self> {
        let mut items = Vec::new();
        let (mut excludes, mut exact) = (false, dialect == Dialect::Ringway);
        for mut word in list_items(text) {
            if let Some(rest) = word.strip_prefix('^').filter(|_| !excludes) {
                (word, excludes) = (rest, true);
            }
            if let Some(rest) = word.strip_prefix('=').filter(|_| dialect != Dialect::Ringway) {
                (word, exact) = (rest, true);
            }
            if !word.is_empty() {
                items.push((std::mem::take(&mut excludes), Pattern::parse(word, dialect, exact)?));
            }
        }
        let ((first_excludes, first), rest) = items.split_first().filter(|_| !excludes)?;
        let excludes_all = *first_excludes
            && rest.iter().all(|(excludes, pattern)| !excludes && !pattern.includes(first));
        let mut selector = Self { wanted: Vec::new(), excluded: Vec::new() };
        for (excludes, pattern) in items {
            match excludes || excludes_all {
                true => selector.excluded.push(pattern),
                false => selector.wanted.push(pattern),
            }
        }
        Some(selector)
    }

    /// Decides for each `NameOrPrefix` whether it is an exact name on a host with these addresses.
    pub(super) fn resolved(&self, addresses: &[Address]) -> Self {
        let mut resolved = self.clone();
        for pattern in resolved.wanted.iter_mut().chain(&mut resolved.excluded) {
            if let Pattern::NameOrPrefix(name) = pattern {
                let exact = Pattern::Name(name.clone());
                if addresses.iter().any(|address| exact.matches(address)) {
                    *pattern = exact;
                }
            }
        }
        resolved
    }

    /// Matches `address` against the list. An exclusion wins wherever it is in the list.
    pub(super) fn match_address(&self, address: &Address) -> Match {
        if self.excluded.iter().any(|pattern| pattern.matches(address)) {
            return Match::Excluded;
        }
        match self.wanted.iter().position(|pattern| pattern.matches(address)) {
            None if !self.wanted.is_empty() => Match::NotNamed,
            position => Match::Wanted(position.unwrap_or(0)),
        }
    }

    /// One more than the highest position that [`match_address`](Self::match_address) can return.
    pub(super) fn positions(&self) -> usize {
        self.wanted.len().max(1)
    }

    /// Whether a link-local address is asked for as such, and not just along with its interface.
    pub(super) fn names_link_local(&self, address: &Address) -> bool {
        let is_explicit = |pattern: &&Pattern| match pattern {
            Pattern::Address(..) => true,
            Pattern::Subnet(subnet) => Class::of("", subnet.network()) == Class::LinkLocal,
            _ => false,
        };
        self.wanted.iter().filter(is_explicit).any(|pattern| pattern.matches(address))
    }

    pub(super) fn names_loopback(&self) -> bool {
        self.wanted.iter().any(Pattern::is_loopback)
    }

    pub(super) fn names_a_network(&self) -> bool {
        self.wanted.iter().any(|pattern| !pattern.is_loopback())
    }

    pub(super) fn names_only_loopback(&self) -> bool {
        self.names_loopback() && self.wanted.iter().all(Pattern::is_loopback)
    }
}

impl Pattern {
    fn parse(word: &str, dialect: Dialect, exact: bool) -> Option<Self> {
        if word.contains('/') {
            return word.parse().ok().map(Self::Subnet);
        }
        let bare = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')).unwrap_or(word);
        let (ip, nic) = bare.split_once('%').map_or((bare, None), |(ip, nic)| (ip, Some(nic)));
        if let Ok(ip) = ip.parse::<IpAddr>() {
            let pattern = Self::Address(ip.to_canonical(), nic.map(Into::into));
            return (nic != Some("")).then_some(pattern);
        }
        let is_glob = word.contains(['*', '?']);
        let nic = word.split(':').next()?;
        // A mistyped address must not pass for the name of an interface that this host happens to lack.
        if nic.contains('.') && nic.chars().all(|c| c.is_ascii_digit() || ".*?".contains(c)) {
            let is_address_glob = nic.starts_with(|c: char| c.is_ascii_digit());
            if is_address_glob || !is_glob {
                return (is_glob && nic == word).then(|| Self::AddressGlob(WildMatch::new(word)));
            }
        }
        let odd = |c: char| c.is_control() || "^=[]{}%;\"'".contains(c);
        if nic.is_empty() || word.contains(odd) || word.matches(':').count() > 1 {
            return None;
        }
        Some(match dialect {
            _ if is_glob => Self::Glob(WildMatch::new(word)),
            Dialect::Nccl if exact => Self::Name(nic.into()),
            Dialect::Nccl => Self::Prefix(nic.into()),
            _ if exact => Self::Name(word.into()),
            _ => Self::NameOrPrefix(word.into()),
        })
    }

    fn matches(&self, address: &Address) -> bool {
        let Address { endpoint, label, .. } = address;
        let named = |test: &dyn Fn(&str) -> bool| test(&endpoint.nic) || test(label);
        let digit = |c: char| c.is_ascii_digit();
        match self {
            Self::Name(name) => named(&|own| own == name),
            // A missing `eth1` is not `eth10`.
            Self::NameOrPrefix(name) => named(&|own| {
                own.strip_prefix(name)
                    .is_some_and(|rest| !(name.ends_with(digit) && rest.starts_with(digit)))
            }),
            Self::Prefix(prefix) => named(&|own| own.starts_with(prefix)),
            Self::Glob(glob) => named(&|own| glob.matches(own)),
            Self::AddressGlob(glob) => glob.matches(&endpoint.ip.to_string()),
            Self::Address(ip, nic) => {
                *ip == endpoint.ip && nic.as_ref().is_none_or(|nic| *nic == endpoint.nic)
            }
            Self::Subnet(subnet) => subnet.contains(&endpoint.ip),
        }
    }

    /// Whether this pattern matches all that `other` does and more, on any host.
    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => false,
            (Self::Glob(glob), _) if glob.pattern() == "*" => true,
            (
                Self::Glob(glob),
                Self::Name(name) | Self::NameOrPrefix(name) | Self::Prefix(name),
            ) => glob.matches(name),
            (Self::Glob(glob), Self::Glob(inner))
            | (Self::AddressGlob(glob), Self::AddressGlob(inner)) => glob.matches(&inner.pattern()),
            (Self::AddressGlob(glob), Self::Address(ip, _)) => glob.matches(&ip.to_string()),
            (Self::Subnet(subnet), Self::Address(ip, _)) => subnet.contains(ip),
            (Self::Subnet(subnet), Self::Subnet(inner)) => subnet.contains(inner),
            _ => false,
        }
    }

    fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) | Self::NameOrPrefix(name) => name == "lo",
            Self::Address(ip, _) => ip.is_loopback(),
            Self::Subnet(subnet) => subnet.network().is_loopback(),
            Self::Prefix(_) | Self::Glob(_) | Self::AddressGlob(_) => false,
        }
    }
}
