//! What the kernel says of this host's addresses: which exist, and which cannot work.

use std::cell::LazyCell;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use nix::libc;
use ringway_base::{Fault, os};
use rustc_hash::FxHashMap;

use super::address::{Address, Class, Endpoint, Tie, Unused};
use super::netlink::{self, Assignment, Nic};

/// The drivers whose interfaces send their packets over another interface.
const TUNNELS: &str = "tun wireguard ovpn ovpn-dco vxlan geneve gre gretap ip6gre ip6gretap ipip sit \
                       ip6tnl vti vti6 xfrm";

/// Every address of every interface, in the kernel's order.
pub fn discover() -> Result<Vec<Address>, Fault> {
    let mut speeds = FxHashMap::default();
    list(|nic| *speeds.entry(nic.index).or_insert_with(|| speed(nic).unwrap_or(0)))
        .map_err(|error| os::refused("list the interfaces", &error))
}

/// The addresses of the interfaces that are up and have a carrier.
pub fn working_addresses() -> io::Result<Vec<IpAddr>> {
    let works = |one: &Address| !matches!(one.unused, Some(Unused::Down | Unused::NoCarrier));
    Ok(list(|_| 0)?.into_iter().filter(works).map(|address| address.endpoint.ip).collect())
}

/// The names of the interfaces that have no address.
pub fn bare_interfaces() -> Vec<String> {
    let assigned = netlink::assignments().unwrap_or_default();
    let is_bare = |nic: &Nic| assigned.iter().all(|assignment| assignment.nic != nic.index);
    netlink::nics().into_iter().flatten().filter(is_bare).map(|nic| nic.name).collect()
}

fn list(mut mbps: impl FnMut(&Nic) -> u32) -> io::Result<Vec<Address>> {
    let nics: FxHashMap<_, _> = netlink::nics()?.into_iter().map(|nic| (nic.index, nic)).collect();
    let assignments = netlink::assignments()?;
    // The table of routes can be long, and only an address with no subnet of its own needs it.
    let routes = LazyCell::new(netlink::routes);
    let has_route = |Assignment { nic, ip, prefix, .. }: &Assignment| {
        let leads_away = |to: IpAddr| to != *ip && Class::of("", to) != Class::LinkLocal;
        let through = || routes.iter().flatten().filter(|route| route.nics.contains(nic));
        *prefix < IpNet::from(*ip).prefix_len()
            || routes.is_err()
            || through().any(|route| route.destination.is_none_or(leads_away))
    };
    let addresses = assignments.into_iter().filter_map(|assignment| {
        // Skip an interface that appeared after the interfaces were listed.
        let nic = nics.get(&assignment.nic)?;
        let is_crossed = nic.name != "lo" && nic.kind != "dummy" && has_route(&assignment);
        Some(describe(nic, mbps(nic), assignment, is_crossed))
    });
    Ok(addresses.collect())
}

/// An interface that no packet crosses only holds the address, so it needs no carrier.
fn describe(nic: &Nic, mbps: u32, assignment: Assignment, is_crossed: bool) -> Address {
    let Assignment { ip, prefix, flags, label, .. } = assignment;
    let class = Class::of(&nic.name, ip);
    let nic_has = |flag: libc::c_int| nic.flags & flag as u32 != 0;
    let has = |flag: u32| ip.is_ipv6() && flags & flag != 0;
    let unused = if !nic_has(libc::IFF_UP) {
        Some(Unused::Down)
    } else if ip.is_loopback() {
        Some(Unused::Loopback)
    } else if is_crossed && !nic_has(libc::IFF_LOWER_UP | libc::IFF_RUNNING) {
        // Either flag is enough. `IFF_RUNNING` lags behind `IFF_LOWER_UP`, which an emulated kernel may not report.
        Some(Unused::NoCarrier)
    } else if has(libc::IFA_F_DADFAILED) {
        Some(Unused::Conflict)
    } else if class == Class::LinkLocal && ip.is_ipv6() && !is_crossed {
        Some(Unused::BetterOnNic)
    } else if class == Class::LinkLocal && nic.subordinate {
        Some(Unused::Subordinate)
    } else if has(libc::IFA_F_TENTATIVE) && !has(libc::IFA_F_OPTIMISTIC) {
        Some(Unused::Tentative)
    } else {
        None
    };
    let tie = if is_crossed { Tie::Preferred } else { Tie::Never };
    let is_tunnel = TUNNELS.split(' ').any(|kind| kind == nic.kind);
    let plain = Endpoint::new(&nic.name, ip, prefix);
    Address {
        label: label.unwrap_or_else(|| nic.name.clone()),
        endpoint: Endpoint { mbps, mtu: nic.mtu, tie, is_tunnel, ..plain },
        fleeting: has(libc::IFA_F_DEPRECATED | libc::IFA_F_TEMPORARY),
        unused,
    }
}

/// The interface's speed in Mbit/s. A driver that does not know it reports -1, as a signed or an unsigned number.
fn speed(nic: &Nic) -> Option<u32> {
    let folder = Path::new("/sys/class/net").join(&nic.name);
    let read = |name| Some(std::fs::read_to_string(folder.join(name)).ok()?.trim().to_owned());
    // sysfs shows the namespace that mounted it, which may not be ours. Check that it describes the same interface.
    let bytes: Vec<_> = nic.hardware_address.iter().map(|byte| format!("{byte:02x}")).collect();
    let ours = read("ifindex")? == nic.index.to_string()
        && read("address").is_none_or(|address| address == bytes.join(":"));
    let mbps: i32 = ours.then(|| read("speed"))??.parse().ok()?;
    mbps.try_into().ok()
}
