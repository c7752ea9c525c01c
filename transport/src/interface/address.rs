//! An address of an interface: what a rank publishes of it, or why the rank does not use it.

use std::fmt;
use std::net::IpAddr;

use bincode::{Decode, Encode};

/// The most addresses that a rank publishes.
pub const MAX_ENDPOINTS: usize = 32;

/// One address of one interface, as a rank publishes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Endpoint {
    /// The interface's name.
    pub nic: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
    /// The speed that the interface reports in Mbit/s, or 0.
    pub mbps: u32,
    /// The interface's largest packet.
    pub mtu: u32,
    /// How likely it is to lead to other hosts.
    pub class: Class,
    /// Its position in the user's order of preference; lower is better.
    pub preference: u8,
    /// Whether its sockets are tied to the interface.
    pub tie: Tie,
    /// Whether the interface wraps its packets and sends them over another.
    pub is_tunnel: bool,
}

/// Whether sockets are tied to an interface. A tied socket sends and receives through that interface alone, whatever
/// the routing table and ARP say, so it is certain which interface carries its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Tie {
    /// Always, since the user keeps the data off some other interface.
    Required,
    /// Wherever that works. Elsewhere they are ordinary sockets.
    #[default]
    Preferred,
    /// Never: no packet can cross the interface, or the host has no other.
    Never,
}

/// How likely an address is to lead to other hosts, best first. It only decides the order in which addresses are
/// tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Class {
    /// An ordinary address.
    Plain,
    /// On a bridge for this host's own containers or virtual machines, judging by the interface's name.
    Internal,
    /// 169.254.0.0/16 or fe80::/10.
    LinkLocal,
}

/// An address of this host, and whether a rank would use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// What would be published.
    pub endpoint: Endpoint,
    /// The alias, such as `ib0:1`, or else the interface's name.
    pub label: String,
    /// Whether it is deprecated or temporary, and so may not last as long as the job.
    pub fleeting: bool,
    /// Why it is not used, if it is not.
    pub unused: Option<Unused>,
}

/// Why an address is not published. The first six reasons come from the kernel, and the rest from a `Policy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Display` says what each means")]
pub enum Unused {
    Down,
    Loopback,
    NoCarrier,
    Tentative,
    Conflict,
    Subordinate,
    Excluded(&'static str),
    NotNamed(&'static str),
    LoopbackOnly,
    BetterOnNic,
    ServesGuest,
    Routed,
    Repeated,
    TooMany,
}

impl Endpoint {
    /// An ordinary address on an interface of which nothing more is known.
    pub fn new(nic: &str, ip: IpAddr, prefix: u8) -> Self {
        let (class, tie) = (Class::of(nic, ip), Tie::Preferred);
        let (nic, is_tunnel) = (nic.into(), false);
        Self { nic, ip, prefix, mbps: 0, mtu: 1500, class, preference: 0, tie, is_tunnel }
    }

    /// The interface that sockets may be tied to.
    pub fn device(&self) -> Option<&str> {
        (self.tie != Tie::Never).then_some(&self.nic)
    }

    /// Whether an untied socket may use it in place of a tied one. An IPv6 link-local address means nothing without
    /// its interface.
    pub fn may_untie(&self) -> bool {
        self.tie == Tie::Preferred && !(self.ip.is_ipv6() && self.class == Class::LinkLocal)
    }

    /// Whether `other` is an ordinary address of another interface, in the same subnet.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        self.nic != other.nic && self.class == Class::Plain && self.subnet() == other.subnet()
    }

    /// How error messages name the interface.
    pub fn way(&self) -> &str {
        if self.nic == "lo" { "a routed address" } else { &self.nic }
    }

    /// Its subnet.
    pub fn subnet(&self) -> ipnet::IpNet {
        ipnet::IpNet::new(self.ip, self.prefix).unwrap_or_else(|_| self.ip.into()).trunc()
    }
}

impl Class {
    /// The class of `ip` on `nic`.
    pub(super) fn of(nic: &str, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) if ip.is_link_local() => Self::LinkLocal,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::LinkLocal,
            _ if is_virtual(nic) => Self::Internal,
            _ => Self::Plain,
        }
    }
}

/// Whether container runtimes and hypervisors give such a name to their own interfaces.
pub(super) fn is_virtual(nic: &str) -> bool {
    "docker br- virbr vnet podman lxc lxdbr cni veth cali cilium flannel kube-"
        .split(' ')
        .any(|prefix| nic.starts_with(prefix))
}

impl fmt::Display for Unused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Down => "the interface is down",
            Self::Loopback => "loopback serves ranks of this host only",
            Self::NoCarrier => "the interface has no carrier",
            Self::Tentative => "the kernel is still checking that it is unique",
            Self::Conflict => "another host has this address",
            Self::Subordinate => "the interface is part of a bond or bridge",
            Self::Excluded(source) => return write!(f, "excluded by {source}"),
            Self::NotNamed(source) => return write!(f, "not named by {source}"),
            Self::LoopbackOnly => "the job stays on loopback",
            Self::BetterOnNic => "link-local, and the interface has a better address",
            Self::ServesGuest => "link-local, on the interface of a container or guest",
            Self::Routed => "its packets could cross an interface that is excluded",
            Self::Repeated => "the interface has this address twice",
            Self::TooMany => return write!(f, "a rank uses at most {MAX_ENDPOINTS} addresses"),
        })
    }
}
