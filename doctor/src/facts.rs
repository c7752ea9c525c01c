//! Gathering the facts about this rank's host.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ringway_base::os;
use ringway_bootstrap::Variables;
use ringway_transport::verbs;

use crate::evidence::Facts;

/// How long the resolver has.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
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

/// Gathers this rank's facts. The host's name is not looked up if the job stays on loopback.
pub fn gather_facts(variables: &Variables, loopback_only: bool, gpus: Vec<u64>) -> Facts {
    let set = |name: &str| Some((name.to_owned(), variables.text(name).ok()??));
    Facts {
        resolved: if loopback_only { Vec::new() } else { resolve_own_name() },
        settings: COMPARED.into_iter().filter_map(set).collect(),
        gpus,
        descriptors: os::descriptor_limit(),
        locked_bytes: verbs::lock_limit(),
    }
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
