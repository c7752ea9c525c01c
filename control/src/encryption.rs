//! Which links keep their TLS once they are set up.

use std::net::IpAddr;

use bincode::{Decode, Encode};
use ringway_transport::interface::Endpoint;

/// When data is encrypted. All ranks of a job have the same policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// On a path that is routed, and has a public address at either end.
    #[default]
    Auto,
    /// On every socket.
    Always,
    /// Nowhere.
    Never,
}

/// What is known of where a connection's packets go. Under NAT the two ends see different addresses, so they tell
/// each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Exposure {
    is_routed: bool,
    is_public: bool,
}

impl Policy {
    /// All policies.
    pub const ALL: [Self; 3] = [Self::Auto, Self::Always, Self::Never];

    /// Its name in `RINGWAY_ENCRYPT`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Never => "never",
        }
    }

    pub(crate) fn encrypts(self, exposure: Exposure) -> bool {
        match self {
            Self::Auto => exposure.is_routed && exposure.is_public,
            Self::Always => true,
            Self::Never => false,
        }
    }
}

impl Exposure {
    /// A relay counts as a router.
    pub(crate) const RELAYED: Self = Self { is_routed: true, is_public: false };

    /// That of a socket from `local` to `remote`, on a host with these `endpoints`.
    pub(crate) fn of(local: IpAddr, remote: IpAddr, endpoints: &[Endpoint]) -> Self {
        let is_on_link = |near: &Endpoint| near.ip == local && near.subnet().contains(&remote);
        Self {
            is_routed: !remote.is_loopback() && !endpoints.iter().any(is_on_link),
            is_public: is_public(local) || is_public(remote),
        }
    }

    /// What holds if either view is right.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            is_routed: self.is_routed || other.is_routed,
            is_public: self.is_public || other.is_public,
        }
    }
}

/// The ranges for documentation count as public, since they stand in for such addresses.
fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            // Carriers' NAT and overlays, benchmarks, and the reserved range that some clouds give to pods.
            let is_reserved =
                matches!(ip.octets(), [100, 64..128, ..] | [198, 18 | 19, ..] | [240..=255, ..]);
            !(is_reserved || ip.is_private() || ip.is_loopback() || ip.is_link_local())
        }
        IpAddr::V6(ip) => !(ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local()),
    }
}

#[test]
fn only_a_routed_path_with_a_public_end_is_encrypted_by_default() {
    for (local, prefix, remote, expected) in [
        ("203.0.113.1", 24, "198.51.100.1", true),
        ("10.0.0.1", 24, "198.51.100.1", true),
        ("203.0.113.1", 24, "192.168.0.1", true),
        ("203.0.113.1", 32, "203.0.113.2", true),
        ("2001:db8:1::1", 64, "2001:db8:2::1", true),
        ("100.63.0.1", 24, "10.0.0.1", true),
        ("203.0.113.1", 24, "203.0.113.2", false),
        ("2001:db8:1::1", 64, "2001:db8:1::2", false),
        ("10.0.0.1", 24, "172.16.0.1", false),
        ("100.64.0.1", 32, "100.127.0.1", false),
        ("240.0.0.1", 24, "198.18.0.1", false),
        ("fd00:1::1", 64, "fd00:2::1", false),
        ("203.0.113.1", 24, "127.0.0.6", false),
    ] {
        let near = Endpoint::new("eth0", local.parse().unwrap(), prefix);
        let exposure = Exposure::of(near.ip, remote.parse().unwrap(), &[near]);
        let found = Policy::ALL.map(|policy| policy.encrypts(exposure));
        assert_eq!(found, [expected, true, false], "{local}/{prefix} to {remote}");
    }
}
