//! An RDMA port, as a rank describes it to its peer and to its user.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use bincode::{Decode, Encode};

/// One port of one adapter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Port {
    /// The adapter's name, such as `mlx5_0`.
    pub device: String,
    /// Its number on the adapter, from 1.
    pub number: u8,
    /// `active`, `down`, or `starting` while it waits for a subnet manager.
    pub state: String,
    /// How it is addressed.
    pub layer: Layer,
    /// Its speed in Mbit/s, or 0.
    pub mbps: u32,
    /// Its largest packet's payload.
    pub mtu: u32,
    /// Its addresses.
    pub gids: Vec<Gid>,
    /// The partitions that it belongs to. A RoCE port has none.
    pub partitions: Vec<Partition>,
    /// Its adapter's address on the bus, such as `0000:3b:00.0`.
    pub pci: Option<String>,
    /// Whether the rank is bound to cores of other NUMA nodes than the adapter's.
    pub is_on_other_node: bool,
    /// The traffic class that its host's administrator has given it, or 0.
    pub traffic_class: u8,
    /// Its position in the user's order of preference; lower is better.
    pub preference: u8,
    /// Why it is not used, if it is not.
    pub unused: Option<String>,
}

/// A port's link layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub enum Layer {
    /// InfiniBand.
    InfiniBand {
        /// Its address in its subnet.
        lid: u16,
        /// Whether packets must carry GIDs too, as those of virtual functions do.
        needs_gid: bool,
    },
    /// RoCE.
    #[default]
    Ethernet,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Gid {
    /// Its index in the table.
    pub index: u8,
    /// On RoCE v2 an IP address, with IPv4 mapped.
    pub address: Ipv6Addr,
    /// Whether it is RoCE v2, which routers carry.
    pub v2: bool,
    /// The network interface that it belongs to, on RoCE.
    pub nic: Option<String>,
    /// Whether the settings allow it.
    pub allowed: bool,
    /// Whether it is on RoCE, and the rank's network namespace lacks its address. It may be another container's.
    pub is_foreign: bool,
}

/// An entry of an InfiniBand port's table of partition keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Partition {
    /// Its index in the table.
    pub index: u16,
    /// The key. Its highest bit is set for a full member.
    pub key: u16,
}

impl Port {
    /// `mlx5_0:1`
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// Marks the port as unused, unless it has a reason already.
    pub(super) fn skip(&mut self, why: impl fmt::Display) {
        self.unused.get_or_insert_with(|| why.to_string());
    }
}

impl Gid {
    /// Its address as `ip` shows it.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }
}

impl Partition {
    const FULL_MEMBER: u16 = 1 << 15;

    /// The key of a full member of the same partition.
    pub fn name(self) -> u16 {
        self.key | Self::FULL_MEMBER
    }

    /// Whether the port is a limited member, which can talk only to full ones.
    pub fn is_limited(self) -> bool {
        self.key & Self::FULL_MEMBER == 0
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ethernet { "RoCE" } else { "InfiniBand" })
    }
}
