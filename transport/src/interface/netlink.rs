//! The kernel's tables of interfaces, addresses and routes, for this thread's network namespace.
//!
//! `getifaddrs` reads the same tables, but drops what we need: the MTU, the state of an IPv6 address,
//! and the interface behind a label, which need not resemble the interface's name.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use bytemuck::{AnyBitPattern, pod_read_unaligned};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

/// The sizes of `nlmsghdr`, `ifinfomsg`, `ifaddrmsg` and `rtmsg`.
const HEADER_BYTES: usize = 16;
const NIC_BYTES: usize = 16;
const ADDRESS_BYTES: usize = 8;
const ROUTE_BYTES: usize = 12;
/// Twice the largest datagram of an ordinary dump.
const BUFFER_BYTES: usize = 64 << 10;
/// How often a table that changes while it is read is read again. After that it is taken as it is.
const REREADS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Nic {
    pub(super) index: u32,
    pub(super) name: String,
    /// `IFF_*`
    pub(super) flags: u32,
    pub(super) mtu: u32,
    pub(super) hardware_address: Vec<u8>,
    /// Whether it is a member of a bond, team or bridge.
    pub(super) subordinate: bool,
    /// The driver of a virtual interface, such as `dummy` or `wireguard`.
    pub(super) kind: String,
}

/// A route to other hosts.
#[derive(Debug)]
pub(super) struct Route {
    /// The interfaces that it leaves through.
    pub(super) nics: Vec<u32>,
    /// None for a default route.
    pub(super) destination: Option<IpAddr>,
}

#[derive(Debug)]
pub(super) struct Assignment {
    pub(super) nic: u32,
    pub(super) ip: IpAddr,
    pub(super) prefix: u8,
    /// `IFA_F_*`. Only the flags in the message's header are read.
    pub(super) flags: u32,
    pub(super) label: Option<String>,
}

pub(super) fn nics() -> io::Result<Vec<Nic>> {
    dump(libc::RTM_GETLINK, NIC_BYTES, nic)
}

pub(super) fn assignments() -> io::Result<Vec<Assignment>> {
    dump(libc::RTM_GETADDR, ADDRESS_BYTES, assignment)
}

/// The unicast routes of all tables.
pub(super) fn routes() -> io::Result<Vec<Route>> {
    dump(libc::RTM_GETROUTE, ROUTE_BYTES, route)
}

fn nic(body: &[u8]) -> Option<Nic> {
    let attributes = body.get(NIC_BYTES..)?;
    let get = |kind| attribute(attributes, kind);
    let info = |kind| get(libc::IFLA_LINKINFO).and_then(|info| attribute(info, kind)).map(string);
    Some(Nic {
        index: read(body, 4)?,
        name: string(get(libc::IFLA_IFNAME)?),
        flags: read(body, 8)?,
        mtu: get(libc::IFLA_MTU).and_then(|mtu| read(mtu, 0)).unwrap_or(0),
        hardware_address: get(libc::IFLA_ADDRESS).unwrap_or_default().into(),
        // An interface in a VRF has a master too, but goes on carrying its own traffic.
        subordinate: get(libc::IFLA_MASTER).is_some()
            && info(libc::IFLA_INFO_SLAVE_KIND).is_none_or(|role| role != "vrf"),
        kind: info(libc::IFLA_INFO_KIND).unwrap_or_default(),
    })
}

fn assignment(body: &[u8]) -> Option<Assignment> {
    let [family, prefix, flags] = read::<[u8; 3]>(body, 0)?;
    let attributes = body.get(ADDRESS_BYTES..)?;
    let get = |kind| attribute(attributes, kind);
    // On a point-to-point interface, `IFA_ADDRESS` is the far end's.
    let ip = address(family, get(libc::IFA_LOCAL).or_else(|| get(libc::IFA_ADDRESS))?)?;
    let label = get(libc::IFA_LABEL).map(string);
    Some(Assignment { nic: read(body, 4)?, ip, prefix, flags: flags.into(), label })
}

fn route(body: &[u8]) -> Option<Route> {
    let [family, .., kind] = read::<[u8; 8]>(body, 0)?;
    let attributes = body.get(ROUTE_BYTES..).filter(|_| kind == libc::RTN_UNICAST)?;
    let get = |kind| attribute(attributes, kind);
    let mut nics = Vec::from_iter(get(libc::RTA_OIF).and_then(|nic| read::<u32>(nic, 0)));
    // Each `rtnexthop` begins with its length, and has its interface at the fourth byte.
    let mut hops = get(libc::RTA_MULTIPATH).unwrap_or_default();
    while let Some((length @ 8.., nic)) = read::<u16>(hops, 0).zip(read(hops, 4)) {
        nics.push(nic);
        hops = after(hops, length.into());
    }
    Some(Route { nics, destination: get(libc::RTA_DST).and_then(|bytes| address(family, bytes)) })
}

fn address(family: u8, bytes: &[u8]) -> Option<IpAddr> {
    match family.into() {
        libc::AF_INET => read::<[u8; 4]>(bytes, 0).map(Into::into),
        libc::AF_INET6 => read::<[u8; 16]>(bytes, 0).map(Into::into),
        _ => None,
    }
}

/// Every row of a table that `parse` makes sense of.
fn dump<T>(table: u16, row_bytes: usize, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    let (flags, route) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
    let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, route)?;
    let mut request = vec![0; HEADER_BYTES + row_bytes];
    request[..4].copy_from_slice(&((HEADER_BYTES + row_bytes) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&table.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let (mut buffer, mut rows) = (vec![0; BUFFER_BYTES], Vec::new());
    for _ in 0..=REREADS {
        rows.clear();
        socket::send(socket.as_raw_fd(), &request, MsgFlags::empty())?;
        let (mut done, mut changed) = (false, false);
        while !done {
            let mut rest = match socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Err(Errno::EINTR) => continue,
                length => &buffer[..length?],
            };
            while let Some((length, [kind, flags])) =
                read::<u32>(rest, 0).zip(read::<[u16; 2]>(rest, 4))
            {
                let body = rest.get(HEADER_BYTES..length as usize).ok_or(Errno::EBADMSG)?;
                changed |= i32::from(flags) & libc::NLM_F_DUMP_INTR != 0;
                match (kind.into(), read::<i32>(body, 0)) {
                    (libc::NLMSG_DONE | libc::NLMSG_ERROR, Some(code @ ..0)) => {
                        return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                    }
                    (libc::NLMSG_DONE | libc::NLMSG_ERROR, _) => done = true,
                    _ => rows.extend(parse(body)),
                }
                rest = after(rest, length as usize);
            }
        }
        if !changed {
            break;
        }
    }
    Ok(rows)
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [length, kind] = read::<[u16; 2]>(attributes, 0)?;
        let value = attributes.get(4..length.into())?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        attributes = after(attributes, length.into());
    }
}

/// What follows a record of `length` bytes and its padding.
fn after(bytes: &[u8], length: usize) -> &[u8] {
    bytes.get(length.next_multiple_of(4)..).unwrap_or_default()
}

fn read<T: AnyBitPattern>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(pod_read_unaligned)
}

fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

/// Reads `body` as a row of each table, for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub fn fuzz_row(body: &[u8]) {
    std::hint::black_box((nic(body), assignment(body), route(body)));
}
