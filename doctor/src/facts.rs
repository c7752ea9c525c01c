//! What a rank reports about its host in addition to its profile, and gathering it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::os;
use ringway_base::text::printable;
use ringway_bootstrap::Variables;
use ringway_transport::interface::{self, Address, Class, Endpoint, Policy, Unused};
use ringway_transport::verbs;

/// How long the resolver has.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The most unused interfaces, and the most RDMA ports, that a rank reports.
const MAX_LISTED: usize = 48;
/// The variables that are seldom meant to differ between hosts. None is a secret.
const COMPARED: [&str; 13] = [
    "GLOO_SOCKET_IFNAME",
    "NCCL_IB_DISABLE",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_IB_TC",
    "NCCL_SOCKET_IFNAME",
    "RINGWAY_ALGO",
    "RINGWAY_DEAD_AFTER",
    "RINGWAY_HCA",
    "RINGWAY_IFNAME",
    "RINGWAY_STREAMS",
    "RINGWAY_TIMEOUT",
    "RINGWAY_TRANSPORT",
];

/// One rank's facts.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Facts {
    /// What its host's name resolves to there. It is empty if the lookup failed or was late.
    pub resolved: Vec<IpAddr>,
    /// The variables that should be the same everywhere.
    pub settings: BTreeMap<String, String>,
    /// A digest of each GPU that it can see, in order.
    pub gpus: Vec<u64>,
    /// The hard limit on descriptors.
    pub descriptors: u64,
    /// The limit on locked memory, if there is one.
    pub locked_bytes: Option<u64>,
    /// The interfaces on which it has no ordinary address to offer.
    pub unused: Vec<UnusedInterface>,
    /// Its RDMA ports.
    pub ports: Vec<RdmaPort>,
}

/// An interface that a rank does not offer to the others.
#[derive(Clone, Debug, Encode, Decode)]
pub struct UnusedInterface {
    /// Its name.
    pub nic: String,
    /// Why not, in words.
    pub why: String,
    /// The address that the rank would offer if the interface worked, and what is wrong.
    pub broken: Option<(Endpoint, Breakage)>,
}

/// What keeps an interface from working.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Breakage {
    /// It has been set down.
    Down,
    /// It is up, and has no carrier.
    NoCarrier,
    /// The kernel has found its IPv6 address on another host.
    Conflict,
}

/// An RDMA port.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RdmaPort {
    /// `mlx5_0:1`
    pub name: String,
    /// The speed that it reports in Mbit/s, or 0.
    pub mbps: u32,
    /// The interfaces of its GIDs, on RoCE.
    pub nics: BTreeSet<String>,
    /// Whether it is down, or waits for a subnet manager.
    pub is_down: bool,
    /// Why it is not used, if it is not.
    pub unused: Option<String>,
}

impl Facts {
    /// Gathers this rank's facts. A rank that stays on loopback does not look its host's name up.
    pub fn gather(
        variables: &Variables,
        (interfaces, adapters): (&Policy, &verbs::Filter),
        loopback_only: bool,
        gpus: Vec<u64>,
    ) -> Self {
        let set = |name: &str| Some((name.to_owned(), variables.text(name).ok()??));
        let mut facts = Self {
            settings: COMPARED.into_iter().filter_map(set).collect(),
            gpus,
            descriptors: os::descriptor_limit(),
            locked_bytes: verbs::lock_limit(),
            ..Self::default()
        };
        if !loopback_only {
            let port = |port: verbs::Port| RdmaPort {
                name: port.name(),
                mbps: port.mbps,
                nics: port
                    .gids
                    .iter()
                    .filter(|gid| !gid.is_foreign)
                    .filter_map(|gid| gid.nic.clone())
                    .collect(),
                is_down: ["down", "starting"].contains(&&*port.state),
                unused: port.unused,
            };
            facts.resolved = resolve_own_name();
            facts.unused = unused_interfaces(interfaces);
            facts.ports =
                verbs::survey(adapters, interfaces).into_iter().flatten().map(port).collect();
        }
        facts.sanitized()
    }

    /// The same facts, with their text bounded and made safe to print.
    pub(crate) fn sanitized(mut self) -> Self {
        let clean =
            |(name, value): (&String, &String)| (printable(name, 64), printable(value, 200));
        self.settings = self.settings.iter().take(32).map(clean).collect();
        self.unused.truncate(MAX_LISTED);
        for UnusedInterface { nic, why, .. } in &mut self.unused {
            (*nic, *why) = clean((nic, why));
        }
        self.ports.truncate(MAX_LISTED);
        for port in &mut self.ports {
            port.name = printable(&port.name, 72);
            port.nics = port.nics.iter().take(4).map(|nic| printable(nic, 32)).collect();
            port.unused = port.unused.as_ref().map(|why| printable(why, 200));
        }
        self
    }
}

/// Lists the broken ones first.
fn unused_interfaces(policy: &Policy) -> Vec<UnusedInterface> {
    let all = interface::discover().unwrap_or_default();
    let breakage = |address: &Address| match address.unused? {
        Unused::Down => Some(Breakage::Down),
        Unused::NoCarrier => Some(Breakage::NoCarrier),
        Unused::Conflict => Some(Breakage::Conflict),
        _ => None,
    };
    let mended = |address: &Address| Address {
        unused: address.unused.filter(|_| breakage(address).is_none()),
        ..address.clone()
    };
    let wanted = policy.select(all.iter().map(mended).collect(), false).endpoints();
    let is_wanted = |end: &Endpoint| {
        end.class == Class::Plain
            && wanted.iter().any(|one| (one.ip, &one.nic) == (end.ip, &end.nic))
    };
    let selection = policy.select(all, false);
    let offered = selection.endpoints();
    let mut unused = Vec::<UnusedInterface>::new();
    let mut addresses = selection.addresses;
    addresses.sort_by_key(|address| (!is_wanted(&address.endpoint), address.endpoint.class));
    for address @ Address { endpoint, .. } in &addresses {
        let Some(why) = address.unused.filter(|why| *why != Unused::Loopback) else { continue };
        let broken =
            breakage(address).filter(|_| is_wanted(endpoint)).map(|how| (endpoint.clone(), how));
        let is_new = unused.iter().all(|known| known.nic != endpoint.nic);
        if is_new && (broken.is_some() || offered.iter().all(|one| one.nic != endpoint.nic)) {
            unused.push(UnusedInterface {
                nic: endpoint.nic.clone(),
                why: why.to_string(),
                broken,
            });
        }
    }
    let bare =
        |nic| UnusedInterface { nic, why: "the interface has no address".into(), broken: None };
    unused.extend(interface::bare_interfaces().into_iter().map(bare));
    unused
}

/// Resolves the host's own name, to see what Gloo would get. Nothing else in ringway does this. A lookup cannot be
/// cancelled, so a late one is left to finish on its thread.
fn resolve_own_name() -> Vec<IpAddr> {
    let (sender, answer) = mpsc::channel();
    let lookup = move || drop(sender.send((os::host_name(), 0).to_socket_addrs()));
    let _ = thread::Builder::new().name("ringway-lookup".into()).spawn(lookup);
    let addresses = answer.recv_timeout(LOOKUP_TIMEOUT).ok().and_then(Result::ok);
    addresses.into_iter().flatten().map(|address| address.ip()).take(4).collect()
}
