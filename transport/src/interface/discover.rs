//! What the kernel says of this host's addresses: which exist, and which cannot work.

use std::path::Path;

use nix::libc;
use rustc_hash::FxHashMap;

use super::netlink::{self, Assignment, Card};
use super::{Address, Class, Endpoint, Unused};
use crate::{Fault, sys};

/// Every address of every card, in the kernel's order.
pub fn discover() -> Result<Vec<Address>, Fault> {
    let refused = |error| sys::refused("list the interfaces", &error);
    let cards = netlink::cards().map_err(refused)?;
    let cards: FxHashMap<_, _> = cards.iter().map(|card| (card.index, card)).collect();
    let mut speeds = FxHashMap::default();
    let assignments = netlink::assignments().map_err(refused)?;
    let addresses = assignments.into_iter().filter_map(|assignment| {
        // A card may have come since they were listed.
        let card = cards.get(&assignment.card)?;
        let mbps = *speeds.entry(card.index).or_insert_with(|| speed(card).unwrap_or(0));
        Some(describe(card, mbps, assignment))
    });
    Ok(addresses.collect())
}

fn describe(card: &Card, mbps: u32, assignment: Assignment) -> Address {
    let Assignment { ip, prefix, flags, label, .. } = assignment;
    let class = Class::of(&card.name, ip);
    let card_has = |flag: libc::c_int| card.flags & flag as u32 != 0;
    let has = |flag: u32| ip.is_ipv6() && flags & flag != 0;
    let unused = if !card_has(libc::IFF_UP) {
        Some(Unused::Down)
    } else if ip.is_loopback() {
        Some(Unused::Loopback)
    } else if !card_has(libc::IFF_LOWER_UP | libc::IFF_RUNNING) {
        // Either will do: the second lags behind the first, which an emulated kernel may not have.
        Some(Unused::NoCarrier)
    } else if has(libc::IFA_F_DADFAILED) {
        Some(Unused::Conflict)
    } else if class == Class::LinkLocal && card.subordinate {
        Some(Unused::Subordinate)
    } else if has(libc::IFA_F_TENTATIVE) && !has(libc::IFA_F_OPTIMISTIC) {
        Some(Unused::Tentative)
    } else {
        None
    };
    let (name, mtu) = (card.name.clone(), card.mtu);
    Address {
        label: label.unwrap_or_else(|| name.clone()),
        endpoint: Endpoint {
            card: name,
            ip,
            prefix,
            mbps,
            mtu,
            class,
            preference: 0,
            loose: false,
        },
        fleeting: has(libc::IFA_F_DEPRECATED | libc::IFA_F_TEMPORARY),
        unused,
    }
}

/// In Mbit/s. A card that does not know says -1, in a signed or an unsigned type.
fn speed(card: &Card) -> Option<u32> {
    let folder = Path::new("/sys/class/net").join(&card.name);
    let read = |name| Some(std::fs::read_to_string(folder.join(name)).ok()?.trim().to_owned());
    // sysfs shows the cards of the namespace that mounted it, whose `eth0` may have our `eth0`'s index.
    let bytes: Vec<_> = card.hardware_address.iter().map(|byte| format!("{byte:02x}")).collect();
    let ours = read("ifindex")? == card.index.to_string()
        && read("address").is_none_or(|address| address == bytes.join(":"));
    let mbps: i32 = ours.then(|| read("speed"))??.parse().ok()?;
    mbps.try_into().ok()
}
