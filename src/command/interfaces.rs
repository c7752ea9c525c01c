//! `ringway interfaces`: which of this host's addresses a rank would use, and why not the others;
//! and its RDMA ports and GPUs.

use std::io::{self, Write};

use ringway_base::{os, text};
use ringway_bootstrap::{Explicit, Variables};
use ringway_transport::interface::{self, Address, Class, Endpoint, Policy, Unused};
use ringway_transport::verbs::{self, Gid, Layer, Partition, Port};

use crate::Group;
use crate::command::failure::{ExitCode, Failure};
use crate::command::gpus::{self, Gpu};

const HEADINGS: [&str; 6] = ["ORDER", "CARD", "ADDRESS", "SPEED", "MTU", "STATUS"];
const PORT_HEADINGS: [&str; 7] = ["RDMA PORT", "STATE", "LINK", "SPEED", "MTU", "PCI", "STATUS"];
const GPU_HEADINGS: [&str; 5] = ["GPU", "NAME", "MEMORY", "PCI", "UUID"];
const GAP: &str = "  ";

pub fn main() -> Result<ExitCode, Failure> {
    let variables = Variables::from_process();
    let policy = Policy::read(None, |name| variables.text(name)).map_err(Failure::new)?;
    // A job of one opens no socket, but checks the other settings and warns of misspelt ones.
    Group::builder().build_local(1)?;
    // Outside a job the launcher's variables may be half set, which says nothing about the interfaces.
    let launch = ringway_bootstrap::detect(&variables, &Explicit::default()).ok();
    let loopback_job = launch.and_then(|launch| launch.rendezvous).is_some_and(|r| r.is_loopback());
    let selection = policy.select(interface::discover().map_err(Failure::new)?, loopback_job);
    let rows = (1..)
        .zip(&selection.addresses)
        .map(|(order, address)| row(order, address, &selection.addresses));
    io::stdout().write_all(text::table(HEADINGS, rows, GAP).as_bytes()).map_err(Failure::output)?;
    let filter = verbs::Filter::read(None, |name| variables.text(name)).map_err(Failure::new)?;
    let ports = verbs::survey(&filter, &policy)
        .map_or_else(|(_, why)| format!("no RDMA: {why}\n"), |ports| port_table(&ports));
    write!(io::stdout(), "\n{ports}").map_err(Failure::output)?;
    for (name, file) in variables.files().iter().filter(|(name, _)| is_read(name)) {
        let (value, file) =
            (variables.text(name).ok().flatten().unwrap_or_default(), file.display());
        let line = text::printable(&format!("{name}={value} is set in {file}"), 1000);
        writeln!(io::stdout(), "{line}").map_err(Failure::output)?;
    }
    // On its own, since starting the driver can take seconds.
    write!(io::stdout(), "\n{}", gpu_table()).map_err(Failure::output)?;
    match selection.error_line(&os::host_name()) {
        Some(error_line) => Err(Failure::new(error_line)),
        None => Ok(0),
    }
}

/// Whether ringway reads one of NCCL's settings.
fn is_read(name: &str) -> bool {
    let of_ports = ["HCA", "GID_INDEX", "TC", "SL", "PKEY", "TIMEOUT", "RETRY_CNT"];
    name == "NCCL_SOCKET_IFNAME"
        || name.strip_prefix("NCCL_IB_").is_some_and(|rest| of_ports.contains(&rest))
}

