//! What the kernel says of this host's addresses: which exist, and which cannot work.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use nix::libc;
use ringway_base::{Fault, os};
use rustc_hash::FxHashMap;

use super::address::{Address, Class, Endpoint, Unused};
use super::netlink::{self, Assignment, Nic};

/// Every address of every interface, in the kernel's order.
pub fn discover() -> Result<Vec<Address>, Fault> {
    let refused = |error| os::refused("list the interfaces", &error);
    let nics = netlink::nics().map_err(refused)?;
    let nics: FxHashMap<_, _> = nics.iter().map(|nic| (nic.index, nic)).collect();
    let mut speeds = FxHashMap::default();
    let assignments = netlink::assignments().map_err(refused)?;
    let addresses = assignments.into_iter().filter_map(|assignment| {
        // Skip an interface that appeared after the interfaces were listed.
        let nic = nics.get(&assignment.nic)?;
        let mbps = *speeds.entry(nic.index).or_insert_with(|| speed(nic).unwrap_or(0));
        Some(describe(nic, mbps, assignment))
    });
    Ok(addresses.collect())
}

/// The addresses of the interfaces that are up and have a carrier.
pub fn working_addresses() -> io::Result<Vec<IpAddr>> {
    let nics: FxHashMap<_, _> = netlink::nics()?.into_iter().map(|nic| (nic.index, nic)).collect();
    let addresses = netlink::assignments()?.into_iter().filter_map(|assignment| {
        let address = describe(nics.get(&assignment.nic)?, 0, assignment);
        (!matches!(address.unused, Some(Unused::Down | Unused::NoCarrier)))
            .then_some(address.endpoint.ip)
    });
    Ok(addresses.collect())
}

fn describe(nic: &Nic, mbps: u32, assignment: Assignment) -> Address {
    let Assignment { ip, prefix, flags, label, .. } = assignment;
    let class = Class::of(&nic.name, ip);
    let nic_has = |flag: libc::c_int| nic.flags & flag as u32 != 0;
    let has = |flag: u32| ip.is_ipv6() && flags & flag != 0;
    let unused = if !nic_has(libc::IFF_UP) {
        Some(Unused::Down)
    } else if ip.is_loopback() {
        Some(Unused::Loopback)
    } else if !nic_has(libc::IFF_LOWER_UP | libc::IFF_RUNNING) {
        // Either flag is enough. `IFF_RUNNING` lags behind `IFF_LOWER_UP`, which an emulated kernel may not report.
        Some(Unused::NoCarrier)
    } else if has(libc::IFA_F_DADFAILED) {
        Some(Unused::Conflict)
    } else if class == Class::LinkLocal && nic.subordinate {
        Some(Unused::Subordinate)
    } else if has(libc::IFA_F_TENTATIVE) && !has(libc::IFA_F_OPTIMISTIC) {
        Some(Unused::Tentative)
    } else {
        None
    };
    let (name, mtu) = (nic.name.clone(), nic.mtu);
    Address {
        label: label.unwrap_or_else(|| name.clone()),
        endpoint: Endpoint { nic: name, ip, prefix, mbps, mtu, class, preference: 0, loose: false },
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