/// A line for each port, with its GIDs and partition keys below it, and then the limit on locked memory.
fn port_table(ports: &[Port]) -> String {
    let row = |port: &Port| {
        let link = match port.layer {
            Layer::InfiniBand { lid, .. } => format!("{}, LID {lid}", port.layer),
            Layer::Ethernet => port.layer.to_string(),
        };
        let status = port.unused.as_ref().map_or("used".into(), |why| format!("unused: {why}"));
        [
            port.name(),
            port.state.clone(),
            link,
            speed(port.mbps),
            port.mtu.to_string(),
            port.pci.clone().unwrap_or("-".into()),
            status,
        ]
    };
    let gid = |port: &Port, gid: &Gid| {
        let version =
            gid.nic.as_ref().map(|nic| format!(", RoCE v{} on {nic}", 1 + u8::from(gid.v2)));
        let status = match gid {
            Gid { allowed: false, .. } if port.unused.is_none() => "; the settings leave it out",
            Gid { is_foreign: true, .. } => "; no interface here has this address",
            _ => "",
        };
        format!("  GID {}: {}{}{status}\n", gid.index, gid.ip(), version.unwrap_or_default())
    };
    let partition = |partition: &Partition| {
        let member = if partition.is_limited() { "limited" } else { "full" };
        format!("  partition key {}: {:#06x}, {member} member\n", partition.index, partition.key)
    };

    let gids = ports.iter().map(|port| {
        let gids = port.gids.iter().map(|one| gid(port, one));
        gids.chain(port.partitions.iter().map(partition)).collect::<String>()
    });
    let table = text::table(PORT_HEADINGS, ports.iter().map(row), GAP);
    let below = [String::new()].into_iter().chain(gids);
    let table: String =
        table.lines().zip(below).map(|(line, gids)| format!("{line}\n{gids}")).collect();
    let limit =
        verbs::lock_limit().map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
    format!("{table}locked memory (ulimit -l): {limit}\n")
}

fn speed(mbps: u32) -> String {
    match mbps {
        0 => "-".into(),
        1..1000 => format!("{mbps} Mbit/s"),
        _ => format!("{} Gbit/s", f64::from(mbps) / 1000.0),
    }
}

fn gpu_table() -> String {
    let row = |Gpu { ordinal, name, uuid, pci, memory_bytes }| {
        [ordinal.to_string(), name, format!("{} MiB", memory_bytes >> 20), pci, uuid]
    };
    match gpus::list() {
        Ok(gpus) => text::table(GPU_HEADINGS, gpus.into_iter().map(row), GAP),
        Err(why) => format!("no GPU: {why}\n"),
    }
}

/// What an address that a rank offers will carry, as far as this host alone can tell.
fn status(endpoint: &Endpoint, all: &[Address]) -> String {
    let offered = || all.iter().filter(|one| one.unused.is_none()).map(|one| &one.endpoint);
    let has_ordinary = offered().any(|one| one.class == Class::Plain && !one.is_tunnel);
    // The routing table and ARP may also favour an interface that the user has left out.
    let left_out = all
        .iter()
        .filter(|one| matches!(one.unused, Some(Unused::NotNamed(_) | Unused::Excluded(_))));
    let mut others =
        offered().take_while(|one| *one != endpoint).chain(left_out.map(|one| &one.endpoint));
    let earlier = others.find(|one| endpoint.shares_subnet(one));
    let condition = match earlier {
        _ if has_ordinary && endpoint.is_tunnel => {
            return "spare: a tunnel adds no bandwidth".into();
        }
        _ if has_ordinary && endpoint.class == Class::Internal => {
            return "spare: it seems to serve this host's containers or guests".into();
        }
        Some(_) if interface::filters_reverse_paths(&endpoint.nic) => "once rp_filter is 0 or 2",
        Some(_) if interface::arp_rival(endpoint, all).is_some() => {
            "if it is on a switch of its own, or once arp_ignore is 1 and arp_announce is 2"
        }
        _ => return "used".into(),
    };
    let other = text::printable(earlier.map_or("", |other| &other.nic), 200);
    format!("unproven: it shares a subnet with {other}, and carries data only {condition}")
}

fn row(order: usize, address: &Address, all: &[Address]) -> [String; HEADINGS.len()] {
    let Address { endpoint: Endpoint { nic, ip, prefix, mbps, mtu, .. }, label, unused, .. } =
        address;
    let is_alias = label.split(':').next() == Some(nic);
    let name = if is_alias { label.clone() } else { format!("{nic} ({label})") };
    let (order, status) = match unused {
        None => (order.to_string(), status(&address.endpoint, all)),
        Some(why @ Unused::Loopback) => ("-".into(), why.to_string()),
        Some(why) => ("-".into(), format!("unused: {why}")),
    };
    let name = text::printable(&name, 200);
    [order, name, format!("{ip}/{prefix}"), speed(*mbps), mtu.to_string(), status]
}
